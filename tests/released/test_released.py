"""Each release wrote the files in its folder, and commands.json there says how. They are never regenerated.

Only the command and the public API appear here, as in a user's program. A new key, column or output is no change.
"""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnxdrop

HERE = Path(__file__).parent
RELEASE = HERE / "f1d8852"
CHECKSUMS = {
    "f1d8852": "8bdaf5c8e660ca3ba09f60dafc11f081c96b14d49075f166bbaef9f0fcb47186",
    "51d25f8": "978aa400762444c9980178661855715d4714781227bdbbaab47a1e0946b431b7",
}
COMMANDS = {
    f"{release}/{name}": command
    for release in CHECKSUMS
    for name, command in json.loads((HERE / release / "commands.json").read_text()).items()
}
# An .npz beside a model holds what it was fed, under in/, and what it gave, under out/.
RUNS = [
    path.relative_to(HERE).as_posix()
    for folder in ("enabled", "exports")
    for path in sorted(HERE.glob(f"*/{folder}/*.npz"))
]
# Made with `--row-keys content` and no calibration, when that gave many different rows the same masks.
COARSE = ["51d25f8/exports/content.npz", "51d25f8/results/content.npz"]
# Float32 rounding. The absolute part is for differences of numbers near 1, such as mutual information.
RTOL, ATOL = 1e-4, 2e-6
# These must be there, but hold the version, times or prose.
FREE = {"onnxdrop", "seconds", "summary", "notices"}


def written(*folders):
    names = [name for name in COMMANDS if name.split("/")[1] in folders]
    needs_extra = {name for name in names if name.endswith(".parquet") or "--tokenizer" in COMMANDS[name]}
    return [pytest.param(name, marks=[pytest.mark.real] * (name in needs_extra)) for name in names]


def model_of(run):
    return f"{run.partition('.')[0]}.onnx"


@pytest.fixture
def repeat(cli, tmp_path, monkeypatch):
    """Run the command that wrote a file, and return the new file."""

    def run(name, *more):
        release, _, inner = name.partition("/")
        monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "copy"))
        Path(inner).unlink()
        outcome = cli(*COMMANDS[name].split(), *more)
        assert outcome.status == 0, outcome.err
        if "--json" in COMMANDS[name]:
            Path(inner).write_text(outcome.out, encoding="utf-8")
        return Path(inner)

    return run


def read(path):
    if path.suffix == ".npz":
        with np.load(path) as file:
            return {name: json.loads(str(file[name])) if name == "metadata" else file[name] for name in file}
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(path)
        return {
            "metadata": json.loads(table.schema.metadata[b"onnxdrop"]),
            "types": {field.name: str(field.type) for field in table.schema},
            "rows": table.to_pylist(),
        }
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return json.loads(text)
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    rows = csv.DictReader(text.splitlines(), delimiter={".csv": ",", ".tsv": "\t"}[path.suffix])
    return [{name: read_cell(cell) for name, cell in row.items()} for row in rows]


def read_cell(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def assert_holds(new, old, place=""):
    """All of `old` is in `new`."""
    if isinstance(old, dict):
        assert not old.keys() - new.keys(), place
        for key in old.keys() - FREE:
            assert_holds(new[key], old[key], f"{place}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for at, item in enumerate(old):
            assert_holds(new[at], item, f"{place}/{at}")
    elif isinstance(old, np.ndarray) and old.dtype.kind == "f":
        np.testing.assert_allclose(new, old, RTOL, ATOL, err_msg=place, strict=True)
    elif isinstance(old, np.ndarray):
        np.testing.assert_array_equal(new, old, err_msg=place, strict=True)
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=RTOL, abs=ATOL), place
    else:
        assert (new, isinstance(new, bool)) == (old, isinstance(old, bool)), place


def is_same_scaling(new, old):
    return new["temperature"] != 1 and not new.keys() & {"bias", "offset"} and old["temperature"] != 1


def open_session(model):
    """A portable file must need no library."""
    if "portable" in model.name:
        return onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    return onnxdrop.InferenceSession(str(model))


def assert_runs_as_stored(model, run):
    stored, session = read(HERE / run), open_session(model)
    feeds = {name.removeprefix("in/"): stored.pop(name) for name in list(stored) if name.startswith("in/")}
    names = [f"out/{output.name}" for output in session.get_outputs()]
    assert_holds(dict(zip(names, session.run(None, feeds), strict=True)), stored)


@pytest.mark.parametrize("release", CHECKSUMS)
def test_the_files_are_as_they_were_written(release):
    files = {path.relative_to(HERE / release).as_posix(): path for path in (HERE / release).rglob("[!.]*.*")}
    sums = "".join(f"{hashlib.sha256(files[name].read_bytes()).hexdigest()} {name}\n" for name in sorted(files))
    assert hashlib.sha256(sums.encode()).hexdigest() == CHECKSUMS[release], "restore the files from git"


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_model_gives_its_outputs(run):
    assert_runs_as_stored(HERE / model_of(run), run)


# A calibrated export keys a row's masks by its content. The first release's went by its place in the request.
@pytest.mark.parametrize(
    "run", [run for run in RUNS if not (run.startswith("f1d8852") and "calibrated" in run) and run not in COARSE]
)
def test_a_model_that_is_written_again_gives_the_same_outputs(run, repeat):
    feeds_a_seed = "in/onnxdrop.seed" in read(HERE / run)
    assert_runs_as_stored(repeat(model_of(run), *["--seed-input"] * feeds_a_seed), run)


@pytest.mark.parametrize("kind", ["native", "portable"])
def test_a_stored_model_without_keys_draws_new_masks(kind):
    session, feeds = open_session(RELEASE / f"enabled/{kind}-unkeyed.onnx"), {"x": np.load(RELEASE / "labelled.npy")}
    assert not np.array_equal(session.run(None, feeds)[0], session.run(None, feeds)[0])


@pytest.mark.parametrize("name", written("results", "picks"))
def test_a_command_gives_what_it_gave(name, repeat):
    new, old = read(repeat(name)), read(HERE / name)
    if name in COARSE:
        assert new.keys() == old.keys()
    else:
        assert_holds(new, old)


@pytest.mark.parametrize("name", written("evaluations"))
def test_an_evaluation_gives_its_figures_but_for_those_of_its_new_fits(name, repeat):
    new, old = read(repeat(name)), read(HERE / name)
    refitted = old["metrics"].keys() if old["task"] == "classification" else ["abstain_rate"]
    for metric in refitted:
        assert new["metrics"][metric].keys() == old["metrics"][metric].keys()
        old["metrics"][metric] = {method: old["metrics"][metric][method] for method in ("one_pass", "monte_carlo")}
    assert old.keys() <= new.keys()
    assert_holds(new, {key: value for key, value in old.items() if key not in ("verdict", "guarantee")})


@pytest.mark.parametrize("name", written("calibrations"))
def test_a_calibration_by_position_fits_what_it_fitted(name, repeat):
    new, old = read(repeat(name, "--row-keys", "position")), read(HERE / name)
    # Novelty is another score now, and it decides which rows a risk counts. A classifier's fit has more forms.
    changed = {"version", "fingerprints", "row_keys", "novelty", "reference"}
    for fit in ("one_pass", "monte_carlo"):
        old[fit].pop("risk", None)
        if "temperature" in old[fit] and not is_same_scaling(new[fit], old[fit]):
            old[fit] = {"conformal": {"rows": old[fit]["conformal"]["rows"]}}
    assert_holds(new, {key: value for key, value in old.items() if key not in changed})


@pytest.mark.parametrize("name", written("calibrations"))
def test_a_stored_calibration_is_saved_again_whole(name, tmp_path):
    onnxdrop.Calibration.load(HERE / name).save(tmp_path / "again.json")
    new, old = read(tmp_path / "again.json"), read(HERE / name)
    new["sampling"]["sites"] = new["sampling"]["sites"] and new["sampling"]["sites"].removesuffix(",in=main")
    assert_holds(new, {key: value for key, value in old.items() if key not in ("version", "fingerprints")})
    assert "fingerprints" not in new


@pytest.mark.parametrize("name", ["classifier", "one-logit", "regressor"])
def test_a_stored_calibration_gives_its_estimates_for_numbered_rows(name):
    calibration = onnxdrop.Calibration.load(RELEASE / f"calibrations/{name}.json")
    mc = calibration.monte_carlo(RELEASE / f"{name}.onnx", seed=6)
    estimates = mc.run({"x": np.load(RELEASE / "rows.npy")}, row_ids=np.array([7, 0, 2**33, 3, 1000, 41]))
    calibrated = calibration.apply(estimates[calibration.output], coverage=0.8)
    assert_holds(calibrated.fields(), read(RELEASE / f"estimates/{name}.npz"))


@pytest.mark.parametrize(
    "change",
    [{"rows": [{}]}, {"rows": []}, {"rows": [{"p": 0.5002}]}, {"flag": 1}, {"a": np.ones(2, "f4")}, {"a": np.ones(1)}],
)
def test_the_comparison_finds_a_change(change):
    old = {"rows": [{"p": 0.5}], "flag": True, "a": np.ones(2)}
    assert_holds(old | {"rows": [{"p": 0.500001, "new": 0}]}, old)
    with pytest.raises(AssertionError):
        assert_holds(old | change, old)
