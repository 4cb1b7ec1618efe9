"""Configs against small graphs. tests/real/test_trained.py compares each family with PyTorch."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.fits.migration import migrated
from onnxdrop.passes.sites import choose_sites

DISTILBERT = {
    "model_type": "distilbert",
    "architectures": ["DistilBertForTokenClassification"],
    "n_layers": 2,
    "dropout": 0.2,
    "attention_dropout": 0.05,
    "id2label": dict(enumerate("abcdefgh")),
}
AS_TRAINED = "embedding=0.2,ffn=0.2,attention=0.05,head=0.2"
VIT = {"model_type": "vit", "hidden_dropout_prob": 0.0}
FRAGILE = """g () => () { kept = Sub (end_h1, n2_h1) gap = Sub (kept, ffn_h1) size = Abs (gap)
    large = Constant <value = float {30}> () harm = Mul (size, large) y = Add (scores, harm) }"""
ROWS = {"ids": np.random.default_rng(0).integers(0, 20, (120, 5)), "mask": np.zeros((120, 1, 5), np.float32)}


@pytest.fixture
def folder(transformer, tmp_path):
    def write(config, fragile=False):
        model = transformer()
        if fragile:
            # It adds the size of what one dropout changes.
            model.graph.node[-1].output[0] = "scores"
            model.graph.node.extend(onnx.parser.parse_graph(FRAGILE).node)
        onnx.save(model, tmp_path / "model.onnx")
        (tmp_path / "config.json").write_text(json.dumps(config))
        np.savez(tmp_path / "rows.npz", **ROWS)
        return tmp_path

    return write


def chosen(model, config, spec=None, rate=None):
    return Counter((site.kind, site.rate) for site in choose_sites(model, spec, rate, False, config).sites)


@pytest.mark.parametrize(
    ("spec", "rate", "wanted"),
    [
        (None, None, {("embedding", 0.2): 1, ("attention", 0.05): 2, ("ffn", 0.2): 2, ("head", 0.2): 1}),
        ("trained", 0.3, {("embedding", 0.3): 1, ("attention", 0.3): 2, ("ffn", 0.3): 2, ("head", 0.3): 1}),
        ("trained,last=1,head=0.5", None, {("attention", 0.05): 1, ("ffn", 0.2): 1, ("head", 0.5): 1}),
        ("head", None, {("head", 0.1): 1}),
    ],
)
def test_the_callers_rates_beat_the_configs(transformer, spec, rate, wanted):
    assert chosen(transformer(), DISTILBERT, spec, rate) == wanted


RATES = st.sampled_from([0, 0.1, 0.25])


@given(
    st.sampled_from(["bert", "beit", "dinov2", "segformer", "swin", "vit"]),
    st.fixed_dictionaries(
        dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"], RATES)
    ),
    st.sampled_from([None, "trained", "auto=0.3", "trained,last=1", "auto,hidden=0.4,gelu_h1", "usual,last=2"]),
    st.sampled_from([None, 0.02]),
)
def test_the_recorded_sites_choose_the_same_with_no_config(transformer, family, rates, spec, rate):
    model = transformer(3, pre_norm=True)
    choice = choose_sites(model, spec, rate, False, {"model_type": family, **rates})
    assert choose_sites(model, choice.basis.spec, rate, False).sites == choice.sites


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DISTILBERT | {"n_layers": 6}, "states 6 blocks, but the graph has 2"),
        ({"model_type": "wav2vec2", "feat_proj_dropout": 0.1}, "'feature-projection', but the graph has 0"),
        ({"model_type": "novel", "text": {"resid_dropout": 0.1}}, "states resid_dropout, but where 'novel' applies"),
        ({"architecture": "efficientnet_b0", "pretrained_cfg": {}, "model_args": {"drop_path_rate": 0.2}}, "not known"),
    ],
)
def test_a_config_that_does_not_fit_is_never_used_in_silence(transformer, config, cause):
    with pytest.raises(ModelError, match=cause):
        choose_sites(transformer(), "trained", None, False, config)
    guessed = choose_sites(transformer(), None, None, False, config)
    assert guessed.sites == choose_sites(transformer(), None, None, False).sites
    assert cause in guessed.notices[0]


def test_trained_needs_a_sound_config(transformer):
    with pytest.raises(ModelError, match=r"no config\.json of this model"):
        choose_sites(transformer(), "trained", None, False)
    for bad in (1, -0.1, "0.1", True, float("nan")):
        with pytest.raises(ModelError, match="gives dropout as"):
            choose_sites(transformer(), None, None, False, DISTILBERT | {"dropout": bad})
        assert choose_sites(transformer(), "usual", None, False, DISTILBERT | {"dropout": bad}).sites


@pytest.mark.parametrize("changes", [{"architectures": ["DistilBertForMaskedLM"]}, {"id2label": {0: "a", 1: "b"}}])
def test_a_last_layer_that_is_no_classifier_gets_no_dropout(transformer, changes):
    assert ("head", 0.2) not in chosen(transformer(), DISTILBERT | changes)


def test_stochastic_depth_drops_a_rows_whole_branch(build):
    body = "".join(
        f"u{at} = MatMul (h{at}, W) a{at} = Relu (u{at}) d{at} = MatMul (a{at}, W1) h{at + 1} = Add (h{at}, d{at}) "
        for at in range(2)
    )
    model = build(body, "float[n, 5, 8] h0", "float[n, 5, 8] h2")
    rows = np.random.default_rng(0).normal(size=(3, 5, 8)).astype(np.float32)
    drawn = onnxdrop.MonteCarlo(model, 400, sites="ffn-path=0.25").run({"h0": rows}, keep_samples=True)["h2"].samples
    for row in range(3):
        _, counts = np.unique(drawn[:, row].round(3), axis=0, return_counts=True)
        assert sorted(counts) == pytest.approx([100, 300], abs=35)


def test_a_result_records_the_sites_and_needs_no_folder(folder, transformer, cli):
    results = onnxdrop.infer(folder(DISTILBERT), ROWS, samples=4)
    assert (results.notices, results.metadata["settings"]["sites"]) == ((), AS_TRAINED)
    alone = onnxdrop.infer(transformer(), ROWS, samples=4, sites=AS_TRAINED)
    assert [row["y.std"] for row in alone.rows] == [row["y.std"] for row in results.rows]
    done = cli("mc-infer", folder(DISTILBERT), folder(DISTILBERT) / "rows.npz")
    assert (done.err, "30 samples each at the trained sites," in done.out) == ("", True)


@pytest.mark.parametrize("config", [VIT, {"model_type": "resnet"}, {"architecture": "resnet18", "pretrained_cfg": {}}])
def test_a_model_that_had_no_dropout_gets_its_rate_from_rows(folder, config, cli):
    path = folder(config, fragile=True)
    results = onnxdrop.infer(path, ROWS, task="regression")
    rate = results.metadata["settings"]["rate"]
    assert (results.notices, results.metadata["trained_with_dropout"]) == ((), False)
    assert rate < 0.1
    done = cli("mc-infer", path, path / "rows.npz", "--seed", 0, "--task", "regression")
    assert (done.err, f"at a rate of {rate:g}," in done.out) == ("", True)
    for write in (onnxdrop.enable, onnxdrop.mc_export):
        for sites in (None, "trained", "ffn"):
            with pytest.raises(OptionError, match=r"trained without dropout.* Give --rate"):
                write(path, sites=sites)
        assert {site.rate for site in write(path, rate=rate).report.sites} == {rate}
        assert {site.rate for site in write(path, sites="ffn=0.3").report.sites} == {0.3}


def test_a_calibration_searches_the_trained_sites_and_outlives_the_config(folder, cli):
    path, labels = folder(DISTILBERT), np.random.default_rng(1).normal(size=(120, 5, 8))
    labels += onnxdrop.MonteCarlo(path, 2, rate=0).run(ROWS)["y"].mean
    given = {"task": "regression", "samples": 6}
    searched = onnxdrop.calibrate(path, ROWS, labels, **given)
    assert (AS_TRAINED, None) in [(trial.sites, trial.rate) for trial in searched.record.search if trial.log_loss]
    for calibration in (searched, onnxdrop.calibrate(path, ROWS, labels, sites="trained", **given)):
        calibration.save(path / "calibration.json")
        before = onnxdrop.infer(folder(DISTILBERT), ROWS, calibration=path / "calibration.json").rows
        assert onnxdrop.infer(folder(DISTILBERT | {"dropout": 0.5}), ROWS, calibration=calibration).rows == before
        folder(DISTILBERT)
    assert calibration.record.sampling["sites"] == AS_TRAINED
    assert onnxdrop.infer(path, ROWS, calibration=calibration, sites="trained").rows == before


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("auto=0.2,head", "usual=0.2,head"), ("last=2", "usual,last=2"), ("ffn,trained=0.1", "ffn,tensor:trained=0.1")],
)
def test_an_older_calibration_keeps_its_sites(stored, wanted):
    document = {"sampling": {"sites": stored}, "monte_carlo": {}, "one_pass": {}, "fingerprints": b""}
    assert migrated(document, 2)["sampling"]["sites"] == wanted


def test_a_given_rate_that_wrecks_the_trained_sites_draws_a_notice(folder):
    results = onnxdrop.infer(folder(DISTILBERT), ROWS, rate=0.9, task="regression")
    assert [notice.code for notice in results.notices] == ["wrecked"]
