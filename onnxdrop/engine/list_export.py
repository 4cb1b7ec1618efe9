"""A task's list as the outputs of an export. As in an .npz file, each field runs over the entries of all rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.origins import spatial_axes
from onnxdrop.signature import InputSpec
from onnxdrop.tasks.common.task import Task

# A calibration's part: it gives the fields of the entries that it keeps.
ListAmendment = Callable[[flow.Tape, Mapping[str, str]], Mapping[str, str]]


def write_list_outputs(
    tape: flow.Tape,
    task: Task,
    statistics: Mapping[str, Mapping[str, str]],
    specs: Sequence[InputSpec],
    amend: ListAmendment | None,
    *,
    is_framed: bool,
) -> list[ValueInfoProto]:
    """With `is_framed`, the graph is to have the tensor FRAME, which leads back to a photo's pixels."""
    op, image = tape.op, task.row_input(specs, [])
    shape = image.shape or (None,) * 4
    axes = [len(shape) + axis for axis in spatial_axes(shape[-3:])[::-1]]
    sides = op("Cast", op("Gather", op("Shape", image.name), tape.constant(axes)), to=TensorProto.DOUBLE)
    rows = tape.size(image.name, 0) if len(shape) == 4 else tape.constant([1])
    shaped = {
        name: {field: _by_row(tape, tensor, rows) for field, tensor in fields.items()}
        for name, fields in statistics.items()
    }
    found: Mapping[str, str] = task.write_list(tape, shaped, sides)
    found = amend(tape, found) if amend else found
    row, records, of_rows = task.write_records(tape, found, schema.FRAME if is_framed else None)

    # [rows, entries]
    is_own = op("Cast", op("Equal", tape.reshape(tape.count_to(rows), -1, 1), row), to=TensorProto.DOUBLE)
    nothing = op("Expand", tape.constant(0, np.float64), op("Concat", rows, tape.constant([1]), axis=0))

    def end(name: str, tensor: str, dtype: int, sizes: Sequence[str | int | None]) -> ValueInfoProto:
        op("Identity", tensor if dtype == TensorProto.STRING else op("Cast", tensor, to=dtype), output=name)
        return helper.make_tensor_value_info(name, dtype, sizes)

    counts = tape.reduce("ReduceSum", op("Concat", nothing, is_own, axis=1), 1)
    ends = [end(f"{task.listing}.count", counts, TensorProto.INT64, [None])]
    for field, (tensor, dtype, sizes) in records.items():
        ends.append(end(f"{task.listing}.{field}", tensor, dtype, [task.listing, *sizes]))
    for field, tensor in of_rows.items():
        highest = tape.reduce("ReduceMax", op("Concat", nothing, op("Mul", is_own, tensor), axis=1), 1)
        ends.append(end(field, highest, TensorProto.FLOAT, [None]))
    return ends


def _by_row(tape: flow.Tape, table: str, rows: str) -> str:
    """One that the model gave no axis of rows has two first axes."""
    return tape.reshape(table, rows, tape.op("Gather", tape.op("Shape", table), tape.constant([-2, -1])))
