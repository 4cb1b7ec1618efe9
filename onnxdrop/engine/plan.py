"""Splitting a model into what runs once and what runs for each sample, and deciding how samples are batched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.engine.outputs import is_weight
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.rows import MOST_ROWS, RowAnalysis, Rows, Whole
from onnxdrop.graph.rows_fixed import loosened
from onnxdrop.graph.rows_merged import unmerged
from onnxdrop.graph.rows_narrow import narrowed
from onnxdrop.graph.trace import Tracer
from onnxdrop.signature import InputSpec, fixed_batch

FOLDED: Final = "folded"
BATCHED: Final = "batched"
ROWWISE: Final = "row by row"

# The size of the largest tensor in one run. On the CPU, a batch that outgrows the cache is slower than two that do not,
# while each run has to read all the weights again: so the more weights, the larger the batch.
_CPU_BYTES: Final = (1 << 21, 1 << 24)
# Each run of the reducer reads and writes the sums, which are eight times as large as a sample. So it takes this many.
SUMS_SHARE: Final = 10
_CUDA_BYTES: Final = 1 << 28
# A tile's id is its image's, which is less than this, plus this times the tile's number.
TILE_UNIT: Final = 1 << 40


@dataclass(frozen=True)
class Plan:
    """How to sample inputs of one shape, whatever their number of rows.

    Attributes:
        kind: FOLDED runs any (row, sample) pairs as one batch. BATCHED runs all rows, one sample at a time, with a key
            for each row. ROWWISE has one key for a whole run, so rows must run alone to get their own masks.
        prefix: the nodes that no dropout feeds. `suffix` holds the others, and the constants that they need.
        sampled: the suffix's tensors, less those constants.
        frontier: the inputs and prefix tensors that the suffix reads, as they are for a single row.
        results: the suffix's tensor for each output, and `shapes` its traced shape for a single row.
        group: the number of rows that the prefix must be given at a time, if it is fixed.
        rows: where the frontier's tensors and the results hold rows; None where it is known that they hold none.
        per_row: for the frontier's tensors that hold the batch size, what each further row adds to them.
        separate: it is proved that no node mixes rows. `pooling` names, by output, one that is certain to.
        unproved: see `RowAnalysis.unproved`.
        row_bytes: the largest tensor of one sample of one row, and `result_bytes` the largest result.
        prefix_bytes: the prefix's largest tensor for one row.
        weight_bytes: the weights that the suffix reads, and `all_weight_bytes` the model's.
        narrowed: the number of nodes that compute one position instead of all.
        located: the outputs of the dropouts for which tracing found the axis of the rows.
        is_tried: only a trial shows that each row gets its own masks.
    """

    kind: str
    reason: str
    prefix: list[NodeProto]
    suffix: list[NodeProto]
    sampled: set[str]
    frontier: dict[str, Fact]
    results: dict[str, str]
    shapes: dict[str, tuple[int | None, ...] | None]
    group: int | None
    rows: dict[str, Rows | None]
    per_row: dict[str, NDArray[np.int64]]
    separate: bool
    unproved: dict[str, int] | None
    pooling: dict[str, str]
    row_bytes: int
    result_bytes: int
    prefix_bytes: int
    weight_bytes: int
    all_weight_bytes: int
    narrowed: int
    located: frozenset[str]
    is_tried: bool = False

    def batched_along(self, axis: int) -> "Plan":
        """In place of a ROWWISE plan: a guess that every other dropout has the rows on this axis."""
        suffix = [flow.rewired(node, {}) for node in self.suffix]
        for node in filter(flow.is_keyed, flow.nested(suffix)):
            if node.output[0] not in self.located:
                node.CopyFrom(flow.rewired(node, {}, batch_axis=axis))
        return replace(self, kind=BATCHED, suffix=suffix, is_tried=True)

    @property
    def cached_pairs(self) -> int:
        """How many (row, sample) pairs the network is best given at a time, on the CPU."""
        return max(min(max(self.weight_bytes // 8, _CPU_BYTES[0]), _CPU_BYTES[1]) // self.row_bytes, 1)

    def capacity(self, free_bytes: int | None = None) -> int:
        """How many (row, sample) pairs to work on at a time: on the CPU, or on a GPU with so much free memory."""
        if free_bytes is not None:
            # A run holds a few tensors of the largest size at once, and the sums.
            return min(max(min(_CUDA_BYTES, free_bytes // 16) // self.row_bytes, 1), MOST_ROWS)
        for_sums = min(SUMS_SHARE * self.result_bytes, _CPU_BYTES[1]) // self.row_bytes
        return min(max(self.cached_pairs, for_sums), MOST_ROWS)


def make_plan(
    prepared: PreparedModel,
    tracer: Tracer,
    specs: Sequence[InputSpec],
    shapes: Mapping[str, Sequence[int] | None],
    one_key: str | None = None,
    *,
    tiled: bool = False,
) -> Plan:
    """`shapes` holds the inputs that will be fed. With None for a shape, the plan holds whatever it turns out to be.

    `one_key` is a reason to plan row by row, whatever can be proved.
    """
    row_axes = {spec.name: spec.row_axis for spec in specs if spec.row_axis is not None and spec.name in shapes}
    fed = list(shapes)
    known = {name: shape for name, shape in shapes.items() if shape is not None} | {
        schema.KEYS: (1, 4),
        schema.ACTIVE: (),
    }
    nodes, results = prepared.with_results()
    ends = list(results.values())
    group = fixed_batch(specs) if row_axes else None
    if group:
        nodes = flow.needed(loosened(tracer, nodes, known, row_axes, group), ends)
    row_axes[schema.KEYS] = 0
    analysis = RowAnalysis(tracer, nodes, known, row_axes)
    if len(row_axes) > 1 and unmerged(tape := flow.Tape(tracer.model, nodes, "merged"), nodes, ends, analysis):
        nodes = tape.nodes
        analysis = RowAnalysis(tracer, nodes, known, row_axes)
    tape = flow.Tape(tracer.model, nodes, "narrow")
    if count := narrowed(tape, nodes, ends, analysis):
        nodes = flow.needed(tape.nodes, ends)
        analysis = RowAnalysis(tracer, nodes, known, row_axes)

    random = flow.downstream(nodes, [schema.KEYS, schema.ACTIVE, *prepared.noise, *ends])
    shared = flow.downstream(nodes, fed) - random
    suffix = flow.needed([node for node in nodes if shared.isdisjoint(node.output)], ends)
    read = dict.fromkeys(name for node in suffix for name in flow.reads(node))
    frontier = [name for name in read if name in shared]

    steps = {name: analysis.per_row(name) for name in frontier if analysis.role(name) is Whole.SIZES}
    reason = _against_folding(prepared, analysis, suffix, results, [name for name in steps if steps[name] is None])
    pinned = analysis.pinned() if (group or 1) > 1 else set()
    separate, pooling = analysis.separates(ends), analysis.pooling()
    if len(row_axes) == 1:
        kind, reason = ROWWISE, "the input has no axis of rows"
    elif one_key:
        kind, reason = ROWWISE, one_key
    elif reason is None:
        kind, reason = FOLDED, "every node after a dropout treats each row alone"
        if group and separate:
            group, reason = None, f"every node treats each row alone, so the fixed batch size of {group} was lifted"
    elif group != 1 and _sites_are_located(prepared, analysis, suffix, pinned):
        kind = BATCHED
    else:
        kind = ROWWISE
    if tiled:
        suffix = _keyed_by_image(flow.Tape(tracer.model, nodes, "tiles"), suffix, analysis)
    suffix = _keyed_by_row(flow.Tape(tracer.model, nodes, "keys"), suffix, analysis, shares=kind != ROWWISE)
    weights = {tensor.name for tensor in tracer.model.graph.initializer}
    weights.update(node.output[0] for node in nodes if is_weight(node))
    roles = {name: analysis.role(name) for name in (*frontier, *ends) if name not in pinned}
    facts = analysis.traces[0]

    def size(name: str) -> int:
        fact = facts.get(name, UNKNOWN)
        return max(fact.size, 0) * helper.tensor_dtype_to_np_dtype(fact.dtype or TensorProto.FLOAT).itemsize

    return Plan(
        kind=kind,
        reason=reason,
        prefix=flow.needed(nodes, frontier),
        suffix=suffix,
        sampled=flow.downstream(suffix, [*frontier, *random]),
        frontier={name: facts[name] for name in frontier},
        results=results,
        shapes={name: facts[result].shape for name, result in results.items()},
        group=group,
        rows={name: role if isinstance(role, Rows) else None for name, role in roles.items() if role is not None},
        per_row={name: step for name, step in steps.items() if step is not None and kind == FOLDED},
        separate=separate,
        unproved=analysis.unproved(ends),
        pooling={name: flow.describe(pooling[result]) for name, result in results.items() if result in pooling},
        row_bytes=max(1, *map(size, random)),
        result_bytes=max(map(size, ends)),
        weight_bytes=sum(map(size, weights & read.keys())),
        prefix_bytes=max([1, *map(size, shared)]),
        all_weight_bytes=sum(map(size, weights)),
        narrowed=count,
        located=frozenset(n.output[0] for n in filter(flow.is_keyed, suffix) if _site_axis(n, analysis) is not None),
    )


def _against_folding(
    prepared: PreparedModel,
    analysis: RowAnalysis,
    suffix: flow.Nodes,
    results: dict[str, str],
    nonlinear_shape_tensors: list[str],
) -> str | None:
    if prepared.hidden_sites:
        return "a dropout lies inside control flow, or hands on its mask"
    if noisy := next((node for node in suffix if not prepared.noise.isdisjoint(node.output)), None):
        return f"{flow.describe(noisy)} draws random numbers of its own"
    if nonlinear_shape_tensors:
        return f"{nonlinear_shape_tensors[0]!r} depends on the batch size, and not in proportion"
    node = analysis.obstacle(suffix, results.values())
    if node is not None and node.output[0] not in results.values():
        return f"{flow.describe(node)} is not shown to treat each row alone"
    for node in filter(flow.is_keyed, suffix):
        if _site_axis(node, analysis) is None:
            return f"{flow.describe(node)} shares one mask between rows"
    for name, result in results.items():
        if not isinstance(role := analysis.role(result), Rows) or role.count != 1:
            return f"the output {name!r} has no axis with one entry for each row"
    return None


def _sites_are_located(prepared: PreparedModel, analysis: RowAnalysis, suffix: flow.Nodes, pinned: set[str]) -> bool:
    """Whether each dropout's input holds the rows in their order, or holds no rows at all, as a weight does."""
    ordered = analysis.ordered()
    roles = {node.input[0]: analysis.role(node.input[0]) for node in suffix if flow.is_keyed(node)}
    located = (role is Whole.SHARED or (isinstance(role, Rows) and name in ordered) for name, role in roles.items())
    return not prepared.hidden_sites and all(located) and pinned.isdisjoint(roles)


def _site_axis(node: NodeProto, analysis: RowAnalysis) -> int | None:
    role = analysis.role(node.input[0])
    if not isinstance(role, Rows):
        return None
    rank = len(analysis.facts[node.input[0]].shape or ())
    return None if role.axis in [axis % rank for axis in attribute(node, schema.SHARED_AXES, [])] else role.axis


def _keyed_by_row(tape: flow.Tape, suffix: flow.Nodes, analysis: RowAnalysis, shares: bool) -> list[NodeProto]:
    """Tell each dropout where the rows are. With `shares`, one that holds none takes the key of a row numbered 0."""
    for node in suffix:
        if not flow.is_keyed(node):
            tape.nodes.append(node)
        elif (axis := _site_axis(node, analysis)) is not None:
            tape.nodes.append(flow.rewired(node, {}, batch_axis=axis))
        elif not shares:
            tape.nodes.append(node)
        else:
            first = tape.op("Gather", node.input[2], tape.constant([0]))
            tape.nodes.append(flow.rewired(node, {2: tape.op("Mul", first, tape.constant([1, 0, 1, 1]))}))
    return tape.nodes


def _keyed_by_image(tape: flow.Tape, suffix: flow.Nodes, analysis: RowAnalysis) -> list[NodeProto]:
    """For tiles. A dropout of whole channels or of weights takes the image's key, so that all tiles sample one net.

    One that draws for each pixel keeps the tile's key, or its mask would repeat from tile to tile.
    """
    of_image = None
    for node in suffix:
        if flow.is_keyed(node) and node.input[2] == schema.KEYS and not _draws_by_place(node, analysis):
            if of_image is None:
                tiles = tape.op("Div", schema.KEYS, tape.constant(TILE_UNIT))
                of_image = tape.op("Sub", schema.KEYS, tape.op("Mul", tiles, tape.constant([0, TILE_UNIT, 0, 0])))
            tape.nodes.append(flow.rewired(node, {2: of_image}))
        else:
            tape.nodes.append(node)
    return tape.nodes


def _draws_by_place(node: NodeProto, analysis: RowAnalysis) -> bool:
    """Whether one row's mask varies along two axes or more, as one for channels does not."""
    shape = analysis.traces[0].get(node.input[0], UNKNOWN).shape
    if shape is None or analysis.role(node.input[0]) is Whole.SHARED:
        return shape is None
    shared = {axis % len(shape) for axis in attribute(node, schema.SHARED_AXES, [])}
    return sum(size != 1 for axis, size in enumerate(shape) if axis not in shared) > 1
