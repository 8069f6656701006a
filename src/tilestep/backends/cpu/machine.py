"""From LLVM IR to machine code. Callers hold `binding.LOCK`."""

from __future__ import annotations

from functools import cache
from typing import Any

from tilestep.backends.cpu import binding, windows
from tilestep.backends.cpu.target import Target


def _new_machine(target: Target, for_this_process: bool) -> Any:
    llvm = binding.load()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu,
        target.features,
        opt=2,
        reloc="default" if for_this_process else "pic" if target.isa.is_position_independent else "static",
        codemodel="jitdefault" if for_this_process else "default",
        jit=for_this_process,
    )


_machine = cache(_new_machine)


def _optimised(text: str, target: Target, machine: Any) -> Any:
    llvm = binding.load()
    attributes, support = windows.needs(target) if "windows" in target.triple else ("", "")
    module = llvm.parse_assembly(f'{text}\n{support}\nattributes #0 = {{ nounwind "no-builtins" {attributes} }}')
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Vectors and unrolling are explicit already.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)  # llvmlite's own clean-up misses these 50 KB
    passes.detach()
    return module


def object_code(text: str, target: Target, for_this_process: bool = True) -> bytes:
    machine = _machine(target, for_this_process)
    return machine.emit_object(_optimised(text, target, machine))


def assembly(text: str, target: Target) -> str:
    machine = _machine(target, False)
    machine.set_asm_verbosity(True)  # marks loops, spills and reloads
    return machine.emit_assembly(_optimised(text, target, machine))
