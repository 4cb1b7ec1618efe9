"""What a graph shows of itself, against which a claim about it is checked."""

from collections.abc import Collection

from onnx import ModelProto, TensorProto, ValueInfoProto

from onnxdrop.card.classes import class_labels
from onnxdrop.graph.facts import declared_shape
from onnxdrop.model_io import external

_INDICES = (TensorProto.INT32, TensorProto.INT64)


def weight_lengths(proto: ModelProto) -> set[int]:
    """The length of each axis of each weight."""
    return {length for tensor in external.tensors(proto) for length in tensor.dims}


def table_rows(proto: ModelProto) -> set[int]:
    """The lengths of the weights that could be a table of embeddings."""
    return {tensor.dims[0] for tensor in external.tensors(proto) if len(tensor.dims) == 2}


def fed_inputs(proto: ModelProto) -> list[ValueInfoProto]:
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in stored]


def token_inputs(proto: ModelProto) -> list[ValueInfoProto]:
    """Those that could take a row of token ids."""
    indices = [value for value in fed_inputs(proto) if value.type.tensor_type.elem_type in _INDICES]
    return [value for value in indices if len(declared_shape(value) or "nl") == 2]


def picture_inputs(proto: ModelProto) -> list[ValueInfoProto]:
    """Those that could take an image."""
    return [value for value in fed_inputs(proto) if len(declared_shape(value) or "chw") > 2]


def has_classes(proto: ModelProto, count: int, among: Collection[str] | None = None) -> bool:
    """Whether some output could hold a score for each of so many classes. A single score serves for two."""
    wanted = {count, 1} if count == 2 else {count}
    for value in (each for each in proto.graph.output if among is None or each.name in among):
        shape = declared_shape(value)
        sizes = (None,) if shape is None else shape[1:] or (*shape, 1)
        if not wanted.isdisjoint(sizes):
            return True
        # In [rows, tokens, 768], or in [rows], the open axis is not that of the classes.
        is_open = not any(isinstance(size, int) and size > 1 for size in sizes) and len(shape or "nc") > 1
        if is_open and not wanted.isdisjoint({*weight_lengths(proto), len(class_labels(proto.graph) or ())} - {0}):
            return True
    return False
