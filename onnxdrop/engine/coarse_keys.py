"""The content ids of calibrations 2, which keep them so that they give the results that they gave.

They drop the small digits of a value: from 256 up, its whole fraction.
"""

from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop.engine.keys import write_tables
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import InputSpec

_PRIMES: Final = (2039, 2029)
# A value's digits are its whole parts at these scales, where those are under the limit.
_SCALES, _LIMIT = (2.0**-12, 1.0, 2.0**12, 2.0**24, 2.0**36), 2.0**20
_SALT: Final = 613


def write_coarse_ids(tape: Tape, specs: Sequence[InputSpec]) -> str:
    """int64 [rows]: a sum of each value times a weight for its place. So padding with zeros changes nothing."""
    op, number, whole = tape.op, partial(tape.constant, dtype=np.float32), partial(tape.constant, dtype=np.int32)
    tables = [tape.op("Cast", table, to=TensorProto.FLOAT) for _, table in write_tables(tape, specs)]
    totals = dict.fromkeys(_PRIMES, whole(0))
    for index, values in enumerate(tables):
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
