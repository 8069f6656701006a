"""An export as WebAssembly, with a JavaScript module that calls it and that module's TypeScript declarations."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

from tilestep.export.driver import Driver
from tilestep.export.header import SIGNATURE
from tilestep.export.interface import Argument, spelt
from tilestep.files import replacing
from tilestep.ir import types as t
from tilestep.version import __version__

_ARRAYS = {dtype: f"{'Big' * (dtype.itemsize == 8)}{dtype.name.capitalize()}Array" for dtype in t.INTEGERS}
_ARRAYS |= {t.bool_: "Uint8Array", t.float32: "Float32Array", t.float64: "Float64Array"}
_ARRAYS |= dict.fromkeys(t.HALVES, "Uint16Array")
_IN_JAVASCRIPT = {"name": 'sizes["{}"]', "add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})"}
_IN_JAVASCRIPT |= {"truediv": "({} / {})", "floordiv": "Math.floor({} / {})", "mod": "(({0} % {1} + {1}) % {1})"}
_IN_JAVASCRIPT |= {"min": "Math.min({}, {})", "max": "Math.max({}, {})", "floor": "Math.floor({})"}
_HEADER_BYTES = 8
_CUSTOM_SECTION, _IMPORT_SECTION = 0, 2
_TABLE, _MEMORY, _GLOBAL = 1, 2, 3  # kinds of import


class WebExport(NamedTuple):
    name: str
    wasm: bytes
    javascript: str
    declarations: str

    def __str__(self) -> str:
        return f"WebAssembly: {len(self.wasm):,} bytes, weights included; JavaScript: {len(self.javascript):,} bytes"

    def save(self, folder: str | os.PathLike[str] = ".") -> tuple[Path, ...]:
        """Writes NAME.mjs, NAME.d.mts and NAME.wasm, and gives their paths. None is replaced until all are complete."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = tuple(Path(folder, self.name + suffix) for suffix in (".mjs", ".d.mts", ".wasm"))
        for path in paths[:2]:
            if path.is_file() and not path.read_bytes().startswith(SIGNATURE.encode()):
                raise FileExistsError(f"{path} exists, and tilestep did not write it; choose another name or folder")
        with ExitStack() as stack:
            for path, data in zip(
                paths, (self.javascript.encode(), self.declarations.encode(), self.wasm), strict=True
            ):
                stack.enter_context(replacing(path)).write_bytes(data)
        return paths


def web_export(driver: Driver) -> WebExport:
    """LLVM's object file is a module already, with its data from address 0, so it needs no linker."""
    (sizes, arrays, weights), code = driver.interface, driver.object_code()
    if strided := next((array for array in arrays if array.strides), None):
        raise ValueError(f"{strided.name} has strides {strided.strides}; JavaScript's arrays are dense")
    sections = list(_sections(code))
    least = _least_sizes(next(contents for kind, _, contents in sections if kind == _IMPORT_SECTION))
    facts = {
        "signature": f"{SIGNATURE} {__version__}. */",
        "name": driver.name,
        "data_pages": least[_MEMORY],
        "table_size": 1 + least.get(_TABLE, 0),  # entry 0 stands for NULL
        "packed_bytes": driver.packed_bytes,
        "sizes": json.dumps({name: [allowed[0], allowed[-1]] for name, allowed in sizes.items()}),
        "arrays": _rows(arrays),
        "weights": _rows(weights),
        "size_types": "".join(f'\n  /** From {r[0]} to {r[-1]}. */\n  "{n}": number;' for n, r in sizes.items()),
        "input_types": _fields(array for array in arrays if not array.is_written),
        "output_types": _fields(array for array in arrays if array.is_written),
        "weight_types": _fields(weights),
        "options": "options" + "?" * (not sizes and not weights),
        "option_types": " sizes: Sizes;" * bool(sizes) + " weights: Weights;" * bool(weights),
    }
    texts = [(files(__package__) / name).read_text("utf-8") for name in ("wasm.mjs.in", "wasm.d.mts.in")]
    wasm = code[:_HEADER_BYTES] + b"".join(whole for kind, whole, _ in sections if kind != _CUSTOM_SECTION)
    return WebExport(driver.name, wasm, *(_Template(text).substitute(facts) for text in texts))


class _Template(Template):
    delimiter = "@"  # JavaScript has its own use for $


def _shape(array: Argument) -> str:
    return f"[{', '.join(spelt(size, _IN_JAVASCRIPT) for size in array.shape)}]"


def _rows(arrays: Iterable[Argument]) -> str:
    return "".join(
        f'\n  {{ name: "{array.name}", type: {_ARRAYS[array.dtype]}, shape: (sizes) => {_shape(array)}, '
        f"isWritten: {json.dumps(array.is_written)} }},"
        for array in arrays
    )


def _fields(arrays: Iterable[Argument]) -> str:
    return "".join(f'\n  /** {a.dtype}{_shape(a)} */\n  readonly "{a.name}": {_ARRAYS[a.dtype]};' for a in arrays)


def _number(stream: io.BytesIO) -> int:
    """Unsigned LEB128."""
    (byte,) = stream.read(1)
    return byte if byte < 0x80 else byte - 0x80 + (_number(stream) << 7)


def _sections(code: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's kind, all its bytes, and its contents."""
    stream = io.BytesIO(code)
    stream.seek(_HEADER_BYTES)
    while (start := stream.tell()) < len(code):
        kind, contents = _number(stream), stream.read(_number(stream))
        yield kind, code[start : stream.tell()], contents


def _least_sizes(imports: bytes) -> dict[int, int]:
    """Of the memory and the table that a module imports."""
    stream, sizes = io.BytesIO(imports), {}
    for _ in range(_number(stream)):
        _module, name, kind = stream.read(_number(stream)), stream.read(_number(stream)), _number(stream)
        assert kind in (_TABLE, _MEMORY, _GLOBAL), f"the code calls {name.decode()}, which nothing defines"
        stream.read(2 if kind == _TABLE else 1)  # types, and whether there is a maximum
        sizes[kind] = _number(stream)
    return sizes
