"""A calibration knows its columns and its classes, and later files are read by them."""

import json

import numpy as np
import pytest

import onnxdrop
from onnxdrop.data import Source
from onnxdrop.errors import OptionError
from onnxdrop.predict.ray import Sampler
from tests.predict.models import classes_of, linear, save_model

X = np.random.default_rng(0).standard_normal((60, 3)).round(3)
KINDS = np.where(X @ np.random.default_rng(0).standard_normal((3, 2)) @ [-1, 1] > 0.2, "dog", "cat")
COLUMNS = {"key": np.arange(60), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "kind": KINDS}


def write(path, names, first=0):
    rows = zip(*(COLUMNS.get(name, X[:, 0])[first:] for name in names), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [names, *rows]))
    return path


@pytest.fixture
def run(tmp_path, cli):
    model, fitted = linear(tmp_path, 2), tmp_path / "c.json"
    options = ("--labels", "kind", "--id-column", "key", "--class-names", "cat,dog")
    assert cli("calibrate", model, write(tmp_path / "fit.csv", list(COLUMNS), 30), *options, "-o", fitted).status == 0
    return lambda command, names, *more: cli(
        command, model, write(tmp_path / "new.csv", names), "--calibration", fitted, "--seed", 0, "--json", *more
    )


@pytest.mark.parametrize("names", [["c", "b", "a"], ["kind", "b", "a", "c"], ["b", "other", "key", "c", "a"]])
def test_columns_are_found_by_name(run, names):
    expected, found = (json.loads(run("mc-infer", each).out)["rows"] for each in (["a", "b", "c"], names))
    assert [row["logits.probs"] for row in found] == [row["logits.probs"] for row in expected]
    assert {row["logits.label"] for row in found} == {"cat", "dog"}
    assert ("id" in found[0]) == ("key" in names)


def test_a_missing_column_is_an_error(run):
    done = run("mc-infer", ["a", "b", "other"])
    assert done.status == 1
    assert "the column 'c'" in done.err
    assert "--exclude cannot" in run("mc-infer", ["a", "b", "c"], "--exclude", "c").err


def test_evaluate_and_python_read_alike(run, tmp_path):
    one, other = (run("evaluate", names, "--labels", "kind") for names in (list(COLUMNS), ["kind", "c", "a", "b"]))
    assert json.loads(one.out)["metrics"] == json.loads(other.out)["metrics"]
    fitted = onnxdrop.Calibration.load(tmp_path / "c.json")
    source = Source(tmp_path / "new.csv", fitted.monte_carlo(tmp_path / "model.onnx").inputs, fitted.read_options())
    np.testing.assert_array_equal(np.concatenate([batch.inputs["x"] for batch in source]), X.astype(np.float32))
    assert fitted.class_names == ("cat", "dog")


@pytest.mark.parametrize("built", ["by the calibration", "by the caller"])
def test_infer_gives_the_commands_rows_in_any_request(built, run, tmp_path):
    wanted = json.loads(run("mc-infer", ["c", "key", "b", "a"]).out)["rows"]
    fitted, model = onnxdrop.Calibration.load(tmp_path / "c.json"), tmp_path / "model.onnx"
    mc = fitted.monte_carlo(model) if built == "by the calibration" else onnxdrop.MonteCarlo(model, **fitted.settings())
    assert onnxdrop.infer(mc, tmp_path / "new.csv", calibration=fitted).rows == wanted
    (alone,) = onnxdrop.infer(mc, {"x": X[7:8]}, calibration=fitted).rows
    assert alone["logits.std"] == pytest.approx(wanted[7]["logits.std"], 1e-5)
    on_ray = Sampler(mc, calibration=fitted)({"row": np.arange(60), "x": X})
    assert on_ray["logits.label"].tolist() == [row["logits.label"] for row in wanted]
    np.testing.assert_allclose(on_ray["logits.std"], [row["logits.std"] for row in wanted], 1e-5)


def test_a_sampler_with_other_dropout_is_refused_but_not_another_spelling(tmp_path):
    body = "h = MatMul(x, w) g = Relu(h) k = MatMul(g, u) a = Relu(k) logits = MatMul(a, v)"
    model = save_model(tmp_path, "(float[n, 3] x) => (float[n, 2] logits)", body, w=(3, 8), u=(8, 8), v=(8, 2))
    fitted = onnxdrop.calibrate(model, {"x": X}, classes_of(model, X), sites="head", rate=0.2)

    def rows(mc):
        return onnxdrop.infer(mc, {"x": X}, calibration=fitted).rows

    assert rows(onnxdrop.MonteCarlo(model, sites="head=0.2")) == rows(fitted.monte_carlo(model))
    assert rows(onnxdrop.MonteCarlo(model)) == rows(fitted.monte_carlo(model))
    others = {"sites": "hidden"}, {"rate": 0.4}, {"tolerance": 0.1}, {"shared_masks": True}, {"sure": 0.9}
    for other in others:
        mc = onnxdrop.MonteCarlo(model, **{"sites": "head", "rate": 0.2} | other)
        for way in (rows, lambda mc: Sampler(mc, calibration=fitted)):
            with pytest.raises(OptionError, match="calibration"):
                way(mc)


@pytest.mark.parametrize("shortcut", [{"sure": 0.9}, {"tolerance": 0.1}, {"precision": "int8"}, {"shared_masks": True}])
def test_a_sampler_gets_the_calibrations_shortcuts_and_is_built_once(shortcut, tmp_path, monkeypatch):
    model, feeds = linear(tmp_path, 2), {"x": X}
    fitted, mc = (
        onnxdrop.calibrate(model, feeds, classes_of(model, X), rate=0.3, **shortcut),
        onnxdrop.MonteCarlo(model),
    )
    wanted = onnxdrop.infer(fitted.monte_carlo(model), feeds, calibration=fitted).rows
    assert onnxdrop.infer(mc, feeds, calibration=fitted).rows == wanted
    monkeypatch.delattr("onnxdrop.engine.engine.prepare")
    assert onnxdrop.infer(mc, feeds, calibration=fitted).rows == wanted


def test_a_calibrations_names_are_for_its_own_output_and_others_are_pointed_out(tmp_path, caplog):
    signature = "(float[n, 3] x) => (float[n, 2] logits, float[n, 2] spam_logits)"
    model = save_model(
        tmp_path, signature, "d = Dropout(x, r) logits = MatMul(d, w) spam_logits = Neg(logits)", w=(3, 2)
    )
    fitted = onnxdrop.calibrate(
        model, {"x": X}, classes_of(model, X), output="logits", rate=0.3, class_names=["a", "b"]
    )
    mc, batch = onnxdrop.MonteCarlo(model), {"row": np.arange(60), "x": X}
    assert [name for name in Sampler(mc, calibration=fitted)(batch) if "label" in name] == ["logits.label"]
    for names in (np.array(["b", "a"]), {0: "b", 1: "a"}, "b,a"):
        results = onnxdrop.infer(mc, {"x": X}, calibration=fitted, class_names=names)
        assert all(row["logits.label"] == "ba"[row["logits.prediction"]] for row in results.rows)
        assert any("differs from the calibration's names" in text for text in results.notices)
    worker = Sampler(mc, coverage=0.9)
    assert len(worker(batch)) == len(worker(batch))
    assert caplog.text.count("no effect without a calibration") == 1
    with pytest.raises(OptionError, match="must be a Calibration or its file"):
        onnxdrop.infer(mc, {"x": X}, calibration={})


def test_a_version_1_file_keeps_its_sites_out_of_subgraphs(tmp_path):
    body = """h = MatMul(x, w) g = Relu(h) k = MatMul(g, u) a = Relu(k) s = ReduceSum<keepdims=0>(w) c = Equal(s, s)
        logits = If(c) <
        then_branch = one () => (float[n, 2] p) { i = MatMul(a, u) j = Relu(i) p = MatMul(j, v) },
        else_branch = two () => (float[n, 2] q) { q = MatMul(a, v) }>"""
    model = save_model(tmp_path, "(float[n, 3] x) => (float[n, 2] logits)", body, w=(3, 8), u=(8, 8), v=(8, 2))
    path = tmp_path / "c.json"
    onnxdrop.calibrate(model, {"x": X}, classes_of(model, X), sites="auto", rate=0.1).save(path)
    assert any(site.place for site in onnxdrop.Calibration.load(path).monte_carlo(model).report.sites)
    path.write_text(path.read_text().replace('"version": 3', '"version": 1, "fingerprints": ""'))
    assert not any(site.place for site in onnxdrop.Calibration.load(path).monte_carlo(model).report.sites)
    fitted = onnxdrop.Calibration.load(path)
    own = onnxdrop.MonteCarlo(model, **fitted.settings())
    assert own.report.sites == fitted.monte_carlo(model).report.sites
    assert len(onnxdrop.infer(own, {"x": X}, calibration=fitted).rows) == 60
    onnxdrop.calibrate(model, {"x": X}, classes_of(model, X), sites=fitted.settings()["sites"], rate=0.1).save(path)
    assert onnxdrop.Calibration.load(path).monte_carlo(model).report.sites == own.report.sites
