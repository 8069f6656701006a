"""A plan that is replayed for new sizes, or read from the cache, is the one that building it afresh would give."""

import gc
import math
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilestep as ts
from tilestep.ir import symbols
from tilestep.ir.symbols import Record
from tilestep.runtime import planner as planning
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout


def test_a_record_holds_only_while_its_guards_do():
    record = Record([10, 3])
    a, b = record.roots
    result = max(a, 2 * b) // b - a % 4
    assert record.replay([21, 5])[result.slot] == 3
    assert record.replay([9, 5]) is None
    assert list(range(b)) == [0, 1, 2] and f"{a:3} {(a,)}" == " 10 (10,)"
    assert record.replay([21, 5]) is None
    assert record.replay([21, 3])[result.slot] == 6
    with pytest.raises(TypeError, match="unhashable"):
        hash(a)


def test_sums_are_simplified():
    record = Record([10, 3])
    a, b = record.roots
    assert ((a + 3 - b) * 4 + 4 * b - 12) // 4 == a and a + 1 > a and symbols.minimum(a - 1, a) - a == -1
    assert (2 * a + 7) % 2 == 1 and (a * b + a - a * b).slot == a.slot
    assert record.conditions().steps == []


bounds = st.none() | st.integers(-9, 9)


@given(st.integers(0, 7), st.integers(0, 7), bounds, bounds, st.sampled_from([None, 1, 2, 3, -1, -2]))
def test_a_view_is_numpys_at_any_size_that_its_record_admits(first, later, start, stop, step):
    record, key = Record([first]), slice(start, stop, step)
    view = ts.Program().input("x", record.roots, np.uint8).view(key)
    for size in (first, later):
        if slots := record.replay([size]):
            offset, count = (n if type(n) is int else slots[n.slot] for n in (view.offset, *view.shape))
            assert [offset + i * view.strides[0] for i in range(count)] == list(range(size))[key]
    assert record.replay([first])


@ts.kernel
def scaled(x, gain, out):
    ts.check(gain[0] >= 0, "the gain is negative", ValueError)
    for i in ts.range(x.shape[1]):
        out[ts.worker(), i] = x[ts.worker(), i] * gain[0]


def twice_scaled(inputs):
    program = ts.Program.taking(inputs)
    x, gain = program.inputs
    between, y = program.temporary(x.shape, x.dtype), program.output("y", x.shape, x.dtype)
    for source, target in ((x, between), (between, y)):
        program.launch(scaled, x.shape[0], source, gain, target, seconds=x.size * 1e-7, label="a scaling")
    return program


class Counted:
    def __init__(self, **options):
        self.built, self.gain = [], np.array([3.0])
        self.planner = Planner(lambda inputs: self.built.append(inputs["x"]) or twice_scaled(inputs), **options)

    def check(self, x):
        plan = self.planner.plan({"x": Layout.of(x), "gain": Layout.of(self.gain)}, kind="kind")
        np.testing.assert_array_equal(plan(x, self.gain)[0], 9 * x)
        return plan

    def symbols(self):
        return [[type(size) is not int for size in layout.shape] for layout in self.built]


def matrix(*shape):
    return np.arange(float(np.prod(shape))).reshape(shape)


def test_sizes_become_symbols_as_they_change():
    counted = Counted()
    for shape in [(2, 3), (5, 3), (70, 3), (2, 3), (4, 9), (300, 200), (1, 1)]:
        plan = counted.check(matrix(*shape))
        np.testing.assert_array_equal(ts.Plan(plan.program).table[-20:], plan.table[-20:])
        assert str(plan) == str(ts.Plan(plan.program))
    assert counted.symbols() == [[False, False], [True, False], [True, True]]
    for x in [matrix(0, 3), matrix(4, 0), matrix(6, 5).T, matrix(7, 9).T, matrix(9, 9)[::-2, 1:], matrix(8, 3).T]:
        counted.check(x)


def test_an_owner_says_which_sizes_may_and_must_be_symbols():
    counted = Counted(varying=lambda inputs: {}, symbolic=lambda inputs: {"x": 1})
    for shape in [(2, 3), (2, 50), (4, 5), (4, 6)]:
        counted.check(matrix(*shape))
    assert counted.symbols() == [[False, True], [False, True]]


def test_alternating_and_new_shapes_stay_native(threads):
    threads(2)
    counted, arrays = Counted(), [matrix(n, 2) for n in range(1, 40)]
    assert counted.planner.recent["kind"](arrays[0], counted.gain) is None
    for x in [*arrays[:2], matrix(3, 5).T, matrix(4, 6).T]:
        counted.check(x)
    entry = counted.planner.recent["kind"]
    for x in [*arrays, *arrays, matrix(9, 7).T]:
        np.testing.assert_array_equal(entry(x, counted.gain)[0], 9 * x)
    for x in [matrix(0, 2), matrix(3, 3), matrix(5), arrays[3].astype(np.float32), arrays[3].tolist(), None]:
        assert entry(x, counted.gain) is None
    error = entry(arrays[5], -counted.gain)
    assert (type(error), str(error)) == (ValueError, "the gain is negative")
    assert error.__notes__ == ["This happened in a scaling."]
    threads(1)
    assert entry(arrays[5], counted.gain) is None


FORMS = [f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "//", "%", "<", "==")] + [
    "minimum({}, {})",
    "maximum({}, {})",
]
formulas = st.recursive(
    st.sampled_from(["a", "b", "3", "-7", "1000003", "floor(a * 0.37)", "floor(b / 3)", "a.bit_length()"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)


@ts.kernel
def store(number, out):
    out[0] = number


@given(formulas, st.lists(st.tuples(st.integers(0, 50), st.integers(0, 1 << 40)), min_size=4, max_size=4))
def test_native_replays_compute_what_python_does(formula, shapes):
    def value(a, b):
        return eval(formula, vars(math) | vars(symbols), {"a": a, "b": b}) + 0

    def build(inputs):
        program = ts.Program.taking(inputs)
        program.launch(store, 1, value(*inputs["x"].shape), program.output("y", [1], ts.int64))
        return program

    planner = Planner(build, symbolic=lambda inputs: {"x": (0, 1)})
    for shape in shapes:
        x = np.broadcast_to(np.uint8(0), shape)
        try:
            expected = value(*shape)
        except ZeroDivisionError:
            expected = None
        result = planner.recent[0](x)
        assert result is None or expected is None or result[0].item() == expected
        if expected is not None and abs(expected) < 1 << 63:
            assert planner.plan({"x": Layout.of(x)}, kind=0)(x)[0].item() == expected


def test_a_view_of_a_constant_and_a_fraction_follow_the_size():
    def build(inputs):
        program, (size,) = ts.Program.taking(inputs), inputs["x"].shape
        tail, y = program.constant(matrix(1, 50)).view(slice(None), slice(-size, None)), program.output
        program.launch(scaled, 1, tail, program.constant([2.0]), y("tail", [1, size], ts.float64))
        if size > 9:
            program.launch(store, 1, symbols.minimum(size, 10.5), y("fraction", [1], ts.float64))
        return program

    planner = Planner(build, varying=lambda inputs: {"x": -1})
    for x in map(matrix, [2, 3, 4, 5, 10, 11, 12]):
        for results in planner.recent[0](x), planner.plan({"x": Layout.of(x)}, kind=0)(x):
            if results is not None or x.size in (4, 5):
                assert results[0].tolist() == (2 * matrix(1, 50)[:, -x.size :]).tolist()
                assert x.size < 10 or results[1].item() == min(x.size, 10.5)


def test_a_static_kernel_has_plain_sizes_on_every_launch():
    @ts.kernel(static=True)
    def last(x, out):
        out[0] = x[list(range(x.shape[0]))[-1]]

    for size in (3, 4, 5):
        last(matrix(size), out := np.zeros(1))
        assert out.item() == size - 1


def test_a_planner_keeps_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(planning, "_PLAN_BYTES", 50_000)
    monkeypatch.setattr(planning, "_TEMPLATE_BYTES", 50_000)
    counted = Counted(varying=lambda inputs: {})
    templates = [weakref.ref(counted.check(matrix(n, 2)).table.template) for n in range(1, 200)]
    assert sum(template() is not None for template in templates) < 70


def test_constants_that_are_made_for_one_size_count_towards_the_bound():
    masks = []

    def build(inputs):
        program = twice_scaled(inputs)
        masks.append(weakref.ref(mask := np.zeros((int(inputs["x"].shape[0]), 1 << 18))))
        program.launch(scaled, 1, program.constant(mask).view(slice(1), slice(2)), program.inputs[1], *program.outputs)
        return program

    planner = Planner(build)
    for size in range(1, 60):
        planner.plan({"x": Layout.dense(ts.float64, (size, 2)), "gain": Layout.dense(ts.float64, (1,))})
    gc.collect()
    assert sum(mask() is not None for mask in masks) == 16


THREADS = """
import gc, numpy.random  # a child cannot finish an import that another thread began
from tilestep.runtime import planner as planning
planning._TEMPLATE_BYTES = planning._FEWEST_TEMPLATES = 1

def build(inputs, factor):
    @ts.kernel
    def times(x, out):
        for i in ts.range(x.shape[0]):
            out[i] = x[i] * factor
    program = ts.Program.taking(inputs)
    program.launch(times, 1, *program.inputs, program.output("y", inputs["x"].shape, ts.float64))
    return program

planner, wrong = ts.Planner(build), []

def call(seed, count):
    rng = np.random.default_rng(seed)
    for factor in rng.integers(3, size=count).tolist():
        x = np.ones(rng.integers(1, 40_000))
        y, = planner.recent[factor](x) or planner.plan({"x": ts.Layout.of(x)}, factor, kind=factor)(x)
        wrong.extend([factor] * int(y.sum() != factor * x.size))
    return True

sys.setswitchinterval(1e-5)
done = []
callers = [threading.Thread(target=lambda seed=seed: done.append(call(seed, 400))) for seed in range(4)]
for caller in callers:
    caller.start()
for turn in range(12):
    planner.clear()
    ts.set_num_threads(1 + turn % 2)
    gc.collect(1)
    if turn % 4 == 1 and hasattr(os, "fork"):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not call(9, 20) or len(wrong))
        wrong += [turn] * bool(os.waitpid(child, 0)[1])
    time.sleep(0.01)
for caller in callers:
    caller.join()
print(len(done), wrong)
"""


def test_threads_and_children_share_a_planner_whose_code_comes_and_goes(python):
    assert python(THREADS) == "4 []"


STORED = """
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout

@ts.kernel
def look_up(index, large, small, out):
    ts.check(index[ts.worker()] >= 0, "an index is negative", IndexError)
    out[ts.worker()] = large[index[ts.worker()]] + small[1]

def build(inputs):
    print("built", end=" ")
    program = ts.Program.taking(inputs)
    large, small = program.constant(np.arange(9000.0)), program.constant(np.arange(6.0)[::-2])
    index, = program.inputs
    program.launch(look_up, index.shape, index, large, small, program.output("y", index.shape, ts.float64))
    return program

planner = Planner(build, key="a model")
for index in map(np.array, ([1], [8999, 2], [0, 1, 2], [-1], [9000])):
    try:
        print(planner.plan({"index": Layout.of(index)})(index)[0].sum(), end=" ")
    except (IndexError, ts.KernelError) as error:
        print(str(error).split("script.py")[-1].partition(";")[0].partition(" ")[2], end=" ")
"""


def test_a_second_process_builds_nothing_unless_the_cache_lost_a_part(python, tmp_path):
    def run():
        return python(STORED, TILESTEP_CACHE=str(tmp_path / "cache"))

    results = "4.0 {}9007.0 12.0 index is negative load of `large` is out of bounds"
    assert run() == "built " + results.format("built ")
    assert run() == results.format("")
    (constants,) = [path for path in (tmp_path / "cache").iterdir() if path.stat().st_size > 72_000]
    constants.write_bytes(constants.read_bytes()[:-1] + b"?")
    assert run() == "built " + results.format("")


def test_a_step_of_zero_is_refused():
    with pytest.raises(ValueError, match="step cannot be zero"):
        ts.Program().input("x", [4], np.uint8).view(slice(0, 4, 0))


def test_a_replayed_plan_keeps_its_schedule_and_not_its_stack(threads):
    threads(2)
    names = [f"weight_{kind}_l{layer}" for kind in ("ih", "hh") for layer in range(3)]
    stack = ts.GRU.from_weights(dict.fromkeys(names, np.zeros((192, 64), np.float32)))
    _, plan = (stack.plan(np.zeros((steps, 1, 64), np.float32)) for steps in (200, 201))
    gone = weakref.ref(stack)
    del stack
    gc.collect()
    assert gone() is None
    threads(1)
    assert "pipeline" in str(plan)


def test_a_session_that_is_left_to_onnx_runtime_need_not_load_llvm(python):
    script = "import tilestep.onnx\nts.runtime.cache.key('a model')\nprint('llvmlite.binding' in sys.modules)"
    assert python(script) == "False"
