"""`--sites trained` on eval exports, against the dropout that PyTorch applies in train mode."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper, parser

import onnxdrop
from tests import trained_models
from tests.trained_models import FAMILIES

# In a dropout's place, both models multiply by this. It varies along the last axis, so no layer commutes with it.
_MARK = """
    <ir_version: 8, opset_import: ["": 17]> g () => () {
        sizes# = Shape <start = -1> (X) size# = Squeeze (sizes#) width# = Cast <to = 1> (size#)
        zero# = Constant <value_float = 0.0> () one# = Constant <value_float = 1.0> ()
        steps# = Range (zero#, width#, one#) waves# = Cos (steps#)
        rate# = Constant <value_float = RATE> () scaled# = Mul (waves#, rate#) mark# = Add (scaled#, one#)
        Y = Mul (X, mark#)
    }"""


def marked_by_pytorch(module, inputs, monkeypatch):
    """The output with each dropout of train mode as a mark, and their rates. Stochastic depth's are negative."""
    rates = []

    def mark(x, p=0.5, training=True, inplace=False):
        rates.extend([p] * bool(p))
        return x * (1 + p * torch.arange(x.shape[-1]).cos())

    monkeypatch.setattr(torch.nn.functional, "dropout", mark)
    for name, each in module.train().named_modules():
        if type(each).__name__.endswith("DropPath"):
            each.forward = lambda x, each=each: mark(x, -each.drop_prob)
        elif name.endswith("pos_dropout"):
            # DeBERTa's is on weights, which an export has folded into others.
            each.p = 0
        elif isinstance(each, torch.nn.BatchNorm2d):
            each.eval()
    with torch.no_grad():
        return module(*map(torch.from_numpy, inputs.values())).numpy(), rates


def marked_by_onnxdrop(folder, inputs):
    enabled = onnxdrop.enable(folder, inputs="keys")
    assert enabled.report.notices == ()
    model, sites, rates = enabled.model, {site.name: site for site in enabled.report.sites}, []
    nodes = []
    for node in model.graph.node:
        if node.domain != "ai.onnxdrop":
            nodes.append(node)
            continue
        site = sites[node.output[0]]
        shared = next((each.ints for each in node.attribute if each.name == "shared_axes"), [])
        assert list(shared) in ([[1, 2], [1, 2, 3]] if site.kind.endswith("path") else [[]])
        rates.append(-site.rate if shared else site.rate)
        text = _MARK.replace("#", f"_{site.site}").replace("RATE", repr(rates[-1]))
        for each in parser.parse_model(text).graph.node:
            each.input[:] = [node.input[0] if name == "X" else name for name in each.input]
            each.output[:] = [node.output[0] if name == "Y" else name for name in each.output]
            nodes.append(each)
    kept = [value for value in model.graph.input if value.name in inputs]
    model.graph.CopyFrom(helper.make_graph(nodes, "g", kept, model.graph.output, model.graph.initializer))
    return run(model.SerializeToString(), inputs), rates


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)[0]


def assert_same_dropout(module, folder, inputs, monkeypatch):
    ours, our_rates = marked_by_onnxdrop(folder, inputs)
    theirs, their_rates = marked_by_pytorch(module, inputs, monkeypatch)
    assert Counter(np.round(our_rates, 5).tolist()) == Counter(np.round(their_rates, 5).tolist())
    effect = np.abs(theirs - run(folder / "model.onnx", inputs)).max()
    assert np.abs(ours - theirs).max() < 1e-3 * effect


OTHER_EXPORTS = [
    ("roberta", "dynamo", "sdpa"),
    ("t5", "dynamo", "eager"),
    ("beit", "dynamo", "eager"),
    ("whisper", "dynamo", "eager"),
    ("bart", "torchscript", "sdpa"),
    ("wav2vec2", "torchscript", "sdpa"),
]


@pytest.mark.parametrize(
    ("name", "exporter", "attention"),
    [*((name, "torchscript", "eager") for name in FAMILIES if name != "whisper"), *OTHER_EXPORTS],
)
def test_count_place_and_rate_are_pytorchs(name, exporter, attention, monkeypatch):
    folder = trained_models.folder_of(name, exporter, attention)
    assert_same_dropout(trained_models.module_of(name), folder, trained_models.inputs_of(name), monkeypatch)
