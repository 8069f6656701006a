"""The thread team: who runs a launch, how they meet at barriers, and how they wait."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from tilestep.backends.cpu.emit import Code, Int, Local, Module, Reg
from tilestep.backends.cpu.interface import INTERRUPTED, Context
from tilestep.backends.cpu.target import Target
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import LINE, Seat, Step, Team

# In nanoseconds.
_SPIN = 3_000  # before a waiting thread offers its core to others
_IDLE_SPIN = 30_000  # the same between launches, when the next call is often that close
_STAY_AWAKE = 400_000
WORTH_WAKING = 150_000
_DESCHEDULED = 2_500  # an offer of the core that takes this long was accepted
_LONG_WAIT = 1_000_000
_STALL_TOLERATED = 20_000
_LONGEST_ALONE = 500_000_000
_BETWEEN_SIGNAL_CHECKS = 50_000_000
_ALONE_PER_STALL = 12  # so that a busy machine costs about a twelfth of the time
_LEAST_PATIENCE = 2_000_000

_START_AGAIN_ALONE = -2
_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)


class Job(IntEnum):
    """One call from Python, and its launch in progress."""

    TEAM = 0
    LAUNCH = 1
    ARGUMENTS = 2
    ARENAS = 3
    HOSTED = 4
    FIRST_AXIS = 5  # of the grid, after any shrinking
    GANG = 6
    THREADS = 7
    STATUS = 8
    LAST_START = 9  # of the borrowed threads
    LAST_END = 10
    PYTHON_THREAD = LINE  # these are the caller's alone
    NEXT_SIGNAL_CHECK = LINE + 1
    STALLED = LINE + 2
    PATIENCE = LINE + 3  # for stalls, after which an elastic launch starts again on one thread
    MOST_WORDS = LINE + 4
    SIZE = 2 * LINE


# The team's own words in a worker's context.
_JOB, _THREAD, _ARRIVALS, _FIRST_OF_GANG, _CONTEXT_SIZE = range(Context.SIZE, Context.SIZE + 5)


def _seat(team: Fields, thread: Int) -> Fields:
    return team.at(thread * int(Seat.SIZE) + int(Team.SEATS))


def reclaim_lines(team: Fields, job: Fields, threads: Reg) -> None:
    """Starts to take back, all at once, what a launch writes and the other cores have held since the last."""
    job.prefetch(LINE, to_write=True)
    job.follow(Job.ARGUMENTS).prefetch(job[Job.MOST_WORDS], to_write=True)
    with team.code.loop(0, threads) as thread:
        _seat(team, thread).at(Seat.PROGRESS).prefetch(1, to_write=True)


def nanoseconds(ticks: Reg, rate: Reg) -> Reg:
    """In floating point, as a tick may be less than a nanosecond."""
    code = ticks.code
    seconds = code.binary("fdiv", *(code.cast("uitofp", number, "double") for number in (ticks, rate)))
    return code.cast("fptoui", seconds * 1e9, "i64")


class TeamCode:
    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target = module, target
        for define in (self._poll, self._wait, self._barrier, self._work, self._hosted_work, self._serve, self._launch):
            define()

    def _function(self, name: str, returns: str, *params: str) -> Code:
        return self.module.function(name, returns, params, "" if name == "tilestep_serve" else "internal", "noinline")

    def now(self, code: Code) -> Reg:
        """Nanoseconds, roughly: it only steers waiting."""
        if self.target.isa.name == "x86_64":
            return code.call("llvm.readcyclecounter", "i64") // 3
        ticks, rate = (
            code.value(f'call i64 asm sideeffect "mrs $0, {r}", "=r"()', "i64") for r in ("cntvct_el0", "cntfrq_el0")
        )
        return nanoseconds(ticks, rate)

    def _pause(self, code: Code) -> None:
        if self.target.isa.name == "x86_64":
            code.call("llvm.x86.sse2.pause", "void")
        else:
            code.call("llvm.aarch64.isb", "void", code.constant(15, "i32"))

    def _poll(self) -> None:
        """Whether the launch has been abandoned. The caller's thread also runs Python's signal handlers here."""
        code = self._function("poll", "i32", "ptr")
        context = Fields(code.params[0])
        job = context.follow(_JOB)
        with code.when(context[_THREAD].equals(0)):
            now, due = self.now(code), job[Job.NEXT_SIGNAL_CHECK]
            with code.when((now > due) & job.acquire(Job.STATUS).equals(0)):
                job[Job.NEXT_SIGNAL_CHECK] = now + _BETWEEN_SIGNAL_CHECKS
                with code.when(due.differs(0)):
                    code.call("PyEval_RestoreThread", "void", job[Job.PYTHON_THREAD])
                    with code.when(code.call("PyErr_CheckSignals", "i32").differs(0)):
                        job.release(Job.STATUS, INTERRUPTED)
                    code.call("PyEval_SaveThread", "i64")
        code.give(code.cast("zext", job.acquire(Job.STATUS).differs(0), "i32"))

    def _wait(self) -> None:
        """One round of a wait that began at the given time. Gives what `poll` does."""
        code = self._function("wait", "i32", "ptr", "i64")
        context, began = Fields(code.params[0]), code.params[1]
        before = self.now(code)
        with code.when(before - began < _SPIN):
            code.give(0)
        code.call("tilestep_yield", "i32")
        with code.when(context[_THREAD].equals(0)):
            job, lost = context.follow(_JOB), self.now(code) - before
            job[Job.STALLED] += code.select((lost > _DESCHEDULED) | (before - began > _LONG_WAIT), lost, 0)
            with code.when(job[Job.STALLED] > job[Job.PATIENCE]):
                job.replace(Job.STATUS, 0, _START_AGAIN_ALONE)
        code.give(code.call("poll", "i32", context.pointer))

    def _wait_until(self, code: Code, context: Fields, ready: Callable[[], Reg], abandon: bool) -> None:
        with code.when(~ready()):
            began = self.now(code)
            with code.forever() as done:
                with code.loop(0, 8):
                    self._pause(code)
                    code.jump_if(ready(), done)
                ended = code.call("wait", "i32", context.pointer, began)
                if abandon:
                    with code.when(ended.differs(0)):
                        code.give(1)

    def _barrier(self) -> None:
        """Each thread counts its arrivals on a line of its own, so a barrier costs one transfer between cores."""
        code = self._function("barrier", "i32", "ptr")
        context = Fields(code.params[0])
        job, thread = context.follow(_JOB), context[_THREAD]
        gang, team = job[Job.GANG], job.follow(Job.TEAM)
        with code.when(gang > 1):
            arrivals = context[_ARRIVALS] = context[_ARRIVALS] + 1
            _seat(team, thread).release(Seat.PROGRESS, arrivals)
            first = context[_FIRST_OF_GANG]
            with code.loop(first, first + gang) as other, code.when(other.differs(thread)):
                self._wait_until(code, context, lambda: _seat(team, other).acquire(Seat.PROGRESS) >= arrivals, True)
        code.give(0)

    def context(self, code: Code, job: Fields, thread: Int) -> Fields:
        context = Fields(code.allocate(f"[{_CONTEXT_SIZE} x i64]"))
        context[_JOB], context[_THREAD] = job.word, thread
        context[Context.BARRIER], context[Context.POLL] = code.address_of("barrier"), code.address_of("poll")
        return context

    def _work(self) -> None:
        """One thread's share. Gangs take turns in a fixed order.

        Independent workers are dealt out in ranges, so that a repeated launch finds its data in the same core's cache.
        A thread that has finished its own range helps with the others.
        """
        code = self._function("work", "void", "ptr", "i64")
        job, thread = Fields(code.params[0]), code.params[1]
        launch, context = job.follow(Job.LAUNCH), self.context(code, job, thread)
        gang, threads = job[Job.GANG], job[Job.THREADS]
        grid = [job[Job.FIRST_AXIS], launch[Step.GRID + 1], launch[Step.GRID + 2]]
        for axis, size in enumerate(grid):
            context[Context.WORKERS + axis] = size
        context[Context.ARENA] = job[Job.ARENAS] + thread * launch[Step.ARENA_BYTES]
        context[_ARRIVALS], context[_FIRST_OF_GANG] = 0, thread - thread % gang
        total, team = grid[0] * grid[1] * grid[2], job.follow(Job.TEAM)
        claims, batch = gang.equals(1) & (threads > 1), code.maximum(total // (threads * 16), 1)
        worker, end, helped = (
            Local(code, code.select(claims, 0, thread)),
            Local(code, code.select(claims, 0, total)),
            Local(code, 0),
        )
        with code.forever() as done:
            with code.forever() as found:
                code.jump_if(worker.get() < end.get(), found)
                code.jump_if(~claims | helped.get().equals(threads), done)
                owner = (thread + helped.get()) % threads
                first, last = (total // threads * n + code.minimum(n, total % threads) for n in (owner, owner + 1))
                worker.set(first + _seat(team, owner).update("add", Seat.PROGRESS, batch))
                end.set(code.minimum(worker.get() + batch, last))
                helped.set(helped.get() + code.cast("zext", end.get().equals(last), "i64"))
            number = worker.get()
            context[Context.WORKER] = number % grid[0]
            context[Context.WORKER + 1] = number // grid[0] % grid[1]
            context[Context.WORKER + 2] = number // grid[0] // grid[1]
            status = launch.call(Step.KERNEL, "i32", job.follow(Job.ARGUMENTS).pointer, context.pointer)
            with code.when(status.differs(0)):
                job.replace(Job.STATUS, 0, code.resize(status, "i64"))
                code.jump(done)
            worker.set(number + code.select(claims, 1, threads))
            with code.when(total > threads):
                code.jump_if(code.call("poll", "i32", context.pointer).differs(0), done)
        with code.when(gang > 1):  # a worker that skipped a barrier must not leave the others waiting
            _seat(team, thread).release(Seat.PROGRESS, 1 << 62)
        code.give()

    def _hosted_work(self) -> None:
        """The body of an OpenMP parallel region, which may have more threads than the launch needs, or too few."""
        code = self._function("hosted_work", "void", "ptr")
        job = Fields(code.params[0])
        team = job.follow(Job.TEAM)
        thread, given = (code.resize(team.call(field, "i32"), "i64") for field in (Team.OMP_THREAD, Team.OMP_THREADS))
        with code.when(given < job[Job.THREADS]):
            job.replace(Job.STATUS, 0, _START_AGAIN_ALONE)
            code.give()
        with code.when(thread < job[Job.THREADS]):
            job.update("max", Job.LAST_START, self.now(code))
            code.call("work", "void", job.pointer, thread)
            job.update("max", Job.LAST_END, self.now(code))
        code.give()

    def _serve(self) -> None:
        """The life of a thread of the team."""
        code = self._function("tilestep_serve", "void", "ptr", "i64")
        team, thread = Fields(code.params[0]), code.params[1]
        seat, idle_since = _seat(team, thread), Local(code, self.now(code))
        with code.forever():
            with code.loop(0, 8):
                self._pause(code)
                with code.when(seat.acquire(Seat.STATE).equals(_POSTED)):
                    seat.follow(Seat.JOB).prefetch(1)
                    seat.follow(Seat.ARGUMENTS).prefetch(seat[Seat.WORDS])
                    with code.when(seat.replace(Seat.STATE, _POSTED, _RUNNING)):
                        code.call("work", "void", seat.follow(Seat.JOB).pointer, thread)
                        seat.release(Seat.STATE, _IDLE)
                        idle_since.set(self.now(code))
            idle = self.now(code) - idle_since.get()
            with code.when(idle > _IDLE_SPIN):
                code.call("tilestep_yield", "i32")
            with code.when(idle > _STAY_AWAKE), code.when(seat.replace(Seat.STATE, _IDLE, _ASLEEP)):
                code.call("PyThread_acquire_lock", "i32", seat[Seat.DOORBELL], code.constant(1, "i32"))
                idle_since.set(self.now(code))

    def _launch(self) -> None:
        """Runs the job's launch on as many threads as pay, or on this one alone."""
        code = self._function("launch", "void", "ptr")
        job = Fields(code.params[0])
        team, launch, context = job.follow(Job.TEAM), job.follow(Job.LAUNCH), self.context(code, job, 0)
        gang, wanted = launch[Step.GANG], launch[Step.THREADS]
        can_go_alone = gang.equals(1) | launch[Step.ELASTIC].differs(0)
        borrows = job[Job.HOSTED].differs(0) & team[Team.OMP_PARALLEL].differs(0) & can_go_alone
        alone = code.label()
        code.jump_if(wanted.equals(1), alone)

        began, job[Job.PATIENCE] = self.now(code), (1 << 63) - 1
        with code.when(can_go_alone):
            stalls_matter = borrows | (gang > 1) | (launch[Step.NANOSECONDS] < _LONG_WAIT)
            code.jump_if((wanted > team[Team.LIMIT]) | (stalls_matter & (began < team[Team.ALONE_UNTIL])), alone)
            code.jump_if(~team.replace(Team.BUSY, 0, 1), alone)
            short = launch[Step.NANOSECONDS] < WORTH_WAKING
            with code.when(short & ~borrows & _seat(team, 1).acquire(Seat.STATE).equals(_ASLEEP)):
                # Too short to wait for a sleeper. If launches are coming thick and fast, wake them for the next.
                with code.when(began - team[Team.LAST_LAUNCH] < _STAY_AWAKE), code.loop(1, wanted) as thread:
                    self._ring_if(code, _seat(team, thread), _seat(team, thread).replace(Seat.STATE, _ASLEEP, _IDLE))
                team[Team.LAST_LAUNCH] = began
                team.release(Team.BUSY, 0)
                code.jump(alone)
        with code.when(~can_go_alone), code.forever() as got_team:
            code.jump_if(team.replace(Team.BUSY, 0, 1), got_team)
            with code.when(code.call("wait", "i32", context.pointer, 0).differs(0)):
                code.give()

        job[Job.FIRST_AXIS], job[Job.GANG], job[Job.THREADS] = launch[Step.GRID], gang, wanted
        job[Job.STALLED] = 0
        with code.when(can_go_alone & (gang > 1)):
            job[Job.PATIENCE] = code.maximum(
                code.minimum(launch[Step.NANOSECONDS] // 4, _LONGEST_ALONE), _LEAST_PATIENCE
            )
        with code.loop(0, wanted) as thread:
            _seat(team, thread)[Seat.PROGRESS] = 0
        for borrowing in code.either(borrows):
            if borrowing:
                # Asked for a smaller team than the host's, OpenMP ends the other threads and later starts new ones.
                count = code.maximum(team.call(Team.OMP_TEAM_SIZE, "i32"), code.resize(wanted, "i32"))
                flags = code.constant(0, "i32")
                job[Job.LAST_START] = job[Job.LAST_END] = began
                team.call(Team.OMP_PARALLEL, "void", code.address_of("hosted_work"), job.pointer, count, flags)
                # OpenMP waits for every thread to enter and to leave, however busy the machine.
                waited = job[Job.LAST_START] - began + self.now(code) - job[Job.LAST_END]
                job[Job.STALLED] += code.select(waited > _LONG_WAIT, waited, 0)
            else:
                self._run_on_team(code, job, context)
        ended, stalled = self.now(code), job[Job.STALLED]
        team[Team.LAST_LAUNCH] = ended
        with code.when((stalled > _STALL_TOLERATED) & (stalled * 4 > ended - began)):
            spell = code.minimum((ended - began) * _ALONE_PER_STALL, _LONGEST_ALONE)
            with code.when(began < team[Team.WARY_UNTIL]):  # one hiccup does not make a busy machine
                team[Team.ALONE_UNTIL] = ended + spell
            team[Team.WARY_UNTIL] = code.maximum(team[Team.ALONE_UNTIL], ended) + spell // 4
        team.release(Team.BUSY, 0)
        with code.when(~job.replace(Job.STATUS, _START_AGAIN_ALONE, 0)):
            code.give()

        code.place(alone)
        job[Job.FIRST_AXIS] = code.select(gang > 1, 1, launch[Step.GRID])
        job[Job.GANG] = job[Job.THREADS] = 1
        code.call("work", "void", job.pointer, 0)
        code.give()

    def _ring_if(self, code: Code, seat: Fields, was_asleep: Reg) -> None:
        with code.when(was_asleep):
            code.call("PyThread_release_lock", "void", seat[Seat.DOORBELL])

    def _run_on_team(self, code: Code, job: Fields, context: Fields) -> None:
        team, threads = job.follow(Job.TEAM), job[Job.THREADS]
        with code.loop(1, threads) as thread:
            seat = _seat(team, thread)
            seat.set_if_other(Seat.JOB, job.word)
            seat.set_if_other(Seat.ARGUMENTS, job[Job.ARGUMENTS])
            seat.set_if_other(Seat.WORDS, job[Job.MOST_WORDS])
            self._ring_if(code, seat, seat.update("xchg", Seat.STATE, _POSTED).equals(_ASLEEP))
        code.call("work", "void", job.pointer, 0)
        with code.loop(1, threads) as thread:
            seat = _seat(team, thread)
            # Independent workers are all done or in hand, so a thread that has not turned up is not waited for.
            with code.when(job[Job.GANG].equals(1) & seat.acquire(Seat.STATE).equals(_POSTED)):
                seat.replace(Seat.STATE, _POSTED, _IDLE)

            def finished(seat: Fields = seat) -> Reg:
                state = seat.acquire(Seat.STATE)
                return state.equals(_IDLE) | state.equals(_ASLEEP)

            self._wait_until(code, context, finished, False)
