"""One ONNX model whose outputs are the Monte Carlo statistics.

The prefix runs once. A Loop then runs the suffix, on as many samples at a time as the plan folds, and the statistics
are taken from the stacked samples. The rows of a request have the ids 0 to N-1.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxdrop import model_io, schema
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.notes import declare_dropouts
from onnxdrop.graph.rows import with_rows
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.mc.export_statistics import Field, Layout, StatisticsWriter
from onnxdrop.mc.inputs import fixed_batch, read_inputs
from onnxdrop.mc.plan import FOLDED, ROWWISE, Plan, make_plan
from onnxdrop.mc.settings import check_samples, check_seed
from onnxdrop.mc.subject import Subject, prepare
from onnxdrop.mc.tasks import Head, read_heads
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.passes.portable import make_portable
from onnxdrop.passes.result import Result
from onnxdrop.signature import InputSpec

# The first with Range, and with a Loop that may omit its condition and carry nothing.
_LEAST_OPSET: Final = 11
# Memory grows with this times the rows of a request, which are not known yet.
_MOST_TOGETHER: Final = 32

# Writes the fields that replace or join an output's statistics.
Amendment = Callable[[StatisticsWriter, Layout, Mapping[str, Field]], Mapping[str, Field]]


@dataclass(frozen=True)
class ExportReport:
    """What `mc_export` built. `plan` and `reason` are as in MonteCarlo's report; `coverage` is a calibration's."""

    samples: int
    seed: int
    plan: str
    reason: str
    sites: tuple[EnabledSite, ...]
    tasks: dict[str, str]
    outputs: tuple[str, ...]
    notices: tuple[str, ...]
    coverage: float | None = None


def mc_export(
    model: model_io.Source,
    *,
    samples: int = 30,
    seed: int = 0,
    sites: str | Sequence[str] | None = None,
    rate: float | None = None,
    task: str | Mapping[str, str] = "auto",
    outputs: Sequence[str] | None = None,
    portable: bool = False,
) -> Result[ExportReport]:
    """A model with the same inputs, whose outputs `OUTPUT.FIELD` are what `MonteCarlo` gives for these arguments.

    Args:
        seed: the default of the new, optional input `onnxdrop.seed`.
        portable: also define the operators in standard ONNX, so that the model runs without the library.
    """
    return build_export(model, samples, seed, sites, rate, task, outputs, portable, None)


def build_export(
    model: model_io.Source,
    samples: int,
    seed: int,
    sites: str | Sequence[str] | None,
    rate: float | None,
    task: str | Mapping[str, str],
    outputs: Sequence[str] | None,
    portable: bool,
    amend: Amendment | None,
) -> Result[ExportReport]:
    """`mc_export`, with a place for a calibration."""
    samples, seed = check_samples(samples), check_seed(seed)
    subject = prepare(model, sites, rate, outputs, _LEAST_OPSET)
    base = subject.model.proto
    tracer = Tracer(base)
    specs = read_inputs(tracer)
    heads, assumed = read_heads(subject, tracer, task)
    plan = _plan_for_any_shape(subject, tracer, specs)
    notices = [*subject.notices, *assumed]
    if plan.kind == ROWWISE and plan.group != 1:
        notices.append(
            f"{plan.reason}, so a row's masks depend on its place in the request. The samples are sound, but equal "
            "those of mc-infer only for requests of one row."
        )

    declared = {value.name: value for value in base.graph.output}
    dtypes = {
        name: TensorProto.DOUBLE if value.type.tensor_type.elem_type == TensorProto.DOUBLE else TensorProto.FLOAT
        for name, value in declared.items()
    }
    # A high temperature gives weight to probabilities that float32 cannot tell from 0 or 1.
    working = dict.fromkeys(dtypes, TensorProto.DOUBLE) if amend else dtypes
    tape = flow.Tape(base, [*plan.prefix, *plan.suffix], "export")
    stacks = _sample(tape, plan, specs, samples, working, subject.noise)
    ends = []
    for name, head in heads.items():
        writer = StatisticsWriter(tape, tracer.opsets[""], working[name], samples)
        layout = _layout(declared[name], head, plan, specs, tracer)
        stack = _with_row_axis(tape, stacks[name], layout) if layout.squeezed else stacks[name]
        fields = writer.write(stack, head, layout)
        if amend:
            fields |= amend(writer, layout, fields)
        for key, field in fields.items():
            dtype = TensorProto.BOOL if field.flag else dtypes[name]
            end = tape.op("Cast", field.tensor, output=f"{name}.{key}", to=dtype)
            ends.append(helper.make_tensor_value_info(end, dtype, field.shape))
    proto = _finished(subject, flow.needed(tape.nodes, [value.name for value in ends]), ends, seed)
    if portable:
        notices += make_portable(proto)
    tasks = {name: head.task for name, head in heads.items()}
    names = tuple(value.name for value in ends)
    report = ExportReport(samples, seed, plan.kind, plan.reason, subject.sites, tasks, names, tuple(notices))
    return Result(subject.model.with_proto(proto), report)


def _plan_for_any_shape(subject: Subject, tracer: Tracer, specs: Sequence[InputSpec]) -> Plan:
    """A plan that comes out the same at two sizes of the open axes, or else one that assumes nothing about them."""

    def outline(plan: Plan) -> object:
        axes = {name: rows and rows.axis for name, rows in plan.rows.items()}
        return plan.kind, plan.prefix, plan.suffix, axes, {name: (s != 0).tolist() for name, s in plan.per_row.items()}

    examples = [example_shapes(tracer.model, extra) for extra in (0, 32)]
    one, other = (make_plan(subject, tracer, specs, {s.name: each.get(s.name) for s in specs}) for each in examples)
    if outline(one) == outline(other):
        return one
    return make_plan(subject, tracer, specs, dict.fromkeys(spec.name for spec in specs))


def _sample(
    tape: flow.Tape,
    plan: Plan,
    specs: Sequence[InputSpec],
    samples: int,
    dtypes: Mapping[str, int],
    noise: frozenset[str],
) -> dict[str, str]:
    """Write the nodes that draw every sample. Return each output's stack of them, shaped [samples, ...]."""
    most = min(plan.capacity(), _MOST_TOGETHER) if plan.kind == FOLDED else 1
    together = max(count for count in range(1, min(most, samples) + 1) if samples % count == 0)
    sampled = flow.downstream(plan.suffix, [*plan.frontier, schema.KEYS, schema.ACTIVE, *noise])
    made = {name for node in plan.prefix for name in node.output}
    tape.nodes += plan.prefix
    tape.nodes += [node for node in plan.suffix if sampled.isdisjoint(node.output) and made.isdisjoint(node.output)]
    tape.constant(True, np.bool_, schema.ACTIVE)
    first_keys = _first_keys(tape, plan, specs, together)
    tiled = _tiled(tape, plan, together) if together > 1 else {}

    start, step = len(tape.nodes), tape.name("step")
    tape.op("Add", first_keys, tape.op("Mul", step, tape.constant([0, 0, together, 0])), output=schema.KEYS)
    for node in plan.suffix:
        if not sampled.isdisjoint(node.output):
            tape.nodes.append(
                flow.rewired(node, {i: tiled[name] for i, name in enumerate(node.input) if name in tiled})
            )
    chunks = {}
    for name, result in plan.results.items():
        rows = plan.rows.get(result) if together > 1 else None
        rank = len(plan.shapes[name] or ())
        chunks[name] = _unfolded(
            tape, tape.op("Cast", result, to=dtypes[name]), rows.axis if rows else None, rank, together
        )
    if together == samples:
        tape.constant(0, output=step)
        tape.nodes.insert(start, tape.nodes.pop())
        return chunks

    return _looped(tape, start, step, chunks, dtypes, samples // together, samples)


def _looped(
    tape: flow.Tape, start: int, step: str, chunks: dict[str, str], dtypes: Mapping[str, int], trips: int, samples: int
) -> dict[str, str]:
    """Move the nodes from `start` on into a Loop, and join its chunks of samples."""
    going, info = tape.name("going"), helper.make_tensor_value_info
    inputs = [info(step, TensorProto.INT64, []), info(going, TensorProto.BOOL, [])]
    outputs = [info(tape.op("Identity", going), TensorProto.BOOL, [])]
    # Each chunk comes with its shape, because onnx.reference stacks along the first axis instead of a new one.
    for name, chunk in chunks.items():
        outputs += [info(chunk, dtypes[name], None), info(tape.op("Shape", chunk), TensorProto.INT64, [None])]
    body = helper.make_graph(tape.nodes[start:], tape.name("samples"), inputs, outputs)
    del tape.nodes[start:]
    limits = [tape.constant(trips), tape.constant(True, np.bool_)]
    results = [tape.name("stack") for _ in outputs[1:]]
    tape.nodes.append(helper.make_node("Loop", limits, results, body=body))
    return {
        name: tape.op("Reshape", stack, _spliced(tape, tape.op("Gather", shapes, tape.constant(0)), 0, 1, [samples]))
        for name, stack, shapes in zip(chunks, results[::2], results[1::2], strict=True)
    }


def _first_keys(tape: flow.Tape, plan: Plan, specs: Sequence[InputSpec], together: int) -> str:
    """The keys of the first `together` samples, shaped [together * rows, 4]."""
    lead = next((spec for spec in specs if spec.row_axis is not None), None)
    ids = tape.constant([0])
    if plan.kind != ROWWISE and lead is not None and lead.row_axis is not None:
        count = tape.op("Gather", tape.op("Shape", lead.name), tape.constant(lead.row_axis))
        ids = tape.op("Range", tape.constant(0), count, tape.constant(1))
    rows = tape.op("Mul", tape.op("Reshape", ids, tape.constant([-1, 1])), tape.constant([0, 1, 0, 0]))
    numbers = tape.constant(np.arange(together).reshape(-1, 1, 1) * [0, 0, 1, 0])
    seed = tape.op("Mul", schema.SEED_INPUT, tape.constant([1, 0, 0, 0]))
    return tape.op("Reshape", tape.op("Add", tape.op("Add", rows, seed), numbers), tape.constant([-1, 4]))


def _tiled(tape: flow.Tape, plan: Plan, together: int) -> dict[str, str]:
    """The frontier as a batch of `together` samples needs it."""
    tiled = {}
    for name, fact in plan.frontier.items():
        if rows := plan.rows.get(name):
            # Tile lacks kernels for some types that Concat has.
            tiled[name] = tape.op("Concat", *[name] * together, axis=rows.axis)
        elif name in plan.per_row:
            factors = np.where(plan.per_row[name] != 0, together, 1)
            tiled[name] = tape.op("Mul", name, tape.constant(factors, helper.tensor_dtype_to_np_dtype(fact.dtype)))
    return tiled


def _unfolded(tape: flow.Tape, result: str, axis: int | None, rank: int, together: int) -> str:
    """[..., together * rows, ...] -> [together, ..., rows, ...]"""
    shape = tape.op("Shape", result)
    if axis is None:
        return tape.op("Reshape", result, _spliced(tape, shape, 0, 0, [1]))
    split = tape.op("Reshape", result, _spliced(tape, shape, axis, axis + 1, [together, -1]))
    return tape.op("Transpose", split, perm=[axis, *range(axis), *range(axis + 1, rank + 1)]) if axis else split


def _spliced(tape: flow.Tape, shape: str, start: int, stop: int, sizes: list[int]) -> str:
    """A shape with `sizes` in place of its entries from `start` to `stop`."""
    before = tape.op("Slice", shape, tape.constant([0]), tape.constant([start]))
    after = tape.op("Slice", shape, tape.constant([stop]), tape.constant([np.iinfo(np.int64).max]))
    return tape.op("Concat", *[before][:start], tape.constant(sizes), after, axis=0)


def _layout(output: ValueInfoProto, head: Head, plan: Plan, specs: Sequence[InputSpec], tracer: Tracer) -> Layout:
    traced, declared = plan.shapes[output.name], declared_shape(output)
    if traced is None and declared is None:
        raise ModelError(
            f"the rank of the output {output.name!r} is neither declared nor inferable, and its statistics need one. "
            "Declare the output's shape in the model."
        )
    shape = list(declared if declared is not None else [None] * len(traced or ()))
    rows = plan.rows.get(plan.results[output.name])
    symbols = {spec.shape[spec.row_axis] for spec in specs if spec.shape and spec.row_axis is not None}
    named = (axis for axis, size in enumerate(shape) if isinstance(size, str) and size in symbols)
    row_axis, squeezed = (rows.axis if rows else next(named, 0)), False
    rowless = head.normalised and not rows
    if not rows:
        found, squeezed = _find_rows(output.name, traced, row_axis, specs, tracer)
        row_axis = row_axis if found is None else found
        rowless = not squeezed and (rowless or found is None)
        if squeezed and traced is not None:
            traced = (*traced[:row_axis], 1, *traced[row_axis:])
            if len(shape) == len(traced) - 1:
                shape.insert(row_axis, fixed_batch(specs))
            elif len(shape) != len(traced):
                shape = [None] * len(traced)
    axis = head.class_axis(len(shape), None if rowless else row_axis)
    single = axis is None or (traced if traced and len(traced) == len(shape) else shape)[axis] == 1
    return Layout(shape, row_axis, axis, single, squeezed)


def _find_rows(
    name: str, one: tuple[int | None, ...] | None, likely: int, specs: Sequence[InputSpec], tracer: Tracer
) -> tuple[int | None, bool]:
    """The axis on which MonteCarlo puts an output's rows, if any, and whether `one`, a single row's shape, lacks it."""
    row_axes = {spec.name: spec.row_axis for spec in specs if spec.row_axis is not None}
    group = fixed_batch(specs) if row_axes else 1
    examples = example_shapes(tracer.model)
    if group:
        sizes = tracer.run(examples)[name].sizes
        if sizes is None:
            return likely, False
        axis = next((axis for axis in (likely, *range(len(sizes))) if sizes[axis : axis + 1] == (group,)), None)
        return (0, True) if axis is None and group == 1 and one is not None else (axis, False)
    few, more = (tracer.run(with_rows(examples, row_axes, count))[name].sizes for count in (2, 3))
    if few is None or more is None or len(few) != len(more):
        return likely, False
    axis = next((axis for axis, pair in enumerate(zip(few, more, strict=True)) if pair == (2, 3)), None)
    if axis is None:
        return None if few == more else likely, False
    return axis, one is not None and len(one) == len(few) - 1


def _with_row_axis(tape: flow.Tape, stack: str, layout: Layout) -> str:
    """The samples with an axis for the rows, whether or not this request's output has one."""
    shape, after = tape.op("Shape", stack), len(layout.shape) - layout.row_axis - 1
    sizes = [tape.op("Gather", shape, tape.constant(np.arange(layout.row_axis + 1))), tape.constant([-1])]
    if after:
        sizes.append(tape.op("Gather", shape, tape.constant(np.arange(-after, 0))))
    return tape.op("Reshape", stack, tape.op("Concat", *sizes, axis=0))


def _finished(subject: Subject, nodes: list[NodeProto], ends: list[ValueInfoProto], seed: int) -> ModelProto:
    base, source = subject.model.proto, subject.model.source
    inputs = [value for value in base.graph.input if value.name not in (schema.KEYS, schema.ACTIVE)]
    taken = {value.name for value in (*base.graph.input, *base.graph.initializer)}
    taken.update(name for node in flow.nested(base.graph.node) for name in node.output)
    if clash := taken & {value.name for value in ends}:
        raise ModelError(f"the model already has a tensor named {min(clash)!r}. Rename it first.")
    proto = flow.assemble(base, nodes, [], ends)
    proto.graph.input.extend([*inputs, helper.make_tensor_value_info(schema.SEED_INPUT, TensorProto.INT64, [])])
    proto.graph.initializer.append(numpy_helper.from_array(np.array(seed, np.int64), schema.SEED_INPUT))
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if source.HasField(field):
            setattr(proto, field, getattr(source, field))
    proto.metadata_props.extend(source.metadata_props)
    declare_dropouts(proto)
    return proto
