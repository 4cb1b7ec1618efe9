"""A row's id from its values: in NumPy for a live run, and in standard operators for an export.

Stored results and exports rest on these ids, so the arithmetic never changes. docs/rows.md defines it. The operators
have no access to a float's bits, so they work those out. They are exact even where a runtime has integers of 32 bits
and divides them in float32: what is divided stays under 2^23, and the sums are of terms around 0.
"""

import functools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np
from onnx import TensorProto

from onnxdrop.errors import OptionError
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import MASK, Array, InputSpec, takes_text

# Their product is just under 2^31.
_PRIMES: Final = np.array([1291, 1289, 1283])
_UNITS: Final = np.array([1289 * 1283, 1283, 1])
_SALT: Final = 613
# Up to so many values a row, one product with a table of their weights is the fastest way to the sums.
_FEW_VALUES: Final = 1 << 14
_LEAST_EXPONENT: Final = -126
_TOKEN_IDS: Final = "input_ids"
_INFINITY, _ZERO = np.float32(np.inf), np.float32(0)


class ContentIds:
    """The ids of rows with these inputs."""

    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self._specs = _content_of(specs)
        self._is_masked = _is_masked(self._specs)

    def __call__(
        self, feeds: Mapping[str, Any], runs: Mapping[str, Iterable[tuple[int, Array]]] | None = None
    ) -> Array:
        """`runs` stands in for an input of one large row: its values in vectors, each with the place of its first."""
        totals: Array | None = None
        for spec in self._specs:
            values = np.asarray(feeds[spec.name])
            if self._is_masked and spec.name == _TOKEN_IDS:
                values = values * (np.asarray(feeds[MASK]) != 0)
            if spec.row_axis != 0:
                values = values[None] if spec.row_axis is None else np.moveaxis(values, spec.row_axis, 0)
            if runs and spec.name in runs:
                parts = np.sum([[_weighted_sums(b, at) for b in _bits(v[None], spec)] for at, v in runs[spec.name]], 0)
            else:
                parts = map(_weighted_sums, _bits(values.reshape(len(values), -1), spec))
            for sums in parts:
                totals = (sums if totals is None else sums + totals * _SALT) % _PRIMES
        return np.zeros(1, np.int64) if totals is None else np.asarray(totals.dot(_UNITS))


def write_content_ids(tape: Tape, specs: Sequence[InputSpec]) -> str:
    """`ContentIds`, as int64 [rows]."""
    op, whole = tape.op, functools.partial(tape.constant, dtype=np.int32)
    primes = _PRIMES.tolist()
    totals, weights = [whole(0) for _ in primes], [whole(_weights(prime)) for prime in primes]
    for spec, table in write_tables(tape, specs):
        positions = op("Cast", tape.count_to(tape.size(table, 1)), to=TensorProto.INT32)
        for part in _write_parts(tape, table, spec):
            fields = _write_bits(tape, part)
            for at, prime in enumerate(primes):
                low, high, exponent = (op("Mul", each, whole(2**shift % prime)) for shift, each in fields.items())
                digits = op("Mod", op("Add", op("Add", low, high), exponent), whole(prime))
                terms = op("Mul", digits, op("Gather", weights[at], op("Mod", positions, whole(prime))))
                centred = op("Sub", op("Mod", op("Add", terms, whole(prime // 2)), whole(prime)), whole(prime // 2))
                total = op("Add", tape.reduce("ReduceSum", centred, 1), op("Mul", totals[at], whole(_SALT)))
                totals[at] = op("Mod", total, whole(prime))
    high, middle, low = (op("Mul", total, whole(unit)) for total, unit in zip(totals, _UNITS, strict=True))
    return op("Cast", op("Add", op("Add", high, middle), low), to=TensorProto.INT64)


def write_tables(tape: Tape, specs: Sequence[InputSpec]) -> list[tuple[InputSpec, str]]:
    """Each input that makes up a row, as [rows, values] in float32 or, if that cannot hold it, in float64."""
    op, specs, tables = tape.op, _content_of(specs), []
    if any(map(takes_text, specs)):
        raise OptionError(
            "an export cannot key a row's masks by its content, as no operator reads strings. Give --row-keys "
            "position, and send the rows in large requests, or each with its own seed, by --seed-input."
        )
    for spec in specs:
        dtype = TensorProto.DOUBLE if _is_wide(spec) else TensorProto.FLOAT
        values = op("Cast", spec.name, to=dtype)
        if spec.name == _TOKEN_IDS and _is_masked(specs):
            values = op("Mul", values, op("Cast", op("Cast", MASK, to=TensorProto.BOOL), to=dtype))
        values = tape.moveaxis(values, len(spec.shape or ()), spec.row_axis or 0, 0)
        tables.append((spec, op("Flatten", values, axis=int(spec.row_axis is not None))))
    return tables


def _content_of(specs: Sequence[InputSpec]) -> list[InputSpec]:
    needed = [spec for spec in specs if not spec.optional]
    return [spec for spec in needed if spec.row_axis is not None] or needed


def _is_masked(specs: Sequence[InputSpec]) -> bool:
    """The id of the padding token is not always 0, so it is cleared where the mask says padding."""
    pair = [spec.shape for spec in specs if spec.name in (_TOKEN_IDS, MASK)]
    return len(pair) == 2 and pair[0] == pair[1] and None not in (pair[0] or [None])


def _is_wide(spec: InputSpec) -> bool:
    """Its values are split into three float32, which add up to them."""
    return spec.dtype.itemsize > 2 and spec.dtype != np.float32


@functools.cache
def _weights(prime: int) -> Array:
    """By a value's position in its row, modulo `prime`."""
    positions = (np.arange(prime) + _SALT) % prime
    return np.asarray((positions * positions % prime) * positions % (prime - 1) + 1)


@functools.lru_cache(64)
def _weight_table(count: int) -> Array:
    """[count, primes], with each prime's weights side by side in memory."""
    return np.stack([_weights(prime)[np.arange(count) % prime] for prime in _PRIMES.tolist()]).T


def _weighted_sums(bits: Array, start: int = 0) -> Array:
    """[rows, primes]. A zero adds nothing, so padding at the end of a row changes no id."""
    rows, count = bits.shape
    if count <= _FEW_VALUES and not start:
        return np.asarray(bits @ _weight_table(count))
    sums = []
    for prime in _PRIMES.tolist():
        # Values that lie `prime` apart have one weight.
        rest = count % prime
        by_weight = bits[:, : count - rest].reshape(rows, count // prime, prime).sum(axis=1, dtype=np.int64)
        by_weight[:, :rest] += bits[:, count - rest :]
        sums.append(by_weight % prime @ np.roll(_weights(prime), -start))
    return np.stack(sums, axis=1)


def _bits(table: Array, spec: InputSpec) -> list[Array]:
    if takes_text(spec):
        hashes = [zlib.crc32(str(cell).encode(errors="replace")) for cell in table.flat]
        return [np.array(hashes, np.uint32).reshape(table.shape)]
    if not _is_wide(spec):
        parts = [table.astype(np.float32, copy=False)]
    else:
        rest, parts = table.astype(np.float64), []
        with np.errstate(all="ignore"):
            for _ in range(3):
                parts.append(rest.astype(np.float32))
                rest = rest - parts[-1]
    # NaN counts as infinity, whatever its bits, and -0 as 0.
    return [(np.fmin(part, _INFINITY) + _ZERO).view(np.uint32) for part in parts]


def _write_parts(tape: Tape, table: str, spec: InputSpec) -> list[str]:
    if not _is_wide(spec):
        return [table]
    parts = []
    for _ in range(3):
        parts.append(tape.op("Cast", table, to=TensorProto.FLOAT))
        table = tape.op("Sub", table, tape.op("Cast", parts[-1], to=TensorProto.DOUBLE))
    return parts


def _write_bits(tape: Tape, values: str) -> dict[int, str]:
    """Three int32 whose sum is the bits of each float32, by how far each is to be shifted to the left."""
    op, number = tape.op, functools.partial(tape.constant, dtype=np.float32)
    size = op("Abs", values)
    size = op("Where", op("Less", size, number(np.inf)), size, number(np.inf))
    # A logarithm is inexact, so this is the exponent or one less. Scaling by a power of 2 is exact, and shows which.
    guess = op("Floor", op("Sub", op("Mul", op("Log", size), number(1 / math.log(2))), number(0.5)))
    steps = op("Clip", op("Sub", guess, number(_LEAST_EXPONENT)), number(0), number(-2 * _LEAST_EXPONENT))
    powers = number(2.0 ** np.arange(-_LEAST_EXPONENT, _LEAST_EXPONENT - 1, -1))
    scaled = op("Min", op("Mul", size, op("Gather", powers, op("Cast", steps, to=TensorProto.INT32))), number(4))
    is_right = op("Less", scaled, number(2))
    # The leading 1 of the fraction carries into the exponent, as the format has it.
    fraction = op("Mul", scaled, op("Where", is_right, number(2**11), number(2**10)))
    exponent = op("Add", steps, op("Where", is_right, number(0), number(1)))
    exponent = op("Add", exponent, op("Where", op("Less", values, number(0)), number(256), number(0)))
    high = op("Floor", fraction)
    low = op("Mul", op("Sub", fraction, high), number(2**12))
    return {shift: op("Cast", each, to=TensorProto.INT32) for shift, each in ((0, low), (12, high), (23, exponent))}
