"""The function that Python calls to run a plan, with CPython's fast calling convention.

`entry(table, *inputs[, *outputs[, workspace]])` checks each array against the plan's table, allocates the outputs
that are missing or None, and runs the launches without the GIL. It returns the outputs as a tuple; None if an array
does not fit, before anything has run; or, if a kernel failed, the exception that says why.

A hosted plan's new outputs are the framework's tensors. A Python function in the place of one allocates it, and one
that is given comes back as None.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilestep.backends.cpu.emit import Local, Module, Reg
from tilestep.backends.cpu.interface import INTERRUPTED
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import ALIGNMENT, FIRST_ARRAY_BASE, WORKSPACE_BASE, Array, Table, Team
from tilestep.runtime.native.objects import C_CONTIGUOUS, WRITEABLE, ArrayFields, new_reference, symbol
from tilestep.runtime.native.team import Job, reclaim_lines
from tilestep.runtime.native.tensors import new_tensor

_LARGEST_SPARE = 64 << 20


class Entry:
    def __init__(self, module: Module, fields: ArrayFields) -> None:
        code = self.code = module.function("tilestep_entry", "i64", ["ptr", "ptr", "i64"], traits="noinline")
        self.fields = fields
        self.table = table = Fields(code.params[0]).follow(self.fields.data)
        self.args, self.given = Fields(code.params[1]), code.params[2]
        self.team = table.follow(Table.TEAM)
        self.inputs = table[Table.INPUTS]
        self.arrays = self.inputs + table[Table.OUTPUTS]
        self.bases, self.lows, self.highs = (Fields.on_stack(self.arrays + FIRST_ARRAY_BASE) for _ in range(3))
        self.misfit = code.label()
        self.job = job = Fields(code.allocate(f"[{Job.SIZE} x i64]"))
        job[Job.TEAM], job[Job.HOSTED], words = self.team.word, table[Table.HOSTED], table[Table.MOST_WORDS]
        job[Job.ARGUMENTS], job[Job.MOST_WORDS] = Fields.on_stack(words).word, words
        with code.when(table[Table.THREADS] > 1):
            reclaim_lines(self.team, job, table[Table.THREADS])

        code.jump_if((self.given < self.inputs) | (self.given > self.arrays + 1), self.misfit)
        self.check_arrays()
        self.start_threads()
        outputs = self.make_outputs()
        with self.workspace(outputs):
            outcome = self.run()
        with code.when(outcome.equals(0)):
            code.give(outputs)
        code.call("Py_DecRef", "void", outputs)
        with code.when(code.resize(outcome, "i32").equals(INTERRUPTED)):
            code.give(0)
        code.give(self.call_python(table[Table.EXPLAIN], outcome))
        code.place(self.misfit)
        code.give(new_reference(symbol(self.code, "tilestep_None")))

    def call_python(self, function: Reg, number: Reg) -> Reg:
        code = self.code
        argument = code.call("PyLong_FromLongLong", "i64", number)
        with code.when(argument.equals(0)):
            code.give(0)
        result = code.call("PyObject_CallOneArg", "i64", function, argument)
        code.call("Py_DecRef", "void", argument)
        return result

    def is_given(self, i: Reg) -> Reg:
        found = Local(self.code, self.code.constant(False, "i1"))
        with self.code.when(i < self.given):
            is_left_to_us = self.args[i].equals(symbol(self.code, "tilestep_None")) | self.allocator(i).differs(0)
            found.set((i < self.inputs) | ~is_left_to_us)
        return found.get()

    def allocator(self, i: Reg) -> Reg:
        """The function in the place of an array, or 0."""
        code, found = self.code, Local(self.code, 0)
        with code.when((i < self.given) & self.table[Table.HOSTED].differs(0)):
            is_function = self.args.follow(i)[self.fields.type].equals(symbol(code, "tilestep_function"))
            found.set(code.select(is_function, self.args[i], 0))
        return found.get()

    @contextmanager
    def each_array(self) -> Iterator[tuple[Reg, Fields]]:
        cursor = Local(self.code, int(Table.SIZE))
        with self.code.loop(0, self.arrays) as i:
            spec = self.table.at(cursor.get())
            cursor.set(cursor.get() + spec[Array.RANK] * 2 + int(Array.SIZE))
            yield i, spec

    def check_arrays(self) -> None:
        code, writes = self.code, Local(self.code, 0)
        with self.each_array() as (i, spec):
            self.lows[i] = self.highs[i] = 0
            with code.when(self.is_given(i)):
                array, done = Fields(self.args[i]), code.label()
                with code.when(array[self.fields.type].differs(symbol(self.code, "tilestep_ndarray")), rare=True):
                    code.jump_if(self.table[Table.HOSTED].equals(0), self.misfit)
                    code.jump_if(array[self.fields.type].differs(symbol(self.code, "tilestep_int")), self.misfit)
                    self.bases[i + FIRST_ARRAY_BASE] = code.call("PyLong_AsVoidPtr", "i64", array.word)
                    code.jump(done)
                self.check_layout(array, spec)
                first = self.bases[i + FIRST_ARRAY_BASE] = array[self.fields.data]
                self.lows[i], self.highs[i] = first + spec[Array.LOW], first + spec[Array.HIGH]
                writes.set(writes.get() | spec[Array.WRITTEN])
                code.place(done)
        self.lows[self.arrays] = self.highs[self.arrays] = 0
        with code.when(self.is_given(self.arrays)):
            self.check_workspace(Fields(self.args[self.arrays]))
            self.refuse_overlap(self.arrays)
        overlap_matters = writes.get().differs(0) & self.table[Table.ALIASED].equals(0)
        with code.when(overlap_matters), self.each_array() as (i, spec), code.when(spec[Array.WRITTEN].differs(0)):
            self.refuse_overlap(i)

    def check_layout(self, array: Fields, spec: Fields) -> None:
        code, rank = self.code, spec[Array.RANK]
        code.jump_if(
            array[self.fields.dtype].differs(spec[Array.DTYPE]) | array.small(self.fields.rank).differs(rank),
            self.misfit,
        )
        code.jump_if(
            spec[Array.WRITTEN].differs(0) & (array.small(self.fields.flags) & WRITEABLE).equals(0), self.misfit
        )
        has_elements = spec[Array.HIGH] > spec[Array.LOW]
        with code.loop(0, rank) as axis:
            size, stride = spec[axis + int(Array.SIZE)], spec[rank + axis + int(Array.SIZE)]
            wrong_stride = array.follow(self.fields.strides)[axis].differs(stride) & (size > 1) & has_elements
            code.jump_if(array.follow(self.fields.shape)[axis].differs(size) | wrong_stride, self.misfit)

    def check_workspace(self, array: Fields) -> None:
        """Enough bytes, in one dense row."""
        code, wanted = self.code, WRITEABLE | C_CONTIGUOUS
        code.jump_if(array[self.fields.type].differs(symbol(self.code, "tilestep_ndarray")), self.misfit)
        code.jump_if(array[self.fields.dtype].differs(symbol(self.code, "tilestep_uint8")), self.misfit)
        code.jump_if(
            array.small(self.fields.rank).differs(1) | (array.small(self.fields.flags) & wanted).differs(wanted),
            self.misfit,
        )
        code.jump_if(array.follow(self.fields.shape)[0] < self.table[Table.WORKSPACE_BYTES], self.misfit)
        self.lows[self.arrays] = array[self.fields.data]
        self.highs[self.arrays] = array[self.fields.data] + self.table[Table.WORKSPACE_BYTES]

    def refuse_overlap(self, i: Reg) -> None:
        code = self.code
        with code.loop(0, self.arrays) as other:
            shared = code.minimum(self.highs[i], self.highs[other]) > code.maximum(self.lows[i], self.lows[other])
            code.jump_if(shared & other.differs(i), self.misfit)

    def start_threads(self) -> None:
        code, needed = self.code, self.table[Table.THREADS]
        with code.when(needed > self.team[Team.STARTED], rare=True):
            result = self.call_python(self.team[Team.GROW], needed)
            with code.when(result.equals(0)):
                code.give(0)
            code.call("Py_DecRef", "void", result)

    def make_outputs(self) -> Reg:
        code, is_hosted = self.code, self.table[Table.HOSTED].differs(0)
        outputs, failed, done = code.call("PyTuple_New", "i64", self.table[Table.OUTPUTS]), code.label(), code.label()
        code.jump_if(outputs.equals(0), failed, rare=True)
        with self.each_array() as (i, spec), code.when(i >= self.inputs):
            for given in code.either(self.is_given(i)):
                if given:
                    array = new_reference(code.select(is_hosted, symbol(code, "tilestep_None"), self.args[i]))
                    code.call("PyTuple_SetItem", "i32", outputs, i - self.inputs, array)
                    continue
                for hosted in code.either(is_hosted):
                    made = new_tensor(spec, self.allocator(i), failed) if hosted else self.new_array(spec, failed)
                    array, self.bases[i + FIRST_ARRAY_BASE] = made
                    code.call("PyTuple_SetItem", "i32", outputs, i - self.inputs, array)
        code.jump(done)
        code.place(failed)
        code.call("Py_DecRef", "void", outputs)
        code.give(0)
        code.place(done)
        return outputs

    def new_array(self, spec: Fields, failed: str) -> tuple[Reg, Reg]:
        """With its address."""
        code = self.code
        dtype, rank = new_reference(spec[Array.DTYPE]), code.resize(spec[Array.RANK], "i32")
        layout = (dtype, rank, spec.at(Array.SIZE).pointer, 0, 0, code.constant(0, "i32"), 0)
        array = code.call("PyArray_NewFromDescr", "i64", symbol(code, "tilestep_ndarray"), *layout)
        with code.when(array.equals(0), rare=True):
            code.call("PyErr_NoMemory", "i64")
            code.jump(failed)
        return array, Fields(array)[self.fields.data]

    @contextmanager
    def workspace(self, outputs: Reg) -> Iterator[None]:
        """The caller's, or a block that starts with its size. One block is kept, as fresh pages are slow to touch."""
        code, size = self.code, self.table[Table.WORKSPACE_BYTES]
        block, start = Local(code, 0), Local(code, self.lows[self.arrays])
        with code.when(start.get().equals(0) & (size > 0)):
            enough = code.label()
            block.set(self.team.update("xchg", Team.SPARE, 0))
            with code.when(block.get().differs(0)):
                code.jump_if(Fields(block.get())[0] >= size, enough)
                code.call("PyMem_RawFree", "void", block.get())
            block.set(code.call("PyMem_RawMalloc", "i64", size + 8))
            with code.when(block.get().equals(0), rare=True):
                code.call("Py_DecRef", "void", outputs)
                code.give(code.call("PyErr_NoMemory", "i64"))
            Fields(block.get())[0] = size
            code.place(enough)
            start.set(block.get() + 8)
        self.bases[0], self.bases[WORKSPACE_BASE] = 0, start.get() + (ALIGNMENT - 1) & -ALIGNMENT
        yield
        with code.when(block.get().differs(0)):
            with code.when(Fields(block.get())[0] <= _LARGEST_SPARE):
                block.set(self.team.update("xchg", Team.SPARE, block.get()))
            with code.when(block.get().differs(0)):
                code.call("PyMem_RawFree", "void", block.get())

    def run(self) -> Reg:
        code, table, job = self.code, self.table, self.job
        job[Job.STATUS] = job[Job.NEXT_SIGNAL_CHECK] = 0
        python_thread = job[Job.PYTHON_THREAD] = code.call("PyEval_SaveThread", "i64")
        outcome = code.call("steps", "i64", job.pointer, table.pointer, self.bases.pointer)
        code.call("PyEval_RestoreThread", "void", python_thread)
        return outcome
