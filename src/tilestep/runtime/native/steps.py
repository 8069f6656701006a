"""The loop over a table's steps: jumps, launches that this thread makes directly, and those that go to the team."""

from __future__ import annotations

from contextlib import ExitStack

from tilestep.backends.cpu.emit import Code, Local, Module
from tilestep.backends.cpu.interface import Context
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import STATUS_BITS, WORKSPACE_BASE, Step, Table, Times
from tilestep.runtime.native.team import WORTH_WAKING, Job, TeamCode

_BETWEEN_POLLS, _LEAST_STEP = 1_000_000, 4_000  # nanoseconds, by the launches' estimates


def define_steps(module: Module, team: TeamCode) -> None:
    """`steps(job, table, bases)` gives 0, or the number of the launch that failed above its status."""
    code = module.function("steps", "i64", ["ptr", "ptr", "ptr"], "internal")
    job, table, bases = map(Fields, code.params)
    arguments, context, times = job.follow(Job.ARGUMENTS), team.context(code, job, 0), table.follow(Table.TIMES)
    is_timed, end = times.word.differs(0), table[Table.END]
    cursor, until_poll = Local(code, table[Table.FIRST_STEP]), Local(code, _BETWEEN_POLLS)
    with code.when(is_timed, rare=True):
        times[Times.LATEST] = team.now(code)
    with code.forever() as done:
        code.jump_if(cursor.get().equals(end), done)
        step = table.at(cursor.get())
        pairs, words = step.at(Step.SIZE), step[Step.WORDS]
        with code.loop(0, words) as i:
            arguments[i] = bases[pairs[i * 2]] + pairs[i * 2 + 1]
        cursor.set(cursor.get() + words * 2 + int(Step.SIZE))
        for is_jump in code.either(step[Step.KERNEL].equals(0)):
            if is_jump:
                following = cursor.get()
                cursor.set(step[Step.TARGET])
                with code.when(words > 0), code.when(code.load(arguments.follow(0).pointer, "i8").differs(0)):
                    cursor.set(following)
                continue
            job[Job.ARENAS] = bases[WORKSPACE_BASE] + step[Step.ARENAS]
            _launch(code, job, step, context)
            with code.when(is_timed, rare=True):
                now = team.now(code)
                times[step[Step.NUMBER] + int(Times.SIZE)] += now - times[Times.LATEST]
                times[Times.LATEST] = now
        until_poll.set(until_poll.get() - code.maximum(step[Step.NANOSECONDS], _LEAST_STEP))
        with code.when(until_poll.get() < 0, rare=True):
            until_poll.set(_BETWEEN_POLLS)
            code.call("poll", "i32", context.pointer)
        with code.when(job[Job.STATUS].differs(0), rare=True):
            code.give(step[Step.NUMBER] << 32 | job[Job.STATUS] & 0xFFFFFFFF)
    code.give(0)


def _launch(code: Code, job: Fields, step: Fields, context: Fields) -> None:
    """A short launch on one thread needs neither the team nor a look at the clock. Nor does one worker."""
    grid = [step[Step.GRID + axis] for axis in range(3)]
    is_short = step[Step.THREADS].equals(1) & (step[Step.NANOSECONDS] < WORTH_WAKING)
    done = code.label()
    with code.when(~is_short & (grid[0] | grid[1] | grid[2]).differs(1), rare=True):
        job[Job.LAUNCH] = step.word
        code.call("launch", "void", job.pointer)
        code.jump(done)
    job[Job.GANG], context[Context.ARENA] = 1, job[Job.ARENAS]
    with ExitStack() as loops:
        for axis, size in reversed(list(enumerate(grid))):
            context[Context.WORKERS + axis] = size
            context[Context.WORKER + axis] = loops.enter_context(code.loop(0, size))
        status = step.call(Step.KERNEL, "i32", job.follow(Job.ARGUMENTS).pointer, context.pointer)
        with code.when(status.differs(0), rare=True):
            job.replace(Job.STATUS, 0, code.resize(status, "i64"))
            code.jump(done)
    code.place(done)


def define_bundle(module: Module) -> None:
    """A kernel whose workers each run another launch, of one worker.

    Its arguments begin with where each one's words start. Those are a kernel's address, and then its own arguments.
    """
    code = module.function("tilestep_bundle", "i32", ["ptr", "ptr"])
    arguments, context = map(Fields, code.params)
    worker, workers = context[Context.WORKER], context[Context.WORKERS]
    own = arguments.at(arguments[worker])
    context[Context.WORKER], context[Context.WORKERS] = 0, 1
    status = own.call(0, "i32", own.at(1).pointer, context.pointer)
    context[Context.WORKERS] = workers
    code.give(code.select(status > 0, status | code.resize(worker, "i32") << STATUS_BITS, status))
