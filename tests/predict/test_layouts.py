"""Each kind of output, in the result formats."""

import json

import numpy as np
import pytest

import onnxdrop
from tests.data.specs import put
from tests.predict.models import linear, read_csv, read_lines, save_model, segmenter, tagger

X = np.random.default_rng(1).standard_normal((20, 3)).astype(np.float32)
TOKENS = [[1, 2, 3], [4], [5, 6, 7], [8, 9], [10], [11, 12, 13, 14]]


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.fixture
def table(infer, tmp_path):
    def run(*arguments):
        infer(*arguments, "-o", tmp_path / "table.csv")
        return read_csv(tmp_path / "table.csv")

    return run


def estimates(model, inputs=None, row_ids=None, **options):
    return onnxdrop.MonteCarlo(model, 8, 3, row_keys="position", **options).run(inputs or {"x": X}, row_ids)


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_thousand_classes_become_the_best_five(infer, tmp_path, rows):
    model = linear(tmp_path, 1000)
    outcome = infer(model, rows, "-o", tmp_path / "a.csv")
    found, probs = read_csv(tmp_path / "a.csv"), estimates(model)["logits"].probs
    assert len(found[0]) == 15
    assert "holds a summary of 'logits'" in outcome.err
    for rank, name in enumerate(("prediction", "top2", "top3", "top4", "top5")):
        assert column(found, f"logits.{name}").tolist() == np.argsort(-probs)[:, rank].tolist()
    close(column(found, "logits.top5_prob"), np.sort(probs)[:, -5])


def test_one_logit_is_two_classes(table, tmp_path, rows):
    model = linear(tmp_path, 1)
    found, probs = table(model, rows, "--class-names", "no,yes"), estimates(model)["logits"].probs[:, 0]
    assert [row["logits.label"] for row in found] == ["yes" if p > 0.5 else "no" for p in probs]
    close(column(found, "logits.confidence"), np.maximum(probs, 1 - probs))
    close(column(found, "logits.probs"), probs)


def test_multilabel_lists_the_labels_that_apply(table, tmp_path, rows):
    model = linear(tmp_path, 3)
    found = table(model, rows, "--task", "multilabel", "--class-names", "a,b,c")
    estimate = estimates(model, task="multilabel")["logits"]
    assert [row["logits.label"] for row in found] == ["|".join(np.array(list("abc"))[p > 0.5]) for p in estimate.probs]
    close(column(found, "logits.entropy.b"), estimate.entropy[:, 1])
    close(column(found, "logits.max_entropy"), estimate.entropy.max(1))


@pytest.mark.parametrize(("width", "name"), [(1, "y.std"), (2, "y.std.0")])
def test_regression(infer, table, tmp_path, rows, width, name):
    model = linear(tmp_path, width, "y")
    std = estimates(model)["y"].std
    close(column(table(model, rows), name), std[:, 0])
    assert infer(model, rows, "--top", 1, "--json")["rows"][0]["row"] == std.mean(1).argmax()


def test_calibrated_regression_has_intervals(table, tmp_path):
    model = linear(tmp_path, 1, "y")
    x = np.random.default_rng(2).standard_normal((200, 3)).astype(np.float32)
    truth = onnxdrop.MonteCarlo(model).run_plain({"x": x})["y"][:, 0] + np.random.default_rng(3).normal(0, 0.3, 200)
    onnxdrop.calibrate(model, {"x": x}, truth, samples=8).save(tmp_path / "fit.json")
    np.save(tmp_path / "many.npy", x)
    found = table(model, tmp_path / "many.npy", "--calibration", tmp_path / "fit.json")
    assert 0.8 < np.mean((column(found, "y.lower") <= truth) & (truth <= column(found, "y.upper"))) < 0.98


def test_an_embedding_is_its_spread_in_a_table_and_whole_elsewhere(infer, table, tmp_path, rows):
    model = linear(tmp_path, 64, "embedding")
    estimate, found = estimates(model)["embedding"], table(model, rows)
    assert len(found[0]) < 8
    close(column(found, "embedding.angular_spread"), estimate.angular_spread)
    close([row["embedding.mean"] for row in infer(model, rows, "--json")["rows"]], estimate.mean)


def test_several_outputs_each_with_its_task(infer, table, tmp_path, rows):
    signature = "(float[n, 3] x) => (float[n, 2] a, float[n, 4] b)"
    model = save_model(tmp_path, signature, "d = Dropout(x, r) a = MatMul(d, v) b = MatMul(d, w)", v=(3, 2), w=(3, 4))
    found = table(model, rows, "--task", "a=classification,b=regression", "--class-names", "no,yes")
    wanted = estimates(model, task={"a": "classification", "b": "regression"})
    close(column(found, "a.probs.yes"), wanted["a"].probs[:, 1])
    close(column(found, "b.mean.3"), wanted["b"].mean[:, 3])
    assert infer(model, rows).out.split()[:2] == ["row", "a.mean.0"]
    assert list(infer(model, rows, "--outputs", "b", "--json")["tasks"]) == ["b"]


def test_tokens_of_different_lengths(infer, table, tmp_path):
    model, path = tagger(tmp_path), put(tmp_path, "ids.jsonl", "\n".join(map(json.dumps, TOKENS)))
    sampler = onnxdrop.MonteCarlo(model, 8, 3)
    alone = [sampler.run({"input_ids": [ids]}, [row], True)["logits"] for row, ids in enumerate(TOKENS)]
    infer(model, path, "-o", tmp_path / "a.jsonl")
    infer(model, path, "-o", tmp_path / "a.npz", "--keep-samples", "--class-names", "O,B,I")
    found, stored = table(model, path, "--class-names", "O,B,I"), dict(np.load(tmp_path / "a.npz"))
    for row, (line, estimate) in enumerate(zip(read_lines(tmp_path / "a.jsonl"), alone, strict=True)):
        length = len(TOKENS[row])
        close(line["logits.probs"], estimate.probs[0])
        close(stored["logits.samples"][:, row, :length], estimate.samples[:, 0])
        assert np.isnan(stored["logits.entropy"][row, length:]).all()
        assert stored["logits.mean.shape"][row].tolist() == [length, 3]
        assert found[row]["logits.label"] == " ".join("OBI"[at] for at in estimate.probs[0].argmax(1))
        close(float(found[row]["logits.max_entropy"]), estimate.entropy.max())


def test_a_map_is_summarised_in_a_table(table, tmp_path):
    images = np.random.default_rng(0).random((3, 3, 5, 6), np.float32)
    np.save(tmp_path / "a.npy", images)
    model = segmenter(tmp_path)
    estimate = estimates(model, {"image": images})["logits"]
    found = table(model, tmp_path / "a.npy")
    close(column(found, "logits.mean_mutual_information"), estimate.mutual_information.mean((1, 2)))


def test_npz_keeps_the_axes_of_a_sequence_first_output(infer, tmp_path):
    signature = "(float[steps, batch, 3] x) => (float[steps, batch, 2] logits)"
    model = save_model(tmp_path, signature, "d = Dropout(x, r) logits = MatMul(d, w)", w=(3, 2))
    np.save(tmp_path / "a.npy", X.reshape(4, 5, 3))
    infer(model, tmp_path / "a.npy", "--batch-size", 2, "-o", tmp_path / "a.npz")
    estimate = estimates(model, {"x": X.reshape(4, 5, 3)})["logits"]
    with np.load(tmp_path / "a.npz") as stored:
        close(stored["logits.entropy"], estimate.entropy)
        assert stored["logits.prediction"].tolist() == estimate.probs.argmax(2).tolist()


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_takes_any_number_of_rows(table, tmp_path, rows, batch):
    wanted = estimates(linear(tmp_path, 2))["logits"].entropy
    close(column(table(linear(tmp_path, 2, batch=batch), rows), "logits.entropy"), wanted)


def test_an_output_without_rows_is_computed_for_each_row(infer, tmp_path, rows):
    model = save_model(tmp_path, "(float[n, 3] x) => (float y)", "d = Dropout(x, r) y = ReduceSum<keepdims=0>(d)")
    results = [infer(model, rows, "--json", *batching) for batching in ((), ("--batch-size", 6))]
    assert results[0]["rows"] == results[1]["rows"]
    close(np.ravel(results[1]["rows"][7]["y.mean"]), np.ravel(estimates(model, {"x": X[7:8]}, [7])["y"].mean))


def test_a_row_of_nan_is_named_and_ranks_first(cli, infer, tmp_path):
    np.save(tmp_path / "a.npy", np.where(np.arange(20)[:, None] == 4, np.nan, X))
    result = infer(linear(tmp_path, 2, "y"), tmp_path / "a.npy", "--top", 1, "--json")
    assert [(row["row"], row["y.mean"]) for row in result["rows"]] == [(4, [None, None])]
    assert any("'y' is NaN" in notice for notice in result["notices"])
    refused = cli("mc-infer", linear(tmp_path, 2), tmp_path / "a.npy")
    assert (refused.status, "first in row 5" in refused.err) == (1, True)


def test_dynamic_quantisation_does_not_tie_rows_together(infer, tmp_path, rows):
    body = """q, scale, zero = DynamicQuantizeLinear(x) f = DequantizeLinear(q, scale, zero)
              d = Dropout(f, r) logits = MatMul(d, w)"""
    model = save_model(tmp_path, "(float[n, 3] x) => (float[n, 2] logits)", body, w=(3, 2))
    alone = estimates(model, {"x": X[7:8]}, [7])["logits"].mean[0]
    close(estimates(model)["logits"].mean[7], alone)
    for batching in ((), ("--batch-size", 20)):
        close(infer(model, rows, "--json", *batching)["rows"][7]["logits.mean"], alone)
    sharded = onnxdrop.ray.Sampler(onnxdrop.MonteCarlo(model, 8, 3))({"row": np.arange(20), "x": X})
    close(sharded["logits.mean"][7], alone)
