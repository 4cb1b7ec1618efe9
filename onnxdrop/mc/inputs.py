"""Which of a model's inputs hold rows, and checking a caller's arrays against them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import helper

from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape, named_batch_axis
from onnxdrop.graph.rows import RowAnalysis, Rows
from onnxdrop.graph.rows_fixed import loosened
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.signature import Array, InputSpec, cast, convertible, matches


def read_inputs(tracer: Tracer) -> tuple[InputSpec, ...]:
    """The inputs of the tracer's model, less onnxdrop's own. One that no output needs is optional."""
    graph = tracer.model.graph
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
    candidates = [spec for spec in specs if spec.name not in stored and spec.shape != ()]
    axes = _row_axes(tracer, sorted(candidates, key=lambda spec: (spec.optional, named_batch_axis(spec.shape) is None)))
    return tuple(replace(spec, row_axis=axes.get(spec.name)) for spec in specs)


def fixed_batch(specs: Sequence[InputSpec]) -> int | None:
    """The number of rows that the model takes at a time, if it fixes one."""
    sizes = [spec.shape[spec.row_axis] for spec in specs if spec.shape and spec.row_axis is not None]
    return next((size for size in sizes if isinstance(size, int)), None) or None


def check_feeds(specs: Sequence[InputSpec], given: Mapping[str, ArrayLike]) -> tuple[dict[str, Array], int]:
    """The arrays in the model's dtypes, and their number of rows."""
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must map names to arrays, but is a {type(given).__name__}. {_takes(specs)}")
    if unknown := [name for name in given if name not in {spec.name for spec in specs}]:
        raise InputError(f"the model has no input {unknown[0]!r}. {_takes(specs)}")
    if missing := [spec.name for spec in specs if spec.name not in given and not spec.optional]:
        raise InputError(f"input {missing[0]!r} is missing. {_takes(specs)}")
    feeds = {spec.name: _checked(spec, given[spec.name]) for spec in specs if spec.name in given}
    counts = {s.name: feeds[s.name].shape[s.row_axis] for s in specs if s.name in feeds and s.row_axis is not None}
    if len(set(counts.values())) > 1:
        told = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"every input must have the same number of rows, but {told}. Give each row to each input.")
    count = next(iter(counts.values()), 1)
    if count == 0:
        raise InputError(f"input {next(iter(counts))!r} has no rows. Give at least one.")
    return feeds, count


def check_row_ids(row_ids: ArrayLike | None, count: int) -> NDArray[np.int64]:
    if row_ids is None:
        return np.arange(count, dtype=np.int64)
    ids = np.asarray(row_ids)
    if ids.shape != (count,) or ids.dtype.kind not in "iu":
        raise InputError(
            f"row_ids must hold one 64-bit integer for each of the {count} rows, but is {ids.dtype} {list(ids.shape)}."
        )
    return ids.astype(np.int64)


def _checked(spec: InputSpec, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{_expects(spec)}, but what was given is not an array ({error}).") from error
    pattern = spec.shape and [None if axis == spec.row_axis else size for axis, size in enumerate(spec.shape)]
    fits = matches(array.shape, pattern) if pattern is not None else array.ndim > 0 or spec.row_axis is None
    if not fits or not convertible(array.dtype, spec):
        way_out = "Convert it" if fits else "Reshape it" if array.ndim >= len(pattern or ()) else "Add the missing axes"
        raise InputError(f"{_expects(spec)}, but was given {array.dtype} {list(array.shape)}. {way_out}.")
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


def _row_axes(tracer: Tracer, specs: list[InputSpec]) -> dict[str, int]:
    """The axis named like a batch, else the first, unless the graph mixes along the first and not the second."""
    if not specs:
        return {}
    lead = specs[0]
    if (named := named_batch_axis(lead.shape)) is not None:
        return _followers(tracer, specs, named)
    first = _followers(tracer, specs, 0)
    shape = lead.shape or ()
    fixed = len(shape) > 2 and (shape[1] == 1 or isinstance(shape[0], int))
    if fixed or (len(shape) > 1 and not isinstance(shape[1], int)):
        second = _followers(tracer, specs, 1)
        if shape[0] != 1 and not _keeps_apart(tracer, specs, first) and _keeps_apart(tracer, specs, second):
            return second
    return first


def _followers(tracer: Tracer, specs: list[InputSpec], axis: int) -> dict[str, int]:
    """The row axes of the inputs that have as many rows as the first."""
    lead, *others = specs
    size: Any = lead.shape[axis] if lead.shape else None
    axes = {lead.name: axis}
    for spec in others:
        shape = spec.shape or (None,)
        at = named_batch_axis(spec.shape)
        at = min(axis, len(shape) - 1) if at is None else at
        if isinstance(size, str) and size in shape:
            axes[spec.name] = shape.index(size)
        elif isinstance(shape[at], int):
            if shape[at] == size:
                axes[spec.name] = at
        elif not _may_differ(tracer, axes, spec.name, at):
            axes[spec.name] = at
    return axes


def _may_differ(tracer: Tracer, axes: Mapping[str, int], name: str, axis: int) -> bool:
    """Whether the model takes one length on this input and another number of rows, as with queries and documents."""
    shapes = {each: list(shape) for each, shape in example_shapes(tracer.model).items()}
    if not {*axes, name} <= shapes.keys():
        return False
    for each, at in axes.items():
        shapes[each][at] = 2
    shapes[name][axis] = 3
    facts = tracer.run(shapes)
    return all(facts[value.name].sizes is not None for value in tracer.model.graph.output)


def _keeps_apart(tracer: Tracer, specs: list[InputSpec], axes: dict[str, int]) -> bool:
    graph, shapes = tracer.model.graph, example_shapes(tracer.model)
    # Each open size stands for a long axis here, whichever turns out to be the batch.
    for spec in specs:
        if spec.shape is not None:
            shapes[spec.name] = tuple(size if isinstance(size, int) else 32 for size in spec.shape)
    nodes: flow.Nodes = graph.node
    if batch := fixed_batch([replace(spec, row_axis=axes.get(spec.name)) for spec in specs]):
        nodes = loosened(tracer, nodes, shapes, axes, batch)
    analysis = RowAnalysis(tracer, nodes, shapes, axes)
    outputs = [value.name for value in graph.output]
    roles = map(analysis.role, outputs)
    return analysis.obstacle(nodes, outputs) is None and all(isinstance(r, Rows) and r.count == 1 for r in roles)
