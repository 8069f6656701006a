"""Cuts a long function into several, since many of LLVM's passes take time quadratic in a function's size."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from tilestep.backends.cpu.emit import Code

_REGISTER = re.compile(r"%v\d+")


def split(code: Code, parts: Sequence[range], exit: str, frame: Sequence[str]) -> int:
    """Moves each of `parts`, ranges of lines that nest or lie apart, into a function. They may jump to `exit`.

    Scalars pass between the functions through memory, at the `%frame` that the lines in `frame` define. Gives its size.
    """
    params = [param.element for param in code.params] + ["ptr noalias"]
    owners, starting = [code] * (len(code.lines) + 1), defaultdict(list)
    for part in sorted(parts, key=len, reverse=True):
        name = f"{code.name}.{len(code.module.functions)}"
        function = code.module.function(name, "i1", params, "internal", code.traits)
        starting[part.start].append((owners[part.start], function))
        owners[part.start : part.stop] = [function] * len(part)

    users: dict[str, set[Code]] = defaultdict(set)
    for line, owner in zip(code.lines, owners, strict=False):
        for name in _REGISTER.findall(line):
            users[name].add(owner)
    lines, allocations, code.lines, code.allocations = code.lines, code.allocations, list(frame), {}
    places: dict[str, tuple[Code, int]] = {}  # where a shared register is defined, and its word in the frame

    def word(function: Code, name: str) -> str:
        base = "%frame" if function is code else function.params[-1].name
        address = f"%word{len(function.lines)}"
        function.line(f"{address} = getelementptr i64, ptr {base}, i64 {places[name][1]}")
        return address

    def share(function: Code, name: str) -> None:
        if users[name] - {function}:
            places[name] = function, len(places)
            function.line(f"store {code.types.get(name, 'ptr')} {name}, ptr {word(function, name)}")

    def fetched(function: Code, name: str) -> str:
        if name not in places or places[name][0] is function:
            return name
        address = word(function, name)
        function.line(f"{address}.value = load {code.types.get(name, 'ptr')}, ptr {address}")
        return f"{address}.value"

    for name, allocation in allocations.items():
        home = owners[allocation[1]] if users[name] == {owners[allocation[1]]} else code
        home.allocations[name] = allocation
        share(home, name)
    for number, (line, owner) in enumerate(zip(lines, owners, strict=False)):
        for caller, callee in starting.get(number, ()):
            arguments = [*map(str, code.params), "ptr %frame" if caller is code else str(caller.params[-1])]
            left, onward = f"%left{len(caller.lines)}", f"onward{len(caller.lines)}"
            caller.line(f'{left} = call i1 @"{callee.name}"({", ".join(arguments)})')
            caller.lines += [f"br i1 {left}, label %{exit}, label %{onward}", f"{onward}:"]
        owner.line(_REGISTER.sub(lambda found, owner=owner: fetched(owner, found[0]), line))  # type: ignore[misc]
        if defined := _REGISTER.match(line):
            share(owner, defined[0])
    for calls in starting.values():
        for _, function in calls:
            function.lines += ["ret i1 false", f"{exit}:", "ret i1 true"]
    return 8 * len(places)
