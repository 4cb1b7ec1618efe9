"""`--fields`, for every task and way in."""

import csv
import json

import numpy as np
import pytest

import onnxdrop
from onnxdrop.errors import OptionError
from onnxdrop.fits import applying
from onnxdrop.ray import Sampler
from tests import agreement
from tests.large.nets import pictures
from tests.large.test_tiles import local

KEYS = {"row", "id", "text", "truncated"}


@pytest.fixture
def job(request, tmp_path):
    return agreement.make(request.param, tmp_path)


@pytest.mark.parametrize("job", agreement.cases([n for n in agreement.MAKERS if n != "lowered rate"]), indirect=True)
def test_each_field_alone_is_what_it_is_among_all(job, cli, tmp_path):
    sampler = job.model if job.calibration else onnxdrop.MonteCarlo(job.model, task=job.options.get("task"))
    full = onnxdrop.infer(sampler, job.columns, **job.keywords).rows
    names = [name for name in full[0] if name not in KEYS]
    for name in names:
        field = name.rpartition(".")[2]
        found = onnxdrop.infer(sampler, job.columns, fields=[field], **job.keywords).rows
        assert [row[name] for row in found] == [row[name] for row in full]
        assert found[0].keys() - KEYS <= {name, "objects", "entities", "answers"}
    with pytest.raises(OptionError, match="names 'entopy'") as raised:
        onnxdrop.infer(sampler, job.columns, fields="entopy", **job.keywords)
    assert all(name.rpartition(".")[2] in str(raised.value) for name in names)
    for name in (names[0], names[2], names[-1]):
        done = cli("mc-infer", job.model, job.file, *job.flags, "--fields", name, "--top", 2, "-o", tmp_path / "r.csv")
        if done.status:
            assert "no room for these --fields" in done.err
        else:
            assert name.rpartition(".")[2] in (tmp_path / "r.csv").read_text().partition("\n")[0]


@pytest.mark.parametrize("job", agreement.cases(["boxes"]), indirect=True)
def test_a_list_keeps_some_fields_of_its_records(job, cli, tmp_path):
    full, found = (onnxdrop.infer(job.model, job.columns, fields=f, **job.keywords).rows for f in (None, "box,share"))
    assert found == [
        {"row": row["row"], "objects": [{name: each[name] for name in ("box", "share")} for each in row["objects"]]}
        for row in full
    ]
    done = cli("mc-infer", job.model, job.file, *job.flags, "--fields", "objects.box", "-o", tmp_path / "r.npz")
    assert done.out.split()[:2] == ["row", "box"]
    assert np.load(tmp_path / "r.npz").files == ["row", "objects.count", "objects.box", "metadata"]


@pytest.mark.parametrize("job", agreement.cases(["classification"]), indirect=True)
def test_rows_are_ranked_by_a_field_that_is_left_out(job, cli, tmp_path):
    words = ("mc-infer", job.model, job.file, *job.flags, "--top", 3, "--json")
    for ranking in ((), ("--top-by", "mutual_information")):
        full, found = (json.loads(cli(*words, *ranking, *more).out) for more in ((), ("--fields", "variance")))
        assert found["rows"] == [{name: row[name] for name in ("row", "logits.variance")} for row in full["rows"]]
    assert found["settings"]["fields"] == ["variance"]
    cli(*words, "--fields", "prediction", "--fields", "variance", "-o", tmp_path / "r.csv")
    with (tmp_path / "r.csv").open() as file:
        assert next(csv.reader(file)) == [
            "row",
            "logits.prediction",
            *(f"logits.variance.{n}" for n in range(4)),
            "metadata",
        ]


@pytest.mark.parametrize("job", agreement.cases(["classification"], plain=False), indirect=True)
def test_a_calibration_is_not_applied_for_fields_that_it_leaves_alone(job, monkeypatch):
    monkeypatch.delattr(applying, "apply")
    assert list(onnxdrop.infer(job.model, job.columns, fields="std", **job.keywords).rows[0]) == ["row", "logits.std"]


@pytest.mark.real
def test_a_worker_of_ray_takes_tiles_and_fields():
    images, options = pictures(2, 40, 51), {"tile": 32, "fields": "entropy", "samples": 3}
    found = Sampler(local(), **options)({"image": images, "row": np.arange(2)})
    assert list(found) == ["row", "logits.entropy"]
    wanted = [row["logits.entropy"] for row in onnxdrop.infer(local(), {"image": images}, **options).rows]
    np.testing.assert_array_equal(found["logits.entropy"], wanted)


def test_an_unknown_field_is_refused_before_a_large_image_is_sampled():
    done = []
    with pytest.raises(OptionError, match=r"names 'entopy'.*prediction, confidence, mean"):
        onnxdrop.infer(local(), {"image": np.ones((1, 3, 1500, 1500), "f")}, fields="entopy", progress=done.append)
    assert not done


def test_fields_that_a_flat_table_cannot_hold_are_refused(tmp_path):
    with pytest.raises(OptionError, match=r"no room for these --fields\. Write \.npz"):
        onnxdrop.infer(local(), {"image": pictures(1, 40, 40)}, fields="prediction", output=tmp_path / "r.csv")
