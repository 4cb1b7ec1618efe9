"""Nodes of the domain `ai.onnxdrop.sparse`. Positional arguments are tensor names: the inputs, then the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto, helper, numpy_helper

from onnxdrop import schema
from onnxdrop.errors import OptionError
from onnxdrop.ops._dropout import _integer

_DTYPES = ("float32", "float64", "float16")


@dataclass(frozen=True)
class Fragment:
    """Nodes in running order, the types of their results, and the opset import that they need.

    ONNX cannot infer a shape through a custom operator, so what follows one relies on `value_info`.
    """

    nodes: tuple[NodeProto, ...]
    value_info: tuple[ValueInfoProto, ...]
    opset_import: OperatorSetIdProto

    def add_to(self, model: ModelProto) -> None:
        """Append all three to `model`, in place. An import or a type that it already declares is kept."""
        graph = model.graph
        graph.node.extend(self.nodes)
        declared = {info.name for info in (*graph.output, *graph.value_info)}
        graph.value_info.extend(info for info in self.value_info if info.name not in declared)
        if all(entry.domain != self.opset_import.domain for entry in model.opset_import):
            model.opset_import.append(self.opset_import)


def window_sparse(
    x: str,
    w: str,
    input_start: str,
    y: str,
    *,
    output_window: int,
    output_start: str | None = None,
    bias: str | None = None,
    dtype: DTypeLike = np.float32,
    batch: int | str | None = None,
    name: str = "",
) -> Fragment:
    """Multiply each row of `x` by its own window of `w`. Without `output_start`, every window starts at row 0.

    `dtype` and `batch`, a size or a symbol, describe `y` in its `value_info`.
    """
    window = _integer(schema.OUTPUT_WINDOW, output_window, lowest=0)
    result = _typed(y, dtype, [batch, window])
    nodes: list[NodeProto] = []
    starts = _starts(nodes, input_start, output_start, y)
    inputs = [x, w, *starts, _bias(nodes, bias, w, dtype, y)]
    return _fragment(nodes, schema.WINDOW_SPARSE, inputs, [result], name, {schema.OUTPUT_WINDOW: window})


def window_sparse_grad(
    dy: str,
    w: str,
    input_start: str,
    dx: str,
    *,
    input_window: int,
    output_start: str | None = None,
    dtype: DTypeLike = np.float32,
    batch: int | str | None = None,
    name: str = "",
) -> Fragment:
    """The gradient with respect to `x` of the `window_sparse` node that has the same weights and starts."""
    window = _integer(schema.INPUT_WINDOW, input_window, lowest=0)
    result = _typed(dx, dtype, [batch, window])
    nodes: list[NodeProto] = []
    inputs = [dy, w, *_starts(nodes, input_start, output_start, dx)]
    return _fragment(nodes, schema.WINDOW_SPARSE_GRAD, inputs, [result], name, {schema.INPUT_WINDOW: window})


def window_sparse_accumulate(
    w: str,
    x: str,
    dy: str,
    input_start: str,
    scale: str,
    new_w: str,
    *,
    after: str | None,
    output_start: str | None = None,
    bias: str | None = None,
    new_bias: str | None = None,
    dtype: DTypeLike = np.float32,
    shape: Sequence[int | None] = (None, None),
    name: str = "",
) -> Fragment:
    """Add `scale` times the gradients of the weights and the bias to `w` and `bias`.

    `after` has no default, because leaving it out by mistake is a silent fault: it names the output of the
    `window_sparse_grad` node that reads `w`, which an update in place must wait for. It is None if there is none.
    `dtype` and `shape` describe `w`.
    """
    if (bias is None) != (new_bias is None):
        raise OptionError(f"bias and new_bias go together, but are {bias!r} and {new_bias!r}. Give both or neither.")
    if len(shape) != 2:
        raise OptionError(f"shape must be (output size, input size), but is {shape!r}.")
    results = [
        _typed(new_w, dtype, shape),
        _typed(f"{new_w}.unused_bias" if new_bias is None else new_bias, dtype, shape[:1]),
    ]
    nodes: list[NodeProto] = []
    starts = _starts(nodes, input_start, output_start, new_w)
    inputs = [w, _bias(nodes, bias, w, dtype, new_w), x, dy, *starts, scale, dy if after is None else after]
    return _fragment(nodes, schema.WINDOW_SPARSE_ACCUMULATE, inputs, results, name, {})


def _starts(nodes: list[NodeProto], input_start: str, output_start: str | None, stem: str) -> tuple[str, str]:
    if output_start is None:
        output_start = f"{stem}.output_start"
        nodes.append(helper.make_node("Sub", [input_start, input_start], [output_start]))
    return input_start, output_start


def _bias(nodes: list[NodeProto], bias: str | None, w: str, dtype: DTypeLike, stem: str) -> str:
    """The operators have no optional inputs, so a missing bias is zeros. These nodes are valid from opset 9."""
    if bias is not None:
        return bias
    shape, axis, rows, zeros = (f"{stem}.{part}" for part in ("weight_shape", "row_axis", "rows", "bias"))
    nodes += [
        helper.make_node("Shape", [w], [shape]),
        helper.make_node("Constant", [], [axis], value=numpy_helper.from_array(np.zeros(1, np.int64))),
        helper.make_node("Gather", [shape, axis], [rows]),
        helper.make_node("ConstantOfShape", [rows], [zeros], value=numpy_helper.from_array(np.zeros(1, dtype))),
    ]
    return zeros


def _typed(name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> ValueInfoProto:
    try:
        known = dtype is not None and np.dtype(dtype).name in _DTYPES
    except TypeError:
        known = False
    if not known:
        raise OptionError(f"dtype must be one of NumPy's {', '.join(_DTYPES)}, but is {dtype!r}.")
    sizes = [size if size is None or isinstance(size, str) else _integer("a size", size, lowest=0) for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)


def _fragment(
    nodes: list[NodeProto],
    op_type: str,
    inputs: list[str],
    results: list[ValueInfoProto],
    name: str,
    attributes: dict[str, int],
) -> Fragment:
    outputs = [result.name for result in results]
    if not all([*inputs, *outputs]):
        raise OptionError(f"{op_type} needs a name for each tensor, but one is empty in {[*inputs, *outputs]}.")
    node = helper.make_node(op_type, inputs, outputs, name=name or None, domain=schema.SPARSE_DOMAIN)
    node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    return Fragment((*nodes, node), tuple(results), helper.make_opsetid(schema.SPARSE_DOMAIN, schema.DOMAIN_VERSION))
