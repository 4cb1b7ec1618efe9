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
        help="The share of rows whose prediction set or interval should hold the truth. "
        "[default: the calibration's, else 0.9]",
    ),
]
