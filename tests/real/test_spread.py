"""Monte Carlo inference on real exports: against PyTorch's own, and with no flags on every family."""

import numpy as np
import onnxruntime as ort
import pytest
from scipy import stats

import onnxdrop
from tests import real_models

SAMPLES = 400
SENTENCES = ("It is okay.", "Strange, slow.")


def pytorch_samples(inputs):
    import torch

    torch.manual_seed(0)
    model = real_models.torch_distilbert().train()
    repeated = {name: torch.from_numpy(np.tile(value, (50, 1))) for name, value in inputs.items()}
    with torch.no_grad():
        logits = torch.cat([model(**repeated).logits for _ in range(SAMPLES // 50)])
    return logits.numpy().astype(np.float64).reshape(SAMPLES, len(SENTENCES), 2)


def z_scores(ours, theirs):
    """The differences of the means and of the variances, in standard errors. The logits are far from normal."""
    squares = [(each - each.mean(0)) ** 2 for each in (ours, theirs)]
    return np.abs([stats.ttest_ind(*pair, equal_var=False).statistic for pair in ((ours, theirs), squares)])


def test_distilbert_agrees_with_pytorch():
    inputs = real_models.tokenize(SENTENCES)
    theirs = pytorch_samples(inputs)

    def sample(mode, exporter, sites, count=SAMPLES):
        sampler = onnxdrop.MonteCarlo(real_models.distilbert(mode, exporter), count, 0, sites)
        return sampler.run(inputs, keep_samples=True)["logits"].samples

    ours = sample("train", "torchscript", None)
    assert z_scores(ours, theirs).max() < 4
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3

    # Every other export gives the very same samples.
    sites = "attention=0.1,ffn=0.1,embedding=0.1,head=0.2"
    for export in (("train", "dynamo", None), ("eval", "torchscript", sites), ("eval", "dynamo", sites)):
        np.testing.assert_allclose(sample(*export, count=10), ours[:10], atol=1e-4, err_msg=str(export))

    # The head alone gives a spread too, and the comparison can tell that it is not the same one.
    head = sample("eval", "dynamo", "head=0.2")
    assert head.std(0).min() > 0.01
    assert z_scores(head, theirs).max() > 4


def text(name, *extra):
    return lambda: real_models.tokenize(SENTENCES[:1], name, ("input_ids", "attention_mask", *extra))


def noise(name, *shape):
    return lambda: {name: np.random.default_rng(0).normal(size=shape).astype(np.float32)}


MODELS = {
    "minilm": (real_models.minilm, text(real_models.MINILM, "token_type_ids")),
    "minilm-quantized": (lambda: real_models.minilm(quantized=True), text(real_models.MINILM, "token_type_ids")),
    "resnet50": (real_models.resnet50, noise("pixel_values", 1, 3, 224, 224)),
    "vit": (real_models.vit, noise("pixel_values", 1, 3, 224, 224)),
    "distilgpt2": (real_models.distilgpt2, text(real_models.GPT2)),
    "unet": (real_models.unet, noise("image", 2, 1, 32, 32)),
    "lstm": (real_models.lstm, lambda: {"tokens": np.arange(12).reshape(2, 6)}),
    "sklearn-mlp": (real_models.sklearn_mlp, noise("X", 3, 64)),
}


@pytest.mark.parametrize("name", MODELS)
def test_mc_infer_needs_no_flags_and_rate_0_is_the_original(name, cli, tmp_path):
    path, inputs = (make() for make in MODELS[name])
    np.savez(tmp_path / "rows.npz", **inputs)
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    output = session.get_outputs()[-1].name
    (original,) = session.run([output], inputs)
    if name == "sklearn-mlp":
        original = np.array([list(row.values()) for row in original])

    def infer(*flags):
        result = cli("mc-infer", path, tmp_path / "rows.npz", "-o", tmp_path / "out.npz", *flags)
        assert result.status == 0, result.err
        # MiniLM lies beside its config, which states its dropout.
        assert ("not calibrated" in result.err) != name.startswith("minilm")
        with np.load(tmp_path / "out.npz") as stored:
            return stored[f"{output}.mean"], stored[f"{output}.std"]

    _, std = infer(*(["--samples", 3] if name == "vit" else []))
    assert np.isfinite(std).all()
    assert (std > 0).all()
    mean, idle = infer("--rate", 0, "--samples", 2)
    np.testing.assert_allclose(mean, original, rtol=1e-4, atol=1e-4)
    assert idle.max() < 1e-5
