"""Records that Python and the native runtime share. Each field is one 64-bit word."""

from enum import IntEnum, auto

LINE = 16  # words that keep two threads' fields off one cache line, and off its prefetched neighbour
MAX_THREADS = 1024
ALIGNMENT = 128
RECENT_TABLES = 16
HOST_TYPES = 64
MOST_BUNDLED, STATUS_BITS = 128, 24  # the status of a bundle of launches says, above those bits, which one failed


class _Record(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return last_values[-1] + 1 if last_values else 0


class Team(_Record):
    BUSY = auto()  # a launch is using the threads
    STARTED = auto()  # threads that exist, the caller's included
    LIMIT = auto()
    GROW = auto()  # a Python callable that starts threads
    ALONE_UNTIL = auto()  # the machine was busy; avoid barriers until this time
    WARY_UNTIL = auto()  # a launch was held up; another before this time shows a busy machine
    LAST_LAUNCH = auto()  # when the latest ended
    SPARE = auto()  # a workspace to use again
    OMP_PARALLEL = auto()  # four functions of the host framework's OpenMP, if plans may borrow its threads
    OMP_THREAD = auto()
    OMP_THREADS = auto()
    OMP_TEAM_SIZE = auto()
    SEATS = LINE


class Seat(_Record):
    """One for each thread."""

    STATE = auto()
    JOB = auto()
    ARGUMENTS = auto()  # these two repeat what the job says, so that all can be fetched at once
    WORDS = auto()
    DOORBELL = auto()  # a lock that a sleeping thread waits for
    PROGRESS = LINE  # in this launch: barriers reached or, if there are none, workers of its share that are taken
    SIZE = 2 * LINE


class Host(_Record):
    """The framework whose tensors hosted plans take and give. A `HostType` for each number of a type follows."""

    TENSOR_CLASS = auto()
    ALLOCATE = auto()  # a Python callable that takes a shape, strides and a type
    HANDLE = auto()  # the word of a tensor's object whose address the functions below take
    TYPE = auto()  # each is `int32 function(handle, answer *)`, and gives 0 if it has an answer
    RANK = auto()
    SHAPE = auto()
    STRIDES = auto()  # these two count elements
    OFFSET = auto()
    STORAGE_BYTES = auto()
    DATA = auto()
    TYPES = auto()


class HostType(_Record):
    OURS = auto()  # these two are Python objects
    THEIRS = auto()
    ITEMSIZE = auto()
    SIZE = auto()


class Table(_Record):
    """The head of a plan. Its arrays follow, inputs first, and then its steps."""

    TEAM = auto()
    INPUTS = auto()
    OUTPUTS = auto()
    FIRST_STEP = auto()  # these two count words from the start of the table
    END = auto()
    EXPLAIN = auto()  # a Python callable that gives the exception for a failed launch
    TIMES = auto()  # where to add up each launch's time, if anywhere
    THREADS = auto()  # the most that any launch uses
    WORKSPACE_BYTES = auto()
    MOST_WORDS = auto()  # of any launch
    ALIASED = auto()  # arrays may overlap
    HOSTED = auto()  # called by a framework adapter: an int is an address, and OpenMP's threads may be borrowed
    SIZE = auto()


class Array(_Record):
    """The shape and then the strides in bytes follow."""

    DTYPE = auto()
    RANK = auto()
    WRITTEN = auto()
    LOW = auto()  # the bytes that it spans, from its first element
    HIGH = auto()
    SIZE = auto()


class Step(_Record):
    """Each argument word follows as a pair: a base (0 for none, 1 for the workspace, then each array) and an addend.

    A step with no kernel is a jump, which is taken unless it has an argument that points to a true flag.
    """

    KERNEL = auto()
    TARGET = 1  # of a jump, in words from the start of the table
    GRID = 1
    GANG = 4  # workers that meet at barriers, and so need a thread each
    ELASTIC = auto()
    THREADS = auto()
    NANOSECONDS = auto()  # an estimate for one thread
    ARENAS = auto()  # where they start in the workspace
    ARENA_BYTES = auto()
    NUMBER = auto()  # among the program's launches
    WORDS = auto()
    SIZE = auto()


class Times(_Record):
    """The sum for each launch follows, in the units of the team's clock."""

    LATEST = auto()
    SIZE = auto()


class Recipe(_Record):
    """How to make a table for the sizes of a call's arrays. Its slots are roots, constants, and then results.

    A `Root` for each root follows, then each constant as a double, an `Arithmetic` for each result, and for each gap
    its place in the table and its slot.
    """

    ROOTS = auto()
    GIVEN = auto()  # roots and constants
    SLOTS = auto()
    GAPS = auto()
    WORDS = auto()  # of the table
    TABLE = auto()  # the address of one with gaps
    SIZE = auto()


class Root(_Record):
    ARRAY = auto()
    AXIS = auto()
    IS_STRIDE = auto()
    UNIT = auto()  # that it is divided by
    SIZE = auto()


class Arithmetic(_Record):
    OPERATION = auto()  # its position in `symbols.OPERATIONS`
    A = auto()
    B = auto()
    EXPECTED = auto()  # of a guard; otherwise -1
    SIZE = auto()


WORKSPACE_BASE, FIRST_ARRAY_BASE = 1, 2
