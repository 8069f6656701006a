"""A program's launches as Ascend kernels, and where its temporaries and constants lie in the device's memory."""

from __future__ import annotations

from tilestep.backends.ascend.chips import VECTOR_CORES, Chip, rounded_up
from tilestep.backends.ascend.code import Kernel, Tensor
from tilestep.backends.ascend.lower import lower
from tilestep.runtime.placement import place
from tilestep.runtime.program import Allocation, Buffer, Launch, Program

WORKSPACE, CONSTANTS = "workspace", "constants"  # the homes that are not arguments
STATUS_BYTES = 512  # the workspace holds the status word, then the temporaries, and then each core's own room


class Lowered:
    def __init__(self, program: Program, chip: Chip, cores: int) -> None:
        self.program, self.chip, self.cores = program, chip, cores
        self.arguments = program.inputs + program.outputs
        for buffer in self.arguments:
            if buffer.bounds()[0] < 0:
                raise ValueError(f"{buffer.allocation.name} has strides {buffer.strides}; an NPU takes none below 0")
        if program.aliased:
            raise ValueError("the program's arguments may overlap; on an NPU they must be apart")
        if program.jumps:
            raise ValueError("the program has branches or loops between its launches, which an NPU cannot run")
        self.placement = place(program)
        self.constants = bytearray()
        self._starts: dict[Allocation, int] = {}
        self.kernels = [self._lowered(launch) for launch in program.launches]
        self.room_start = STATUS_BYTES + rounded_up(self.placement.nbytes, STATUS_BYTES)
        rooms = [kernel.private_bytes * self.cores_for(kernel) for kernel in self.kernels]
        self.workspace_bytes = self.room_start + max(rooms, default=0)

    def per_cluster(self, kernel: Kernel) -> int:
        """How many workers a cluster runs at once."""
        return 1 if kernel.mixed else VECTOR_CORES

    def cores_for(self, kernel: Kernel) -> int:
        """Workers that meet run together, one such gang at a time."""
        return kernel.gang if kernel.gang > 1 else min(kernel.workers, self.cores * self.per_cluster(kernel))

    def _lowered(self, launch: Launch) -> Kernel:
        function, grid, gang = launch.function, launch.grid, launch.gang
        if gang > self.cores:
            others = gang // grid[0]
            if not function.options.elastic or others > self.cores:
                raise ValueError(
                    f"{gang} workers meet at the barriers of {function.name}, and each needs a core, of which there "
                    f"are {self.cores}; launch fewer, or mark it elastic if it gives the same result that way"
                )
            grid, gang = (1, *grid[1:]), others
        pairs = zip(function.body.args, launch.args, strict=True)
        args = [self._tensor(parameter.name, arg) if type(arg) is Buffer else arg for parameter, arg in pairs]
        return lower(function, grid, args, gang, self.chip)

    def _tensor(self, name: str, buffer: Buffer) -> Tensor:
        allocation = buffer.allocation
        home: Allocation | str = allocation
        start = 0
        if allocation.kind == "temporary":
            home, start = WORKSPACE, STATUS_BYTES + self.placement.starts[allocation]
        elif allocation.kind == "constant":
            home, start = CONSTANTS, self._held(allocation)
        low, high = (start + bound for bound in buffer.bounds())
        return Tensor(name, buffer.dtype, buffer.shape, buffer.strides, home, start + buffer.offset, low, high)

    def _held(self, allocation: Allocation) -> int:
        if allocation not in self._starts:
            assert allocation.array is not None
            if not allocation.array.flags.c_contiguous:
                raise ValueError("a constant of the program is strided; on an NPU it must be contiguous")
            self.constants += bytes(-len(self.constants) % STATUS_BYTES)
            self._starts[allocation] = len(self.constants)
            self.constants += allocation.array.tobytes()
        return self._starts[allocation]
