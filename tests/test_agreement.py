"""Every task, with default settings, gives the command's numbers by every other way in. tests/real adds a cluster."""

import json

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import tasks
from onnxdrop.predict.ray import Sampler
from tests import agreement
from tests.agreement import BY_ROW, LABELLED, LISTS, MAKERS, assert_same, cases, without_keys
from tests.tasks.detectors import assert_lists

EXPORTED = [name for name in MAKERS if name not in LISTS]


@pytest.fixture
def job(request, tmp_path):
    return agreement.make(request.param, tmp_path)


def over(*arguments, **options):
    return pytest.mark.parametrize("job", cases(*arguments, **options), indirect=True)


def column(rows, field):
    (name,) = (name for name in rows[0] if name.rpartition(".")[2] == field)
    return np.array([row[name] for row in rows])


def test_every_task_has_a_job():
    assert set(tasks.NAMES) <= MAKERS.keys()


@over()
def test_infer_gives_the_commands_rows_and_its_file(job, cli, tmp_path):
    assert_same(onnxdrop.infer(job.model, job.columns, **job.keywords).rows, job.command(cli))
    sampler = onnxdrop.MonteCarlo(job.model, **{n: v for n, v in job.options.items() if n != "tokenizer"})
    assert_same(onnxdrop.infer(sampler, job.file, batch_size=3, **job.keywords).rows, job.command(cli))
    onnxdrop.infer(job.model, job.file, output=tmp_path / "python.npz", **job.keywords)
    assert cli("mc-infer", job.model, job.file, *job.flags, "-o", tmp_path / "command.npz").status == 0
    assert (tmp_path / "python.npz").read_bytes() == (tmp_path / "command.npz").read_bytes()


@over([name for name in MAKERS if name != "lowered rate"])
def test_a_ray_worker_gives_them_for_any_share_of_the_rows(job, cli):
    wanted, worker = without_keys(job.command(cli)), Sampler(job.model, **job.keywords)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(wanted)), 2):
        batch = worker({"row": rows} | {name: np.asarray(values)[rows] for name, values in job.columns.items()})
        found = [{name: values[at] for name, values in batch.items()} for at in range(len(rows))]
        assert_same(without_keys(found), [wanted[row] for row in rows])


@over()
def test_select_ranks_by_them(job, cli):
    rows = job.command(cli)
    field = next(f for f in ("mutual_information", "angular_spread", "std") if any(n.endswith(f) for n in rows[0]))
    scores = column(rows, field).reshape(len(rows), -1).mean(axis=1)
    picks = onnxdrop.select(job.model, job.columns, 3, method="bald", **job.keywords).rows
    assert_same([pick["score"] for pick in picks], np.sort(scores)[::-1][:3].tolist())
    done = cli("select", job.model, job.file, "-n", 3, "--method", "bald", *job.flags, "--json")
    assert_same([pick["score"] for pick in json.loads(done.out)["rows"]], [scores[pick["row"]] for pick in picks])


@over(EXPORTED)
@pytest.mark.parametrize("portable", [False, True], ids=["native", "portable"])
def test_an_export_gives_them(job, portable, cli):
    rows, path = job.command(cli), job.model.with_name("exported.onnx")
    # An export sees no rows, so it is told the rate that they called for.
    if not job.calibration and (rate := onnxdrop.infer(job.model, job.file).metadata["settings"].get("rate")):
        job.options["rate"] = rate
    assert cli("mc-export", job.model, *job.flags, *["--portable"] * portable, "-o", path).status == 0
    assert (
        onnxdrop.mc_export(job.model, portable=portable, **job.keywords).model.SerializeToString() == path.read_bytes()
    )
    session = (onnxruntime if portable else onnxdrop).InferenceSession(path)
    outputs = dict(zip((each.name for each in session.get_outputs()), session.run(None, job.columns), strict=True))
    if "objects" in rows[0]:
        assert_lists(outputs, rows)
        return
    for name, values in outputs.items():
        assert_same(values, np.array([row[name] for row in rows]), name)


@over(LABELLED)
def test_evaluate_scores_them(job, cli):
    rows, method = job.command(cli), "monte_carlo_calibrated" if job.calibration else "monte_carlo"
    found = onnxdrop.evaluate(job.model, job.columns, job.labels, **job.keywords)
    figures = {name: getattr(each, method) for name, each in found.metrics.items()}
    if found.task == "boxes":
        there = sum(not each["iscrowd"] for each in job.labels["annotations"])
        listed = sum(len(row["objects"]) for row in rows)
        assert figures["precision"].value * listed == pytest.approx(figures["recall"].value * there, rel=0.1)
        return
    if found.task == "regression":
        errors = column(rows, "mean").reshape(job.labels.shape) - job.labels
        assert figures["rmse"].value == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
        return
    probs = np.moveaxis(column(rows, "probs"), 1 if found.over == "pixels" else -1, -1)
    probs = np.stack([1 - probs, probs], -1) if found.task == "multilabel" else probs
    losses = -np.log(np.take_along_axis(probs, job.labels[..., None], -1))
    assert figures["log_loss"].value == pytest.approx(losses.mean(), 1e-3, 1e-5)


@over(BY_ROW, plain=False)
def test_drift_compares_them(job, cli):
    rows, found = job.command(cli), onnxdrop.drift(job.model, job.columns, job.calibration)
    assert not found.drifted
    assert found.tests["novelty"].now == pytest.approx(np.median(column(rows, "novelty")), 1e-4)
    if "logits.confidence" in rows[0]:
        assert found.tests["doubt"].now == pytest.approx(np.median(-np.log(column(rows, "confidence"))), 1e-3)
    own = onnxdrop.drift(job.model, {"x": job.labelled[0]["x"][1:]}, job.calibration)
    assert not own.drifted


@over(LABELLED, plain=False)
def test_a_calibrated_row_gets_its_decision_whatever_rows_it_comes_with(job, cli):
    wanted = without_keys(job.command(cli))
    for rows in (slice(None, None, -1), slice(5, 6)):
        part = {name: values[rows] for name, values in job.columns.items()}
        assert_same(without_keys(onnxdrop.infer(job.model, part, **job.keywords).rows), wanted[rows])
    calibration = onnxdrop.Calibration.load(job.calibration)
    estimate = calibration.monte_carlo(job.model).run(job.columns)[calibration.output]
    spreads = calibration.apply(estimate).std
    if "objects" in wanted[0]:
        assert_same(
            spreads[~np.isnan(spreads)], np.ravel([each["box_std"] for row in wanted for each in row["objects"]])
        )
    else:
        assert_same(spreads, column(wanted, "std"))
