"""A good guest: threads, fork, the GIL, Ctrl-C and the floating-point mode."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilestep as ts
from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.emit import Module
from tilestep.backends.cpu.target import host
from tilestep.runtime.compiled import Library
from tilestep.runtime.native.team import nanoseconds
from tilestep.runtime.system import available_cores

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")


@ts.kernel
def rotate(x, steps, *, axis=None):
    """Each step, every worker takes its neighbour's number."""
    me, gang = ts.worker(0), ts.worker(1)
    for _ in ts.range(steps):
        taken = x[gang, (me + 1) % ts.workers(0)]
        ts.barrier(axis)
        x[gang, me] = taken
        ts.barrier(axis)


def rotates(grid, steps, axis=None):
    first = np.arange(grid[0] * grid[1]).reshape(grid[::-1])
    x = first.copy()
    rotate[grid](x, steps, axis=axis)
    return (x == np.roll(first, -steps, 1)).all()


@pytest.mark.parametrize(("grid", "axis"), [((1, 1), None), ((2, 1), None), ((3, 2), None), ((2, 5), 0), ((3, 3), 0)])
def test_barriers_order_memory(backend, grid, axis):
    assert rotates(grid, 23, axis)


def test_more_workers_at_a_barrier_than_cores(threads):
    threads(1)
    assert rotates((2 * available_cores() + 5, 1), 11)
    with pytest.raises(ValueError, match="limit is 1024"):
        rotates((1025, 1), 1)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_worker_runs_once(threads, count):
    @ts.kernel
    def visit(visits, total):
        visits[ts.worker(0), ts.worker(1), ts.worker(2)] += 1
        total.add_at(0, 1)

    threads(count)
    for grid in ((1, 1, 1), (7, 3, 2), (0, 2, 2), (101, 67, 5)):
        visits, total = np.zeros(grid, np.int32), np.zeros(1, np.float32)
        visit[grid](visits, total)
        assert (visits == 1).all()
        assert total[0] == visits.size


def test_a_failure_frees_the_workers_at_a_barrier():
    @ts.kernel
    def one_fails(x):
        for _ in ts.range(1 << 60):
            ts.check(ts.worker() != x[0], "failed")
            ts.barrier()

    for culprit in range(3):
        with pytest.raises(ts.KernelError, match="failed"):
            one_fails[3](np.array([culprit]))
    assert rotates((3, 1), 4)


def test_many_threads_compile_and_call_at_once(threads):
    @ts.kernel
    def scale(x, out, factor, *, size):
        row = x[ts.worker(), ts.span(0, size)]
        out[ts.worker(), ts.span(0, size)] = (row * factor).cumsum()

    def calls(seed):
        x = np.random.default_rng(seed).integers(0, 9, (40, 700 + seed % 2))
        for factor in [1, 1, 2] * 5:
            out = np.empty_like(x)
            scale[40](x, out, factor + seed, size=x.shape[1])
            assert (out == (x * (factor + seed)).cumsum(1)).all()
            assert rotates((2, 1), 3)

    threads(2)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(calls, range(6)))


def test_the_gil_is_released():
    @ts.kernel
    def wait_for(flags, seen):
        flags[0] = 1
        for _ in ts.range(1 << 34):
            ts.barrier()  # so that the load is repeated
            ts.check(seen[0] == 0, "answered", InterruptedError)

    flags, seen = np.zeros((2, 1), int)

    def answer():
        while not flags[0]:
            pass
        seen[0] = 1

    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    with pytest.raises(InterruptedError):
        wait_for(flags, seen)
    thread.join()


@posix
def test_ctrl_c_ends_any_long_call(python):
    script = """
@ts.kernel
def endless(x, started, passes, *, meets):
    started.add_at(0, 1)
    for _ in ts.range(passes):
        x[ts.worker() % 2] += 1
        if meets:
            ts.barrier()

def interrupt(started):
    while not started[0]:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
for grid, passes, meets in [(1, 1 << 62, False), (2, 1 << 62, False), (2, 1 << 62, True), (1 << 60, 1, False)]:
    started = np.zeros(1, int)
    threading.Thread(target=interrupt, args=[started]).start()
    try:
        endless[grid](np.zeros(2), started, passes, meets=meets)
    except KeyboardInterrupt:
        print(works())
"""
    assert python(script).split() == ["True"] * 4


@posix
def test_fork_while_another_thread_is_in_a_call(python):
    script = """
def keep_calling():
    while works():
        pass

assert works()
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(5):
    if not (child := os.fork()):
        x = np.zeros(2)
        ts.kernel(lambda x: ts.barrier() or x.add_at(0, 1))[2](x)
        os._exit(not (works() and x[0] == 2))
    print(os.waitpid(child, 0)[1])
"""
    assert python(script).split() == ["0"] * 5


@linux
def test_idle_workers_sleep(python):
    script = """
assert works()
(worker,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
for _ in range(3000):
    time.sleep(0.01)
    if "(sleeping)" in open(f"/proc/self/task/{worker}/status").read():
        print("asleep", works())
        break
"""
    assert python(script) == "asleep True"


@pytest.mark.parametrize("fails", [False, True])
def test_flushing_subnormals_is_private_to_the_kernel(threads, fails):
    def halve(x, fails):
        for _ in ts.range(x.shape[0] // x.shape[0]):
            x[ts.worker()] *= 0.5
        ts.check(~fails, "failed", ZeroDivisionError)

    threads(2)
    tiny = np.finfo(np.float32).tiny
    flushed, kept = np.full((2, 500), tiny)
    try:
        ts.kernel(flush_subnormals=True)(halve)[500](flushed, fails)
    except ZeroDivisionError:
        assert fails
    else:
        assert not flushed.any()
    ts.kernel(halve)[500](kept, False)
    assert (kept.view(np.int32) == 1 << 22).all()
    assert (tiny / 2).view(np.int32) == 1 << 22


@linux
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/host/path", {"cpu.max": "50000 100000"}, 1),
        ("0::/../outside", {"cpu.max": "9900000 100000"}, 16),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_cores_follow_the_mask_and_the_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == cores


def test_the_thread_count_is_checked(threads):
    for count in (0, -1, 5000):
        with pytest.raises(ValueError, match="expected 1 to 1024"):
            threads(count)
    threads(3)
    assert ts.get_num_threads() == 3


@pytest.mark.parametrize("rate", [24_000_000, 1_000_000_000, 1_050_000_000])
def test_arms_counter_gives_nanoseconds_at_any_rate(rate):
    code = (module := Module()).function("convert", "i64", ["i64", "i64"])
    code.give(nanoseconds(*code.params))
    with binding.LOCK:
        library = Library([machine.object_code(str(module), host())])
    convert = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.address("convert"))
    year = 365 * 86_400
    assert convert(year * rate + rate // 1000, rate) - convert(year * rate, rate) == pytest.approx(1e6, abs=100)
