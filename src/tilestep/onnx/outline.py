"""A model's file without its large weights, found by seeking past them.

Parsing a file copies all of it. The outline is enough to decide who runs the model, at a cost that does not grow with
its weights, and without importing `onnx`.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

# The numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
_LARGE = 1024  # bytes; shapes and axes, which shape inference reads, are smaller


class Outline(NamedTuple):
    proto: bytes  # a ModelProto
    omitted: dict[int, int]  # how many bytes of raw data were left out, by the initializer's position


class _Field(NamedTuple):
    number: int  # 0 unless it holds bytes or a message
    start: int
    contents: int
    end: int


def read_outline(file: BinaryIO) -> Outline:
    """Raises ValueError if the file is not a whole protobuf message."""
    omitted: dict[int, int] = {}
    initializers = 0

    def stripped(start: int, end: int, path: tuple[int, ...]) -> bytes:
        nonlocal initializers
        kept = []
        for field in _fields(file, start, end):
            if field.number == path[0] and len(path) > 1:
                initializers += len(path) == 2
                inner = stripped(field.contents, field.end, path[1:])
                kept += [_varint(field.number << 3 | _DELIMITED), _varint(len(inner)), inner]
            elif field.number == path[0] and field.end - field.contents >= _LARGE:
                omitted[initializers - 1] = field.end - field.contents
            else:
                file.seek(field.start)
                kept.append(file.read(field.end - field.start))
        return b"".join(kept)

    return Outline(stripped(0, file.seek(0, io.SEEK_END), (_GRAPH, _INITIALIZER, _RAW_DATA)), omitted)


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_read_varint(file), 8)
        if wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        elif wire_type in (_VARINT, _DELIMITED) and number:
            length = _read_varint(file) * (wire_type == _DELIMITED)
        else:
            raise ValueError(f"byte {start:,} does not start a protobuf field")
        contents = file.tell()
        if contents + length > end:
            raise ValueError(f"the field at byte {start:,} is cut short")
        yield _Field(number if wire_type == _DELIMITED else 0, start, contents, contents + length)
        start = contents + length


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError(f"the number before byte {file.tell():,} is cut short")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
