"""A row's id from its values. It is written in standard operators, so that a live run and any export agree.

Stored results and exports rest on these ids: the arithmetic never changes. It is exact, and nothing wraps around.
"""

from collections.abc import Sequence
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop.graph.flow import Tape
from onnxdrop.signature import InputSpec, takes_text

_PRIME: Final = 2**31 - 1
_SALTS: Final = (1_234_567_891, 104_729)


def content_of(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that make up a row. There are none if it holds strings, which no operator can read."""
    needed = [spec for spec in specs if not spec.optional]
    chosen = [spec for spec in needed if spec.row_axis is not None] or needed
    return [] if any(map(takes_text, chosen)) else chosen


def write_content_ids(tape: Tape, specs: Sequence[InputSpec]) -> str:
    """int64 [rows]: a sum of each value times a weight for its place. So padding with zeros changes nothing."""
    op = tape.op

    def times(one: str, other: str) -> str:
        return op("Mod", op("Mul", one, other), tape.constant(_PRIME))

    def number(value: float) -> str:
        return tape.constant(value, np.float64)

    tables, total = {}, tape.constant(0)
    for spec in specs:
        values = op("Cast", spec.name, to=TensorProto.DOUBLE)
        values = tape.moveaxis(values, len(spec.shape or ()), spec.row_axis or 0, 0)
        tables[spec.name] = op("Flatten", values, axis=int(spec.row_axis is not None))
    # The id of the padding token is not always 0.
    pair = [spec.shape for spec in specs if spec.name in ("input_ids", "attention_mask")]
    if len(pair) == 2 and pair[0] == pair[1] and None not in (pair[0] or [None]):
        tables["input_ids"] = op("Mul", tables["input_ids"], tables["attention_mask"])
    for index, values in enumerate(tables.values()):
        squeezed = op("Div", values, op("Add", op("Abs", values), number(1)))
        finite = op("Where", op("Less", op("Abs", squeezed), number(2)), squeezed, number(0))
        digits = op("Mod", op("Cast", op("Mul", finite, number(2**52)), to=TensorProto.INT64), tape.constant(_PRIME))
        places = op("Add", tape.count_to(tape.size(values, 1)), tape.constant(_SALTS[0] + index * _SALTS[1]))
        square = times(places, places)
        total = op("Add", total, tape.reduce("ReduceSum", times(digits, times(square, square)), 1))
    return total
