"""Move a model to an opset in which it means the same, and for which onnxruntime has more CUDA kernels.

A kernel serves only the versions of its operator that it was registered for, and any other runs on the CPU.

- Above opset 21, most new versions only add element types, and many have no kernel: MaxPool, Elu, Selu and
  InstanceNormalization, for example. The opset is lowered as far towards 21 as every node allows. It stays if the model
  has functions, or a type that came late, such as bfloat16.
- Clip has a kernel for float16 from opset 12, and Sign has one from 13. The opset is raised for those, if it can be.
"""

from collections.abc import Iterator
from typing import Final

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs

from onnxdrop import model_io, schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.facts import attribute
from onnxdrop.graph.protos import node_protos, standard_opset, subgraphs
from onnxdrop.graph.view import View
from onnxdrop.passes.portable.opset import raise_opset

_BEST: Final = 21
# Up to this opset, a new version differs only in late types and new attributes, but for the pools and those below.
_LAST_KNOWN: Final = 28
_CHANGED: Final = {
    23: ("QuantizeLinear",),
    24: ("Attention",),
    27: ("Range",),
    28: ("BitShift", "Celu", "Mod", "Optional", "OptionalGetElement", "OptionalHasElement"),
}
_POOLS: Final = ("AveragePool", "LpPool", "MaxPool")
_OLD_TYPES: Final = frozenset((*range(TensorProto.BFLOAT16), TensorProto.UINT4, TensorProto.INT4))


def with_cuda_opset(model: model_io.Model) -> model_io.Model:
    """A copy, or the model itself if its opset stays."""
    opset = standard_opset(model.proto)
    op_types = {node.op_type for node in _standard_nodes(model.proto)}
    if opset < 13 and "Sign" in op_types:
        # An older Softmax is spelled with a Reshape of opset 14.
        return _raised(model, 14)
    if opset < 12 and "Clip" in op_types and TensorProto.FLOAT16 in _element_types(model.proto.graph):
        return _raised(model, 12)
    return with_lowest_opset(model)


def with_lowest_opset(model: model_io.Model) -> model_io.Model:
    """As `with_cuda_opset`, but it only lowers, and so leaves every node as it is."""
    proto, opset = model.proto, standard_opset(model.proto)
    if not _BEST < opset <= defs.onnx_opset_version():
        return model
    if proto.functions or not _OLD_TYPES.issuperset(_element_types(proto.graph)):
        return model
    while opset > _BEST and all(_is_as_before(node, opset) for node in _standard_nodes(proto)):
        opset -= 1
    if opset == standard_opset(proto):
        return model
    lowered = model.copy()
    for entry in lowered.proto.opset_import:
        if entry.domain in schema.STANDARD_DOMAINS:
            entry.version = opset
    return lowered


def _standard_nodes(proto: ModelProto) -> Iterator[NodeProto]:
    return (node for node in node_protos(proto) if node.domain in schema.STANDARD_DOMAINS)


def _raised(model: model_io.Model, least: int) -> model_io.Model:
    raised = model.copy()
    try:
        raise_opset(View(raised.proto), least)
    except ModelError:
        return model
    return raised


def _is_as_before(node: NodeProto, opset: int) -> bool:
    """Whether a node with old element types means in `opset` what it means in the one before."""
    if not defs.has(node.op_type, opset - 1, ""):
        return False
    if defs.get_schema(node.op_type, opset).since_version < opset:
        return True
    if opset > _LAST_KNOWN or node.op_type in _CHANGED.get(opset, ()):
        return False
    if node.op_type in _POOLS and _may_start_in_padding(node):
        return False
    return all(each.name in defs.get_schema(node.op_type, opset - 1).attributes for each in node.attribute)


def _may_start_in_padding(pool: NodeProto) -> bool:
    """Before opset 22, shape inference counts a last window that starts past the input, which no kernel computes."""
    if not attribute(pool, "ceil_mode", 0):
        return False
    if attribute(pool, "auto_pad", b"NOTSET").startswith(b"SAME"):
        return True
    kernel = attribute(pool, "kernel_shape", [])
    strides, pads = attribute(pool, "strides", [1] * len(kernel)), attribute(pool, "pads", [0] * 2 * len(kernel))
    return any(stride + pad > size for size, stride, pad in zip(kernel, strides, pads[len(kernel) :], strict=False))


def _element_types(graph: GraphProto) -> Iterator[int]:
    """Those that come in, are stored, or are asked of a node. Any other follows from these."""
    for value in graph.input:
        held = value.type
        while (kind := held.WhichOneof("value")) in ("sequence_type", "optional_type"):
            held = getattr(held, kind).elem_type
        yield held.tensor_type.elem_type
    yield from (tensor.data_type for tensor in graph.initializer)
    yield from (tensor.values.data_type for tensor in graph.sparse_initializer)
    for node in graph.node:
        for each in node.attribute:
            yield from (each.t.data_type, each.sparse_tensor.values.data_type)
            if each.name in ("to", "dtype", "output_dtype", "output_datatype"):
                yield each.i
        for _, inner in subgraphs(node.attribute):
            yield from _element_types(inner)
