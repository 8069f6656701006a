"""Runs hosted plans on a framework's tensors, which its C functions describe.

`on_tensors((tables, recipes), *arguments)` is `first_that_fits`, with each tensor seen as an array. If one reaches
past the end of its storage, it gives that one's position.
"""

from __future__ import annotations

from tilestep.backends.cpu.emit import Code, Local, Module, Reg
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import HOST_TYPES, Array, Host, HostType
from tilestep.runtime.native.objects import WRITEABLE, ArrayFields, new_reference, symbol


def _host(code: Code) -> Fields:
    return Fields(symbol(code, "tilestep_host"))


def _host_type(code: Code, number: Reg) -> Fields:
    return _host(code).at(number * int(HostType.SIZE) + int(Host.TYPES))


def define_on_tensors(module: Module, fields: ArrayFields) -> None:
    code = module.function("tilestep_on_tensors", "i64", ["ptr", "ptr", "i64"])
    args, given = Fields(code.params[1]), code.params[2]
    arrays = Fields.on_stack(given)
    with code.loop(0, given) as i:
        arrays[i] = args[i]
        is_tensor = code.call("PyType_IsSubtype", "i32", args.follow(i)[fields.type], _host(code)[Host.TENSOR_CLASS])
        with code.when(is_tensor.differs(0)):
            refused, done = code.label(), code.label()
            arrays[i] = _as_array(args.follow(i), fields, refused).word
            code.jump(done)
            code.place(refused)
            code.give(code.call("PyLong_FromLongLong", "i64", i))
            code.place(done)
    code.give(code.call("tilestep_first_that_fits", "i64", code.params[0], arrays.pointer, given))


def _as_array(tensor: Fields, fields: ArrayFields, refused: str) -> Fields:
    """The fields of an array, on the stack."""
    code, host = tensor.code, _host(tensor.code)
    handle, answer = tensor.at(host[Host.HANDLE]).pointer, code.allocate("i64")

    def ask(function: Host, element: str = "i64") -> Reg:
        code.jump_if(host.call(function, "i32", handle, answer).differs(0), refused, rare=True)
        return code.resize(code.load(answer, element), "i64")

    code.jump_if((number := ask(Host.TYPE, "i32")) >= HOST_TYPES, refused, rare=True)
    kind, rank, shape, strides = _host_type(code, number), ask(Host.RANK), ask(Host.SHAPE), ask(Host.STRIDES)
    array, in_bytes = Fields.on_stack(code.constant(fields.flags + 1)), Fields.on_stack(rank)
    end, is_empty = Local(code, ask(Host.OFFSET) + 1), Local(code, code.constant(False, "i1"))
    with code.loop(0, rank) as axis:
        size, stride = Fields(shape)[axis], Fields(strides)[axis]
        in_bytes[axis] = stride * kind[HostType.ITEMSIZE]
        end.set(end.get() + (size - 1) * stride)
        is_empty.set(is_empty.get() | size.equals(0))
    array[fields.data] = 0
    with code.when(~is_empty.get()):
        code.jump_if(end.get() * kind[HostType.ITEMSIZE] > ask(Host.STORAGE_BYTES), refused, rare=True)
        array[fields.data] = ask(Host.DATA)
    array[fields.type], array[fields.dtype] = symbol(code, "tilestep_ndarray"), kind[HostType.OURS]
    array[fields.rank], array[fields.shape], array[fields.strides] = rank, shape, in_bytes.word
    array[fields.flags] = WRITEABLE
    return array


def new_tensor(spec: Fields, allocator: Reg, failed: str) -> tuple[Reg, Reg]:
    """The result of `allocator(shape, strides, dtype)` for an array of a table, and its address.

    If `allocator` is 0, the host's is called.
    """
    code, host, number = spec.code, _host(spec.code), Local(spec.code, 0)
    with code.forever() as found:
        code.jump_if(_host_type(code, number.get())[HostType.OURS].equals(spec[Array.DTYPE]), found)
        number.set(number.get() + 1)
    kind, rank = _host_type(code, number.get()), spec[Array.RANK]
    shape, strides = (_checked(code.call("PyTuple_New", "i64", rank), failed) for _ in range(2))
    with code.loop(0, rank) as axis:
        size, stride = spec[axis + int(Array.SIZE)], spec[rank + axis + int(Array.SIZE)] // kind[HostType.ITEMSIZE]
        for numbers, value in ((shape, size), (strides, stride)):
            item = _checked(code.call("PyLong_FromLongLong", "i64", value), failed)
            code.call("PyTuple_SetItem", "i32", numbers, axis, item)
    arguments = _checked(code.call("PyTuple_New", "i64", 3), failed)
    for position, item in enumerate([shape, strides, new_reference(kind[HostType.THEIRS])]):
        code.call("PyTuple_SetItem", "i32", arguments, position, item)
    allocator = code.select(allocator.equals(0), host[Host.ALLOCATE], allocator)
    tensor = code.call("PyObject_CallObject", "i64", allocator, arguments)
    code.call("Py_DecRef", "void", arguments)
    address = Local(code, 0)
    host.call(Host.DATA, "i32", Fields(_checked(tensor, failed)).at(host[Host.HANDLE]).pointer, address.address)
    return tensor, address.get()


def _checked(result: Reg, failed: str) -> Reg:
    result.code.jump_if(result.equals(0), failed, rare=True)
    return result
