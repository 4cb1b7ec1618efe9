"""One ONNX model whose outputs are the Monte Carlo statistics: a program's three graphs, joined.

The prefix runs once, a Loop runs the step, and the finish follows. Rows that must run alone get a Loop around the two.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxdrop import model_io, schema
from onnxdrop.engine.coarse_keys import write_coarse_ids
from onnxdrop.engine.keys import write_content_ids
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.engine.list_export import write_list_outputs
from onnxdrop.engine.padding_nodes import PaddingNodes
from onnxdrop.engine.plan import FOLDED, Plan
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.prepared import PreparedModel, prepare
from onnxdrop.engine.program import NO_SUMS, Output, Program
from onnxdrop.engine.sampling import SPREADS
from onnxdrop.engine.serving import Preprocess, add_preprocessing, bypass_identities, store_class_names, write_label
from onnxdrop.engine.sessions import MC_OPSET, in_precision, nothing_reduced, spared_weights
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.protos import name_nodes, standard_opset
from onnxdrop.graph.rows import with_rows
from onnxdrop.graph.trace import example_shapes
from onnxdrop.graph.value_info import declare_dropouts
from onnxdrop.notices import Notice, Notices
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.passes.cuda_opset import with_lowest_opset
from onnxdrop.passes.portable import NARROW, check_inline, make_portable
from onnxdrop.passes.result import Result, TriedResult
from onnxdrop.runtime.providers import EXACT, resolve_device
from onnxdrop.signature import fixed_batch
from onnxdrop.tasks.common.estimate import BY_ROW, outputs_for_names
from onnxdrop.tasks.common.task import Task

# The first with Range, and with a Loop whose values may change their shapes.
_LEAST_OPSET: Final = 11
_DOUBLE, _INT64 = TensorProto.DOUBLE, TensorProto.INT64
# What exporters spell sizes with. None of them makes a large tensor out of small ones.
_SIZE_OPS: Final = (
    *("Shape", "Size", "Constant", "Identity", "Cast", "Gather", "Slice", "Split", "Concat", "Reshape", "Squeeze"),
    *("Unsqueeze", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "ReduceProd"),
)


class Amendment(NamedTuple):
    """A calibration's part of an export.

    Attributes:
        write: gives the fields that replace or join an output's statistics, from those, the means of the taps and how
            the output is reduced. All have their rows first.
        resized: the fields that have fewer values than the output.
        places: how many of an output's axes run over pixels or tokens that each have their own decision.
    """

    write: Callable[[flow.Tape, Mapping[str, str], Sequence[str], Output], Mapping[str, str]]
    resized: tuple[str, ...]
    places: Callable[[Output], int]


class Form(NamedTuple):
    """The arguments of `mc_export` that suit a file to its runtime, and change no result."""

    portable: bool
    inline: bool
    seed_input: bool


@dataclass(frozen=True)
class ExportReport:
    """What `mc_export` built. The plan and the rows are as in MonteCarlo's report; a calibration adds the rest."""

    samples: int
    seed: int
    plan: str
    reason: str
    sites: tuple[EnabledSite, ...]
    tasks: dict[str, str]
    outputs: tuple[str, ...]
    notices: tuple[Notice, ...]
    rows: str
    rows_reason: str
    row_axes: dict[str, int | None]
    precision: str
    coverage: float | None = None
    risk: float | None = None


def build_export(
    model: model_io.Model,
    settings: Settings,
    form: Form,
    amend: Amendment | None = None,
    *,
    class_names: Callable[[PreparedModel, Mapping[str, Task]], Sequence[str] | None],
    preprocess: Preprocess | None = None,
) -> Result[ExportReport]:
    """`amend` builds a calibration in. `class_names` gives those that suit the outputs' tasks, if any do."""
    portable, inline, seed_input = form
    check_inline(portable, inline)
    precision = resolve_device("cpu", settings.precision).precision
    prepared = prepare(model, settings, _LEAST_OPSET)
    planner = Planner(prepared, settings)
    _check_task(planner)
    if not settings.calibrated:
        prepared.basis.check_rate(settings.rate)
    program = _for_any_shape(planner)
    plan, layout = program.plan, program.layout
    tape = flow.Tape(prepared.model.proto, [*plan.prefix, *plan.suffix], "export")
    tape.constant(True, np.bool_, schema.ACTIVE)
    # A request's rows are numbered by their positions in it.
    if settings.keys_by_content(numbered=True):
        ids = (write_coarse_ids if settings.coarse_keys else write_content_ids)(tape, planner.inputs)
    else:
        ids = tape.count_to(tape.size(*next(iter(layout.inputs.items())))) if layout.inputs else tape.constant([0])
    alone = layout.rows_at_a_time(plan) == 1 != fixed_batch(planner.inputs)
    padding = PaddingNodes(tape, planner.geometry, {spec.name: len(spec.shape or ()) for spec in planner.inputs})
    start = len(tape.nodes)
    drawn = (_sample_each_row if alone else _sample)(tape, planner, program, ids)
    tape.nodes[start:] = [flow.renamed(node, padding.padded) for node in tape.nodes[start:]]

    statistics: dict[str, dict[str, str]] = {name: {} for name in program.outputs}
    for (name, output), sums, shape in zip(program.outputs.items(), *drawn, strict=True):
        for field, flat in output.reducer.write_finish(tape, sums).items():
            kept = [axis for axis in range(len(output.place.shape) + 1) if axis != output.dropped_axis(field)]
            sizes = tape.op("Gather", shape, tape.constant(kept))
            spreadless = settings.one_pass and field in SPREADS
            whole = (
                tape.op("Expand", tape.constant(0, np.float64), sizes)
                if spreadless
                else tape.op("Reshape", flat, sizes)
            )
            statistics[name][field] = padding.cut(name, output, field, whole)
    taps = [tape.reshape(statistics.pop(name)["mean"], 0, -1) for name in settings.tapped]
    whole_task = prepared.whole_task if prepared.sampled else None
    tasks = {name: whole_task or planner.tasks[name] for name in prepared.outputs}
    classes = class_names(prepared, tasks)
    if whole_task:
        first = next(iter(program.outputs.values()))
        amended = amend and (lambda tape, fields: amend.write(tape, fields, taps, first))
        named = replace(whole_task, class_names=classes)
        ends = write_list_outputs(tape, named, statistics, planner.inputs, amended, is_framed=bool(preprocess))
    else:
        ends = _write_outputs(tape, prepared, program, statistics, taps, amend, classes)
    proto = _finished(prepared, flow.needed(tape.nodes, [value.name for value in ends]), ends)
    if whole_task and preprocess:
        proto.graph.input.append(helper.make_tensor_value_info(schema.FRAME, _DOUBLE, [4, 4]))
    if classes:
        store_class_names(proto, classes)
    if seed_input:
        proto.graph.input.append(helper.make_tensor_value_info(schema.SEED_INPUT, _INT64, []))
    else:
        # Not also an input, as onnxruntime warns of each input that has a default.
        proto.graph.initializer.append(numpy_helper.from_array(np.array(settings.seed, np.int64), schema.SEED_INPUT))
    spared = spared_weights(prepared.model, replace(settings, precision=precision))
    built, reduced = in_precision(prepared.model.with_proto(proto), precision, spared, portable)
    bypass_identities(built.proto.graph)
    if preprocess:
        add_preprocessing(built.proto, planner.inputs, preprocess)
    notices = Notices(planner.notices, layout.notices(plan))
    if precision != EXACT and not reduced:
        notices.append(nothing_reduced(precision))
    if (listed := settings.listed) and not whole_task:
        notices.add(
            "tokens-only", f"the export gives each token's classes. Joining them into {listed.listing} needs the text."
        )
    if inline and not -(2**31) <= settings.seed < 2**31:
        notices.add("portable", f"the seed is beyond 2^31. {NARROW}")
    if portable:
        notices.add_all("portable", make_portable(built.proto, inline))
    elif (moved := with_lowest_opset(built)) is not built:
        old, new, built = standard_opset(built.proto), standard_opset(moved.proto), moved
        notices.add("opset", f"lowered the opset from {old} to {new}, for which onnxruntime has more CUDA kernels.")
    # onnxruntime 1.21 names fused nodes after their parts, and refuses two of one name.
    name_nodes(built.proto)
    meanings, names = {name: task.name for name, task in tasks.items()}, tuple(value.name for value in ends)
    how = settings.samples, settings.seed, plan.kind, plan.reason, prepared.sites, meanings, names, tuple(notices)
    report = ExportReport(*how, layout.rows, layout.reason, layout.row_axes(planner.inputs), precision)
    return TriedResult(built, report)


def _check_task(planner: Planner) -> None:
    task = planner.prepared.whole_task
    if task and not planner.is_reduced:
        # It may have a reason of its own.
        task.decided([])
        raise OptionError(
            f"the model sorts or suppresses its {task.listing} itself, so they are matched across the samples outside "
            "the graph, and it cannot be exported. Use mc-infer, name the tensors before that step with --outputs, or "
            "export the model without it."
        )
    if task and not (task.is_classifier or planner.prepared.sampled):
        raise OptionError(
            f"the task {task.name} is decoded from each sample outside the graph, so it cannot be exported. Use "
            "mc-infer or `onnxdrop.infer`."
        )


def _write_outputs(
    tape: flow.Tape,
    prepared: PreparedModel,
    program: Program,
    statistics: Mapping[str, dict[str, str]],
    taps: Sequence[str],
    amend: Amendment | None,
    classes: Sequence[str] | None,
) -> list[ValueInfoProto]:
    declared = {value.name: value for value in prepared.model.proto.graph.output}
    ends: list[ValueInfoProto] = []
    # These come last, so that the statistics keep their positions among the outputs.
    answers: list[ValueInfoProto] = []
    labels: list[ValueInfoProto] = []
    named = _named({name: program.outputs[name] for name in statistics}, classes) if classes else set()
    for name, fields in statistics.items():
        output = program.outputs[name]
        fields |= amend.write(tape, fields, taps, output) if amend else {}
        ends += [_end(tape, declared[name], output, field, tensor, amend) for field, tensor in fields.items()]
        decided = output.task.write_decode(tape, fields.get("probs", ""), output.axis, _columns(output))
        answers += [
            _end(tape, declared[name], output, field, decided[field]) for field in decided if field not in fields
        ]
        if classes and name in named:
            labels += write_label(tape, name, output, (decided | fields)["prediction"], classes)
    return ends + answers + labels


def _columns(output: Output) -> int | None:
    return 1 if output.axis is None else output.place.shape[output.axis - 1]


def _named(outputs: Mapping[str, Output], class_names: Sequence[str]) -> set[str]:
    """A number of classes that only a run knows is taken to be right."""
    counts = {name: each.task.class_count(_columns(each) or len(class_names)) for name, each in outputs.items()}
    return outputs_for_names(counts, class_names)


def _for_any_shape(planner: Planner) -> Program:
    """A program that comes out the same at two sizes of the open axes, or else one that assumes nothing about them."""

    def outline(program: Program) -> tuple[object, object]:
        plan, places = program.plan, program.layout.outputs.values()
        axes = {name: rows and rows.axis for name, rows in plan.rows.items()}
        sizes = {name: (step != 0).tolist() for name, step in plan.per_row.items()}
        return (plan.kind, plan.prefix, plan.suffix, axes, sizes), [(each.axis, len(each.shape)) for each in places]

    one, other = planner.example(), planner.example(32)
    plan = one.plan
    if outline(one)[0] != outline(other)[0]:
        plan = planner.plan(dict.fromkeys(spec.name for spec in planner.inputs))
        one, other = planner.example(0, plan), planner.example(32, plan)
    if outline(one) == outline(other):
        return one
    layout = max(one.layout, other.layout, key=lambda each: len(each.whole))
    return planner.program(plan, replace(layout, rows=TOGETHER, reason="the outputs' rows vary with the sizes"))


def _sample(
    tape: flow.Tape, planner: Planner, program: Program, ids: str, inputs: Mapping[str, str] | None = None
) -> tuple[list[str], list[str]]:
    """Write the prefix and every sample, and return the outputs' sums and shapes. `inputs` hold a single row."""
    op, plan, samples, start = tape.op, program.plan, planner.settings.samples, len(tape.nodes)
    made = {name for node in plan.prefix for name in node.output}
    tape.nodes += [*plan.prefix, *(node for node in program.constants if made.isdisjoint(node.output))]
    rows = tape.constant([0]) if inputs else tape.count_to(op("Shape", ids))
    together = tape.constant([1])
    if plan.kind == FOLDED:
        # As many samples as make a batch of the planned size, whatever the number and the size of the rows.
        lead = next(iter(program.layout.inputs))
        example = with_rows(example_shapes(planner.tracer.model), program.layout.inputs, 1)[lead]
        size = op("Cast", op("Add", op("Size", lead), tape.constant(1)), to=TensorProto.FLOAT)
        fitting = op("Div", tape.constant([(plan.capacity() + 0.5) * math.prod(example)], np.float32), size)
        least, most = (tape.constant(limit, np.float32) for limit in (1, samples))
        together = op("Cast", op("Clip", fitting, least, most), to=_INT64)
    count, sizes = len(program.outputs), _size_nodes(plan, [spec.name for spec in planner.inputs])
    # OpenVINO reads an empty constant as a scalar.
    starts = {op("Expand", tape.constant(0, np.float64), tape.constant(NO_SUMS.shape)): _DOUBLE for _ in range(count)}
    if plan.kind == FOLDED:
        # The samples that are still to be drawn. A GPU would have to send down bounds that it worked out from `trip`.
        starts[tape.count_to(tape.constant([samples]))] = _INT64

    def step(trip: str, *carried: str) -> list[str]:
        if plan.kind == FOLDED:
            chosen = op("Slice", carried[count], tape.constant([0]), together)
            left = [op("Slice", carried[count], together, tape.constant([samples]))]
        else:
            chosen, left = tape.reshape(trip, 1), []
        # onnxruntime keeps a Loop's arithmetic on the host only if it starts from a Shape in that Loop.
        again, first = {name: tape.name("size") for node in sizes for name in node.output}, len(tape.nodes)
        tape.nodes += [flow.rewired(node, {}, [again[name] for name in node.output]) for node in sizes]
        so_far = dict(zip(program.outputs, carried[:count], strict=True))
        drawn = program.write_step(tape, ids, rows, chosen, so_far, any_size=True)
        tape.nodes[first:] = [flow.renamed(node, again) for node in tape.nodes[first:]]
        return [*(each.sums for each in drawn.values()), *left, *(each.shape for each in drawn.values())]

    trips = op("Div", op("Add", together, tape.constant(samples - 1)), together)
    # The shapes are stacked, as a GPU sends down in each turn a carried value that none of its nodes reads.
    results = tape.loop(trips, starts, [_INT64] * count, step)
    sums, shapes = results[:count], [op("Gather", stack, tape.constant(0)) for stack in results[-count:]]
    tape.nodes[start:] = [flow.renamed(node, inputs or {}) for node in flow.needed(tape.nodes[start:], sums + shapes)]
    return sums, shapes


def _size_nodes(plan: Plan, fed: Sequence[str]) -> list[NodeProto]:
    """The prefix's nodes that make the frontier's sizes out of shapes and constants."""
    others = (name for node in plan.prefix if not flow.is_standard(node, *_SIZE_OPS) for name in node.output)
    data = flow.downstream(plan.prefix, [*fed, *others], flow.is_measure)
    sizes = [
        name
        for name, fact in plan.frontier.items()
        if name not in data and fact.dtype in (TensorProto.INT32, _INT64) and len(fact.shape or ()) < 2
    ]
    from_shapes = flow.downstream(plan.prefix, fed) - data
    return flow.needed([node for node in plan.prefix if node.output[0] in from_shapes], sizes)


def _sample_each_row(tape: flow.Tape, planner: Planner, program: Program, ids: str) -> tuple[list[str], list[str]]:
    op, count = tape.op, len(program.outputs)

    def row(trip: str) -> list[str]:
        places = op("Add", trip, tape.constant([0] * (program.layout.group or 1)))
        inputs = {name: op("Gather", name, places, axis=axis) for name, axis in program.layout.inputs.items()}
        sums, shapes = _sample(tape, planner, program, op("Gather", ids, places), inputs)
        return [*sums, *shapes]

    rows = op("Shape", ids)
    stacks = tape.loop(rows, {}, [_DOUBLE] * count + [_INT64] * count, row)

    def part(shape: str, start: int, end: int) -> str:
        return op("Slice", shape, tape.constant([start]), tape.constant([end]))

    def for_all(shape: str) -> str:
        return op("Concat", op("Mul", part(shape, 0, 1), rows), part(shape, 1, 64), axis=0)

    sums = [op("Reshape", stack, for_all(part(op("Shape", stack), 1, 4))) for stack in stacks[:count]]
    return sums, [for_all(op("Gather", stack, tape.constant(0))) for stack in stacks[count:]]


def _end(
    tape: flow.Tape, declared: ValueInfoProto, output: Output, field: str, tensor: str, amend: Amendment | None = None
) -> ValueInfoProto:
    """A field as an output of the model, with the axes and the precision of the output that it describes."""
    name, axis, seen = f"{declared.name}.{field}", output.place.axis, list(output.place.shape)
    dtype = _DOUBLE if declared.type.tensor_type.elem_type == _DOUBLE else TensorProto.FLOAT
    if field == "prediction":
        dtype = _INT64 if output.task.exclusive else TensorProto.BOOL
    if field in BY_ROW:
        dtype = dtype if field == "novelty" else TensorProto.BOOL
        end = tape.op("Cast", tensor, output=name, to=dtype)
        places = amend.places(output) if amend else 0
        return helper.make_tensor_value_info(end, dtype, [None] * (1 + places + (field == "prediction_set")))
    # A declared size is kept only if the model is seen to have it.
    sizes = [size for at, size in enumerate(declared_shape(declared) or ()) if at != axis]
    sizes = sizes if len(sizes) == len(seen) and not (amend and field in amend.resized) else [None] * len(seen)
    sizes = [size if size == real or isinstance(size, str) else None for size, real in zip(sizes, seen, strict=True)]
    if (dropped := output.dropped_axis(field)) is not None:
        del sizes[dropped - 1]
        axis = axis and axis - (dropped <= axis)
    if axis is None:
        tensor = tape.op("Gather", tensor, tape.constant(0))
    else:
        tensor = tape.moveaxis(tensor, len(sizes) + 1, 0, axis)
        rows = (declared_shape(declared) or ())[output.place.axis :][:1]
        sizes.insert(axis, rows[0] if rows and isinstance(rows[0], str) else None)
    return helper.make_tensor_value_info(tape.op("Cast", tensor, output=name, to=dtype), dtype, sizes)


def _finished(prepared: PreparedModel, nodes: list[NodeProto], ends: list[ValueInfoProto]) -> ModelProto:
    base, source = prepared.model.proto, prepared.model.source
    closed = {schema.KEYS, schema.ACTIVE, *_listed_weights(source)}
    taken = {value.name for value in (*base.graph.input, *base.graph.initializer)}
    taken.update(name for node in flow.nested(base.graph.node) for name in node.output)
    if clash := taken & {value.name for value in ends}:
        raise ModelError(f"the model already has a tensor named {min(clash)!r}. Rename it first.")
    proto = flow.assemble(base, nodes, [], ends)
    proto.graph.input.extend(value for value in base.graph.input if value.name not in closed)
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if source.HasField(field):
            setattr(proto, field, getattr(source, field))
    proto.metadata_props.extend(source.metadata_props)
    proto.opset_import.append(MC_OPSET)
    declare_dropouts(proto)
    return proto


def _listed_weights(model: ModelProto) -> set[str]:
    """Some exporters list every weight as an input. Where only some initializers are listed, that is on purpose."""
    weights, inputs = model.graph.initializer, {value.name for value in model.graph.input}
    is_habit = all(tensor.name in inputs for tensor in weights) and any(len(tensor.dims) > 1 for tensor in weights)
    return {tensor.name for tensor in weights} if is_habit else set()
