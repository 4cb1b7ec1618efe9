"""Options of the commands that make or use a calibration."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.errors import OutputError

CalibrationFile = Annotated[
    Path | None,
    typer.Option("--calibration", metavar="FILE", help="A file that `onnxdrop calibrate` wrote for this model."),
]
Coverage = Annotated[
    float | None,
    typer.Option(
        "--coverage",
        metavar="P",
        help="The share of rows whose set or interval should hold the truth: the calibration's, or else 0.9.",
    ),
]
Labels = Annotated[
    str,
    typer.Option(
        "--labels",
        metavar="FILE|COLUMN",
        help="The true answers: a file with one for each row, or a column of INPUT. Classes are numbers from 0, or "
        "names from --class-names.",
    ),
]
OutputName = Annotated[
    str | None,
    typer.Option("--output-name", metavar="NAME", help="The output that the labels belong to, if there are several."),
]
FittedSamples = Annotated[
    int | None,
    typer.Option("--samples", metavar="N", help="The number of samples for each row: the calibration's, or else 30."),
]
SplitSeed = Annotated[int, typer.Option("--seed", metavar="N", help="Fixes the masks, and how the rows are split.")]
Tolerance = Annotated[
    float | None,
    typer.Option("--tolerance", metavar="E", help="Stop sampling a row once its standard error is under this."),
]
MinSamples = Annotated[
    int | None, typer.Option("--min-samples", metavar="N", help="With --tolerance, the fewest samples. By default 6.")
]


def check_destination(path: Path, sources: Iterable[str | Path | None]) -> None:
    """Refuse, before the sampling, a file that cannot be written or that the command reads."""
    if not os.path.isdir(path.parent) or os.path.isdir(path):
        raise OutputError(f"cannot write {path}. Name a file in a folder that exists.")
    for source in filter(None, sources):
        for name in (str(source), str(source).partition("=")[2], str(source).rpartition(":")[0]):
            if os.path.exists(path) and os.path.exists(name) and path.samefile(name):
                raise OutputError(f"cannot write {path}: this command reads that file. Name another.")
