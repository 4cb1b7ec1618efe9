"""Editing the tensors of a serialised model without parsing the rest, which would copy every weight."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Final

from onnx import ModelProto, SparseTensorProto, TensorProto

Piece = bytes | memoryview

_VARINT: Final = 0
_DELIMITED: Final = 2
_FIXED_SIZES: Final = {1: 8, 5: 4}


class WireError(Exception):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


def rewrite(
    data: memoryview,
    wanted: Callable[[int, int], bool],
    edit: Callable[[int, int], list[Piece]],
) -> list[Piece]:
    """A model in pieces, with `edit(start, end)` in place of each dense tensor for which `wanted(start, end)` holds.

    `wanted` must also hold for the messages around such a tensor: the others are not opened.
    """

    def descend(descriptor: Any, low: int, high: int) -> list[Piece]:
        if descriptor is TensorProto.DESCRIPTOR:
            return edit(low, high)
        pieces: list[Piece] = []
        for number, _, tag_end, start, end in _delimited_fields(data, low, high):
            if not wanted(start, end):
                continue
            field = descriptor.fields_by_number.get(number)
            if field is None or field.message_type in (None, SparseTensorProto.DESCRIPTOR):
                continue
            inner = descend(field.message_type, start, end)
            pieces += [data[low:tag_end], _encode(sum(map(len, inner))), *inner]
            low = end
        return [*pieces, data[low:high]]

    return descend(ModelProto.DESCRIPTOR, 0, len(data))


def nesting(data: memoryview) -> int:
    """How deep the subgraphs of a serialised model lie within each other, as far as it can be read."""
    deepest, waiting = 0, [(ModelProto.DESCRIPTOR, 0, len(data), 0)]
    with contextlib.suppress(WireError):
        while waiting:
            descriptor, low, high, depth = waiting.pop()
            deepest = max(deepest, depth)
            for number, _, _, start, end in _delimited_fields(data, low, high):
                field = descriptor.fields_by_number.get(number)
                if field and field.name in ("graph", "functions", "node", "attribute", "g", "graphs"):
                    waiting.append((field.message_type, start, end, depth + (field.name in ("g", "graphs"))))
    return deepest


def split_tensor(data: memoryview, low: int, high: int) -> tuple[bytes, int, int] | None:
    """A serialised tensor without its raw data, and where that data starts and ends."""
    found = [each for each in _delimited_fields(data, low, high) if each[0] == TensorProto.RAW_DATA_FIELD_NUMBER]
    if len(found) != 1:
        return None
    _, tag_start, _, start, end = found[0]
    return b"".join((data[low:tag_start], data[end:high])), start, end


def join_tensor(header: TensorProto, raw_data: Piece) -> list[Piece]:
    """What protobuf would write for `header` if it held `raw_data`."""
    header.raw_data = b""
    data = memoryview(header.SerializeToString())
    fields = _delimited_fields(data, 0, len(data))
    _, _, tag_end, _, end = next(each for each in fields if each[0] == TensorProto.RAW_DATA_FIELD_NUMBER)
    return [data[:tag_end], _encode(len(raw_data)), raw_data, data[end:]]


def _delimited_fields(data: memoryview, position: int, high: int) -> Iterator[tuple[int, int, int, int, int]]:
    """The number of each field that has a length, and where its tag and its content start and end."""
    while position < high:
        tag_start = position
        tag, tag_end = _decode(data, position, high)
        kind = tag & 7
        if kind == _VARINT:
            _, position = _decode(data, tag_end, high)
        elif kind == _DELIMITED:
            length, start = _decode(data, tag_end, high)
            position = start + length
        elif kind in _FIXED_SIZES:
            position = tag_end + _FIXED_SIZES[kind]
        else:
            raise WireError
        if position > high:
            raise TruncatedError
        if kind == _DELIMITED:
            yield tag >> 3, tag_start, tag_end, start, position


def _decode(data: memoryview, position: int, high: int) -> tuple[int, int]:
    value = shift = 0
    while position < high:
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
        shift += 7
        if shift > 63:
            raise WireError
    raise TruncatedError


def _encode(value: int) -> bytes:
    result = bytearray()
    while value > 127:
        result.append(value & 127 | 128)
        value >>= 7
    result.append(value)
    return bytes(result)
