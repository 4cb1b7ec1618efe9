"""A row's id from its values. It is written in standard operators, so that a live run and any export agree.

Stored results and exports rest on these ids: the arithmetic never changes. It is exact even where a runtime
computes integers in float32: no product reaches 2^22, and the sums are of terms around 0.
"""

from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop.graph.flow import Tape
from onnxdrop.signature import InputSpec, takes_text

_PRIMES: Final = (2039, 2029)
# A value's digits are its whole parts at these scales, where those are under the limit.
_SCALES, _LIMIT = (2.0**-12, 1.0, 2.0**12, 2.0**24, 2.0**36), 2.0**20
_SALT: Final = 613


def content_of(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that make up a row. There are none if it holds strings, which no operator can read."""
    needed = [spec for spec in specs if not spec.optional]
    chosen = [spec for spec in needed if spec.row_axis is not None] or needed
    return [] if any(map(takes_text, chosen)) else chosen


def write_content_ids(tape: Tape, specs: Sequence[InputSpec]) -> str:
    """int64 [rows]: a sum of each value times a weight for its place. So padding with zeros changes nothing."""
    op, number, whole = tape.op, partial(tape.constant, dtype=np.float32), partial(tape.constant, dtype=np.int32)
    tables = {}
    for spec in specs:
        values = op("Cast", spec.name, to=TensorProto.FLOAT)
        values = tape.moveaxis(values, len(spec.shape or ()), spec.row_axis or 0, 0)
        tables[spec.name] = op("Flatten", values, axis=int(spec.row_axis is not None))
    # The id of the padding token is not always 0.
    pair = [spec.shape for spec in specs if spec.name in ("input_ids", "attention_mask")]
    if len(pair) == 2 and pair[0] == pair[1] and None not in (pair[0] or [None]):
        tables["input_ids"] = op("Mul", tables["input_ids"], tables["attention_mask"])
    totals = dict.fromkeys(_PRIMES, whole(0))
    for index, values in enumerate(tables.values()):
        scaled = (op("Floor", op("Mul", values, number(scale))) for scale in _SCALES)
        parts = [op("Where", op("Less", op("Abs", each), number(_LIMIT)), each, number(0)) for each in scaled]
        digits = op("Cast", op("Sum", *parts), to=TensorProto.INT32)
        places = op("Add", tape.count_to(tape.size(values, 1)), tape.constant((index + 1) * _SALT))
        for prime in _PRIMES:
            place, half = op("Mod", op("Cast", places, to=TensorProto.INT32), whole(prime)), whole(prime // 2)
            cube = op("Mul", op("Mod", op("Mul", place, place), whole(prime)), place)
            weights = op("Add", op("Mod", cube, whole(prime - 1)), whole(1))
            terms = op("Add", op("Mul", op("Mod", digits, whole(prime)), weights), half)
            centred = op("Sub", op("Mod", terms, whole(prime)), half)
            totals[prime] = op("Add", totals[prime], tape.reduce("ReduceSum", centred, 1))
    high, low = (op("Mod", total, whole(prime)) for prime, total in totals.items())
    return op("Cast", op("Add", op("Mul", high, whole(_PRIMES[1])), low), to=TensorProto.INT64)
