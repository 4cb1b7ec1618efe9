"""Peak memory and time of mc-infer on ever longer CSV files, and the speed of its CSV reader and writer.

python -m benchmarks.streaming [memory] [formats] [parts] [--samples 4] [--formats csv npz]

It needs the extra `parquet`.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.csv

from benchmarks.timing import print_table, race, run_measured
from onnxdrop.data import Source, write_results
from onnxdrop.signature import InputSpec

MODELS = Path(__file__).parents[1] / "models"
SIZES = (1_000, 100_000, 1_000_000)


def write_rows(path: Path, count: int) -> Path:
    lines = (MODELS / "digits.csv").read_text().splitlines(keepends=True)
    with path.open("w") as file:
        file.writelines(itertools.islice(itertools.cycle(lines), count))
    return path


def whole_runs(folder: Path, samples: int, suffixes: list[str]) -> Iterator[tuple[object, ...]]:
    """The shortest file measures start-up, which the time for each row leaves out."""
    inputs = [write_rows(folder / f"{count}.csv", count) for count in SIZES]
    for suffix in suffixes:
        output = folder / f"results.{suffix}"
        command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", MODELS / "digits.onnx", "--samples", samples]
        (start_up, _), *runs = (run_measured([*command, path, "--seed", 0, "-o", output]) for path in inputs)
        output.unlink()
        for count, (seconds, peak) in zip(SIZES[1:], runs, strict=True):
            each = (seconds - start_up) / (count - SIZES[0])
            yield (
                suffix,
                f"{count:,}",
                f"{peak / 2**20:.0f}",
                f"{peak / runs[0][1]:.2f}",
                f"{seconds:.1f}",
                f"{each * 1e6:.1f}",
            )


def formats(folder: Path, count: int = 100_000) -> Iterator[tuple[object, ...]]:
    """Whole commands with 30 samples. The digits are whole numbers, so they are also given seven significant digits."""
    whole = write_rows(folder / "whole.csv", count)
    values = np.loadtxt(whole, np.float32, delimiter=",")
    np.save(folder / "rows.npy", values)
    np.savetxt(folder / "decimals.csv", values + np.random.default_rng(0).random(values.shape), "%.7g", ",")
    command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", MODELS / "digits.onnx", "--seed", 0, "-o"]

    def job(source: str, suffix: str) -> Callable[[], object]:
        return lambda: run_measured([*command, folder / f"results.{suffix}", folder / source])

    pairs = [("rows.npy", "npz"), *(("whole.csv", each) for each in ("csv", "tsv", "jsonl", "json"))]
    pairs += [("decimals.csv", "csv"), ("decimals.csv", "jsonl")]
    times = race({f"{source} to {suffix}": job(source, suffix) for source, suffix in pairs}, 3, warm=False)
    for name, seconds in times.items():
        yield name, f"{seconds:.2f}", f"{seconds / times['rows.npy to npz']:.2f}"


def parts(folder: Path, count: int = 20_000) -> Iterator[tuple[object, ...]]:
    """Reading and writing alone, on one thread. The peers hold the whole table, and guess nothing about the file."""
    pyarrow.set_cpu_count(1)
    path = write_rows(folder / "parts.csv", count)
    quoted = folder / "quoted.csv"
    quoted.write_text('"0"' + path.read_text().removeprefix("0"))
    inputs = [InputSpec("x", np.dtype(np.float32), ("batch", 64), 0)]
    values = np.random.default_rng(0).standard_normal((count // 4, 44))
    names = list(map(str, range(64)))
    reading = pyarrow.csv.ReadOptions(use_threads=False, column_names=names)
    floats = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.float32()))
    table = pyarrow.table(list(values.T), names[:44])

    def write() -> None:
        with write_results(folder / "ours.csv", {}) as append:
            append({"y": values})

    def readers(file: Path) -> dict[str, Callable[[], object]]:
        return {
            "onnxdrop": lambda: list(Source(file, inputs)),
            "NumPy": lambda: np.loadtxt(file, np.float32, delimiter=",", quotechar='"'),
            "Arrow": lambda: pyarrow.csv.read_csv(file, reading, convert_options=floats),
        }

    writers = {
        "onnxdrop": write,
        "NumPy": lambda: np.savetxt(folder / "peer.csv", values, "%.9g", ","),
        "Arrow": lambda: pyarrow.csv.write_csv(table, folder / "peer.csv"),
    }
    for job, rows, runners in (
        ("read 64 columns", count, readers(path)),
        ("the same, with quotes", count, readers(quoted)),
        ("write 44 columns", len(values), writers),
    ):
        ours, *peers = race(runners, rounds=3).values()
        yield job, *(f"{seconds / rows * 1e6:.1f}" for seconds in (ours, *peers)), f"{ours / min(peers):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["memory", "formats", "parts"])
    parser.add_argument("--samples", type=int, default=4, help="few, so that reading and writing show")
    parser.add_argument("--formats", nargs="*", default=["csv", "npz"], choices=["csv", "npz", "jsonl", "parquet"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "memory" in arguments.tables:
            header = ("Output", "Rows", "Peak MiB", "Peak ratio", "Seconds", "µs a row")
            print_table(header, whole_runs(Path(folder), arguments.samples, arguments.formats))
        if "formats" in arguments.tables:
            print_table(("Job", "Seconds", "Times that on arrays"), formats(Path(folder)))
        if "parts" in arguments.tables:
            print_table(("CSV job", "µs a row", "NumPy", "Arrow", "Time / best peer's"), parts(Path(folder)))


if __name__ == "__main__":
    main()
