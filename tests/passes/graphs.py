"""Small models from text, and ways to run them."""

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

from onnxdrop.reference.evaluator import OPERATORS
from onnxdrop.runtime.unoptimised import unoptimised_session

X = np.array([1, -2, 3, 0.5], np.float32)
CONSTANTS = "<float r = {0.5}, bool yes = {1}, bool no = {0}>"


def parse(text, opset=18, ir=10, check=True):
    """`text` is a graph's signature and body, then any functions, each written `def NAME ...` in the domain `f`."""
    imports = f'opset_import: ["": {opset}' + (', "f": 1]' if "def " in text else "]")
    if "ai.onnxdrop." in text:
        imports = imports.replace("]", ', "ai.onnxdrop": 1]')
    text = text.replace("def ", f'<domain: "f", {imports}> ')
    model = onnx.parser.parse_model(f"<ir_version: {ir}, {imports}> main {text}")
    return checked(model) if check else model


def checked(model):
    onnx.checker.check_model(model, full_check=True)
    return model


def every_node(owner):
    for part in (owner.graph, *owner.functions) if isinstance(owner, onnx.ModelProto) else (owner,):
        for node in part.node:
            yield node
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from every_node(attribute.g)


def op_types(model):
    return [node.op_type for node in every_node(model)]


def run(model, **feeds):
    """On onnxruntime, which must not optimise: it would delete live dropout."""
    custom = any(each.domain == "ai.onnxdrop" for each in model.opset_import)
    return unoptimised_session(model.SerializeToString(), None, custom=custom).run(None, _named(feeds))


def run_reference(model, **feeds):
    return ReferenceEvaluator(model, new_ops=OPERATORS).run(None, _named(feeds))


def _named(feeds):
    own = ("keys", "ratio", "active")
    return {
        f"onnxdrop.{name}" if name in own else name: value if isinstance(value, list) else np.asarray(value)
        for name, value in feeds.items()
    }
