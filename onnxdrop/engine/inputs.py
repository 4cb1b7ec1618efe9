"""What a model takes, and checking a caller's arrays against it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, helper

from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.runtime.providers import Device
from onnxdrop.runtime.resident import Resident, adopt
from onnxdrop.signature import Array, InputSpec, cast, convertible, holds_pixels, matches

_CPU = Device("cpu")


def declared_inputs(graph: GraphProto) -> list[InputSpec]:
    """The inputs, less onnxdrop's own, with no rows yet. One that no output needs is optional."""
    stored = {tensor.name for tensor in graph.initializer}
    used = {name for node in graph.node for name in flow.reads(node)} | {value.name for value in graph.output}
    specs = []
    for value in graph.input:
        if value.name in (schema.KEYS, schema.ACTIVE):
            continue
        if not value.type.tensor_type.elem_type:
            raise ModelError(
                f"input {value.name!r} is a {value.type.WhichOneof('value') or 'value of no type'}, but inputs must be "
                "tensors. Export the model with tensor inputs, or use `onnxdrop enable` and run it yourself."
            )
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        optional = value.name in stored or value.name not in used
        specs.append(InputSpec(value.name, dtype, declared_shape(value), None, optional))
    return specs


def check_feeds(
    specs: Sequence[InputSpec], given: Mapping[str, ArrayLike], device: Device = _CPU
) -> tuple[dict[str, Array], int]:
    """The arrays in the model's dtypes, and their number of rows. Those that are on `device` stay there."""
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must map names to arrays, but is a {type(given).__name__}. {_takes(specs)}")
    fed = [spec for spec in specs if spec.name in given]
    if len(fed) < len(given):
        unknown = next(name for name in given if all(name != spec.name for spec in fed))
        raise InputError(f"the model has no input {unknown!r}. {_takes(specs)}")
    if len(fed) < len(specs) and (missing := [spec for spec in specs if spec not in fed and not spec.optional]):
        raise InputError(f"input {missing[0].name!r} is missing. {_takes(specs)}")
    feeds, counts = {}, {}
    for spec in fed:
        feeds[spec.name] = _checked(spec, given[spec.name], device)
        if spec.row_axis is not None:
            counts[spec.name] = feeds[spec.name].shape[spec.row_axis]
    if len(set(counts.values())) > 1:
        told = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"every input must have the same number of rows, but {told}. Give each row to each input.")
    count = next(iter(counts.values()), 1)
    if count == 0:
        raise InputError(f"input {next(iter(counts))!r} has no rows. Give at least one.")
    return feeds, count


def check_row_ids(row_ids: ArrayLike, count: int) -> NDArray[np.int64]:
    ids = np.asarray(row_ids)
    if ids.shape != (count,) or ids.dtype.kind not in "iu":
        raise InputError(
            f"row_ids must hold one 64-bit integer for each of the {count} rows, but is {ids.dtype} {list(ids.shape)}."
        )
    return ids.astype(np.int64)


def _checked(spec: InputSpec, value: ArrayLike, device: Device) -> Any:
    try:
        array = adopt(value, device)
        array = array if isinstance(array, Resident) and array.dtype == spec.dtype else np.asarray(array)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InputError(f"{_expects(spec)}, but what was given is not an array ({error}).") from error
    pattern = spec.shape and [None if axis == spec.row_axis else size for axis, size in enumerate(spec.shape)]
    fits = matches(array.shape, pattern) if pattern is not None else array.ndim > 0 or spec.row_axis is None
    if not fits or not convertible(array.dtype, spec):
        way_out = "Convert it" if fits else "Reshape it" if array.ndim >= len(pattern or ()) else "Add the missing axes"
        raise InputError(f"{_expects(spec)}, but was given {array.dtype} {list(array.shape)}. {way_out}.")
    if isinstance(array, Resident):
        return array
    if spec.row_axis == 0 and holds_pixels(array.dtype, array.shape[1:], spec):
        raise InputError(
            f"{_expects(spec)}, but was given images as {array.dtype}. Scale them as it expects, and give floats."
        )
    converted, lost = cast(array, spec)
    if lost is not None:
        raise InputError(
            f"{_expects(spec)}, but holds the {array.dtype} value {array.item(lost)} at {list(lost)}, which "
            f"{spec.dtype} cannot hold. Correct the data."
        )
    return np.asarray(converted, order="C")


def _takes(specs: Sequence[InputSpec]) -> str:
    return f"The model takes {', '.join(f'{spec.name!r} ({spec.describe()})' for spec in specs) or 'nothing'}."


def _expects(spec: InputSpec) -> str:
    return f"input {spec.name!r} expects {spec.describe()}"
