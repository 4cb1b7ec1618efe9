"""Options of the commands that make or use a calibration."""

from pathlib import Path
from typing import Annotated

import typer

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
        "names from --class-names. A segmentation takes a folder of masks, or one array of them.",
    ),
]
IgnoreIndex = Annotated[
    int | None,
    typer.Option(
        "--ignore-index",
        metavar="N",
        help="Skip pixels or tokens with this label, and negative ones. By default 255, if that is no class.",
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
Risk = Annotated[
    float | None,
    typer.Option("--risk", metavar="R", help="Abstain so that the error among answered rows is at most R."),
]
MaxError = Annotated[
    float | None,
    typer.Option("--max-error", metavar="E", help="For --risk: a regressor's answer is wrong if it is off by more."),
]
Sets = Annotated[
    str | None,
    typer.Option("--sets", metavar="lac|aps", help="The smallest sets of classes (the default), or adaptive ones."),
]
Head = Annotated[
    str | None,
    typer.Option("--head", metavar="mean-variance|quantiles", help="How a regressor's output tells of its own noise."),
]
FalseAlarm = Annotated[
    float, typer.Option("--false-alarm", metavar="P", help="The chance of an alarm where nothing has changed.")
]
