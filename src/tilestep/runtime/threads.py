"""The Python side of the native runtime: loading it, starting its threads, and saying how many to use."""

from __future__ import annotations

import _thread
import ctypes
import operator
import os
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.target import host
from tilestep.runtime import cache, system
from tilestep.runtime.compiled import Library
from tilestep.runtime.memo import forget_plans
from tilestep.runtime.native.layout import HOST_TYPES, MAX_THREADS, Host, HostType, Seat, Table, Team

_PYTHON_FUNCTIONS = """
    PyErr_CheckSignals PyErr_NoMemory PyEval_RestoreThread PyEval_SaveThread PyLong_AsVoidPtr PyLong_FromLongLong
    PyMem_RawFree PyMem_RawMalloc PyObject_CallOneArg PyThread_acquire_lock PyThread_release_lock PyTuple_New
    PyErr_Clear PyList_GetItem PyList_Insert PyList_SetSlice PyList_Size PyTuple_GetItem
    PyObject_CallObject PyTuple_SetItem PyType_IsSubtype Py_DecRef Py_IncRef
"""
_NEW_FROM_DESCR = 94  # its place in NumPy's C API, which is fixed
_METH_FASTCALL = 0x80


def python_api(name: str, returns: Any, *params: Any) -> Any:
    """A function of CPython, with a prototype that no other library can change."""
    return ctypes.PYFUNCTYPE(returns, *params)((name, ctypes.pythonapi))


def _immortal(size: int) -> int:
    """Zeroed memory that outlives the interpreter, as the threads that read it do."""
    return python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(size, 1)


def _method(function: int) -> int:
    """A PyMethodDef, followed by its name."""
    method = _immortal(40)
    ctypes.memmove(method + 32, b"plan", 4)
    (ctypes.c_int64 * 3).from_address(method)[:] = [method + 32, function, _METH_FASTCALL]
    return method


_new_function = python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


class _Runtime:
    def __init__(self) -> None:
        words = Team.SEATS + MAX_THREADS * Seat.SIZE
        self.team_address = _immortal(8 * words + 128) + 127 & -128
        self.team = (ctypes.c_int64 * words).from_address(self.team_address)
        host_words = Host.TYPES + HOST_TYPES * HostType.SIZE
        self.host = (ctypes.c_int64 * host_words).from_address(_immortal(8 * host_words))
        self._grow = self.grow
        self.team[Team.STARTED], self.team[Team.LIMIT], self.team[Team.GROW] = 1, _default_limit(), id(self._grow)
        self._library: Library | None = None
        system.after_fork(self._forget_threads)

    def _load(self) -> None:
        llvm = binding.load()
        header = object.__basicsize__
        capsule = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        numpy_api = capsule(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
        symbols = {name: system.address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS.split()}
        symbols["PyArray_NewFromDescr"] = ctypes.c_int64.from_address(numpy_api + 8 * _NEW_FROM_DESCR).value
        symbols["tilestep_yield"], symbols["tilestep_host"] = system.yield_function(), ctypes.addressof(self.host)
        objects = {
            "None": None,
            "int": int,
            "function": FunctionType,
            "ndarray": np.ndarray,
            "uint8": np.dtype(np.uint8),
        }
        for name, address in (symbols | {f"tilestep_{name}": id(value) for name, value in objects.items()}).items():
            llvm.add_symbol(name, address)
        key = cache.key(f"runtime {header} {host()!r}", (*cache.COMPILER, "runtime/native"))
        if not (entry := cache.read(key)):
            from tilestep.runtime.native.module import runtime_text

            cache.write(key, entry := cache.Entry(machine.object_code(runtime_text(host(), header // 8), host())))
        library = Library([entry.contents])
        python_api("Py_IncRef", None, ctypes.py_object)(library)  # the team's threads outlive the interpreter
        self._serve = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(library.address("tilestep_serve"))
        self._bundle = library.address("tilestep_bundle")
        self._entry = _method(library.address("tilestep_entry"))
        self._first_that_fits = _method(library.address("tilestep_first_that_fits"))
        self._on_tensors = _method(library.address("tilestep_on_tensors"))
        self._library = library

    def entry(self, table: np.ndarray[Any, Any]) -> Callable[..., Any]:
        """The entry point as a built-in function, with `table` as its `self`."""
        if table[Table.HOSTED]:
            return self.first_that_fits([table], [], hosted=True)
        self._load_once()
        return _new_function(self._entry, table, None)

    def first_that_fits(self, tables: list[Any], recipes: list[Any], hosted: bool) -> Callable[..., Any]:
        if hosted and not self.host[Host.TENSOR_CLASS]:
            raise ValueError("a hosted plan needs its framework; import tilestep.torch first")
        self._load_once()
        return _new_function(self._on_tensors if hosted else self._first_that_fits, (tables, recipes), None)

    def bundle(self) -> int:
        """The address of the kernel that runs several launches side by side."""
        self._load_once()
        return self._bundle

    def _load_once(self) -> None:
        if not self._library:
            with binding.LOCK:
                if not self._library:
                    self._load()

    def grow(self, count: int) -> None:
        new_lock = python_api("PyThread_allocate_lock", ctypes.c_int64)
        acquire = python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_int64, ctypes.c_int)
        with binding.LOCK:
            for thread in range(self.team[Team.STARTED], count):
                seat, doorbell = Team.SEATS + thread * Seat.SIZE, new_lock()
                acquire(doorbell, 1)
                self.team[seat + Seat.STATE], self.team[seat + Seat.DOORBELL] = 0, doorbell
                _thread.start_new_thread(self._serve, (self.team_address, thread))
                self.team[Team.STARTED] = thread + 1

    def _forget_threads(self) -> None:
        # OpenMP's threads are gone as well, and it would wait for them for ever.
        self.team[Team.BUSY], self.team[Team.STARTED], self.team[Team.OMP_PARALLEL] = 0, 1, 0


def _checked(count: Any, name: str) -> int:
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"{name} is {count}; expected 1 to {MAX_THREADS}")
    return int(count)


def _default_limit() -> int:
    if not (setting := os.environ.get("TILESTEP_NUM_THREADS", "").strip()):
        return min(system.available_cores(), MAX_THREADS)
    if not setting.isdecimal():
        raise ValueError(f"TILESTEP_NUM_THREADS is {setting!r}; expected a whole number")
    return _checked(int(setting), "TILESTEP_NUM_THREADS")


RUNTIME = _Runtime()


def get_num_threads() -> int:
    """The most threads that a call uses, the caller's included."""
    return RUNTIME.team[Team.LIMIT]


def set_num_threads(count: int) -> None:
    """The default is the number of cores that the affinity mask and the container's quota allow."""
    if _checked(count, "the thread count") != get_num_threads():
        RUNTIME.team[Team.LIMIT] = int(count)
        forget_plans()


def describe_host(words: Mapping[Host, int], types: Mapping[int, tuple[np.dtype[Any], object]]) -> None:
    """`types` has NumPy's and the framework's own for each of its numbers. The caller keeps all the objects alive."""
    for field, word in words.items():
        RUNTIME.host[field] = word
    for number, (ours, theirs) in types.items():
        at = Host.TYPES + number * HostType.SIZE
        RUNTIME.host[at : at + HostType.SIZE] = [id(ours), id(theirs), ours.itemsize]


def borrow_openmp(library: ctypes.CDLL) -> None:
    """Lets hosted plans run on a framework's OpenMP threads, which would otherwise spin on the cores that ours need."""
    RUNTIME.team[Team.OMP_THREAD] = system.address(library.omp_get_thread_num)
    RUNTIME.team[Team.OMP_THREADS] = system.address(library.omp_get_num_threads)
    RUNTIME.team[Team.OMP_TEAM_SIZE] = system.address(library.omp_get_max_threads)
    RUNTIME.team[Team.OMP_PARALLEL] = system.address(library.GOMP_parallel)
