"""The sites of each kind, from the graph's structure alone. docs/sites.md states the rules."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.flow import Flow, FlowNode
from onnxdrop.passes.sites.lineage import Lineage, Residual, Stage, follow, kernel
from onnxdrop.passes.sites.site import DEFAULT_RATE, Site
from onnxdrop.passes.sites.unseen import Unseen, behind_calls, behind_fusions, behind_reshapes, behind_unknown_operators


@dataclass(frozen=True)
class Findings:
    """Every site in graph order. One tensor can be a site of two kinds."""

    flow: Flow
    lineage: Lineage
    sites: tuple[Site, ...]
    unseen: tuple[Unseen, ...]


@dataclass(frozen=True)
class _Place:
    kind: str
    tensor: str
    consumers: tuple[FlowNode, ...]
    depth: int | None = None
    shared_axes: tuple[int, ...] = ()
    quantization: tuple[str, str] | None = None


def find(flow: Flow) -> Findings:
    lineage = follow(flow)
    layers = {node: x for node, x in lineage.layers.items() if not _takes_expectation(flow, lineage, x)}
    feeding = _ancestors(flow, [name for node in (*layers, *lineage.attentions) for name in node.data])
    used = _ancestors(flow, flow.outputs)
    places = [
        *_embeddings(flow, lineage),
        *_attentions(lineage),
        *_branches(flow, lineage),
        *_activations(flow, lineage, feeding),
        *_stacked(lineage),
        *_heads(flow, lineage, layers, feeding),
    ]
    ends = _block_ends(lineage)
    sites: dict[tuple[str, str], Site] = {}
    quantized: Counter[str] = Counter()
    reshaped = 0
    for place in places:
        if not any(name in used for node in place.consumers for name in node.outputs):
            continue
        if place.kind == "conv" and "c" not in lineage.origins[place.tensor].axes:
            reshaped += 1
            continue
        usable = _before_quantizer(flow, place) or _with_quantization(flow, place)
        if usable is None:
            quantized[place.kind] += 1
            continue
        key = (place.kind, usable.tensor)
        consumers = (*(sites[key].consumers if key in sites else ()), *(node.output for node in usable.consumers))
        block = None if place.depth is None else bisect_left(ends, place.depth)
        sites[key] = Site(
            usable.tensor, consumers, place.kind, DEFAULT_RATE, usable.shared_axes, block, usable.quantization
        )
    numbers = {
        block: rank for rank, block in enumerate(sorted({s.block for s in sites.values() if s.block is not None}))
    }
    ordered = [
        replace(site, consumers=tuple(dict.fromkeys(site.consumers)), block=numbers.get(site.block))  # type: ignore[arg-type]
        for site in sorted(sites.values(), key=lambda site: flow.varying[site.tensor])
    ]
    return Findings(
        flow,
        lineage,
        tuple(ordered),
        (
            *behind_fusions(lineage, quantized),
            *behind_reshapes(reshaped),
            *behind_calls(flow),
            *behind_unknown_operators(flow),
        ),
    )


def site_before(flow: Flow, kind: str, tensor: str, consumers: tuple[FlowNode, ...]) -> Site | None:
    """Outside every block. None if integer operators hide it."""
    place = _Place(kind, tensor, consumers)
    if (usable := _before_quantizer(flow, place) or _with_quantization(flow, place)) is None:
        return None
    return Site(usable.tensor, tuple(node.output for node in usable.consumers), kind, quantization=usable.quantization)


def _takes_expectation(flow: Flow, lineage: Lineage, tensor: str) -> bool:
    """Whether a layer on `tensor` only weighs probabilities, as a detector does with the bins of a box's edges."""
    origin = lineage.origins[tensor]
    makers = map(flow.producer.get, flow.upstream(tensor))
    return origin.stage is Stage.PROBABILITIES and origin.layer in makers


def _embeddings(flow: Flow, lineage: Lineage) -> Iterator[_Place]:
    """Where a transformer's residual stream begins; elsewhere, where a layer reads looked-up vectors."""
    served = set()
    for residual in lineage.residuals.values():
        if residual.fork is None or not lineage.origins[residual.branch].attended:
            continue
        origin = lineage.origins[residual.fork]
        # Embeddings that are projected to the stream's width (ALBERT, ELECTRA) are dropped before the projection.
        projected = origin.table is not None and origin.stage is not Stage.LOOKUP
        after_ffn = origin.merged and origin.stage is Stage.DENSE
        is_blank = origin.stage is Stage.INPUT and not set(flow.filled).isdisjoint(flow.upstream(residual.fork))
        if not (origin.past_attention or projected or after_ffn or is_blank):
            served.add(origin.table)
            yield _Place("embedding", residual.fork, flow.inner_readers(residual.fork))
    for node, tensor in lineage.layers.items():
        origin = lineage.origins[tensor]
        if origin.stage is Stage.LOOKUP and origin.table not in served:
            yield _Place("embedding", tensor, (node,))


def _attentions(lineage: Lineage) -> Iterator[_Place]:
    for node, probabilities in lineage.attentions.items():
        if probabilities is not None:
            yield _Place("attention", probabilities, (node,), lineage.origins[probabilities].depth)


def _branches(flow: Flow, lineage: Lineage) -> Iterator[_Place]:
    for residual in lineage.residuals.values():
        # Both halves of a parallel block belong to the block of the deeper one.
        depth = lineage.origins[residual.node.output].depth
        for tensor, node in _terms(flow, lineage, residual):
            origin = lineage.origins[tensor]
            if origin.attended:
                yield _Place("attention-out", tensor, (node,), depth)
            # A fixed query makes its product with the keys look like a dense layer, and their mask like a residual.
            elif origin.stage is Stage.DENSE and (not flow.fixed_queries or ends_ffn(lineage, tensor)):
                yield _Place("ffn", tensor, (node,), depth)


def ends_ffn(lineage: Lineage, tensor: str) -> bool:
    """Whether it comes of a layer that reads an activation."""
    layer = lineage.origins[tensor].layer
    return layer in lineage.layers and lineage.origins[lineage.layers[layer]].activated


def _terms(flow: Flow, lineage: Lineage, residual: Residual) -> list[tuple[str, FlowNode]]:
    """The branch and its reader; or both branches, where attention and a feed-forward net run side by side."""
    inner = flow.producer.get(residual.branch)
    if inner is not None and inner.op == "Add" and len(inner.data) == 2:
        first, second = (lineage.origins[name] for name in inner.data)
        if first.stage is second.stage is Stage.DENSE and first.attended != second.attended:
            return [(name, inner) for name in inner.data]
    return [(residual.branch, residual.node)]


def _activations(flow: Flow, lineage: Lineage, feeding: set[str]) -> Iterator[_Place]:
    seen: set[str] = set()
    dense = (x for node, x in lineage.layers.items() if lineage.origins[node.output].stage is Stage.DENSE)
    read_densely = {name for x in dense for name in flow.upstream(x)}
    for node in lineage.activations:
        tensor = _activation_end(flow, lineage, node, seen)
        if tensor is None or tensor not in feeding:
            continue
        origin, readers = lineage.origins[tensor], flow.inner_readers(tensor)
        # A feed-forward net may hold a convolution, whose map is then flattened to tokens again (SegFormer, PVT).
        if origin.stage is Stage.DENSE or (not origin.axes and tensor in read_densely):
            yield _Place("hidden", tensor, readers, origin.depth)
        else:
            space = tuple(index for index, letter in enumerate(origin.axes) if letter == "s")
            yield _Place("conv", tensor, readers, origin.depth, space)


def _activation_end(flow: Flow, lineage: Lineage, start: FlowNode, seen: set[str]) -> str | None:
    """The result of the activation that `start` is the first nonlinear step of. None if it only gates another."""
    tensor, gate = start.output, start.op in operators.GATES
    while tensor not in seen:
        seen.add(tensor)
        reader = flow.only_reader(tensor)
        if reader is None:
            return tensor
        origins = [lineage.origins[name] for name in reader.data]
        # A gated unit multiplies the activation by a second layer's output.
        paired = reader.op in operators.MULTIPLIES and len(origins) == 2 and origins[0].depth == origins[1].depth
        if not paired and (reader.output not in lineage.base or _leaves_floats(flow, reader)):
            return None if gate and _multiplies(flow, reader) else tensor
        tensor, gate = reader.output, gate and not paired
    return None


def _leaves_floats(flow: Flow, node: FlowNode) -> bool:
    return node.op == "Cast" and node.output in flow.integers


def _multiplies(flow: Flow, node: FlowNode | None) -> bool:
    while node is not None and (flow.carries(node) or node.op == "Expand"):
        node = flow.only_reader(node.output)
    return node is not None and node.op in operators.MULTIPLIES


def _stacked(lineage: Lineage) -> Iterator[_Place]:
    """Between two recurrent layers, where PyTorch's and cuDNN's `dropout` argument puts it."""
    for node, tensor in lineage.layers.items():
        origin = lineage.origins[tensor]
        if node.op in operators.RECURRENT and origin.stage is Stage.RECURRENT:
            yield _Place("hidden", tensor, (node,), origin.depth)


def _heads(flow: Flow, lineage: Lineage, layers: dict[FlowNode, str], feeding: set[str]) -> Iterator[_Place]:
    in_branch = _ancestors(flow, [each.branch for each in lineage.residuals.values()])
    for node, tensor in layers.items():
        if any(name in feeding or name in in_branch for name in node.outputs) or node.op in operators.RECURRENT:
            continue
        if node.op not in operators.CONVOLUTIONS or set(kernel(flow, node) or ()) == {1}:
            yield _Place("head", tensor, (node,))


def _before_quantizer(flow: Flow, place: _Place) -> _Place | None:
    """The place itself if it holds floats, else the floats that it was quantised from, if there are any."""
    while place.tensor in flow.integers:
        node = flow.producer.get(place.tensor)
        if node is None or node.op == "Cast" or not flow.carries(node):
            return None
        if place.shared_axes and node.op in operators.RESHAPES:
            return None
        place = replace(place, tensor=node.inputs[0], consumers=(node,))
    return place


def _with_quantization(flow: Flow, place: _Place) -> _Place | None:
    """A place between two integer operators, with the fixed scale and zero point of its values if there are any."""
    node = flow.producer.get(place.tensor)
    while node is not None and node.op in operators.KEEP_TYPE:
        node = flow.producer.get(node.input(0))
    if node is None or node.op not in operators.SCALES:
        return None
    scale, zero = (node.input(operators.SCALES[node.op] + offset) for offset in (0, 1))
    if any(len(flow.numbers(name) or ()) != 1 for name in (scale, zero)):
        return None
    return replace(place, quantization=(scale, zero))


def _ancestors(flow: Flow, tensors: Iterable[str]) -> set[str]:
    """`tensors`, and every varying tensor that they are computed from."""
    found = set(tensors)
    for node in reversed(flow.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.data)
    return found


def _block_ends(lineage: Lineage) -> list[int]:
    """The depths at which a block ends: every depth but those inside a residual branch, or just after attention."""
    inside: set[int] = set()
    reached = 0
    for residual in lineage.residuals.values():
        ending, skip = lineage.origins[residual.branch], lineage.origins[residual.skip]
        start = skip.depth if residual.fork or skip.merged else skip.depth - 1
        # A long skip around other blocks does not join them.
        if start >= reached or ending.attended:
            inside.update(range(max(start, reached) + 1, ending.depth))
        if ending.attended:
            inside.add(ending.depth)
        elif ending.depth <= reached:
            inside.discard(reached)
        reached = max(reached, ending.depth)
    deepest = max((origin.depth for origin in lineage.origins.values()), default=0)
    return [depth for depth in range(deepest + 1) if depth not in inside]
