import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import onnxdrop
from tests.data.specs import put
from tests.predict.models import DIGIT_LABELS, DIGIT_ROWS, DIGITS, read_csv, read_lines

X = np.loadtxt(DIGIT_ROWS, np.float32, delimiter=",")
NAMES = "zero,one,two,three,four,five,six,seven,eight,nine"
RUN = ("mc-infer", DIGITS, DIGIT_ROWS, "--seed", 3)


@pytest.fixture(scope="module")
def expected():
    return onnxdrop.MonteCarlo(DIGITS, seed=3).run({"x": X}, range(len(X)), keep_samples=True)["logits"]


def test_the_table_lists_the_first_rows(cli, expected):
    outcome = cli(*RUN)
    header, first, *_ = map(str.split, outcome.out.splitlines())
    assert (outcome.status, outcome.err) == (0, "")
    assert header == ["row", "prediction", "confidence", "entropy", "mutual_information"]
    assert first[:2] == ["0", "7"]
    assert float(first[3]) == pytest.approx(expected.entropy[0], abs=1e-4)
    assert "360 rows, 30 samples each, seed 3" in outcome.out


@pytest.mark.parametrize("batching", [(), ("--batch-size", 7), ("--batch-size", 1000, "--threads", 1)])
def test_npz_holds_what_the_library_gives_for_any_batch_size(cli, tmp_path, expected, batching):
    assert cli(*RUN, *batching, "--keep-samples", "-o", tmp_path / "a.npz").status == 0
    with np.load(tmp_path / "a.npz") as stored:
        for name, values in expected.fields().items():
            np.testing.assert_allclose(stored[f"logits.{name}"], values, rtol=1e-4, atol=1e-4)
        assert np.mean(stored["logits.prediction"] == np.loadtxt(DIGIT_LABELS)) > 0.95
        assert stored["row"].tolist() == list(range(360))


def test_a_spreadsheet_export_gives_a_table_that_can_be_repeated(cli, tmp_path, expected):
    lines = ["Digits, scanned in May", "", ";".join(["Scan", *(f"Pixel {at}" for at in range(64))])]
    lines += [";".join([f"=scan{at}", *(f"{x:.1f}".replace(".", ",") for x in row)]) for at, row in enumerate(X[:20])]
    export = put(tmp_path, "export.csv", "\r\n".join(lines).encode("utf-16"))
    options = ("--id-column", "scan", "--class-names", NAMES, "--seed", 3, "-o", tmp_path / "a.csv")
    assert "as a title" in cli("mc-infer", DIGITS, export, *options).err
    rows = read_csv(tmp_path / "a.csv")
    assert (rows[0]["id"], rows[0]["logits.label"]) == ("'=scan0", "seven")
    np.testing.assert_allclose([float(row["logits.probs.seven"]) for row in rows], expected.probs[:20, 7], atol=1e-5)
    assert json.loads(rows[0]["metadata"]) == {
        "format": "onnxdrop.results",
        "version": 1,
        "onnxdrop": onnxdrop.__version__,
        "model": "digits.onnx",
        "model_hash": hashlib.sha256(DIGITS.read_bytes()).hexdigest(),
        "seed": 3,
        "samples": 30,
        "tasks": {"logits": "classification"},
        "settings": {"task": "auto", "device": "cpu", "id_column": "scan"},
        "notices": ["export.csv: skipped line 1 as a title ('Digits, scanned in May')."],
        "notice_codes": ["title"],
    }


def test_a_drawn_seed_is_reported_and_repeats_the_run(cli):
    first, second = (json.loads(cli("mc-infer", DIGITS, "--random-input", "--json").out) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert first["rows"] != second["rows"]
    assert json.loads(cli("mc-infer", DIGITS, "--random-input", "--json", "--seed", first["seed"]).out) == first


def test_json_holds_every_row_unless_a_file_does(cli, tmp_path):
    printed = json.loads(cli(*RUN, "--json").out)
    brief = json.loads(cli(*RUN, "--json", "-o", tmp_path / "a.jsonl").out)
    lines = read_lines(tmp_path / "a.jsonl")
    assert lines[0].pop("metadata").items() <= printed.items()
    assert (printed["rows"], printed["row_count"]) == (lines, 360)
    assert (brief["rows"], brief["row_count"]) == ([], 360)


@pytest.mark.parametrize("by", [None, "mutual_information", "logits.confidence"])
def test_top_lists_the_most_uncertain_rows(cli, expected, by):
    scores = {None: expected.entropy, "mutual_information": expected.mutual_information}.get(by, -expected.probs.max(1))
    rows = json.loads(cli(*RUN, "--json", "--top", 5, "--batch-size", 50, *(("--top-by", by) if by else ())).out)[
        "rows"
    ]
    assert [row["row"] for row in rows] == np.argsort(-scores)[:5].tolist()


def test_tolerance_stops_easy_rows_early(cli):
    result = json.loads(cli(*RUN, "--json", "--tolerance", 0.01, "--min-samples", 4).out)
    used = [row["logits.samples_used"] for row in result["rows"]]
    assert (min(used), max(used), result["samples_used"]) == (4, 30, pytest.approx(np.mean(used)))
    assert result["settings"]["tolerance"] == 0.01


def test_calibration_adds_sets_and_an_abstain_flag(cli, tmp_path):
    calibration = onnxdrop.calibrate(DIGITS, {"x": X}, np.loadtxt(DIGIT_LABELS), samples=8)
    calibration.save(tmp_path / "fit.json")
    estimate = calibration.monte_carlo(DIGITS, seed=3).run({"x": X})["logits"]
    wanted = calibration.apply(estimate, coverage=0.98)
    outcome = cli(*RUN, "--calibration", tmp_path / "fit.json", "--coverage", 0.98, "-o", tmp_path / "a.csv")
    rows = read_csv(tmp_path / "a.csv")
    sets = ["|".join(map(str, np.flatnonzero(row))) for row in wanted.prediction_set]
    assert [row["logits.prediction_set"] for row in rows] == sets
    assert [row["logits.abstain"] == "true" for row in rows] == wanted.abstain.tolist()
    np.testing.assert_allclose([float(row["logits.confidence"]) for row in rows], wanted.probs.max(1), atol=1e-5)
    assert f"Abstained on {wanted.abstain.sum()} " in outcome.out
    assert json.loads(rows[0]["metadata"])["calibration"] == {"file": "fit.json", "coverage": 0.98}

    assert cli(*RUN, "--calibration", tmp_path / "fit.json", "--samples", 9).status == 2
    other = put(tmp_path, "other.onnx", DIGITS.read_bytes() + b"\x32\x01x")  # the same, with a doc string
    assert "another model" in cli("mc-infer", other, DIGIT_ROWS, "--calibration", tmp_path / "fit.json").err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--samples", 30), 2, "Missing argument 'MODEL'"),
        ((DIGITS,), 2, "--random-input"),
        ((DIGITS, DIGIT_ROWS, "--random-input"), 2, "either INPUT"),
        ((DIGITS, DIGIT_ROWS, "--samples", 1), 2, "samples"),
        ((DIGITS, DIGIT_ROWS, "--rate", 1), 2, "rate"),
        ((DIGITS, DIGIT_ROWS, "--batch-size", 0), 2, "--batch-size"),
        ((DIGITS, DIGIT_ROWS, "--task", "guess"), 2, "task must be"),
        ((DIGITS, DIGIT_ROWS, "--coverage", 0.9), 2, "without --calibration"),
        ((DIGITS, DIGIT_ROWS, "--min-samples", 4), 2, "without --tolerance"),
        ((DIGITS, DIGIT_ROWS, "--top", 1, "--top-by", "nothing"), 2, "--top-by must be one of"),
        ((DIGITS, DIGIT_ROWS, "--keep-samples"), 2, "--keep-samples"),
        ((DIGITS, DIGIT_ROWS, "--image-size", "big"), 2, "--image-size"),
        ((DIGITS, DIGIT_ROWS, "--class-names", "a,b"), 1, "2 names .* 'logits' has 10"),
        ((DIGITS, DIGIT_LABELS), 1, "expects float32 .* gives 1 column"),
        ((DIGITS, f"y={DIGIT_ROWS}"), 1, "no input 'y'"),
        ((DIGIT_ROWS, DIGIT_ROWS), 1, "digits.csv"),
    ],
)
def test_a_mistake_is_one_error_and_no_file(cli, tmp_path, arguments, status, message):
    outcome = cli("mc-infer", *arguments, "-o", tmp_path / "a.csv")
    assert (outcome.status, outcome.out, outcome.err.lower().count("error:")) == (status, "", 1)
    assert re.search(message, outcome.err)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("destination", [("--json",), ("-o", "a.npz")])
def test_a_bad_last_row_leaves_no_partial_result(cli, tmp_path, monkeypatch, destination):
    monkeypatch.chdir(tmp_path)
    rows = put(tmp_path, "rows.csv", DIGIT_ROWS.read_text() * 13 + "x," * 63 + "x\n")
    outcome = cli("mc-infer", DIGITS, rows, "--samples", 2, *destination)
    assert (outcome.status, outcome.out, list(tmp_path.glob("[!.]*"))) == (1, "", [rows])
    assert [path.name for path in tmp_path.glob(".*")] == [".a.npz.resume"] * ("-o" in destination)
    assert "row 4681" in outcome.err


@pytest.mark.parametrize("form", ["{}", "x={}"])
def test_the_input_is_never_overwritten(cli, tmp_path, form):
    rows = put(tmp_path, "rows.csv", DIGIT_ROWS.read_bytes())
    assert "would overwrite an input" in cli("mc-infer", DIGITS, form.format(rows), "-o", rows).err
    assert rows.read_bytes() == DIGIT_ROWS.read_bytes()


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("pyarrow.parquet", "parquet", (DIGIT_ROWS, "-o", "a.parquet")),
        ("PIL.Image", "image", ("a.png",)),
    ],
)
def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch, module, extra, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    outcome = cli("mc-infer", DIGITS, *arguments)
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [])
    assert f'pip install ".[{extra}]"' in outcome.err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_run_shows_progress_and_stops_cleanly_on_ctrl_c(tmp_path):
    import pty
    import select

    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "onnxdrop.cli", *RUN, "--samples", 10**6, "--threads", 1, "-o", tmp_path / "a.npz"]
    process = subprocess.Popen(
        list(map(str, command)),
        stderr=stderr,
        env=os.environ | {"TERM": "xterm"},
        # A shell ignores the signal in its background jobs, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(stderr)
    shown, deadline = b"", time.monotonic() + 120
    try:
        while b"/360" not in shown and time.monotonic() < deadline:
            shown += os.read(terminal, 4096) if select.select([terminal], [], [], 1)[0] else b""
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while select.select([terminal], [], [], 60)[0] and (more := os.read(terminal, 4096)):
                shown += more
        assert process.wait(10) == 130
    finally:
        process.kill()
        os.close(terminal)
    assert b"/360" in shown
    assert b"Traceback" not in shown
    assert {path.name for path in tmp_path.iterdir()} <= {".a.npz.resume"}
