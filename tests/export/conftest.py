import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from tilestep.backends.cpu.target import Target

STRICT = ["-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def toolchain(cpu):
    """The prefix of the C tools for this CPU, and what runs their programs."""
    if sys.platform != "linux":
        pytest.skip("the C programs of these tests are for Linux")
    prefix, runner = "", []
    if cpu != "native":
        target = Target.named(cpu)
        architecture, here = target.triple.partition("-")[0], llvm.get_host_cpu_features()
        lacking = [feature[1:] for feature in target.features.split(",") if not here.get(feature[1:])]
        if architecture != platform.machine():
            prefix = f"{architecture}-linux-gnu-"
        if prefix or lacking:
            if cpu.startswith("avx512"):
                pytest.skip("this CPU has no AVX-512, and QEMU does not emulate it")
            runner = [f"qemu-{architecture}", "-cpu", "max"]
    if missing := [tool for tool in (f"{prefix}gcc", *runner[:1]) if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    return prefix, runner


class Built:
    """A C program linked with an export."""

    def __init__(self, exported, folder, cpu, source, flags):
        prefix, runner = toolchain(cpu)
        _, object_file = exported.save(folder)
        assert subprocess.check_output([f"{prefix}nm", "--undefined-only", object_file]) == b""
        program, linking = folder / "program", ["-static"] * bool(runner) + ["-Wl,--fatal-warnings"]
        compiler = [f"{prefix}gcc", *STRICT, *flags, "-I", folder]
        subprocess.run([*compiler, source, object_file, *linking, "-o", program], check=True)
        self.command, self.folder = [*runner, program], folder

    def __call__(self, *arrays, steps=0, on=None):
        """Runs caller.c on dense arrays, in place. Gives the status and its message. `on` is a CPU of QEMU's."""
        paths = ["-" if array is None else self.folder / str(id(array)) for array in arrays]
        given = [(array, path) for array, path in zip(arrays, paths, strict=True) if array is not None]
        for array, path in given:
            path.write_bytes(array.tobytes())
        command = ["qemu-x86_64", "-cpu", on, self.command[-1]] if on else self.command
        sizes = ",".join(map(str, steps if isinstance(steps, tuple) else [steps]))
        status, _, message = subprocess.check_output([*command, sizes, *paths], text=True).partition(" ")
        for array, path in given:
            array.reshape(-1).view("u1")[:] = memoryview(path.read_bytes())
        return int(status), message


@pytest.fixture
def link(tmp_path_factory):
    def build(exported, cpu="native", source=None, flags=()):
        arguments = "".join(f"a[{i}]," for i in range(exported.header.count("* /*")))
        sizes = "".join(f"n[{i}]," for i in range(exported.header.count("int64_t /*") // 2))
        flags = flags or [f"-DARGUMENTS={arguments}", f"-DSIZES={sizes}"]
        source = source or Path(__file__).with_name("caller.c")
        return Built(exported, tmp_path_factory.mktemp("c"), cpu, source, flags)

    return build
