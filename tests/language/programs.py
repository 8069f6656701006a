"""Random kernels, written as source text, on which the two back ends must agree to the bit.

A tile is generated from its wanted shape and type downward, and tensors are declared as loads and stores need them.
Floats are small integers wherever the order of a sum could show. `python -m language.programs FIRST LAST`, run in
`tests`, checks a range of seeds.
"""

import linecache
import math
import random
import sys
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from language.guarded import guarded_bytes, guarded_copy

import tilestep as ts
from tilestep.ir import types as t
from tilestep.ir.table import PACKINGS

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 128, 130, 200, 257]
MOST_ELEMENTS = 30_000


class Named(NamedTuple):
    name: str
    shape: tuple
    dtype: np.dtype
    small: bool = False  # holds only small integers


def spelled(dtype):
    return "ts.bool_" if dtype == t.bool_ else f"ts.{dtype.name}"


class Generator:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choice, self.between = self.random.choice, self.random.randint
        self.sizes = [*self.random.sample(SIZES[:8], 2), *self.random.sample(SIZES, 2)]
        self.dtypes = [t.float32, *self.random.sample(t.DTYPES, 2)]
        self.ragged = self.choice([0, 0.2, 0.6])
        self.lines, self.indent, self.count = [], 1, 0
        self.tiles, self.variables, self.mutable, self.indices = [], [], [], []
        self.memory, self.views, self.run_time = [], {}, [0]
        if seed % 4 == 0:
            self.dtypes[1:] = [self.choice([t.float32, t.float64, t.int32, t.int64])]
            self.sizes += self.random.sample(SIZES, 3)
            self.product()
        for _ in range(self.between(seed % 4 > 0, 3)):
            self.statement(2)
        self.source = "\n".join([f"def generated(p, {', '.join(self.views)}):", *self.lines])

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    def let(self, text, shape, dtype, small=False):
        self.tiles.append(Named(self.fresh("v"), tuple(shape), dtype, small))
        self.line(f"{self.tiles[-1].name} = {text}")
        return self.tiles[-1]

    def hidden(self, number):
        """`number`, as a value that the compiler cannot see."""
        if number not in self.run_time:
            self.run_time.append(number)
        return f"p[{self.run_time.index(number)}]"

    def maybe_hidden(self, number):
        return self.hidden(number) if self.chance(0.6) else str(number)

    def size(self, beside=()):
        fitting = [n for n in self.sizes if n * math.prod(beside) <= MOST_ELEMENTS]
        return self.choice(fitting or [1])

    def shape(self):
        shape = ()
        for _ in range(self.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 5])):
            shape = (self.size(shape), *shape)
        return shape

    # Memory

    def tensor(self, shape, dtype, mutable):
        name, order, steps = self.fresh("t"), list(range(len(shape))), [1] * len(shape)
        if shape and self.chance(0.25):
            self.random.shuffle(order)
            steps[self.between(0, len(shape) - 1)] = self.choice([-1, 2, -2])
        stored = [shape[axis] * abs(steps[axis]) for axis in order]
        self.memory.append(
            (self.numbers.integers(-4 * (dtype.kind in "ifV"), 5, stored).astype(dtype), self.chance(0.7))
        )
        key = (*(slice(None, None, step) for step in steps), ...)
        self.views[name] = len(self.memory) - 1, lambda base: base.transpose(np.argsort(order))[key]
        tensor = Named(name, tuple(shape), dtype, not mutable)
        if mutable:
            self.mutable.append(tensor)
            if shape and self.chance(0.15):
                (base, view), alias, axis = self.views[name], self.fresh("t"), self.between(0, len(shape) - 1)
                self.views[alias] = base, (lambda memory: np.flip(view(memory), axis)) if self.chance(0.7) else view
                self.mutable.append(tensor._replace(name=alias))
        return tensor

    def span(self, size, room):
        start = self.choice([0, self.between(0, max(0, room - size))])
        if self.chance(self.ragged):
            valid = min(room - start, self.choice([size, size - 1, size - 1, self.between(0, size), size + 1]))
            if self.chance(0.5):
                return f"ts.span({self.maybe_hidden(start)}, {size}, {self.maybe_hidden(valid)})"
        if self.indices and self.chance(0.3):
            return f"ts.span({self.choice(self.indices)} % 2, {size})"
        if self.chance(self.ragged):
            return f"ts.span({self.maybe_hidden(start)}, {size})"
        if room == size and self.chance(0.5):
            return ":"
        return f"ts.span({self.maybe_hidden(start)}, {size}, {min(size, room - start)})"

    def place(self, shape, dtype, mutable, depth=0):
        """A tensor, and an index into it that selects a tile of `shape`."""
        known = [m for m in self.mutable if m.dtype == dtype and len(m.shape) == len(shape)]
        known = [m for m in known if all(room >= n - 1 for room, n in zip(m.shape, shape, strict=True))]
        if known and self.chance(0.6):
            tensor = self.choice(known)
            return tensor, ", ".join(map(self.span, shape, tensor.shape)) or "()"
        rooms = [max(1, n + self.choice([0, 0, 0, 1, 3, -self.chance(self.ragged)])) for n in shape]
        items = list(map(self.span, shape, rooms))
        if shape and depth and self.chance(0.25):
            first = self.between(0, len(shape) - 1)
            last = self.between(first + 1, len(shape))
            picks = [self.between(1, 9) for _ in range(self.choice([1, 1, 2]))]
            index = [self.tile(shape[first:last], self.choice(t.INTEGERS), depth - 1).name for _ in picks]
            rooms[first:last], items[first:last] = picks, [f"{i} % {n}" for i, n in zip(index, picks, strict=True)]
        elif len(shape) < 5 and self.chance(0.2):
            axis = self.between(0, len(shape))
            rooms.insert(axis, 2)
            items.insert(axis, self.choice(["0", "-1", self.hidden(1)]))
        return self.tensor(rooms, dtype, mutable), ", ".join(items) or "()"

    # Tiles

    def tile(self, shape, dtype, depth):
        shape = tuple(shape)
        known = [x for x in self.tiles + self.variables if x.shape == shape]
        if known and self.chance(0.3):
            x = self.choice(known)
            return x if x.dtype == dtype else self.converted(x, dtype)
        makers = [self.load]
        if depth > 0:
            makers += [self.arithmetic] * 4 + [self.convert, self.select, self.reduce, self.reshape, self.slice]
            makers += [self.broadcast, self.transpose, self.fill, self.cumsum, self.count_up] * bool(shape)
            makers += [self.take] * bool(shape) + [self.packed_dot] * 2 * (
                len(shape) == 2 and dtype in (t.int32, t.float32)
            )
            makers += [self.dot] * 4 * (len(shape) == 2 and dtype.itemsize >= 4)
        return self.choice(makers)(shape, dtype, depth - 1)

    def summable(self, shape, dtype, depth):
        x = self.tile(shape, dtype, depth)
        if x.small or not t.is_float(dtype):
            return x
        return self.let(f"ts.clip(ts.rint({x.name}), -4, 4)", shape, dtype, True)

    def operand(self, shape, dtype, depth):
        """One that broadcasts to `shape`."""
        if self.chance(0.3):
            shape = [1 if self.chance(0.5) else n for n in shape[self.between(0, len(shape)) :]]
        return self.tile(shape, dtype, depth).name

    def converted(self, x, dtype):
        small = x.small and (x.dtype.kind != "i" or dtype.kind != "u")
        return self.let(f"{x.name}.astype({spelled(dtype)})", x.shape, dtype, small)

    def load(self, shape, dtype, depth):
        tensor, index = self.place(shape, dtype, self.chance(0.3), max(depth, 0))
        return self.let(f"{tensor.name}[{index}]", shape, dtype, tensor.small)

    def arithmetic(self, shape, dtype, depth):
        forms = ["ts.minimum({}, {})", "ts.maximum({}, {})"]
        if not t.is_float(dtype):
            forms += ["{} & {}", "{} | {}", "{} ^ {}", "~{}"]
        if dtype != t.bool_:
            forms += ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "-{}", "abs({})", "{} * 3"]
        if dtype.kind in "iu":
            forms += ["{} // {}", "{} % {}", "{} << {}", "{} >> {}"]
        if t.is_float(dtype):
            forms += ["{} / abs({})", "ts.sqrt({})", "ts.floor({})", "ts.fma({}, 2, {})"]
        elif dtype == t.bool_ and self.chance(0.6):
            forms, dtype = ["{} < {}", "{} <= {}", "{} == {}", "{} != {}"], self.choice(self.dtypes)
            return self.let(self.formula(self.choice(forms), shape, dtype, depth), shape, t.bool_)
        return self.let(self.formula(self.choice(forms), shape, dtype, depth), shape, dtype)

    def formula(self, form, shape, dtype, depth):
        operands = [self.tile(shape, dtype, depth).name]
        operands += [self.operand(shape, dtype, depth) for _ in range(form.count("{}") - 1)]
        self.random.shuffle(operands)
        return form.format(*operands)

    def convert(self, shape, dtype, depth):
        x = self.tile(shape, self.choice(self.dtypes), depth)
        if x.dtype.kind in "iu" and dtype.kind in "iu" and x.dtype.itemsize == dtype.itemsize:
            return self.let(f"{x.name}.view({spelled(dtype)})", shape, dtype)
        return self.converted(x, dtype)

    def select(self, shape, dtype, depth):
        condition = self.operand(shape, t.bool_, depth)
        return self.let(self.formula(f"ts.where({condition}, {{}}, {{}})", shape, dtype, depth), shape, dtype)

    def count_up(self, shape, dtype, depth):
        axis = self.between(0, len(shape) - 1)
        ramp = f"ts.arange({shape[axis]}, {spelled(dtype)})[:{', None' * (len(shape) - 1 - axis)}]"
        return self.let(f"ts.broadcast_to({ramp}, {shape})", shape, dtype)

    def broadcast(self, shape, dtype, depth):
        x = self.tile([1 if self.chance(0.5) else n for n in shape[self.between(0, 1) :]], dtype, depth)
        return self.let(f"ts.broadcast_to({x.name}, {shape})", shape, dtype, x.small)

    def fill(self, shape, dtype, depth):
        return self.let(f"{self.tile(shape, dtype, depth).name}.filled({self.operand(shape, dtype, 0)})", shape, dtype)

    def transpose(self, shape, dtype, depth):
        axes = self.random.sample(range(len(shape)), len(shape))
        x = self.tile([shape[axes.index(axis)] for axis in range(len(shape))], dtype, depth)
        return self.let(f"{x.name}.transpose(*{axes})", shape, dtype, x.small)

    def reshape(self, shape, dtype, depth):
        size, source = math.prod(shape), list(shape)
        if self.chance(0.4) and len(shape) < 5:
            source.insert(self.between(0, len(shape)), 1)
        else:
            first = self.choice([n for n in range(1, min(size, 300) + 1) if size % n == 0])
            source = self.choice([[size], [first, size // first], [size // first, first]])
        x = self.tile(source, dtype, depth)
        return self.let(f"reshaped({x.name}, {shape})", shape, dtype, x.small)

    def slice(self, shape, dtype, depth):
        source, items = [], []
        for n in shape:
            roomy = math.prod(source) * math.prod(shape[len(source) :]) < MOST_ELEMENTS
            before, after = (self.choice([0, 0, 1, 3, n]) * roomy for _ in range(2))
            source.append(before + n + after)
            items.append(f"{before}:{before + n}")
        if len(shape) < 5 and math.prod(source) < MOST_ELEMENTS and (not shape or self.chance(0.3)):
            axis = self.between(0, len(shape))
            source.insert(axis, 3)
            items.insert(axis, str(self.between(-3, 2)))
        x = self.tile(source, dtype, depth)
        filled = ".filled(True)" * (len(source) > len(shape))
        return self.let(f"{x.name}{filled}[{', '.join(items)}]", shape, dtype, x.small)

    def reduce(self, shape, dtype, depth):
        if len(shape) == 5:
            return self.load(shape, dtype, depth)
        axis, method = self.between(0, len(shape)), self.choice(["sum", "sum", "min", "max"])
        source = (*shape[:axis], self.size(shape), *shape[axis:])
        x = (self.summable if method == "sum" else self.tile)(source, dtype, depth)
        return self.let(f"{x.name}.{method}({axis}).astype({spelled(dtype)})", shape, dtype)

    def cumsum(self, shape, dtype, depth):
        x, wide = self.summable(shape, dtype, depth), "None" if dtype == t.bool_ else spelled(dtype)
        scan = f"{x.name}.cumsum({self.between(0, len(shape) - 1)}, {wide})"
        return self.let(f"{scan}.astype({spelled(dtype)})", shape, dtype)

    def dot(self, shape, dtype, depth):
        inner, operands = self.size([max(shape)]), []
        for rows, columns in ((shape[0], inner), (inner, shape[1])):
            stored = self.choice([dtype, dtype, *t.HALVES]) if dtype == t.float32 else dtype
            turned, below = self.chance(0.35), self.choice([0, depth])
            x = self.summable((columns, rows) if turned else (rows, columns), stored, below)
            operands.append(x.name + ".T" * turned)
        return self.let(" @ ".join(operands), shape, dtype)

    def packed_dot(self, shape, dtype, depth):
        inner, operands = self.size([max(shape)]), []
        left, right = self.choice([pair for pair in PACKINGS if t.is_float(pair[0]) == t.is_float(dtype)])
        for rows, columns in ((shape[0], inner), (inner, shape[1])):
            turned = self.chance(0.3)
            x = self.summable((columns, rows) if turned else (rows, columns), dtype, 0).name
            if t.is_float(dtype):
                x = f"({x}.view(ts.int32) | (({x} + 1).view(ts.int32) >> 16 & 0xFFFF))"
            elif self.chance(0.7):
                x = f"({x} * 0x2F5B83C7)"
            operands.append(x + ".T" * turned)
        return self.let(f"ts.dot_packed({', '.join(operands)}, {spelled(left)}, {spelled(right)})", shape, dtype)

    def take(self, shape, dtype, depth):
        x, index = self.tile([1 << self.between(0, 8)], dtype, depth), self.tile(shape, self.choice(t.INTEGERS), depth)
        return self.let(f"ts.take({x.name}, {index.name})", shape, dtype, x.small)

    # Statements

    @contextmanager
    def inside(self, header):
        self.line(header)
        scoped = self.tiles, self.variables, self.indices
        lengths, declared = [len(names) for names in scoped], len(self.mutable)
        self.indent += 1
        yield
        self.indent -= 1
        for names, length in zip(scoped, lengths, strict=True):
            del names[length:]
        self.mutable[declared:] = [m for m in self.mutable[declared:] if m.name in self.views]

    def statement(self, nesting):
        kinds = [self.store] * 3 + [self.assign] * 3 * bool(self.variables) + [self.scratch, self.update]
        self.choice(kinds + [self.loop, self.loop, self.branch] * bool(nesting))(nesting - 1)

    def wanted(self):
        if self.tiles and self.chance(0.5):
            return self.choice(self.tiles)[1:3]
        return self.shape(), self.choice(self.dtypes)

    def store(self, nesting, x=None):
        x = x or self.tile(*self.wanted(), self.between(1, 4))
        tensor, index = self.place(x.shape, x.dtype, True, 1)
        if self.chance(0.1) and x.dtype != t.bool_ and x.dtype not in t.HALVES:
            self.line(f"{tensor.name}.add_at(key[{index}], {x.name})")
        else:
            self.line(f"{tensor.name}[{index}] = {x.name}")

    def product(self):
        """With an epilogue that is short enough to fuse."""
        shape, dtype = (self.size(), self.size([128])), self.choice(self.dtypes)
        packs = dtype in (t.int32, t.float32) and self.chance(0.3)
        x = (self.packed_dot if packs else self.dot)(shape, dtype, 0)
        for _ in range(self.between(0, 2)):
            x = self.let(f"{x.name} {self.choice('+-*')} {self.operand(shape, dtype, 0)}", shape, dtype)
        self.store(0, x)

    def update(self, nesting):
        """A load whose memory is written before its last use."""
        shape, dtype = self.wanted()
        tensor, index = self.place(shape, dtype, True)
        old = self.let(f"{tensor.name}[{index}]", shape, dtype)
        self.line(f"{tensor.name}[{index}] = ts.maximum({old.name}, {self.tile(shape, dtype, 2).name})")
        if self.chance(0.5):
            self.store(nesting, old)

    def scratch(self, nesting):
        (shape, dtype), name = self.wanted(), self.fresh("s")
        self.line(f"{name} = ts.scratch({shape}, {spelled(dtype)})")
        self.line(f"{name}[...] = {self.tile(shape, dtype, 1).name}.filled(False)")
        self.mutable.append(Named(name, shape, dtype))
        self.store(nesting, self.let(f"{name}[...]", shape, dtype))

    def assign(self, nesting):
        variable = self.choice(self.variables)
        if self.chance(0.3):
            self.let(f"{variable.name}.get()", variable.shape, variable.dtype)
        new = self.tile(variable.shape, variable.dtype, self.between(0, 3)).name
        accumulates = variable.dtype != t.bool_ and self.chance(0.4)
        self.line(f"{variable.name} += {new}" if accumulates else f"{variable.name}.set({new})")

    @contextmanager
    def state(self):
        made = []
        for _ in range(self.between(0, 2)):
            first = self.tile(*self.wanted(), self.between(0, 1))
            made.append(first._replace(name=self.fresh("h"), small=False))
            self.line(f"{made[-1].name} = ts.var({first.name})")
        self.variables += made
        yield
        for variable in made:
            self.store(0, variable)

    def body(self, nesting):
        for _ in range(self.between(1, 3)):
            self.statement(nesting)

    def loop(self, nesting):
        index, passes = self.fresh("i"), self.maybe_hidden(self.choice([0, 1, 2, 3, 3]))
        bounds = self.choice([passes, f"{passes}, 0, -1", f"1, 3 * {passes}, 3"])
        with self.state(), self.inside(f"for {index} in ts.range({bounds}):"):
            self.indices.append(index)
            self.body(nesting)

    def branch(self, nesting):
        condition = self.choice([*self.indices, self.maybe_hidden(self.between(0, 1))])
        with self.state():
            for header in [f"with ts.when({condition} % 2 == 1):", "with ts.otherwise():"][: self.between(1, 2)]:
                with self.inside(header):
                    self.body(nesting)


def reshaped(x, shape):
    try:
        return x.reshape(shape)
    except ts.KernelError:
        return x.filled(True).reshape(shape)


def assert_same(found, expected, message=""):
    """Equal, with NaN equal to NaN."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), message
    wide = t.arithmetic_type(found.dtype)
    np.testing.assert_array_equal(found.astype(wide), expected.astype(wide), message)


def kernel_of(program, seed):
    file, names = f"generated kernel {seed}", {"ts": ts, "reshaped": reshaped, "key": np.s_}
    linecache.cache[file] = len(program.source), None, program.source.splitlines(True), file
    exec(compile(program.source, file, "exec"), names)
    return ts.kernel(checked=seed % 3 > 0)(names["generated"])


def check(seed):
    """Runs one program on both back ends, and gives the rows of the op table that it used."""
    program = Generator(seed)
    kernel = kernel_of(program, seed)

    def arguments():
        memory = [guarded_copy(*entry) for entry in program.memory]
        return memory, [np.array(program.run_time), *(view(memory[base]) for base, view in program.views.values())]

    (expected, reference), (found, args) = arguments(), arguments()
    with ts.interpreted():
        kernel(*reference)
    launches = kernel.program(1, *args)
    if len(program.views) > len(program.memory):
        kernel(*args)
    else:
        plan = ts.Plan(launches)
        workspace = guarded_bytes(plan.workspace_bytes)
        workspace[...] = 0xFF
        plan(*args, workspace=workspace)
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other, f"seed {seed}:\n{program.source}")
    return {op.name for op in launches.launches[0].function.body.walk()}


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        print(number, flush=True)
        check(number)
