"""Sites that a model has in principle, but that no tensor stands for."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

from onnx import NodeProto

from onnxdrop.graph.protos import OWN_DOMAINS, subgraphs
from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.flow import Flow, FlowNode
from onnxdrop.passes.sites.lineage import Lineage
from onnxdrop.passes.sites.site import KINDS


@dataclass(frozen=True)
class Unseen:
    """A notice for whoever asks for one of `kinds`."""

    kinds: tuple[str, ...]
    notice: str


def behind_fusions(lineage: Lineage, quantized: Counter[str]) -> Iterator[Unseen]:
    fused = Counter(node.op for node, probabilities in lineage.attentions.items() if probabilities is None)
    for op, count in fused.items():
        yield Unseen(
            ("attention",),
            f"the fused operator {op} hides {_sites(count, 'attention')}: its probabilities are not a tensor of the "
            "graph. To reach them, use the model as it was before attention was fused, or export it with an opset "
            "below 23.",
        )
    biased = Counter(
        node.op
        for node in lineage.residuals
        if node.op in operators.FUSED_BIAS and node.input(operators.FUSED_BIAS[node.op])
    )
    for op, count in biased.items():
        yield Unseen(
            ("attention-out", "ffn"),
            f"the fused operator {op} adds the bias of {count} residual branch{'es' * (count > 1)} itself, so "
            "dropout there leaves the bias in place.",
        )
    for kind, count in quantized.items():
        yield Unseen(
            (kind,),
            f"integer operators hide {_sites(count, kind)}: their values have no one fixed scale. To reach them, "
            "quantise the model dynamically or in the QDQ format.",
        )


def behind_reshapes(count: int) -> Iterator[Unseen]:
    if count:
        yield Unseen(
            ("conv",),
            f"a reshape between a convolution and its activation hides the channels of {_sites(count, 'conv')}. "
            "For dropout of single elements there, choose the activation's tensor by name.",
        )


def behind_calls(flow: Flow) -> Iterator[Unseen]:
    calls = {node.op for node in nodes_holding(flow, operators.LAYERS) if not any(subgraphs(node.proto.attribute))}
    if calls:
        yield Unseen(
            KINDS,
            f"layers inside model-local functions, such as {min(calls)}, are not searched for sites. To reach them, "
            "run onnx.inliner.inline_local_functions on the model first.",
        )
    flows = {node.op for node in nodes_holding(flow, operators.LAYERS)} - calls
    if flows:
        yield Unseen(
            KINDS,
            f"layers inside the subgraphs of {' and '.join(sorted(flows))} nodes are not searched for sites.",
        )


def behind_unknown_operators(flow: Flow) -> Iterator[Unseen]:
    """Nodes of other domains that have weights, such as those that onnxruntime saves at its highest level."""
    functions = {each.domain for each in flow.model.functions}
    unknown = {
        node.op
        for node in flow.nodes
        if node.data
        and node.proto.domain not in {*operators.DOMAINS, *functions}
        and any((weights := flow.stored(name)) and len(weights.dims) > 1 for name in node.inputs)
    }
    if unknown:
        yield Unseen(
            KINDS,
            f"the operator {min(unknown)} has weights but is unknown here, so it gets no site. Use the model as it "
            "was before a runtime optimised it, or choose tensors by name.",
        )


def nodes_holding(flow: Flow, op_types: Container[str]) -> Iterator[FlowNode]:
    """The nodes of the main graph that have one of `op_types` inside a subgraph or a called function."""
    bodies = {
        (each.domain, each.name, each.overload): each for each in flow.model.functions if each.domain not in OWN_DOMAINS
    }
    known: dict[tuple[str, str, str], bool] = {}

    def holds(node: NodeProto) -> bool:
        key = (node.domain, node.op_type, node.overload)
        if key in bodies and key not in known:
            known[key] = False
            known[key] = any(inner.op_type in op_types or holds(inner) for inner in bodies[key].node)
        return known.get(key, False) or any(
            inner.op_type in op_types or holds(inner) for _, graph in subgraphs(node.attribute) for inner in graph.node
        )

    return (node for node in flow.nodes if holds(node.proto))


def _sites(count: int, kind: str) -> str:
    return f"{count} {kind} site{'s' * (count > 1)}"
