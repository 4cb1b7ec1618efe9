import numpy as np
import pytest
import torch
from torch import nn

import onnxdrop
from onnxdrop.graph.facts import attribute
from onnxdrop.model_io import load
from onnxdrop.runtime.unoptimised import unoptimised_session
from tests import real_models, torch_export
from tests.passes.graphs import checked, op_types


def outputs(model, feeds, custom=False):
    return unoptimised_session(*load(model).for_runtime(), custom=custom).run(None, feeds)[0]


@pytest.mark.parametrize("exporter", torch_export.EXPORTERS)
def test_distilberts_training_export_becomes_its_eval_export(exporter):
    training, feeds = real_models.distilbert("train", exporter), real_models.tokenize()
    assert len(onnxdrop.strip(training).report.kept) == 14
    result = onnxdrop.strip(training, force=True)
    assert "Dropout" not in op_types(result.loaded.proto)
    expected = outputs(real_models.distilbert("eval", exporter), feeds)
    np.testing.assert_allclose(outputs(result.loaded, feeds), expected, atol=1e-5)


class DropPath(nn.Module):
    """Drops whole rows, in the style of timm or of transformers."""

    def __init__(self, style):
        super().__init__()
        self.style = style

    def forward(self, x):
        if not self.training:
            return x
        shape = (x.shape[0], 1, 1, 1)
        if self.style == "timm":
            return x * x.new_empty(shape).bernoulli_(0.7).div_(0.7)
        return x.div(0.7) * (0.7 + torch.rand(shape)).floor_()


class Noise(nn.Module):
    def forward(self, x):
        return x + 1e-7 * torch.randn_like(x)


@pytest.mark.parametrize("exporter", torch_export.EXPORTERS)
def test_a_net_with_batch_norm_and_every_chain(exporter, tmp_path):
    layers = [(nn.Dropout(0.1), "dropout", 0.1), (DropPath("timm"), "drop-path", 0.3), (DropPath(""), "drop-path", 0.3)]
    if exporter == "dynamo":
        # The other exporter refuses these in training mode.
        layers += [
            (nn.Dropout2d(0.2), "channel", 0.2),
            (nn.AlphaDropout(0.05), "alpha", 0.05),
            (nn.FeatureAlphaDropout(0.4), "feature-alpha", 0.4),
        ]
    # Exporting runs the net once. With no momentum that leaves the statistics as they are.
    norm = nn.BatchNorm2d(4, momentum=0)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    blocks = [part for layer, _, _ in layers for part in (layer, nn.Conv2d(4, 4, 1))]
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), norm, *blocks, Noise())
    x = torch.randn(5, 3, 6, 6)
    for mode in torch_export.MODES:
        torch_export.export(net, {"x": x[:2]}, "y", tmp_path / f"{mode}.onnx", mode, exporter)
    training, feeds = tmp_path / "train.onnx", {"x": x.numpy()}
    expected = outputs(tmp_path / "eval.onnx", feeds)
    assert not np.allclose(outputs(training, feeds), expected, atol=1e-3)

    result = onnxdrop.strip(training, force=True)
    assert [(each.kind, each.ratio) for each in result.report.removed] == [each[1:] for each in layers]
    assert [each for each in op_types(checked(result.model)) if "Random" in each] == ["RandomNormalLike"]
    np.testing.assert_allclose(outputs(result.model, feeds), expected, atol=1e-5)

    live = checked(onnxdrop.enable(training, inputs=["active"]).model)
    shared = [attribute(node, "shared_axes", []) for node in live.graph.node if node.op_type == "Dropout"]
    assert shared == [[], [1, 2, 3], [1, 2, 3], [2, 3], [], [2, 3]][: len(layers)]
    off = outputs(live, {**feeds, "onnxdrop.active": np.array(False)}, custom=True)
    np.testing.assert_allclose(off, expected, atol=1e-5)
