"""The model under study: dropout switched on, functions inlined, and only the outputs that have statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxdrop import model_io, schema
from onnxdrop.engine.settings import AUTO, Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.bounds import MOVES
from onnxdrop.graph.detectors import NMS, keeps_centres
from onnxdrop.graph.facts import attribute, declared_shape
from onnxdrop.graph.functions import called_nodes, inlined
from onnxdrop.graph.protos import standard_opset
from onnxdrop.graph.rows import DYNAMIC_QUANTISERS, FLOATS
from onnxdrop.graph.trace import RANDOM_OPS, Tracer, example_shapes
from onnxdrop.graph.view import View
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.passes.enable import enable
from onnxdrop.passes.portable.opset import raise_opset
from onnxdrop.passes.sites.site import KINDS
from onnxdrop.passes.sites.spec import MAIN_ONLY
from onnxdrop.passes.strip import strip
from onnxdrop.signature import InputSpec

_SIEVES: Final = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_RANKERS: Final = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK", "Unique")
_SHAPE_KEEPING: Final = ("Cast", "Identity", "LayerNormalization", "Relu")


@dataclass(frozen=True)
class Subject:
    """What is known of a model before any input.

    Attributes:
        model: its graph also takes `onnxdrop.keys` and `onnxdrop.active`.
        placed: onnxdrop chose the sites, as the model has none of its own and the caller named none.
        noise: the outputs of nodes that draw random numbers which the keys do not govern.
        ragged: the outputs whose shapes may depend on values, as a list of detections does.
        hidden_sites: some dropout is not a plain node of the main graph, so it cannot be given a key for each row.
        couples_rows: it quantises dynamically, with one scale for a whole batch.
        argmaxes: the tensors whose largest entry the model looks for, if only for an output that is left out, with
            the axis.
        ranked: the outputs whose order or choice of items dropout can change, with the node that makes it.
        suppresses: it holds a NonMaxSuppression. `keeps_centres`: that takes and leaves a centre and a size.
    """

    model: model_io.Model
    outputs: tuple[str, ...]
    sites: tuple[EnabledSite, ...]
    placed: bool
    noise: frozenset[str]
    ragged: frozenset[str]
    hidden_sites: bool
    couples_rows: bool
    argmaxes: dict[str, int]
    ranked: dict[str, str]
    suppresses: bool
    keeps_centres: bool
    notices: tuple[str, ...]

    def with_results(self) -> tuple[list[NodeProto], dict[str, str]]:
        """The nodes, and one more for each output, so that even one that no dropout feeds is sampled."""
        graph = self.model.proto.graph
        tape = flow.Tape(self.model.proto, graph.node, "result")
        tape.nodes.extend(graph.node)
        results = {}
        for value in graph.output:
            # onnxruntime cannot hand bfloat16 to NumPy.
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                results[value.name] = tape.op("Cast", value.name, to=TensorProto.FLOAT)
            else:
                results[value.name] = tape.op("Identity", value.name)
        return tape.nodes, results


def prepare(model: model_io.Source, settings: Settings, least_opset: int = 0) -> Subject:
    model = model_io.load(model)
    if any(value.name == schema.SEED_INPUT for value in model.proto.graph.input):
        raise ModelError(
            "mc-export wrote this model, so its outputs are statistics already. Run it in onnxruntime as it is, or "
            "give the original model."
        )
    if isinstance(settings.rate, str):
        raise OptionError(
            f"rate must be a number from 0 to below 1, but is {settings.rate!r}. To find one, run `onnxdrop mc-infer "
            "--rate auto` on some rows."
        )
    switched, sites, notices = (_switched_off if settings.one_pass else _switched_on)(model, settings)
    proto = inlined(switched.proto)
    if (opset := standard_opset(proto)) < least_opset:
        notices.append(f"raised the opset from {opset} to {raise_opset(View(proto), least_opset)}, for the statistics.")
    graph = proto.graph
    nodes = _without_zipmap(proto, flow.in_order(graph.node))
    argmaxes = {node.input[0]: attribute(node, "axis", 0) for node in nodes if flow.is_standard(node, "ArgMax")}
    chosen = _for_task(proto, nodes, settings, notices)
    for tensor, name in zip(settings.taps, settings.tapped, strict=True):
        nodes.append(helper.make_node("Cast", [tensor], [name], to=TensorProto.FLOAT))
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    ends = (*chosen, *settings.tapped)
    nodes = flow.needed(_shapes_before_dropout(nodes), ends)

    called = called_nodes(proto, nodes)
    noisy_calls = {function.name for function in proto.functions} if any(map(_draws, called)) else set()
    noise = frozenset(
        name
        for node in nodes
        if any(_draws(inner) or inner.op_type in noisy_calls for inner in flow.nested([node]))
        for name in node.output
    )
    if noise:
        notices.append(
            "the model draws random numbers of its own, besides dropout. They are drawn again for each sample and add "
            "to the spread, but the seed does not fix them."
        )
    if not settings.one_pass:
        _check_reach(nodes, chosen, noise, notices)

    sieved = [
        name
        for node in nodes
        if any(flow.is_standard(n, *_SIEVES) for n in flow.nested([node]))
        for name in node.output
    ]
    everything = [*flow.nested(nodes), *called]
    plain = sum(
        node.domain == schema.DOMAIN and node.op_type in (schema.DROPOUT, schema.DROPOUT_GRAD) for node in nodes
    )
    return Subject(
        model=switched.with_proto(_rebuilt(proto, nodes, ends)),
        outputs=chosen,
        sites=sites,
        placed=settings.sites in (None, AUTO, [AUTO]) and {site.kind in KINDS for site in sites} == {True},
        noise=noise,
        ragged=frozenset(flow.downstream(nodes, sieved)).intersection(ends),
        hidden_sites=plain < sum(node.domain == schema.DOMAIN and node.op_type != schema.SEED for node in everything),
        couples_rows=any(node.op_type in DYNAMIC_QUANTISERS for node in everything),
        argmaxes=argmaxes,
        ranked=_ranked(nodes, chosen),
        suppresses=any(flow.is_standard(node, NMS) for node in everything),
        keeps_centres=keeps_centres(nodes, chosen),
        notices=tuple(notices),
    )


_Switched = tuple[model_io.Model, tuple[EnabledSite, ...], list[str]]


def _switched_on(model: model_io.Model, settings: Settings) -> _Switched:
    assert not isinstance(settings.rate, str)
    sites = f"{settings.sites or AUTO},{MAIN_ONLY}" if settings.main_only else settings.sites
    enabled = enable(model, sites=sites, rate=settings.rate, inputs=("keys", "active"))
    return enabled.loaded, enabled.report.sites, list(enabled.report.notices)


def _switched_off(model: model_io.Model, _: Settings) -> _Switched:
    """The model without dropout, but with the two inputs that every run feeds."""
    stripped = strip(model, force=True)
    plain = stripped.loaded.copy()
    known = {value.name for value in plain.proto.graph.input}
    for name, dtype, shape in ((schema.KEYS, TensorProto.INT64, [None, 4]), (schema.ACTIVE, TensorProto.BOOL, [])):
        plain.proto.graph.input.extend([helper.make_tensor_value_info(name, dtype, shape)] * (name not in known))
    return plain, (), list(stripped.report.notices)


def _draws(node: NodeProto) -> bool:
    return flow.is_standard(node, *RANDOM_OPS) or (node.domain, node.op_type) == (schema.DOMAIN, schema.SEED)


def _without_zipmap(proto: ModelProto, nodes: list[NodeProto]) -> list[NodeProto]:
    """A ZipMap output becomes the table of scores that it wraps."""
    read = {name for node in nodes for name in flow.reads(node)}
    outputs = {value.name: value for value in proto.graph.output}
    for index, node in enumerate(nodes):
        if node.op_type == "ZipMap" and node.output[0] in outputs and node.output[0] not in read:
            nodes[index] = helper.make_node("Identity", node.input, node.output)
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None]))
    return nodes


def _for_task(proto: ModelProto, nodes: flow.Nodes, settings: Settings, notices: list[str]) -> tuple[str, ...]:
    task, asked = settings.listed, settings.outputs
    if task is None:
        return _choose_outputs(proto, nodes, asked, notices)
    if task.is_reduced:
        asked = _choose_outputs(proto, nodes, asked, [])
    else:
        _expose(proto, nodes, asked or ())
    declared = {
        value.name: InputSpec(value.name, helper.tensor_dtype_to_np_dtype(kind), declared_shape(value), None)
        for value in proto.graph.output
        if (kind := value.type.tensor_type.elem_type)
    }
    if unknown := [name for name in asked or () if name not in declared]:
        raise OptionError(f"the model has no tensor {unknown[0]!r}. Its outputs are {_listed(list(declared))}.")
    return tuple(task.pick([declared[name] for name in asked or declared]))


def _expose(proto: ModelProto, nodes: flow.Nodes, asked: Sequence[str]) -> None:
    """An inner tensor that is asked for becomes an output."""
    outputs = {value.name for value in proto.graph.output}
    if inner := {name for node in nodes for name in node.output if name in asked and name not in outputs}:
        facts = Tracer(proto).run(example_shapes(proto), nodes)
        proto.graph.output.extend(
            helper.make_tensor_value_info(name, facts[name].dtype or TensorProto.FLOAT, None) for name in inner
        )


def _choose_outputs(
    proto: ModelProto, nodes: flow.Nodes, asked: Sequence[str] | None, notices: list[str]
) -> tuple[str, ...]:
    """The float outputs, or the scores of a model that returns only classes."""
    names = list(dict.fromkeys(value.name for value in proto.graph.output))
    floats = [v.name for v in proto.graph.output if v.type.tensor_type.elem_type in FLOATS]
    scores = _scores_of_classes(nodes, names, looked_up=not floats) if asked is None else {}
    if scores and (not floats or not scores.keys().isdisjoint(floats)):
        asked = [scores.get(name, name) for name in names if name in scores or name in floats]
        notices += [f"{name!r} is an ArgMax, so its scores, {each!r}, are sampled." for name, each in scores.items()]
    _expose(proto, nodes, asked or ())
    floats = list(dict.fromkeys(v.name for v in proto.graph.output if v.type.tensor_type.elem_type in FLOATS))
    if not floats:
        raise ModelError(
            f"statistics need a float output, but the model returns only {_listed(names)}. "
            "Export it with its logits or scores as an output, or name that tensor with --outputs."
        )
    if asked is None:
        if skipped := [name for name in names if name not in floats]:
            notices.append(f"no statistics for {_listed(skipped)}: only float tensors have them.")
        return tuple(floats)
    if not asked or not set(asked) <= set(floats):
        raise OptionError(
            f"outputs must be the model's float outputs, {_listed([name for name in names if name in floats])}, or "
            f"float tensors of its main graph, but are {list(asked)}."
        )
    return tuple(dict.fromkeys(asked))


def _scores_of_classes(nodes: flow.Nodes, outputs: Sequence[str], looked_up: bool) -> dict[str, str]:
    """For each output that is an ArgMax, or a label that is `looked_up` by one, the tensor that it ranks."""
    scores: dict[str, str] = {}
    made = {name for node in nodes if not _is_weight(node) for name in node.output}
    for node in nodes:
        looks_up = looked_up and node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] not in made
        moves = flow.is_standard(node, *MOVES) or node.op_type in ("CategoryMapper", "LabelEncoder")
        if flow.is_standard(node, "ArgMax"):
            scores[node.output[0]] = node.input[0]
        elif (looks_up or moves) and node.input[looks_up] in scores:
            scores[node.output[0]] = scores[node.input[looks_up]]
    return {name: scores[name] for name in outputs if name in scores}


def _ranked(nodes: flow.Nodes, outputs: Sequence[str]) -> dict[str, str]:
    def forgets_order(node: NodeProto) -> bool:
        return flow.is_standard(node, "Shape", "Size") or node.op_type.startswith("Reduce")

    random = flow.downstream(nodes, [schema.KEYS], lambda node: flow.is_standard(node, "Shape", "Size"))
    after: dict[str, str] = {}
    for node in nodes:
        ranker = next((each for each in flow.nested([node]) if flow.is_standard(each, *_RANKERS)), None)
        if ranker is not None and not random.isdisjoint(node.output):
            after |= dict.fromkeys(node.output, flow.describe(ranker))
        elif not forgets_order(node) and (read := [after[name] for name in flow.reads(node) if name in after]):
            after |= dict.fromkeys(node.output, read[0])
    return {name: after[name] for name in outputs if name in after}


def _shapes_before_dropout(nodes: flow.Nodes) -> list[NodeProto]:
    """A shape that is read after a dropout would drag all that is built from it, such as masks, into every sample."""
    same: dict[str, str] = {}
    for node in nodes:
        dropout = node.domain == schema.DOMAIN and node.op_type == schema.DROPOUT
        if dropout or (flow.is_standard(node, *_SHAPE_KEEPING) and node.input[0] in same):
            same[node.output[0]] = same.get(node.input[0], node.input[0])
    return [
        flow.rewired(node, {0: same[node.input[0]]})
        if flow.is_standard(node, "Shape", "Size") and node.input[0] in same
        else node
        for node in nodes
    ]


def _check_reach(nodes: flow.Nodes, outputs: Sequence[str], noise: frozenset[str], notices: list[str]) -> None:
    reached = flow.downstream(nodes, [schema.KEYS], lambda node: flow.is_standard(node, "Shape", "Size"))
    fixed = [name for name in outputs if name not in reached]
    if len(fixed) == len(outputs):
        raise ModelError(
            f"no dropout reaches {_listed(fixed)}, so every sample would be the same. "
            "Choose other outputs, or other --sites; `onnxdrop inspect` lists them."
        )
    if fixed and not noise:
        notices.append(f"no dropout reaches {_listed(fixed)}: a spread of 0 there says nothing about uncertainty.")


def _rebuilt(proto: ModelProto, nodes: flow.Nodes, outputs: Sequence[str]) -> ModelProto:
    graph = proto.graph
    declared = {value.name: value for value in graph.output}
    rebuilt = flow.assemble(proto, [node for node in nodes if not _is_weight(node)], [], [declared[n] for n in outputs])
    # As initializers, they are traced once and not for every shape.
    for node in filter(_is_weight, nodes):
        rebuilt.graph.initializer.append(node.attribute[0].t)
        rebuilt.graph.initializer[-1].name = node.output[0]
    stored, kept = ({tensor.name for tensor in each.initializer} for each in (graph, rebuilt.graph))
    overridable = kept if proto.ir_version >= 4 else set()
    rebuilt.graph.input.extend(value for value in graph.input if value.name not in stored or value.name in overridable)
    # Notes on shapes are often stale. They are believed only where nothing else is known, and where they name a size.
    foreign = {name for node in nodes if node.domain not in schema.STANDARD_DOMAINS for name in node.output}
    symbols = {size for value in graph.input for size in declared_shape(value) or () if isinstance(size, str)}
    rebuilt.graph.value_info.extend(
        value for value in graph.value_info if value.name in foreign and symbols & set(declared_shape(value) or ())
    )
    return rebuilt


def _is_weight(node: NodeProto) -> bool:
    return flow.is_standard(node, "Constant") and [each.name for each in node.attribute] == ["value"]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
