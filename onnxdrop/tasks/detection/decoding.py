"""The two graphs around the reducer: a head as boxes and scores in each sample, and the objects among their means.

A live run and an export both run these, so they list the same objects.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop.graph.flow import Tape
from onnxdrop.schema import PREFIX
from onnxdrop.tasks.detection.formats import CENTRES, SWAPPED
from onnxdrop.tasks.detection.heads import SOFTMAX, Head, Table
from onnxdrop.tasks.detection.hints import MOST_OBJECTS

# [rows, 5, candidates]: the corners in the head's own unit, and 1 if the sample gives the least score.
BOXES: Final = f"{PREFIX}boxes"
# [rows, classes, candidates]
SCORES: Final = f"{PREFIX}scores"
_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
# One suppression serves all classes, since each has its own square of a plane: so many in a line, and so far apart.
_SQUARES, _APART = 32, 4
_ANY_SCORE: Final = 1e-30


def write_candidates(tape: Tape, head: Head, rows: str, least: float) -> None:
    """Write BOXES and SCORES. `rows` holds the number of images, shaped [1]."""
    op, number = tape.op, functools.partial(tape.constant, dtype=np.float32)

    def by_column(table: Table, activation: str | None = None) -> str:
        values = op("Cast", table.output, to=_FLOAT)
        if table.rank != 3:
            values = tape.reshape(values, rows, *((table.width, -1) if table.by_column else (-1, table.width)))
        if activation == SOFTMAX:
            # Before opset 13, a softmax is along one axis only if that is the last.
            return tape.moveaxis(op(SOFTMAX, tape.moveaxis(values, 3, 2 - table.by_column, 2), axis=2), 3, 2, 1)
        values = tape.moveaxis(values, 3, 2 - table.by_column, 1)
        return op(activation, values) if activation else values

    def lines(table: str, chosen: Iterable[int]) -> str:
        return op("Gather", table, tape.constant(list(chosen)), axis=1)

    boxes = by_column(head.boxes)
    table = boxes if head.scores == head.boxes else by_column(head.scores, head.activation)
    scores = lines(table, head.classes) if len(head.classes) < head.scores.width else table
    if head.objectness is not None:
        scores = op("Mul", scores, lines(table, [head.objectness]))
    if head.background is not None:
        scores = op("Mul", scores, number(np.arange(len(head.classes))[:, None] != head.background))
    op("Identity", scores, output=SCORES)

    order = (1, 0, 3, 2) if head.geometry.box_format == SWAPPED else (0, 1, 2, 3)
    start, end = lines(boxes, order[:2]), lines(boxes, order[2:])
    if head.geometry.box_format == CENTRES:
        half = op("Mul", op("Exp", end) if head.strides else end, number(0.5))
        start, end = op("Sub", start, half), op("Add", start, half)
    is_missed = op("Less", tape.reduce("ReduceMax", scores, 1, keep=True), number(least))
    op("Concat", start, end, op("Cast", op("Not", is_missed), to=_FLOAT), axis=1, output=BOXES)


def write_objects(
    tape: Tape, boxes: Mapping[str, str], scores: Mapping[str, str], sides: str, head: Head, least: float
) -> dict[str, str]:
    """Suppress once, among the means. The fields run over the objects of all rows, each row's likeliest first.

    Args:
        boxes: the `mean` and `std` of BOXES, as doubles.
        scores: the `mean`, `entropy` and `mutual_information` of SCORES.
        sides: the width and height of the model's input, as doubles.
    """
    op, number = tape.op, functools.partial(tape.constant, dtype=np.float64)

    def part(tensor: str, chosen: int | list[int], axis: int) -> str:
        return op("Gather", tensor, tape.constant(chosen), axis=axis)

    # From here on, [rows, candidates, ...].
    mean, std = (tape.moveaxis(boxes[field], 3, 1, 2) for field in ("mean", "std"))
    corners, std, share = part(mean, [0, 1, 2, 3], 2), part(std, [0, 1, 2, 3], 2), part(mean, 4, 2)
    image = op("Concat", sides, sides, axis=0)
    if head.strides:
        cells, strides = _write_grid(tape, head.strides, sides)
        corners, std = op("Mul", op("Add", corners, cells), strides), op("Mul", std, strides)
    elif head.geometry.is_relative:
        corners, std = op("Mul", corners, image), op("Mul", std, image)
    best, labels = tape.reduce("ReduceMax", scores["mean"], 1), op("ArgMax", scores["mean"], axis=1, keepdims=0)
    thinnest = tape.reduce("ReduceMin", op("Sub", part(corners, [2, 3], 2), part(corners, [0, 1], 2)), 2)
    best = op("Mul", best, op("Cast", op("Greater", thinnest, number(0)), to=_DOUBLE))

    extent = op("Add", tape.reduce("ReduceMax", op("Abs", corners), [1, 2], keep=True), number(1))
    squares = [[at % _SQUARES, at // _SQUARES] * 2 for at in range(len(head.classes))]
    apart = op("Add", op("Div", corners, extent), op("Gather", number(np.multiply(squares, _APART)), labels))
    chosen = op(
        "NonMaxSuppression",
        op("Cast", apart, to=_FLOAT),
        op("Cast", tape.reshape(best, 0, 1, -1), to=_FLOAT),
        tape.constant([MOST_OBJECTS]),
        tape.constant([head.overlap or 1], np.float32),
        # The operator wants more than this.
        tape.constant([max(np.nextafter(np.float32(least), np.float32(0)), _ANY_SCORE)], np.float32),
    )

    row, place = part(chosen, 0, 1), part(chosen, 2, 1)
    count, classes = tape.size(best, 1), len(head.classes)
    at = op("Add", op("Mul", row, count), place)
    label = op("Gather", tape.reshape(labels, -1), at)

    def of_classes(field: str, chosen: str) -> str:
        """`chosen` is [objects, any number]."""
        lines = op("Add", tape.reshape(op("Mul", row, tape.constant(classes)), -1, 1), chosen)
        return op(
            "Gather", tape.reshape(scores[field], -1), op("Add", op("Mul", lines, count), tape.reshape(place, -1, 1))
        )

    own = tape.reshape(label, -1, 1)
    return {
        "row": row,
        "mean": op("Gather", tape.reshape(corners, -1, 4), at),
        "std": op("Gather", tape.reshape(std, -1, 4), at),
        "share": op("Gather", tape.reshape(share, -1), at),
        "probs": of_classes("mean", tape.constant([range(classes)])),
        "prediction": label,
        "score": tape.reshape(of_classes("mean", own), -1),
        **{field: tape.reshape(of_classes(field, own), -1) for field in ("entropy", "mutual_information")},
    }


def _write_grid(tape: Tape, strides: Iterable[int], sides: str) -> tuple[str, str]:
    """Each cell's x, y, x, y on its feature map, and the stride of that as [cells, 1]."""
    op, cells, steps = tape.op, [], []
    for stride in strides:
        counts = op("Add", op("Cast", sides, to=TensorProto.INT64), tape.constant(stride - 1))
        counts = op("Div", counts, tape.constant(stride))
        across, down = (op("Gather", counts, tape.constant([at])) for at in (0, 1))
        at = tape.reshape(tape.count_to(op("Mul", across, down)), -1, 1)
        y = op("Div", at, across)
        x = op("Sub", at, op("Mul", y, across))
        cells.append(op("Concat", x, y, x, y, axis=1))
        steps.append(op("Expand", tape.constant(stride), op("Shape", at)))
    return op("Cast", op("Concat", *cells, axis=0), to=_DOUBLE), op("Cast", op("Concat", *steps, axis=0), to=_DOUBLE)


def write_in_photo(tape: Tape, objects: Mapping[str, str], frame: str) -> dict[str, str]:
    """From the input's pixels to a photo's, as `Frame.objects` does, and without those that lie in the padding."""
    op = tape.op
    scale, shift, lowest, highest = (op("Gather", frame, tape.constant(at)) for at in range(4))
    boxes = op("Min", op("Max", op("Add", op("Mul", objects["mean"], scale), shift), lowest), highest)
    start, end = (op("Gather", boxes, tape.constant(columns), axis=1) for columns in ([0, 1], [2, 3]))
    is_thick = op("Greater", op("Sub", end, start), tape.constant(0, np.float64))
    is_left = op("And", *(op("Gather", is_thick, tape.constant(at), axis=1) for at in (0, 1)))
    kept = tape.reshape(op("NonZero", is_left), -1)
    moved = {name: op("Mul", objects[name], scale) for name in ("std", "margin") if name in objects}
    return {name: op("Gather", tensor, kept) for name, tensor in {**objects, **moved, "mean": boxes}.items()}
