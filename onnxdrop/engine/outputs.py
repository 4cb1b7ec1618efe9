"""Which of a model's tensors get statistics."""

import re
from collections.abc import Sequence
from typing import Final

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.card.classes import class_labels
from onnxdrop.engine.pooling import POOLED
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.bounds import MOVES
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.rows import FLOATS
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.notices import Notices
from onnxdrop.signature import InputSpec

_RANKERS: Final = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK", "Unique")
# What transformers returns on request: attention maps, the cache of keys and values, and every layer's states.
_BY_PRODUCT: Final = re.compile(
    r"(\w+[._])?(attentions|hidden_states|presents?|past_key_values?|(key|value|kv)_cache|(attn|attention)_(weights|probs|maps?))"
    r"([._]\w+)*|(\w+[._])?(attention|hidden_state)[._]\d+",
    re.IGNORECASE,
)
# What exporters call an output that they were given no name for.
_UNNAMED: Final = re.compile(r"\d+|onnx::.*|/.*|\w+\.\d+|(add|layer_norm|softmax|transpose|cat|clone|view)(_\d+)?")


def without_zipmap(proto: ModelProto, nodes: list[NodeProto]) -> list[NodeProto]:
    """A ZipMap output becomes the table of scores that it wraps."""
    read = {name for node in nodes for name in flow.reads(node)}
    outputs = {value.name: value for value in proto.graph.output}
    for index, node in enumerate(nodes):
        if node.op_type == "ZipMap" and node.output[0] in outputs and node.output[0] not in read:
            nodes[index] = helper.make_node("Identity", node.input, node.output)
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None]))
    return nodes


def outputs_for(proto: ModelProto, nodes: flow.Nodes, settings: Settings, notices: Notices) -> tuple[str, ...]:
    task, asked = settings.listed, settings.outputs
    if task is None:
        return _choose_outputs(proto, nodes, asked, notices)
    if task.is_reduced:
        asked = _choose_outputs(proto, nodes, asked, Notices())
    else:
        _expose(proto, nodes, asked or ())
    declared = declared_outputs(proto)
    if unknown := [name for name in asked or () if name not in declared]:
        raise OptionError(f"the model has no tensor {unknown[0]!r}. Its outputs are {quoted(list(declared))}.")
    return tuple(task.pick([declared[name] for name in asked or declared]))


def declared_outputs(proto: ModelProto) -> dict[str, InputSpec]:
    return {
        value.name: InputSpec(value.name, helper.tensor_dtype_to_np_dtype(kind), declared_shape(value), None)
        for value in proto.graph.output
        if (kind := value.type.tensor_type.elem_type)
    }


def _expose(proto: ModelProto, nodes: flow.Nodes, asked: Sequence[str]) -> None:
    """An inner tensor that is asked for becomes an output."""
    outputs = {value.name for value in proto.graph.output}
    if inner := {name for node in nodes for name in node.output if name in asked and name not in outputs}:
        facts = Tracer(proto).run(example_shapes(proto), nodes)
        proto.graph.output.extend(
            helper.make_tensor_value_info(name, facts[name].dtype or TensorProto.FLOAT, None) for name in inner
        )


def _choose_outputs(
    proto: ModelProto, nodes: flow.Nodes, asked: Sequence[str] | None, notices: Notices
) -> tuple[str, ...]:
    """The main float outputs, or the scores of a model that returns only classes."""
    names = list(dict.fromkeys(value.name for value in proto.graph.output))
    floats = [v.name for v in proto.graph.output if v.type.tensor_type.elem_type in FLOATS]
    scores = _scores_of_classes(nodes, names, looked_up=not floats) if asked is None else {}
    if scores and (not floats or not scores.keys().isdisjoint(floats)):
        asked = [scores.get(name, name) for name in names if name in scores or name in floats]
        for name, tensor in scores.items():
            notices.add("argmax", f"{name!r} is an ArgMax, so its scores, {tensor!r}, are sampled.")
    _expose(proto, nodes, asked or ())
    floats = list(dict.fromkeys(v.name for v in proto.graph.output if v.type.tensor_type.elem_type in FLOATS))
    if not floats:
        raise ModelError(
            f"statistics need a float output, but the model returns only {quoted(names)}. "
            "Export it with its logits or scores as an output, or name that tensor with --outputs."
        )
    if asked is None:
        # The label that scikit-learn's exports return beside their scores comes back as the results' own.
        labels = {"label", "output_label"} if class_labels(proto.graph) else set()
        if skipped := [name for name in names if name not in {*floats, *labels}]:
            notices.add("no-statistics", f"no statistics for {quoted(skipped)}: only float tensors have them.")
        return _main_outputs(nodes, floats)
    if not asked or not set(asked) <= set(floats):
        raise OptionError(
            f"outputs must be the model's float outputs, {quoted([name for name in names if name in floats])}, or "
            f"float tensors of its main graph, but are {list(asked)}."
        )
    return tuple(dict.fromkeys(asked))


def _main_outputs(nodes: flow.Nodes, floats: Sequence[str]) -> tuple[str, ...]:
    """Without those that only show the way to the others. They can be many times as large."""
    if POOLED in floats:
        return (POOLED,)
    first, others = floats[0], [name for name in floats[1:] if not _BY_PRODUCT.fullmatch(name)]
    if any(map(_UNNAMED.fullmatch, others)):
        # With no name to go by: what the first output is computed from, and that before a product of two activations.
        way = flow.needed(nodes, [first])
        made = {name for node in way if not is_weight(node) for name in node.output}
        attended = [
            name for node in way if node.op_type == "MatMul" and made.issuperset(node.input) for name in node.input
        ]
        # The last layer's states follow its attention, and go with those of the other layers.
        if any(name in node.output for node in flow.needed(way, attended) for name in others):
            others = [name for name in others if not (name in made and _UNNAMED.fullmatch(name))]
    return (first, *others)


def _scores_of_classes(nodes: flow.Nodes, outputs: Sequence[str], looked_up: bool) -> dict[str, str]:
    """For each output that is an ArgMax, or a label that is `looked_up` by one, the tensor that it ranks."""
    scores: dict[str, str] = {}
    made = {name for node in nodes if not is_weight(node) for name in node.output}
    for node in nodes:
        looks_up = looked_up and node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] not in made
        moves = flow.is_standard(node, *MOVES) or node.op_type in ("CategoryMapper", "LabelEncoder")
        if flow.is_standard(node, "ArgMax"):
            scores[node.output[0]] = node.input[0]
        elif (looks_up or moves) and node.input[looks_up] in scores:
            scores[node.output[0]] = scores[node.input[looks_up]]
    return {name: scores[name] for name in outputs if name in scores}


def sorted_outputs(nodes: flow.Nodes, outputs: Sequence[str]) -> dict[str, str]:
    """Those whose order or choice of items dropout can change, each with the node that does so."""

    def forgets_order(node: NodeProto) -> bool:
        return flow.is_standard(node, "Shape", "Size", "OneHot") or node.op_type.startswith(("Reduce", "Scatter"))

    random = flow.downstream(nodes, [schema.KEYS], flow.is_measure)
    after: dict[str, str] = {}
    for node in nodes:
        ranker = next((each for each in flow.nested([node]) if flow.is_standard(each, *_RANKERS)), None)
        if ranker is not None and not random.isdisjoint(node.output):
            after |= dict.fromkeys(node.output, flow.describe(ranker))
        elif not forgets_order(node) and (read := [after[name] for name in flow.reads(node) if name in after]):
            after |= dict.fromkeys(node.output, read[0])
    return {name: after[name] for name in outputs if name in after}


def check_slots(nodes: flow.Nodes, outputs: Sequence[str], suggested: str | None) -> None:
    for name, ranker in sorted_outputs(nodes, outputs).items():
        raise ModelError(
            f"{name!r} follows {ranker}, so a slot of it can hold another item in each sample, and its mean "
            f"would mix them. {name_or_task(suggested)} tensors whose slots keep their meaning with --outputs, such "
            "as the scores before that node."
        )


def name_or_task(suggested: str | None) -> str:
    return f"Give --task {suggested}, or name" if suggested else "Name"


def is_weight(node: NodeProto) -> bool:
    return flow.is_standard(node, "Constant") and [each.name for each in node.attribute] == ["value"]


def quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
