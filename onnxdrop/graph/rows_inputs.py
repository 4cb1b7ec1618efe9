"""On which axes a graph's inputs may hold their rows, as far as the graph shows it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from onnxdrop.graph import flow
from onnxdrop.graph.branches import switch_names, switch_values, take_branches
from onnxdrop.graph.facts import named_batch_axis
from onnxdrop.graph.rows import RowAnalysis
from onnxdrop.graph.rows_fixed import loosened
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.signature import Array, InputSpec, fixed_batch, row_axes


def guesses(tracer: Tracer, specs: list[InputSpec], axis: int) -> Iterator[dict[str, int]]:
    """Guesses at the other inputs' row axes, the likeliest first. A recurrent state has them on its second."""
    lead, *others = specs
    size = lead.shape[axis] if lead.shape else None
    choices: dict[str, list[int | None]] = {}
    likeliest = {lead.name: axis}
    for spec in others:
        shape = spec.shape or (None,)
        if isinstance(size, str) and size in shape:
            fitting: list[int | None] = [shape.index(size)]
        else:
            at = named_batch_axis(spec.shape)
            at = min(axis, len(shape) - 1) if at is None else at
            fits = [i for i, n in enumerate(shape) if (n == size if isinstance(n, int) else i == at or size != 1)]
            # An axis that is named like another of the first input's is that one.
            fits = [i for i in fits if i == at or not isinstance(shape[i], str) or shape[i] not in (lead.shape or ())]
            lone = len(fits) == 1 and not isinstance(shape[fits[0]], int)
            first = at if at in fits else fits[0] if lone else None
            if first is not None and not isinstance(shape[first], int):
                first = None if _may_differ(tracer, likeliest, spec.name, first) else first
            fitting = list(dict.fromkeys([first, *fits, None]))
        choices[spec.name] = fitting
        likeliest |= {} if fitting[0] is None else {spec.name: fitting[0]}
    # Inputs that are declared alike, as the states of several layers are, have their rows alike.
    kinds = {(spec.shape, *choices[spec.name]): choices[spec.name] for spec in others}
    for picked in itertools.product(*kinds.values()):
        by_kind = dict(zip(kinds, picked, strict=True))
        axes = {spec.name: by_kind[spec.shape, *choices[spec.name]] for spec in others}
        yield {lead.name: axis} | {name: at for name, at in axes.items() if at is not None}


def _may_differ(tracer: Tracer, axes: Mapping[str, int], name: str, axis: int) -> bool:
    """Whether the model takes one length on this input and another number of rows, as queries and documents do."""
    shapes = {each: list(shape) for each, shape in example_shapes(tracer.model).items()}
    if not {*axes, name} <= shapes.keys():
        return False
    for each, at in axes.items():
        shapes[each][at] = 2
    shapes[name][axis] = 3
    facts = tracer.run(shapes)
    return all(facts[value.name].sizes is not None for value in tracer.model.graph.output)


def unproved(tracer: Tracer, specs: Sequence[InputSpec], feeds: Mapping[str, Array]) -> dict[str, int] | None:
    """`RowAnalysis.unproved`, for inputs of a likely shape. A proof for the branches that `feeds` take is enough."""
    shapes, axes, batch = example_shapes(tracer.model, rows=32), row_axes(specs), fixed_batch(specs)

    def of(nodes: flow.Nodes) -> dict[str, int] | None:
        nodes = loosened(tracer, nodes, shapes, axes, batch) if batch else nodes
        return RowAnalysis(tracer, nodes, shapes, axes).unproved([value.name for value in tracer.model.graph.output])

    nodes = tracer.model.graph.node[:]
    switches = switch_values(switch_names(nodes, specs), feeds)
    taken, laid_out = take_branches(tracer, nodes, specs, shapes, switches)
    return {} if taken and of(laid_out) == {} else of(nodes)
