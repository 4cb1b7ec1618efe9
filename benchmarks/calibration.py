"""What `calibrate` and `evaluate` give on real data.

    python -m benchmarks.calibration                       # mean coverage on the digits and the diabetes data
    python -m benchmarks.calibration guarantees [PART]     # every guarantee, on imbalanced data
    python -m benchmarks.calibration forest                # what the choice of fit does to a forest's votes
    python -m benchmarks.calibration --sst2 sst2-dev.tsv   # DistilBERT, on a table of `sentence` and `label`

Needs the extras `test` and `real`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import onnxdrop
from benchmarks.timing import print_table
from onnxdrop.cli.app import main as run_command
from tests import real_models
from tests.calibration import examples, splits

COVERAGES = (0.8, 0.9, 0.95)


def repeated_splits(count: int) -> None:
    lines = []
    for name, data in {"digits": examples.digits(), "diabetes": examples.diabetes()}.items():
        shares = np.array([examples.coverages(data, COVERAGES, seed) for seed in range(count)])
        lines.append([name, len(data.y), *(f"{each.mean():.3f} (sd {each.std(ddof=1):.3f})" for each in shares.T)])
    print_table(["data", "rows", *(f"asked {coverage}" for coverage in COVERAGES)], lines)


def guarantees(parts: list[str], count: int) -> None:
    for part in parts or ("classes", "labels", "masks", "depths"):
        found = splits.over_splits(getattr(splits, f"of_{part}"), count)
        print_table(
            [part, "mean", "standard error"], [[name, *map("{:.3f}".format, each)] for name, each in found.items()]
        )


def forest() -> None:
    """A forest of 30 trees, on labels of which a twentieth are noise."""
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    x, y = make_classification(12_000, n_informative=6, class_sep=2, flip_y=0.1, random_state=0)
    trained = RandomForestClassifier(30, random_state=0).fit(x[:2000], y[:2000])
    votes, y = trained.predict_proba(x[2000:]).astype(np.float32), y[2000:]
    model = examples.build("g (float[n, 2] x) => (float[n, 2] votes) { votes = Identity(x) }")
    options = {"task": "probabilities", "method": "one-pass"}
    fitted = onnxdrop.calibrate(model, {"x": votes[:2000]}, y[:2000], **options)
    found = onnxdrop.evaluate(model, {"x": votes[2000:]}, y[2000:], calibration=fitted)
    print(fitted.record.monte_carlo.describe())
    print_table(["metric", "votes", "calibrated"], found.table()[1:4])


def sst2(table: Path, rows: int | None) -> None:
    """With every usual site, on all the rows; then with the cheap sites that `calibrate` chooses on half of them."""
    header, *lines = table.read_text(encoding="utf-8").splitlines()
    shuffled = [lines[index] for index in np.random.default_rng(0).permutation(len(lines))[:rows]]
    model = real_models.distilbert()
    reading = ["--labels", "label", "--columns", "sentence", "--tokenizer", "distilbert/distilbert-base-uncased"]
    with tempfile.TemporaryDirectory() as folder:
        first, second, both, fitted = (Path(folder, name) for name in ("a.tsv", "b.tsv", "both.tsv", "fit.json"))
        for path, part in ((first, shuffled[::2]), (second, shuffled[1::2]), (both, shuffled)):
            path.write_text("\n".join([header, *part, ""]), encoding="utf-8")
        _timed("evaluate", model, both, *reading)
        _timed("calibrate", model, first, *reading, "--max-cost", 5, "-o", fitted)
        _timed("evaluate", model, second, *reading, "--calibration", fitted)


def _timed(*arguments: object) -> None:
    start = time.perf_counter()
    try:
        run_command([str(argument) for argument in arguments])
    except SystemExit as stop:
        if stop.code:
            raise
    print(f"({arguments[0]} took {time.perf_counter() - start:.0f} s)\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sst2", type=Path, metavar="TSV")
    parser.add_argument("--rows", type=int, help="use only this many of SST-2's rows")
    parser.add_argument("--splits", type=int, help="by default 100, and 200 for the guarantees")
    parser.add_argument("words", nargs="*", metavar="WHAT")
    chosen = parser.parse_args()
    if chosen.sst2:
        sst2(chosen.sst2, chosen.rows)
    elif chosen.words[:1] == ["guarantees"]:
        guarantees(chosen.words[1:], chosen.splits or 200)
    elif chosen.words == ["forest"]:
        forest()
    elif chosen.words:
        parser.error("WHAT is guarantees, perhaps with some of classes, labels, masks and depths; or forest")
    else:
        repeated_splits(chosen.splits or 100)
