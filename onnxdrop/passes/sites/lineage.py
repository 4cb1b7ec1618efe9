"""What each tensor is, found in one pass over the graph.

A tensor inherits from its deepest input, where depth counts layers. So masks, positions, quantisation scales and
the steps of a spelled-out normalisation never disturb the reading, however an exporter writes them.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from onnx import TensorProto

from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.flow import Flow, FlowNode


class Stage(Enum):
    INPUT = auto()
    LOOKUP = auto()
    DENSE = auto()
    CONV = auto()
    RECURRENT = auto()
    PRODUCT = auto()
    PROBABILITIES = auto()
    CONTEXT = auto()


@dataclass(frozen=True)
class Origin:
    """
    Attributes:
        stage: the last step of substance before this tensor, and `layer` its node.
        activated: an activation has come since.
        merged: a residual sum has come since.
        attended: attention has come since the last activation or residual sum.
        past_attention: attention has come at any earlier point.
        table: the embedding lookup that it all began with.
        axes: a letter for each axis of a feature map: n for rows, c for channels, s for space.
    """

    stage: Stage = Stage.INPUT
    depth: int = 0
    layer: FlowNode | None = None
    activated: bool = False
    merged: bool = False
    attended: bool = False
    past_attention: bool = False
    table: FlowNode | None = None
    axes: str = ""


@dataclass(frozen=True)
class Residual:
    """`node` adds `branch` to `skip`, which is a copy of `fork`, where the branch began."""

    node: FlowNode
    branch: str
    skip: str
    fork: str | None


@dataclass
class Lineage:
    """
    Attributes:
        layers: each layer that has weights, and its data input.
        attentions: each node that weighs values, and its probabilities, or None where it computes them itself.
        activations: the first nonlinear node after each dense layer or convolution.
        base: for the result of elementwise steps, the one tensor that they all started from.
    """

    origins: dict[str, Origin] = field(default_factory=dict)
    layers: dict[FlowNode, str] = field(default_factory=dict)
    attentions: dict[FlowNode, str | None] = field(default_factory=dict)
    residuals: dict[FlowNode, Residual] = field(default_factory=dict)
    activations: list[FlowNode] = field(default_factory=list)
    base: dict[str, str] = field(default_factory=dict)


def follow(flow: Flow) -> Lineage:
    lineage = Lineage(dict.fromkeys([*flow.inputs, *flow.carried, *flow.filled], Origin()))
    for node in flow.nodes:
        if not node.data:
            continue
        inherited = max((lineage.origins[name] for name in node.data), key=lambda each: (each.depth, each.activated))
        origin = _step(flow, lineage, node, inherited)
        pending = origin.stage in (Stage.DENSE, Stage.CONV) and not origin.activated
        if pending and _activates(flow, node) and not _bounds_norm(flow, node):
            lineage.activations.append(node)
            origin = replace(origin, activated=True, attended=False)
        lineage.origins.update(dict.fromkeys(node.outputs, origin))
        bases = {lineage.base.get(name, name) for name in node.data}
        if node.op in operators.ELEMENTWISE and node.op != "DynamicQuantizeLinear" and len(bases) == 1:
            lineage.base[node.output] = bases.pop()
    return lineage


def kernel(flow: Flow, node: FlowNode) -> tuple[int, ...] | None:
    """A convolution's size along each axis of space."""
    weights = flow.stored(node.input(operators.CONVOLUTIONS[node.op]))
    if sizes := node.attribute("kernel_shape"):
        return tuple(sizes)
    if weights is None:
        return None
    return tuple(weights.dims[1:-1] if node.op.startswith("Nhwc") else weights.dims[2:])


def _step(flow: Flow, lineage: Lineage, node: FlowNode, inherited: Origin) -> Origin:
    def begin(stage: Stage, axes: str = "") -> Origin:
        attention = stage is Stage.CONTEXT
        return Origin(
            stage,
            inherited.depth + 1,
            node,
            attended=attention or inherited.attended,
            past_attention=attention or inherited.past_attention,
            table=inherited.table or (node if stage is Stage.LOOKUP else None),
            axes=axes,
        )

    def layer(stage: Stage, data: str, axes: str = "") -> Origin:
        lineage.layers[node] = data
        return begin(stage, axes)

    if node.op in operators.PRODUCTS:
        factors = _varying_factors(flow, node)
        if len(factors) == 1:
            return layer(Stage.DENSE, factors[0])
        for name in factors:
            if lineage.origins[name].stage is Stage.PROBABILITIES:
                lineage.attentions[node] = name
                return begin(Stage.CONTEXT)
        return begin(Stage.PRODUCT) if factors else inherited
    if node.input(0) in flow.varying:
        if node.op in operators.DENSE:
            return layer(Stage.DENSE, node.inputs[0])
        if node.op in operators.CONVOLUTIONS:
            return layer(Stage.CONV, node.inputs[0], _conv_axes(flow, node))
        if node.op in operators.RECURRENT:
            return layer(Stage.RECURRENT, node.inputs[0])
    if node.op in operators.FUSED_ATTENTION:
        lineage.attentions[node] = None
        return begin(Stage.CONTEXT)
    if _is_softmax(flow, node):
        return begin(Stage.PROBABILITIES)
    if inherited.stage is Stage.INPUT and _is_lookup(flow, node):
        return begin(Stage.LOOKUP)
    if residual := _residual(flow, lineage, node):
        lineage.residuals[node] = residual
        return replace(inherited, merged=True, activated=False, attended=False)
    if inherited.axes and (axes := _moved_axes(flow, node, inherited.axes)) != inherited.axes:
        return replace(inherited, axes=axes)
    return inherited


def _varying_factors(flow: Flow, node: FlowNode) -> list[str]:
    if node.op == "Einsum" and len(node.inputs) != 2:
        return []
    factors = [name for index in operators.PRODUCTS[node.op] if (name := node.input(index)) in flow.varying]
    # A graph for training takes its weights as inputs.
    if len(factors) == 2 and factors[1] not in flow.producer:
        shape = flow.declared_shape(factors[1]) or ()
        if node.op == "Gemm" or (len(shape) == 2 and all(isinstance(size, int) for size in shape)):
            return factors[:1]
    return factors


def _is_softmax(flow: Flow, node: FlowNode) -> bool:
    if node.op != "Div":
        return node.op in operators.SOFTMAXES
    above, below = (flow.producer.get(node.input(index)) for index in (0, 1))
    return bool(above and below and above.op == "Exp" and below.op == "ReduceSum")


def _is_lookup(flow: Flow, node: FlowNode) -> bool:
    if node.op not in operators.LOOKUPS:
        return node.op in operators.FUSED_EMBEDDINGS
    table = flow.stored(node.input(0))
    indices = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
    return table is not None and len(table.dims) == 2 and table.data_type not in indices


def _activates(flow: Flow, node: FlowNode) -> bool:
    if node.op in operators.ACTIVATIONS or node.op == "GemmFastGelu":
        return True
    if node.op in operators.SCALES:
        # A static quantiser drops a Relu, and sets the zero point to the type's lowest value instead.
        name = node.input(operators.SCALES[node.op] + 1)
        zero = flow.stored(name)
        return zero is not None and flow.numbers(name) == [operators.LOWEST.get(zero.data_type)]
    if node.op in operators.PRODUCTS or node.op in operators.CONVOLUTIONS:
        return bool(node.attribute("activation"))
    return node.op == "Max" and len(node.data) == 1


def _bounds_norm(flow: Flow, node: FlowNode | None) -> bool:
    """Whether the node clamps or quantises a length or a variance. That is a divisor, which must never be dropped."""
    while node is not None and len(node.data) == 1 and node.op not in operators.LAYERS:
        squares = node.op in operators.MULTIPLIES and node.input(0) == node.input(operators.MULTIPLIES[node.op])
        if squares or node.op in operators.MAGNITUDES:
            return True
        node = flow.producer.get(node.data[0])
    return False


def _residual(flow: Flow, lineage: Lineage, node: FlowNode) -> Residual | None:
    if node.op not in operators.SUMS:
        return None
    terms = [node.input(index) for index in operators.SUMS[node.op]]
    if terms[0] == terms[1] or not all(name in flow.varying for name in terms):
        return None
    for branch, skip in (terms, terms[::-1]):
        ending, other = lineage.origins[branch], lineage.origins[skip]
        if ending.merged or ending.stage not in (Stage.DENSE, Stage.CONV, Stage.CONTEXT):
            continue
        fork = _fork(flow, skip)
        shallower = other.depth < ending.depth
        # Without a fork, the skip is a projection, or the sum that the other half of a parallel block went into.
        projected = shallower and ending.stage is Stage.CONV and other.stage is Stage.CONV
        if (fork and shallower) or projected or (not fork and flow.producer.get(skip) in lineage.residuals):
            return Residual(node, branch, skip, fork)
    return None


def _fork(flow: Flow, tensor: str) -> str | None:
    """The nearest tensor with several readers that `tensor` is a copy or a multiple of."""
    while len(flow.readers[tensor]) < 2:
        node = flow.producer.get(tensor)
        if node is None or not (flow.carries(node) or (node.op in operators.MULTIPLIES and len(node.data) == 1)):
            return None
        tensor = node.data[0]
    return tensor


def _conv_axes(flow: Flow, node: FlowNode) -> str:
    sizes = kernel(flow, node)
    if not sizes:
        return ""
    space = "s" * len(sizes)
    return f"n{space}c" if node.op.startswith("Nhwc") or node.attribute("channels_last") else f"nc{space}"


def _moved_axes(flow: Flow, node: FlowNode, axes: str) -> str:
    """The letters after `node`; none when they cannot be followed."""
    if node.op == "Transpose":
        order = node.attribute("perm") or range(len(axes) - 1, -1, -1)
        return "".join(axes[index] for index in order) if sorted(order) == list(range(len(axes))) else ""
    if node.op in ("Squeeze", "Unsqueeze") or (node.op.startswith("Reduce") and not node.attribute("keepdims", 1)):
        named = node.attribute("axes") or flow.numbers(node.input(1))
        if not named:
            return ""
        if node.op != "Unsqueeze":
            gone = {index % len(axes) for index in named}
            return "".join(letter for index, letter in enumerate(axes) if index not in gone)
        rank = len(axes) + len(named)
        added, rest = {index % rank for index in named}, iter(axes)
        return "".join("s" if index in added else next(rest, "s") for index in range(rank))
    if node.op == "Reshape":
        # Group normalisation is exported as a reshape to groups, and one back to the shape of its input.
        neighbours = (flow.producer.get(node.input(0)), flow.only_reader(node.output))
        return axes if any(each and each.op == "InstanceNormalization" for each in neighbours) else ""
    return "" if node.op == "Flatten" else axes
