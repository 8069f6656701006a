"""Serves a call from what served others of its kind, without going back to Python.

`first_that_fits((tables, recipes), *arrays)` is like the entry point, but tries each table in turn. Then it tries each
recipe, which makes a table for the sizes of the arrays if its guards hold. One that fits joins the tables.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from tilestep.backends.cpu.emit import Code, Local, Module, Reg
from tilestep.ir.symbols import OPERATIONS
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import RECENT_TABLES, Arithmetic, Recipe, Root
from tilestep.runtime.native.objects import ArrayFields, symbol

_EXACT = 2.0**53  # the slots are doubles, which hold every integer below this


def define_first_that_fits(module: Module, fields: ArrayFields) -> None:
    _define_table_from(module, fields)
    code = module.function("tilestep_first_that_fits", "i64", ["ptr", "ptr", "i64"], traits="noinline")
    both, args, given = code.params
    tables, recipes = (code.call("PyTuple_GetItem", "i64", both, i) for i in range(2))
    none = symbol(code, "tilestep_None")

    def run(table: Reg, is_new: bool) -> None:
        """Takes over a reference. Another thread may change the lists while a table runs, but not if it is refused."""
        result = code.call("tilestep_entry", "i64", Fields(table).pointer, args, given)
        if is_new:
            with code.when(result.differs(none) & result.differs(0)):
                failed = code.call("PyList_Insert", "i32", tables, 0, table)
                with code.when(
                    (failed | code.call("PyList_SetSlice", "i32", tables, RECENT_TABLES, 1 << 30, 0)).differs(0)
                ):
                    code.call("PyErr_Clear", "void")
        code.call("Py_DecRef", "void", table)
        with code.when(result.differs(none)):
            code.give(result)
        code.call("Py_DecRef", "void", none)

    with code.loop(0, code.call("PyList_Size", "i64", tables)) as i:
        table = code.call("PyList_GetItem", "i64", tables, i)
        code.call("Py_IncRef", "void", table)
        run(table, is_new=False)
    with code.loop(0, code.call("PyList_Size", "i64", recipes)) as i:
        table = code.call("table_from", "i64", code.call("PyList_GetItem", "i64", recipes, i), args, given)
        with code.when(table.differs(0)):
            run(table, is_new=True)
    code.call("Py_IncRef", "void", none)
    code.give(none)


def _define_table_from(module: Module, fields: ArrayFields) -> None:
    """A new table, which keeps its recipe alive; or 0."""
    code = module.function("table_from", "i64", ["i64", "ptr", "i64"], "internal", "noinline")
    holder, args, given = Fields(code.params[0]), Fields(code.params[1]), code.params[2]
    recipe, refused = holder.follow(fields.data), code.label()
    slots = Fields.on_stack(recipe[Recipe.SLOTS])
    cursor = Local(code, int(Recipe.SIZE))

    def following(words: int) -> Fields:
        cursor.set((at := cursor.get()) + int(words))
        return recipe.at(at)

    def slot(number: Reg) -> Reg:
        return code.load(slots.at(number).pointer, "double")

    with code.loop(0, recipe[Recipe.ROOTS]) as i:
        root = following(Root.SIZE)
        code.jump_if(root[Root.ARRAY] >= given, refused)
        array = args.follow(root[Root.ARRAY])
        code.jump_if(array[fields.type].differs(symbol(code, "tilestep_ndarray")), refused)
        code.jump_if(root[Root.AXIS] >= array.small(fields.rank), refused)
        numbers = array.follow(code.select(root[Root.IS_STRIDE].differs(0), fields.strides, fields.shape))
        number = code.cast("sitofp", code.binary("sdiv", numbers[root[Root.AXIS]], root[Root.UNIT]), "double")
        code.jump_if(~_is_exact(number), refused)
        slots[i] = number
    with code.loop(recipe[Recipe.ROOTS], recipe[Recipe.GIVEN]) as i:
        slots[i] = following(1)[0]
    with code.loop(recipe[Recipe.GIVEN], recipe[Recipe.SLOTS]) as i:
        step = following(Arithmetic.SIZE)
        value = _applied(code, step[Arithmetic.OPERATION], slot(step[Arithmetic.A]), slot(step[Arithmetic.B]))
        slots[i], expected = value, step[Arithmetic.EXPECTED]
        code.jump_if(~_is_exact(value), refused)
        code.jump_if((expected >= 0) & code.cast("fptosi", value, "i64").differs(expected), refused)

    dtype, zero = holder[fields.dtype], code.constant(0, "i32")
    code.call("Py_IncRef", "void", dtype)
    layout = dtype, zero.like(1), recipe.at(Recipe.WORDS).pointer, 0, 0, zero, 0
    table = code.call("PyArray_NewFromDescr", "i64", symbol(code, "tilestep_ndarray"), *layout)
    with code.when(table.equals(0), rare=True):
        code.call("PyErr_Clear", "void")
        code.give(0)
    code.call("Py_IncRef", "void", holder.word)
    Fields(table)[fields.base] = holder.word
    words, linked = Fields(table).follow(fields.data), recipe.follow(Recipe.TABLE)
    with code.loop(0, recipe[Recipe.WORDS]) as i:
        words[i] = linked[i]
    with code.loop(0, recipe[Recipe.GAPS]):
        gap = following(2)
        words[gap[0]] += code.cast("fptosi", slot(gap[1]), "i64")
    code.give(table)
    code.place(refused)
    code.give(0)


def _is_exact(number: Reg) -> Reg:
    return number.code.intrinsic("fabs", number) < _EXACT


def _applied(code: Code, operation: Reg, a: Reg, b: Reg) -> Reg:
    def floor(x: Reg) -> Reg:
        whole = code.cast("sitofp", code.cast("fptosi", code.select(_is_exact(x), x, _EXACT), "i64"), "double")
        return code.select(whole > x, whole - 1.0, whole)

    def bit_length() -> Reg:
        size = code.cast("fptosi", code.intrinsic("fabs", a), "i64")
        return code.cast("sitofp", 64 - code.call("llvm.ctlz.i64", "i64", size, code.constant(False, "i1")), "double")

    special: dict[str, Callable[[], Reg]] = {
        "truediv": lambda: code.binary("fdiv", a, b),
        "floordiv": lambda: floor(code.binary("fdiv", a, b)),
        "mod": lambda: code.select(b.equals(0), _EXACT, a - floor(code.binary("fdiv", a, b)) * b),
        "eq": lambda: a.equals(b),
        "ne": lambda: a.differs(b),
        "min": lambda: code.select(a < b, a, b),
        "max": lambda: code.select(a < b, b, a),
        "floor": lambda: floor(a),
        "bit_length": bit_length,
    }
    result = Local(code, a)
    for number, name in enumerate(OPERATIONS):
        with code.when(operation.equals(number)):
            result.set(
                code.cast("uitofp", special[name]() if name in special else getattr(operator, name)(a, b), "double")
            )
    return result.get()
