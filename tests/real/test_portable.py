"""Real exports, made portable, on onnxruntime with nothing registered."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import onnxdrop
from tests import real_models

TOKENS = np.arange(1, 13).reshape(2, 6)
INPUTS = {
    "input_ids": TOKENS,
    "attention_mask": np.ones_like(TOKENS),
    "token_type_ids": np.zeros_like(TOKENS),
    "tokens": TOKENS,
    "image": np.random.default_rng(0).normal(size=(2, 1, 32, 32)).astype(np.float32),
    "X": np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32),
}
MODELS = {
    "minilm": real_models.minilm,
    "minilm-quantized": lambda: real_models.minilm(quantized=True),
    "bert-opset-11": lambda: real_models.shrunken("bert", opset=11),
    "gpt2-dynamo": lambda: real_models.shrunken("gpt2", exporter="dynamo"),
    "gpt2-train": lambda: real_models.shrunken("gpt2", "train"),
    "unet": real_models.unet,
    "lstm": lambda: real_models.lstm("train"),
    "sklearn-mlp": real_models.sklearn_mlp,
}


def run(session, keys):
    given = {**INPUTS, "onnxdrop.keys": np.array([keys])}
    result = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})[-1]
    return np.array([list(row.values()) for row in result]) if isinstance(result, list) else result


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_runtime_gives_the_native_result(name, tmp_path):
    onnxdrop.enable(MODELS[name](), inputs=["keys"]).save(tmp_path / "native.onnx")
    onnxdrop.enable(MODELS[name](), inputs=["keys"], portable=True).save(tmp_path / "portable.onnx")
    onnx.checker.check_model(tmp_path / "portable.onnx", full_check=True)
    native = onnxdrop.InferenceSession(tmp_path / "native.onnx")
    stock = ort.InferenceSession(tmp_path / "portable.onnx", providers=["CPUExecutionProvider"])
    wanted = run(native, [1, 2, 3, 4])
    spread = np.linalg.norm(run(native, [1, 2, 4, 4]) - wanted)
    assert np.linalg.norm(run(stock, [1, 2, 3, 4]) - wanted) < 1e-3 * spread

    stripped = onnxdrop.strip(tmp_path / "portable.onnx", force=True).model
    assert not stripped.functions
    assert not any(node.domain.startswith("ai.onnxdrop") for node in stripped.graph.node)


@pytest.mark.parametrize("name", ["bert-opset-11", "gpt2-dynamo", "unet", "lstm", "sklearn-mlp"])
def test_exported_statistics_equal_monte_carlos_without_the_library(name):
    exported = onnxdrop.mc_export(MODELS[name](), samples=4, seed=3, portable=True).model
    onnx.checker.check_model(exported, full_check=True)
    stock = ort.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {each.name: INPUTS[each.name] for each in stock.get_inputs()}
    ((output, wanted),) = onnxdrop.MonteCarlo(MODELS[name](), 4, 3, row_keys="position").run(feeds).items()
    for runner in (stock, ReferenceEvaluator(exported)):
        got = runner.run([f"{output}.mean", f"{output}.std"], feeds)
        np.testing.assert_allclose(got, [wanted.mean, wanted.std], atol=1e-2 * wanted.std.mean())
