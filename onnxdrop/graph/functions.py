"""Model-local functions: inlining them, and finding the nodes of those that stay."""

import contextlib

import onnx.inliner
from onnx import ModelProto, NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.protos import OWN_DOMAINS


def inlined(source: ModelProto) -> ModelProto:
    """A copy without the portable functions, which the native kernels replace, and with the others inlined."""
    proto = ModelProto()
    proto.CopyFrom(source)
    del proto.functions[:]
    proto.functions.extend(f for f in source.functions if f.domain not in OWN_DOMAINS)
    # The inliner ignores the defaults of attributes, so each call spells them out: first the outermost calls.
    with contextlib.suppress(onnx.checker.ValidationError, RuntimeError, ValueError):
        for _ in source.functions:
            inner = {(node.domain, node.op_type) for each in proto.functions for node in flow.nested(each.node)}
            outermost = {(f.domain, f.name, f.overload): f for f in proto.functions if (f.domain, f.name) not in inner}
            if not outermost:
                break
            for node in flow.nested(proto.graph.node):
                if function := outermost.get((node.domain, node.op_type, node.overload)):
                    given = {each.name for each in node.attribute}
                    node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
            proto = onnx.inliner.inline_selected_functions(proto, [key[:2] for key in outermost])
    return proto


def called_nodes(proto: ModelProto, nodes: flow.Nodes) -> list[NodeProto]:
    bodies = {(function.domain, function.name, function.overload): function.node for function in proto.functions}
    found, pending = [], list(flow.nested(nodes))
    while pending:
        node = pending.pop()
        body = list(flow.nested(bodies.pop((node.domain, node.op_type, node.overload), ())))
        found += body
        pending += body
    return found
