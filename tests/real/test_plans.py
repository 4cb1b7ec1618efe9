"""On real models, the plan that runs gives the samples of the plain one, and mc-export gives its statistics."""

import numpy as np
import pytest

import onnxdrop
from tests import real_models
from tests.mc.graphs import normal, row_by_row

ALL_SITES = "attention=0.1,ffn=0.1,embedding=0.1,head=0.2"
BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SAMPLES = 3


def text():
    return real_models.tokenize(real_models.SENTENCES[1:])


def minilm_text():
    return real_models.tokenize(real_models.SENTENCES[2:], real_models.MINILM, BERT_INPUTS)


def tokens():
    ids = np.random.default_rng(0).integers(64, size=(3, 7))
    return {"input_ids": ids, "attention_mask": (np.arange(7) < np.array([[7], [4], [6]])).astype(np.int64)}


def images(rows, side):
    return lambda: {"pixel_values": normal(rows, 3, side, side)}


# name -> the model, its inputs, its sites
CASES = {
    "DistilBERT": (real_models.distilbert, text, ALL_SITES),
    "DistilBERT from dynamo": (lambda: real_models.distilbert("train", "dynamo"), text, None),
    "MiniLM": (real_models.minilm, minilm_text, None),
    "ResNet-50": (real_models.resnet50, images(2, 224), "head"),
    "U-Net": (real_models.unet, lambda: {"image": normal(3, 1, 32, 32)}, None),
    "LSTM": (real_models.lstm, lambda: {"tokens": tokens()["input_ids"]}, None),
    **{
        name: (
            lambda name=name: real_models.shrunken(name),
            tokens if name in real_models.SHRUNKEN_TEXT else images(3, 32),
            None,
        )
        for name in ("gpt2", "llama", "t5", "vit", "swin", "convnext")
    },
}


def close(actual, expected, share=2e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max() + 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_plan_gives_the_plain_samples_and_the_export_its_statistics(name):
    make, inputs, sites = CASES[name]
    path, feeds = make(), inputs()
    mc = onnxdrop.MonteCarlo(path, SAMPLES, seed=5, sites=sites, row_keys="position")
    ((output, estimate),) = mc.run(feeds, keep_samples=True).items()
    assert mc.report.plan == "folded", mc.report.reason
    assert (mc.report.narrowed_nodes > 20) == (name.startswith("DistilBERT") or name == "vit")
    assert estimate.std.max() > 2e-3 * np.abs(estimate.mean).max()
    close(estimate.samples, row_by_row(path, feeds, SAMPLES, seed=5, sites=sites)[output])

    session = onnxdrop.InferenceSession(
        onnxdrop.mc_export(path, samples=SAMPLES, seed=5, sites=sites).model.SerializeToString()
    )
    names = [value.name for value in session.get_outputs()]
    assert f"{output}.std" in names
    for field, value in zip(names, session.run(None, feeds), strict=True):
        close(value, getattr(estimate, field.removeprefix(f"{output}.")), 1e-2)


def test_dynamic_quantisation_is_never_folded():
    """Its scale comes from the whole batch, so one sample would change another."""
    path = real_models.minilm(quantized=True)
    feeds = {name: value[:1] for name, value in minilm_text().items()}
    mc = onnxdrop.MonteCarlo(path, SAMPLES, row_keys="position")
    samples = mc.run(feeds, keep_samples=True)["last_hidden_state"].samples
    assert (mc.report.plan, mc.couples_rows) == ("batched", True)
    close(samples, row_by_row(path, feeds, SAMPLES)["last_hidden_state"])


@pytest.mark.parametrize(("tokens", "past"), [(5, 0), (1, 4)])
def test_either_branch_of_a_merged_decoder_is_folded(tokens, past):
    path, feeds = real_models.whisper_decoder(), real_models.whisper_inputs(tokens, past)
    mc = onnxdrop.MonteCarlo(path, 3, rate=0.02, outputs=["logits"], row_keys="position")
    samples = mc.run(feeds, keep_samples=True)["logits"].samples
    assert mc.report.plan == "folded", mc.report.reason
    enabled = onnxdrop.enable(path, rate=0.02, inputs=["keys"]).model.SerializeToString()
    [last] = onnxdrop.InferenceSession(enabled).run(["logits"], feeds | {"onnxdrop.keys": np.array([[0, 0, 2, 0]])})
    np.testing.assert_allclose(samples[2], last, atol=5e-3)
    assert np.abs(samples[1] - last).max() > 0.1
