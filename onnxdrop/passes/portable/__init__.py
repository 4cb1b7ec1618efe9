"""Give each custom operator a model-local function in standard ONNX, so that the file runs on a stock runtime.

A runtime that has the native library registered ignores the functions. Only the functions that the model's nodes
need are stored. The opset and the IR version are raised when a function needs it, and never lowered.
"""

from typing import Final

import onnx.inliner
from onnx import FunctionProto, GraphProto, ModelProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.flow import nested
from onnxdrop.graph.functions import inlined
from onnxdrop.graph.protos import OWN_DOMAINS, node_protos, standard_opset, subgraphs
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Node, View
from onnxdrop.passes.portable import dropout, int8, reducer, window
from onnxdrop.passes.portable.opset import raise_opset

__all__ = ["NARROW", "check_inline", "make_portable", "remove_portable"]

NARROW: Final = "A runtime with 32-bit integers, such as OpenVINO, draws other masks for that, which are as sound."
_FUNCTIONS_IR: Final = 8
# A function cannot serve an omitted attribute, so a node gets the value that the kernels would assume.
_DEFAULTS: Final = {
    attribute.name: attribute
    for node in (ops.dropout("x", "ratio", "keys", "active", "y"), ops.seed("y"))
    for attribute in node.attribute
} | {name: helper.make_attribute(name, 0) for name in reducer.ATTRIBUTES}


def check_inline(portable: bool, inline: bool) -> None:
    if inline and not portable:
        raise OptionError("--inline has no effect without --portable. Add that, or leave it out.")


def make_portable(model: ModelProto, inline: bool = False) -> list[str]:
    """Add or renew the functions, in place, and return notices. No weights are read.

    With `inline`, every function's nodes replace its calls, those of the model's own functions too.

    Raises:
        ModelError: a custom node has no portable form, or the opset cannot be raised.
    """
    if inline:
        model.CopyFrom(inlined(model))
    view = View(model)
    nodes = [node for node in view.nodes() if node.domain in OWN_DOMAINS]
    dropouts = dropout.definitions(dropout.Needs.of(nodes, Types(view)), view.main.opset)
    everything = (*dropouts, *window.DEFINITIONS, *int8.DEFINITIONS, *reducer.definitions(nodes))
    definitions = {(each.domain, each.name): each for each in everything}
    for node in nodes:
        definition = definitions.get((node.domain, node.op))
        if definition is None:
            raise ModelError(
                f"the node {node.label!r} is a {node.domain}.{node.op}, which has no portable form. "
                "Leave out --portable, or take the training step out of the model."
            )
        for name in (name for name in definition.attributes if node.attribute(name) is None):
            if name not in _DEFAULTS:
                raise ModelError(
                    f"the {node.op} node {node.label!r} lacks the attribute {name!r}. Build the node with onnxdrop.ops."
                )
            node.proto.attribute.append(_DEFAULTS[name])
    used = {(node.domain, node.op) for node in nodes}
    needed = [each for key, each in definitions.items() if key in used]
    notices = []
    if any(node.is_own(schema.SEED) and node.literal("seed") != -1 for node in nodes):
        notices.append("without the native library, a Seed node ignores its seed attribute and draws a random value.")
    if inline and any(map(_mixes_twice, nodes)):
        notices.append(f"some dropout lies in nested loops or calls. {NARROW}")
    if needed:
        old, least = view.main.opset, max(each.opset for each in needed)
        if old < least:
            new = raise_opset(view, least)
            if old:
                notices.append(f"raised the opset from {old} to {new}, for the portable functions.")
        if model.ir_version < _FUNCTIONS_IR:
            notices.append(
                f"raised the IR version from {model.ir_version} to {_FUNCTIONS_IR}, the first with functions."
            )
            _raise_ir_version(model)
    _keep_functions(model, set())
    for index, definition in enumerate(needed):
        model.functions.insert(index, definition.build(standard_opset(model)))
    if inline:
        _inline(model)
    return notices


def remove_portable(model: ModelProto) -> None:
    """Drop, in place, the functions of the custom operators that no node uses any more."""
    if any(function.domain in OWN_DOMAINS for function in model.functions):
        used = {(node.domain, node.op) for node in View(model).nodes()}
        # A function of the first release comes after the helpers that it calls.
        for function in reversed(model.functions):
            if (function.domain, function.name) in used:
                used |= {(node.domain, node.op_type) for node in nested(function.node)}
        _keep_functions(model, used)


def _mixes_twice(node: Node) -> bool:
    """Whether a node's keys pass through two loops or calls, whose numbers then fill all 64 bits of the stream."""
    products, maker = 0, node.inputs[2].producer if node.is_own(*schema.KEYED_OPS) else None
    while maker is not None and maker.is_standard("Add", "Mul", "Identity") and schema.KEYS in maker.outputs[0].name:
        products, maker = products + (maker.op == "Mul"), maker.inputs[0].producer
    return products > 1


def _inline(model: ModelProto) -> None:
    model.CopyFrom(onnx.inliner.inline_local_functions(model))
    used = {*schema.STANDARD_DOMAINS, *(node.domain for node in node_protos(model))}
    for index in reversed(range(len(model.opset_import))):
        if model.opset_import[index].domain not in used:
            del model.opset_import[index]


def _keep_functions(model: ModelProto, kept: set[tuple[str, str]]) -> None:
    def goes(function: FunctionProto) -> bool:
        return function.domain in OWN_DOMAINS and (function.domain, function.name) not in kept

    for index in reversed(range(len(model.functions))):
        if goes(model.functions[index]):
            del model.functions[index]


def _raise_ir_version(model: ModelProto) -> None:
    if model.ir_version < 4:
        _unlist_weights(model.graph)
    model.ir_version = _FUNCTIONS_IR


def _unlist_weights(graph: GraphProto) -> None:
    """IR 3 lists every weight as an input. From IR 4 that would mean a default which a caller may override."""
    weights = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    for node in graph.node:
        for _, inner in subgraphs(node.attribute):
            _unlist_weights(inner)
