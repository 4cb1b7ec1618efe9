"""Inputs for a model when nobody has given any."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from onnx import ModelProto, TypeProto, helper

from onnxdrop import schema
from onnxdrop.graph.features import features_of
from onnxdrop.signature import with_known_categories

# Sizes for open axes, in the order in which to try them.
OPEN_SIZES: Final = (2, 1, 32, 224)


def defaults(model: ModelProto) -> set[str]:
    graph = model.graph
    return {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}


def made_up_feeds(model: ModelProto, size: int, flag: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and values for the other required inputs. Booleans are `flag`."""
    generator, skipped = np.random.default_rng(flag), {*given, *defaults(model)}
    feeds = {
        info.name: np.zeros((1, 4), np.int64)
        if info.name == schema.KEYS
        else _make_up(info.type, size, flag, generator)
        for info in model.graph.input
        if info.name not in skipped
    }
    for name, features in features_of(model.graph).items():
        if name in feeds:
            feeds[name] = with_known_categories(feeds[name], features, generator)
    return feeds | dict(given)


def _make_up(kind: TypeProto, size: int, flag: bool, generator: np.random.Generator) -> Any:
    if kind.HasField("optional_type"):
        return _make_up(kind.optional_type.elem_type, size, flag, generator)
    if kind.HasField("sequence_type"):
        return [_make_up(kind.sequence_type.elem_type, size, flag, generator) for _ in range(2)]
    if not kind.tensor_type.elem_type:
        raise NotImplementedError("only tensors, sequences and optionals can be made up as inputs")
    dims = kind.tensor_type.shape.dim
    shape = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else size for dim in dims]
    if len(shape) > 1 and dims[0].dim_value <= 0:
        shape[0] = min(shape[0], 2)
    dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if dtype.kind == "O":
        return np.full(shape, "text", dtype)
    if dtype.kind in "biu":
        # 0 and 1 are valid as nearly any index, count or mask.
        return np.asarray(np.ones(shape) if flag else generator.integers(0, 2, shape) * bool(shape)).astype(dtype)
    # A scalar may be a ratio, and a tensor may go into a logarithm.
    values = generator.standard_normal(shape) if shape and not flag else generator.uniform(0.1, 0.9, shape)
    return np.asarray(values).astype(dtype)
