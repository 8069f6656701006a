"""What an object for Windows needs in order to link with Microsoft's tools or MinGW's, and with no library."""

from tilestep.backends.cpu.target import Target

# An object that uses floats refers to this, which Microsoft's C library defines and MinGW's does not.
_USES_FLOATS = """
$_fltused = comdat any
@_fltused = weak_odr global i32 0, comdat
"""
# The stack grows a page at a time, so a large frame first has each of its pages touched. The two C libraries name that
# function differently. It takes the size in RAX, as this calling convention does, and must preserve the registers.
_PROBE = """
@llvm.compiler.used = appending global [1 x ptr] [ptr @tilestep.probe], section "llvm.metadata"
define internal x86_regcallcc void @tilestep.probe(i64 %size) nounwind uwtable "no_caller_saved_registers" {
entry:
  %top = call ptr @llvm.addressofreturnaddress.p0()
  br label %touch
touch:
  %done = phi i64 [0, %entry], [%depth, %touch]
  %next = add i64 %done, 4096
  %depth = call i64 @llvm.umin.i64(i64 %next, i64 %size)
  %offset = sub i64 0, %depth
  %page = getelementptr i8, ptr %top, i64 %offset
  load volatile i8, ptr %page
  %more = icmp ult i64 %depth, %size
  br i1 %more, label %touch, label %end
end:
  ret void
}
"""


def needs(target: Target) -> tuple[str, str]:
    """Attributes for every function, and definitions, in LLVM IR. Windows walks every stack by unwind tables."""
    if target.isa.name != "x86_64":
        return "uwtable", _USES_FLOATS
    return 'uwtable "probe-stack"="tilestep.probe"', _USES_FLOATS + _PROBE
