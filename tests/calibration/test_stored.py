"""The files in version-1/ were written by the first release. They are never regenerated."""

import base64
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.errors import InputError
from onnxdrop.fits import stored

CLASSIFIER, REGRESSOR = (Path(__file__).parent / "version-1" / f"{name}.json" for name in ("classifier", "regressor"))


def estimate(task, mean, variance, **fields):
    mean, variance = np.array(mean, float), np.array(variance, float)
    return onnxdrop.Estimate(
        task=task,
        row_axis=0,
        class_axis=1 if fields else None,
        mean=mean,
        variance=variance,
        std=np.sqrt(variance),
        stderr=np.sqrt(variance / 30),
        samples_used=np.full(len(mean), 10),
        **fields,
    )


@pytest.mark.parametrize("path", [CLASSIFIER, REGRESSOR])
def test_a_version_1_file_is_written_back_whole_but_for_the_hashes_of_its_rows(path, tmp_path):
    onnxdrop.Calibration.load(path).save(tmp_path / "again.json")
    new, old = (json.loads(each.read_text()) for each in (tmp_path / "again.json", path))
    assert old.keys() - new.keys() == {"fingerprints"}
    assert all(new[fit].pop("lenient") for fit in ("monte_carlo", "one_pass"))
    assert {name for name in old if name in new and new[name] != old[name]} == {"version", "sampling"}
    assert stored.load(tmp_path / "again.json") == stored.load(path)


def test_a_version_1_classifier_means_what_it_meant():
    fit = json.loads(CLASSIFIER.read_text())["monte_carlo"]
    probs = np.pad([[0.999, 0.001], [0.6, 0.4]], [(0, 0), (0, 8)])
    raw = estimate("classification", probs, probs, probs=probs, entropy=np.zeros(2), mutual_information=np.zeros(2))
    powers = probs ** (1 / fit["temperature"])
    expected = powers / powers.sum(axis=1, keepdims=True)
    for coverage, rank, sizes in ((None, 82, [1, 0]), (0.98, 90, [1, 2])):
        result = onnxdrop.Calibration.load(CLASSIFIER).apply(raw, coverage=coverage)
        assert result.probs == pytest.approx(expected)
        assert (result.prediction_set == (expected >= np.exp(-fit["conformal"]["scores"][rank - 1]))).all()
        assert (result.prediction_set.sum(axis=1).tolist(), result.abstain.tolist()) == (sizes, [False, True])


def test_a_version_1_regressor_means_what_it_meant():
    calibration = onnxdrop.Calibration.load(REGRESSOR)
    result = calibration.apply(estimate("regression", [[10, 20], [0, 0], [0, 0]], [[1, 4], [0, 30], [np.nan, 0]]))
    std = np.sqrt([0.412448193 + 0.328064115, 4 * 0.217320559 + 1.269398559])
    assert result.predictive_std[0] == pytest.approx(std)
    assert result.lower[0] == pytest.approx([10, 20] - 1.201324484 * std)
    assert result.upper[0] == pytest.approx([10, 20] + 1.201324484 * std)
    assert (result.coverage, result.abstain.tolist()) == (0.8, [False, True, True])
    assert calibration.settings() == {
        "task": "regression",
        "samples": 30,
        "sites": "head,in=main",
        "coarse_keys": True,
        "keep_clipped": True,
        "rate": 0.2,
        "tolerance": 0.05,
        "min_samples": 6,
        "outputs": ["y"],
    }
    with pytest.raises(InputError, match=r"with 2 values a row, but the estimate is for regression with 1"):
        calibration.apply(estimate("regression", [[1]], [[1]]))


def test_a_version_1_file_still_knows_its_model_and_its_rows(digits):
    document = json.loads(CLASSIFIER.read_text())
    assert document["model_hash"] == hashlib.sha256(digits.model.read_bytes()).hexdigest()
    prints = sorted(hashlib.blake2b(row.astype("<f4").tobytes(), digest_size=6).digest() for row in digits.x[:180])
    assert base64.b64decode(document["fingerprints"]) == b"".join(prints)
    evaluation = onnxdrop.evaluate(digits.model, {"x": digits.x[:210]}, digits.y[:210], calibration=CLASSIFIER)
    assert evaluation.rows == 30


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_or_a_later_release_added_to_is_read(encoding, tmp_path):
    text = json.dumps(
        json.loads(REGRESSOR.read_text()) | {"comment": "é"}, indent=4, sort_keys=True, ensure_ascii=False
    )
    (tmp_path / "c.json").write_text(text, encoding, newline="\r\n")
    assert stored.load(tmp_path / "c.json") == stored.load(REGRESSOR)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "version 4, but this onnxdrop reads up to 3"),
        ("onnxdrop-calibration", "other", "not a calibration"),
        ('"rows": 24,', '"rows": 24', "not JSON"),
        ('"rows": 24', '"rows": ' + "[" * 100_000, "not JSON"),
        ('"rows": 24', '"rows": ' + "9" * 400, r"Expected `int` <= .* at `\$.rows`"),
        ('"rows": 12', '"rows": 13', "scores should hold 13 numbers, but holds 12"),
        ("[0.023", "[9.023", "not in rising order"),
        ('"noise": [0.3', '"noise": [-0.3', r"> 0.* at `\$.monte_carlo.noise"),
        ('"coverage": 0.8', '"coverage": NaN', r"at `\$.coverage`"),
        ('"usual_std"', '"std"', "missing required field `usual_std`"),
        ('"Ai1q', '"', "fingerprints is cut short"),
    ],
    ids=range(11),
)
def test_a_damaged_file_is_refused(old, new, message, tmp_path):
    (tmp_path / "c.json").write_text(REGRESSOR.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        onnxdrop.Calibration.load(tmp_path / "c.json")


@given(st.sampled_from([CLASSIFIER, REGRESSOR]), st.randoms(), st.sampled_from([[[]], {"a": 1}, True, float("inf")]))
def test_every_member_is_checked(tmp_path_factory, path, random, value):
    document = parent = json.loads(path.read_text())
    key = random.choice(list(parent))
    while parent[key] and isinstance(parent[key], dict | list):
        parent = parent[key]
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    parent[key] = value
    (damaged := tmp_path_factory.getbasetemp() / "damaged.json").write_text(json.dumps(document))
    with pytest.raises(InputError):
        onnxdrop.Calibration.load(damaged)


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot read the calibration"):
        onnxdrop.Calibration.load(tmp_path / "absent.json")
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(stored.LARGEST_FILE + 1)
    with pytest.raises(InputError, match="over 64 MiB"):
        onnxdrop.Calibration.load(tmp_path / "large.json")
