"""Peak memory and time of mc-infer on ever longer CSV files, and the speed of its CSV reader and writer.

python -m benchmarks.streaming [--samples 4] [--formats csv npz]
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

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


def parts(folder: Path, count: int = 20_000) -> Iterator[tuple[object, ...]]:
    path = write_rows(folder / "parts.csv", count)
    inputs = [InputSpec("x", np.dtype(np.float32), ("batch", 64), 0)]
    values = np.random.default_rng(0).standard_normal((count // 4, 44))

    def write() -> None:
        with write_results(folder / "ours.csv", {}) as append:
            append({"y": values})

    for job, rows, ours, peer, theirs in (
        (
            "read 64 columns",
            count,
            lambda: list(Source(path, inputs)),
            "numpy.loadtxt",
            lambda: np.loadtxt(path, np.float32, delimiter=","),
        ),
        (
            "write 44 columns",
            len(values),
            write,
            "numpy.savetxt",
            lambda: np.savetxt(folder / "peer.csv", values, "%.9g", ","),
        ),
    ):
        times = race({"ours": ours, "theirs": theirs}, rounds=3)
        yield job, f"{times['ours'] / rows * 1e6:.1f}", peer, f"{times['theirs'] / rows * 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4, help="few, so that reading and writing show")
    parser.add_argument("--formats", nargs="*", default=["csv", "npz"], choices=["csv", "npz", "jsonl", "parquet"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        header = ("Output", "Rows", "Peak MiB", "Peak ratio", "Seconds", "µs a row")
        print_table(header, whole_runs(Path(folder), arguments.samples, arguments.formats))
        print_table(("CSV job", "µs a row", "Peer", "Peer's µs a row"), parts(Path(folder)))


if __name__ == "__main__":
    main()
