"""The whole native runtime, in LLVM IR."""

from tilestep.backends.cpu.emit import Module
from tilestep.backends.cpu.target import Target
from tilestep.runtime.native.entry import Entry
from tilestep.runtime.native.objects import ArrayFields
from tilestep.runtime.native.recent import define_first_that_fits
from tilestep.runtime.native.steps import define_bundle, define_steps
from tilestep.runtime.native.team import TeamCode
from tilestep.runtime.native.tensors import define_on_tensors


def runtime_text(target: Target, object_words: int) -> str:
    """`object_words` is the size of CPython's object header."""
    module, fields = Module(), ArrayFields(*range(object_words - 1, object_words + 7))
    define_steps(module, TeamCode(module, target))
    define_bundle(module)
    Entry(module, fields)
    define_first_that_fits(module, fields)
    define_on_tensors(module, fields)
    return str(module)
