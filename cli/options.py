"""The flags of the library's options, and the arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxdrop.errors import OptionError
from onnxdrop.options import FIELDS, FLAGS
from onnxdrop.options.declaring import flag_of

Command = Callable[..., None]
Asked = dict[str, Any]

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An .onnx file, a folder that holds one, or a Hugging Face name.", show_default=False
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.", readable=False)]
InputPaths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        help="Arrays (.npy, .npz, .pb, .json), tables (.csv, .tsv, .xlsx, .jsonl, .parquet, .feather), text, images "
        "or folders of them. Write NAME=PATH for each of several inputs.",
        show_default=False,
    ),
]
CalibrationFile = Annotated[
    Path | None,
    typer.Option(
        "--calibration",
        metavar="FILE",
        help="A file that `onnxdrop calibrate` wrote for this model. Its options replace the defaults.",
        rich_help_panel=FLAGS["coverage"].section,
    ),
]
Labels = Annotated[
    str,
    typer.Option(
        "--labels",
        metavar="FILE|COLUMN",
        help="The true answers: a file with one for each row, or a column of INPUT. Classes are numbers from 0, or "
        "names from --class-names. A segmentation takes a folder of masks, or one array of them. A detector takes "
        "COCO's annotations, or a folder of YOLO's text files.",
    ),
]
OutputName = Annotated[
    str | None,
    typer.Option("--output-name", metavar="NAME", help="The output that the labels belong to, if there are several."),
]
Portable = Annotated[
    bool,
    typer.Option(
        "--portable", help="Also define the custom operators in standard ONNX, so that any runtime runs them."
    ),
]
Inline = Annotated[
    bool, typer.Option("--inline", help="With --portable: write standard operators alone, as OpenVINO needs.")
]


def with_flags(names: Sequence[str]) -> Callable[[Command], Command]:
    """Show typer these options in place of the command's parameter `asked`, which gets those that were given."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "asked"]

        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) is not None and value != []}
            asked = {name: parse(value) if (parse := FLAGS[name].parse) else value for name, value in given.items()}
            command(asked=asked, **arguments)

        parameters = [*own, *map(_parameter, names)]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    flag, default = FLAGS[name], FIELDS[name].default
    is_shown = bool(default) and flag.kind is not bool
    option = typer.Option(
        flag.spelled or flag_of(name),
        metavar=flag.metavar,
        help=f"{flag.help}  [default: {default}]" if is_shown else flag.help,
        show_default=False,
        rich_help_panel=flag.section,
    )
    kind: Any = flag.kind | None
    annotation: Any = Annotated[kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def check_needed(asked: Asked, names: Sequence[str], needed: str, present: object) -> None:
    """Refuse an option that was given without the flag that it needs."""
    for name in (name for name in names if name in asked and present is None):
        raise OptionError(f"{flag_of(name)} has no effect without {needed}. Add that, or leave it out.")


def drawing_a_seed(asked: Asked, calibration: Path | None) -> Asked:
    """Unless the caller or a calibration has one."""
    return asked if calibration else {"seed": None, **asked}
