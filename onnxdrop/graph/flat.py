"""A graph with its subgraphs laid out in line, for analyses that follow values and never run them."""

from collections.abc import Callable, Iterator
from typing import Final

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from onnxdrop.graph import flow
from onnxdrop.graph.protos import subgraphs
from onnxdrop.graph.view import Value, View

# The names of the nodes that bring a value into a subgraph, and take one out. Each is an Identity, of any inputs.
ENTER, LEAVE = "onnxdrop.enter", "onnxdrop.leave"
_CONTROL: Final = ("If", "Loop", "Scan")


def flat_names(main: GraphProto) -> Iterator[dict[str, str]]:
    """For each graph, outer ones first, a name for each of its tensors. One that is taken gets `@` and a number."""
    taken: set[str] = set()

    def graphs(graph: GraphProto) -> Iterator[GraphProto]:
        yield graph
        yield from (each for node in graph.node for _, body in subgraphs(node.attribute) for each in graphs(body))

    for number, graph in enumerate(graphs(main)):
        own = [*flow.defined(graph), *(name for node in graph.node for name in node.output if name)]
        yield {name: f"{name}@{number}" if name in taken else name for name in own}
        taken.update(own)


def by_flat_name(view: View) -> dict[str, Value]:
    """Ask before the first edit."""
    pairs = zip(flat_names(view.model.graph), view.scopes, strict=False)
    return {flat: scope.find(name) for names, scope in pairs for name, flat in names.items()}


def flattened(main: GraphProto, opens: Callable[[NodeProto], bool]) -> tuple[list[NodeProto], list[ValueInfoProto]]:
    """The nodes in an order in which they can run, and the declared types of the subgraphs' tensors.

    Each If, Loop and Scan for which `opens` holds gives way to its bodies. A loop's body stands there once.
    """
    tables, declared = flat_names(main), []

    def lay_out(graph: GraphProto, outer: dict[str, str], opened: bool) -> tuple[list[NodeProto], dict[str, str]]:
        names = outer | {name: flat for name, flat in next(tables).items() if name != flat or name in outer}
        nodes = []
        if opened and graph is not main:
            for value in (*graph.value_info, *graph.output, *graph.input):
                declared.append(ValueInfoProto(name=names.get(value.name, value.name), type=value.type))
            nodes += [helper.make_node("Constant", [], [names.get(t.name, t.name)], value=t) for t in graph.initializer]
        for node in graph.node:
            inside = opened and flow.is_standard(node, *_CONTROL) and opens(node)
            bodies = [(body, *lay_out(body, names, inside)) for _, body in subgraphs(node.attribute)]
            outputs = [names.get(name, name) for name in node.output]
            if not inside:
                changed = opened and not names.keys().isdisjoint([*flow.reads(node), *node.output])
                nodes.append(flow.rewired(flow.renamed(node, names), {}, outputs) if changed else node)
                continue
            for body, laid, inner in bodies:
                # A Loop's first two inputs count and stop it.
                fed = list(zip(node.input, body.input, strict=False))[2 * (node.op_type == "Loop") :]
                nodes += [_link(ENTER, [names.get(name, name)], inner.get(to.name, to.name)) for name, to in fed]
                nodes += laid
            for at, name in enumerate(outputs[::-1], 1):
                ends = [(inner, body.output[-at].name) for body, _, inner in bodies if at <= len(body.output)]
                nodes += [_link(LEAVE, [inner.get(end, end) for inner, end in ends], name)] * bool(name and ends)
        return nodes, names

    return flow.in_order(lay_out(main, {}, True)[0]), declared


def _link(role: str, sources: list[str], result: str) -> NodeProto:
    return helper.make_node("Identity", sources, [result], name=role)
