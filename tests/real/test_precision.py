"""Real models in 8 bits and in half precision, beside float32 under the same masks."""

import numpy as np
import onnx
import pytest

import onnxdrop
from onnxdrop.passes.precision import conv, with_precision
from onnxdrop.runtime.providers import Device
from onnxdrop.runtime.runner import Runner
from tests import gallery, real_models


def run(model, feeds):
    return Runner(model, Device("cpu"), 1).run(feeds)


def test_8_bits_move_the_means_by_less_than_the_sampling_error():
    live = onnxdrop.enable(real_models.distilbert(), inputs=["keys"]).loaded
    changed, count = with_precision(live, "int8")
    tokens = real_models.tokenize(["Strange.", "Not bad.", "Too long."])
    feeds = {name: np.repeat(values, 30, axis=0) for name, values in tokens.items()}
    feeds["onnxdrop.keys"] = np.arange(90 * 4).reshape(90, 4)
    exact, reduced = (run(model, feeds)["logits"].reshape(3, 30, 2) for model in (live, changed))
    assert count == 37
    assert np.sqrt(np.mean(((reduced - exact).mean(axis=1) / exact.std(axis=1, ddof=1)) ** 2)) < 0.18
    np.testing.assert_allclose(reduced.std(axis=1), exact.std(axis=1), rtol=0.2)


@pytest.mark.parametrize(("name", "products"), [("distilbert", 49), ("resnet50", 54)])
def test_half_precision_is_far_from_overflowing(name, products):
    live = onnxdrop.enable(getattr(real_models, name)(), inputs=["keys"]).loaded
    image = {"pixel_values": np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)}
    feeds = dict(real_models.tokenize() if name == "distilbert" else image)
    feeds["onnxdrop.keys"] = np.array([[1, 2, 3, 4]])
    changed, count = with_precision(live, "float16")
    # The CPU provider computes in float32, and rounds only the tensors that leave it.
    made = [name for node in changed.proto.graph.node for name in node.output if name.startswith("onnxdrop.float16.")]
    changed.proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, made))
    results, exact = run(changed, feeds), run(live, feeds)["logits"]
    assert count == products
    assert "BatchNormalization" not in {node.op_type for node in changed.proto.graph.node}
    assert np.max([np.abs(results[name]).max() for name in made]) < np.finfo(np.float16).max / 16
    np.testing.assert_allclose(results["logits"], exact, atol=0.01 * np.abs(exact).max())


CONVOLUTIONAL = {
    "a U-Net from Keras": lambda: (*gallery.cloud_unet(), 0.1),
    "ResNet-50": lambda: (real_models.resnet50(), {"pixel_values": 4 * gallery.photo(224) - 2}, 0.02),
    "YOLOv8": lambda: (gallery.fetch("320n.onnx"), gallery.inputs("320n.onnx"), 0.02),
    "PP-OCR": lambda: (gallery.fetch(name := "ch_PP-OCRv4_det_infer.onnx"), gallery.inputs(name), 0.01),
}


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_published_convolutional_nets_keep_their_samples(name, monkeypatch):
    path, feeds, rate = CONVOLUTIONAL[name]()

    def sampled(precision, has_kernels):
        monkeypatch.setattr(conv, "has_vector_kernels", lambda: has_kernels)
        task = "regression" if name == "YOLOv8" else "auto"
        sampler = onnxdrop.MonteCarlo(path, sites="conv", rate=rate, samples=8, precision=precision, task=task)
        return next(iter(sampler.run(feeds).values()))

    wanted, fused, rounded = sampled("exact", False), sampled("exact", True), sampled("int8", True)
    spread = np.linalg.norm(wanted.std)
    assert 0 < np.linalg.norm(fused.mean - wanted.mean) < 1e-4 * spread
    assert 1e-3 * spread < np.linalg.norm(rounded.mean - wanted.mean) < 0.2 * spread
    assert np.linalg.norm(rounded.std) == pytest.approx(spread, rel=0.15)
