"""The model under study: dropout switched on, functions inlined, and only the outputs that have statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxdrop import model_io, schema
from onnxdrop.card.sentences import pooling_of
from onnxdrop.cells import listing
from onnxdrop.engine.outputs import check_slots, is_weight, name_or_task, outputs_for, quoted, without_zipmap
from onnxdrop.engine.pooling import add_pooling
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.studying import study, with_sampled
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute, declared_shape
from onnxdrop.graph.functions import called_nodes, inlined
from onnxdrop.graph.protos import standard_opset
from onnxdrop.graph.rows import DYNAMIC_QUANTISERS
from onnxdrop.graph.trace import RANDOM_OPS
from onnxdrop.graph.view import View
from onnxdrop.notices import Notice, Notices
from onnxdrop.options.sampling import AUTO
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.passes.enable import Wanted, switch_on
from onnxdrop.passes.portable.opset import raise_opset
from onnxdrop.passes.sites import Basis
from onnxdrop.passes.sites.spec import USUAL
from onnxdrop.passes.strip import strip
from onnxdrop.tasks.common.choosing import suggested_task
from onnxdrop.tasks.common.task import Task

_SIEVES: Final = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SHAPE_KEEPING: Final = ("Cast", "Identity", "LayerNormalization", "Relu")


@dataclass(frozen=True)
class PreparedModel:
    """What is known of a model before any input.

    Attributes:
        model: its graph also takes `onnxdrop.keys` and `onnxdrop.active`.
        basis: where the choice of sites came from.
        placed: nothing says that the model bears this dropout: it had none, or onnxdrop chose the sites for a rate
            that it was not trained with.
        noise: the outputs of nodes that draw random numbers which the keys do not govern.
        ranking: the outputs that can differ between samples, or for one pass between rows. Only those rank rows.
        ragged: the outputs whose shapes may depend on values, as a list of detections does.
        hidden_sites: some dropout is not a plain node of the main graph, so it cannot be given a key for each row.
        couples_rows: it quantises dynamically, with one scale for a whole batch.
        argmaxes: the tensors whose largest entry the model looks for, if only for an output that is left out, with
            the axis.
        whole_task: the task of the whole model, if one was asked for. `suggested_task` is one that it seems to need.
        sampled: the tensors that this task samples in place of the `outputs`, if it does, with their own tasks.
        branch_nodes: they stand in for the graph's, where a call's inputs decide some If.
    """

    model: model_io.Model
    outputs: tuple[str, ...]
    sites: tuple[EnabledSite, ...]
    basis: Basis
    placed: bool
    noise: frozenset[str]
    ranking: tuple[str, ...]
    ragged: frozenset[str]
    hidden_sites: bool
    couples_rows: bool
    argmaxes: dict[str, int]
    whole_task: Task | None
    sampled: dict[str, Task]
    suggested_task: str | None
    notices: tuple[Notice, ...]
    branch_nodes: flow.Nodes | None = None

    def on_branches(self, nodes: flow.Nodes) -> "PreparedModel":
        """With the nodes that `take_branches` gave."""
        proto = self.model.proto
        nodes = flow.needed(_shapes_before_dropout(nodes), [value.name for value in proto.graph.output])
        return replace(self, branch_nodes=nodes, hidden_sites=_hides_sites(nodes, called_nodes(proto, nodes)))

    def about_lists(self) -> str:
        return (
            f"the size of {listing(sorted(self.ragged), 3)} depends on the values, and lists of different "
            f"lengths have no mean. {name_or_task(self.suggested_task)} outputs of a fixed shape with --outputs."
        )

    def with_results(self) -> tuple[list[NodeProto], dict[str, str]]:
        """The nodes, and one more for each output, so that even one that no dropout feeds is sampled."""
        graph = self.model.proto.graph
        nodes = self.branch_nodes or graph.node
        tape = flow.Tape(self.model.proto, nodes, "result")
        tape.nodes.extend(nodes)
        results = {}
        for value in graph.output:
            # onnxruntime cannot hand bfloat16 to NumPy.
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                results[value.name] = tape.op("Cast", value.name, to=TensorProto.FLOAT)
            else:
                results[value.name] = tape.op("Identity", value.name)
        return tape.nodes, results


def prepare(model: model_io.Source, settings: Settings, least_opset: int = 0) -> PreparedModel:
    model = model_io.load(model)
    if schema.SEED_INPUT in flow.defined(model.proto.graph):
        raise ModelError(
            "mc-export wrote this model, so its outputs are statistics already. Run it in onnxruntime as it is, or "
            "give the original model."
        )
    switched, sites, basis, notices = (_switched_off if settings.one_pass else _switched_on)(model, settings)
    proto = inlined(switched.proto)
    if (opset := standard_opset(proto)) < least_opset:
        notices.add(
            "opset", f"raised the opset from {opset} to {raise_opset(View(proto), least_opset)}, for the statistics."
        )
    graph = proto.graph
    nodes = without_zipmap(proto, flow.in_order(graph.node))
    argmaxes = {node.input[0]: attribute(node, "axis", 0) for node in nodes if flow.is_standard(node, "ArgMax")}
    if pooling := pooling_of(model):
        add_pooling(proto, nodes, pooling, settings.outputs)
    chosen = outputs_for(proto, nodes, settings, notices)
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
        notices.add(
            "own-noise",
            "the model draws random numbers of its own, besides dropout. They are drawn again for each sample and add "
            "to the spread, but the seed does not fix them.",
        )
    if settings.fixed_noise:
        _seed_noise(flow.nested([*nodes, *called]))
    if not settings.one_pass:
        _check_reach(nodes, chosen, noise, notices)
    causes = [value.name for value in graph.input] if settings.one_pass else [schema.KEYS, *noise]
    varying = flow.downstream(nodes, causes, flow.is_measure)

    sieved = [
        name
        for node in nodes
        if any(flow.is_standard(n, *_SIEVES) for n in flow.nested([node]))
        for name in node.output
    ]
    everything = [*flow.nested(nodes), *called]
    listed, suggested = settings.listed, suggested_task(everything)
    # An output that the caller names is taken to have slots that keep their meaning.
    if settings.outputs is None and (listed is None or listed.is_reduced):
        check_slots(nodes, chosen, suggested)
    rebuilt = switched.with_proto(_rebuilt(proto, nodes, ends))
    whole_task = study(model, rebuilt, called, chosen, settings, notices)
    rebuilt, sampled = with_sampled(rebuilt, whole_task)
    is_guess = basis.is_usual or (basis.is_trained and settings.rate is not None)
    return PreparedModel(
        model=rebuilt,
        outputs=chosen,
        sites=sites,
        basis=basis,
        placed=basis.had_no_dropout or (is_guess and settings.sites in (None, AUTO, [AUTO], USUAL, [USUAL])),
        noise=noise,
        ranking=tuple(name for name in chosen if name in varying) or chosen,
        ragged=frozenset(flow.downstream(nodes, sieved)).intersection(ends),
        hidden_sites=_hides_sites(nodes, called),
        couples_rows=any(node.op_type in DYNAMIC_QUANTISERS for node in everything),
        argmaxes=argmaxes,
        whole_task=whole_task,
        sampled=sampled,
        suggested_task=suggested,
        notices=tuple(notices),
    )


_Switched = tuple[model_io.Model, tuple[EnabledSite, ...], Basis, Notices]


def _switched_on(model: model_io.Model, settings: Settings) -> _Switched:
    assert not isinstance(settings.rate, str)
    wanted = Wanted(
        sites=settings.sites, rate=settings.rate, inputs=("keys", "active"), keep_clipped=settings.keep_clipped
    )
    enabled = switch_on(model, wanted)
    report = enabled.report
    return enabled.loaded, report.sites, report.basis, Notices(Notice("sites", text) for text in report.notices)


def _switched_off(model: model_io.Model, _: Settings) -> _Switched:
    """The model without dropout, but with the two inputs that every run feeds."""
    stripped = strip(model, force=True)
    plain = stripped.loaded.copy()
    known = {value.name for value in plain.proto.graph.input}
    for name, dtype, shape in ((schema.KEYS, TensorProto.INT64, [None, 4]), (schema.ACTIVE, TensorProto.BOOL, [])):
        plain.proto.graph.input.extend([helper.make_tensor_value_info(name, dtype, shape)] * (name not in known))
    return plain, (), Basis(""), Notices(Notice("stripped", text) for text in stripped.report.notices)


def _hides_sites(nodes: flow.Nodes, called: flow.Nodes) -> bool:
    plain = sum(flow.is_keyed(node) and node.op_type != schema.DROPOUT_MASK for node in nodes)
    everything = (*flow.nested(nodes), *called)
    return plain < sum(node.domain == schema.DOMAIN and node.op_type != schema.SEED for node in everything)


def _draws(node: NodeProto) -> bool:
    return flow.is_standard(node, *RANDOM_OPS) or (node.domain, node.op_type) == (schema.DOMAIN, schema.SEED)


def _seed_noise(nodes: Iterable[NodeProto]) -> None:
    for number, node in enumerate(filter(_draws, nodes), 1):
        node.CopyFrom(flow.rewired(node, {}, seed=number if node.op_type == schema.SEED else float(number)))


def _shapes_before_dropout(nodes: flow.Nodes) -> list[NodeProto]:
    """A shape that is read after a dropout would drag all that is built from it, such as masks, into every sample."""
    same: dict[str, str] = {}
    for node in nodes:
        dropout = node.domain == schema.DOMAIN and node.op_type == schema.DROPOUT
        if dropout or (flow.is_standard(node, *_SHAPE_KEEPING) and node.input[0] in same):
            same[node.output[0]] = same.get(node.input[0], node.input[0])
    return [
        flow.rewired(node, {0: same[node.input[0]]}) if flow.is_measure(node) and node.input[0] in same else node
        for node in nodes
    ]


def _check_reach(nodes: flow.Nodes, outputs: Sequence[str], noise: frozenset[str], notices: Notices) -> None:
    reached = flow.downstream(nodes, [schema.KEYS], flow.is_measure)
    fixed = [name for name in outputs if name not in reached]
    if len(fixed) == len(outputs):
        raise ModelError(
            f"no dropout reaches {quoted(fixed)}, so every sample would be the same. "
            "Choose other outputs, or other --sites; `onnxdrop inspect` lists them."
        )
    if fixed and not noise:
        notices.add(
            "not-reached", f"no dropout reaches {quoted(fixed)}: a spread of 0 there says nothing about uncertainty."
        )


def _rebuilt(proto: ModelProto, nodes: flow.Nodes, outputs: Sequence[str]) -> ModelProto:
    graph = proto.graph
    declared = {value.name: value for value in graph.output}
    rebuilt = flow.assemble(proto, [node for node in nodes if not is_weight(node)], [], [declared[n] for n in outputs])
    # As initializers, they are traced once and not for every shape.
    for node in filter(is_weight, nodes):
        rebuilt.graph.initializer.append(node.attribute[0].t)
        rebuilt.graph.initializer[-1].name = node.output[0]
    stored, kept = ({tensor.name for tensor in each.initializer} for each in (graph, rebuilt.graph))
    overridable = kept if proto.ir_version >= 4 else set()
    rebuilt.graph.input.extend(value for value in graph.input if value.name not in stored or value.name in overridable)
    # `value_info` is often stale. It is believed only where nothing else is known, and where it names a size.
    foreign = {name for node in nodes if node.domain not in schema.STANDARD_DOMAINS for name in node.output}
    symbols = {size for value in graph.input for size in declared_shape(value) or () if isinstance(size, str)}
    rebuilt.graph.value_info.extend(
        value for value in graph.value_info if value.name in foreign and symbols & set(declared_shape(value) or ())
    )
    return rebuilt
