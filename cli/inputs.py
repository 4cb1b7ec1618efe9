"""The arguments and options of every command that reads users' data."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxdrop.errors import OptionError, RowError

if TYPE_CHECKING:
    from onnxdrop.data import ReadOptions


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


InputPaths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        help="Arrays (.npy, .npz, .pb, .json), tables (.csv, .tsv, .xlsx, .jsonl, .parquet, .feather), text, images "
        "or folders of them. Write NAME=PATH for each of several inputs.",
        show_default=False,
    ),
]
ClassNames = Annotated[
    str | None,
    _option("--class-names", "NAMES", "A comma list, a file with one a line, a config.json, or a Hugging Face name."),
]
Task = Annotated[
    str,
    _option(
        "--task",
        "TASK",
        "auto (the default), classification, probabilities, multilabel, segmentation, regression, embedding, "
        "entities, answers or boxes.",
    ),
]
BatchSize = Annotated[
    int | None, _option("--batch-size", "N", "Rows to run at once. By default, as many as fit a few megabytes.")
]


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The flags behind `onnxdrop.data.ReadOptions`."""

    columns: Annotated[
        list[str] | None,
        _option(
            "--columns",
            "LIST",
            "The table's features or text: names, positions from 1 and ranges, such as age,3,a:f. "
            "Repeat as NAME=LIST for each of several inputs.",
        ),
    ] = None
    id_column: Annotated[str | None, _option("--id-column", "COLUMN", "The column that names each row.")] = None
    exclude: Annotated[list[str] | None, _option("--exclude", "LIST", "Columns that are no features.")] = None
    keep_columns: Annotated[list[str] | None, _option("--keep-columns", "LIST", "Columns to copy to the results.")] = (
        None
    )
    sheet: Annotated[str | None, _option("--sheet", "NAME", "A workbook's sheet. By default the first.")] = None
    header: Annotated[
        bool | None, _option("--header/--no-header", None, "Whether the table has a header, if that is not plain.")
    ] = None
    delimiter: Annotated[str | None, _option("--delimiter", "CHAR", "One character, tab or space.")] = None
    decimal: Annotated[str | None, _option("--decimal", "MARK", "The decimal mark: a point or a comma.")] = None
    encoding: Annotated[str | None, _option("--encoding", "NAME", "The text encoding, such as shift_jis.")] = None
    tokenizer: Annotated[
        str | None, _option("--tokenizer", "SOURCE", "For text: a tokenizer.json, its folder, or a Hugging Face name.")
    ] = None
    max_length: Annotated[
        int | None, _option("--max-length", "N", "The tokens at which a text is cut, or of a window.")
    ] = None
    preprocessor: Annotated[
        str | None,
        _option(
            "--preprocessor", "SOURCE", "For images: a preprocessor_config.json, its folder, or a Hugging Face name."
        ),
    ] = None
    image_size: Annotated[
        str | None, _option("--image-size", "N|HxW", "The size that the model gets. By default, the one it declares.")
    ] = None
    image_resize: Annotated[
        int | None, _option("--image-resize", "N", "Resize the shorter side to N and crop the centre, not stretch.")
    ] = None
    image_scale: Annotated[
        float | None, _option("--image-scale", "X", "Multiply pixels of 0 to 255 by this. By default 1/255.")
    ] = None
    image_mean: Annotated[str | None, _option("--image-mean", "R,G,B", "Subtract this from the scaled pixels.")] = None
    image_std: Annotated[str | None, _option("--image-std", "R,G,B", "Then divide by this.")] = None
    bgr: Annotated[
        bool, _option("--bgr", None, "The model takes blue first, and the mean and std are in that order.")
    ] = False

    def read_options(self) -> "ReadOptions":
        from onnxdrop.data import ReadOptions

        parsed: dict[str, Any] = {
            "columns": tuple(self.columns or ()),
            "exclude": ",".join(self.exclude or ()) or None,
            "keep_columns": ",".join(self.keep_columns or ()) or None,
            "image_size": _size(self.image_size),
            "image_mean": _numbers(self.image_mean, "--image-mean"),
            "image_std": _numbers(self.image_std, "--image-std"),
        }
        return ReadOptions(**dataclasses.asdict(self) | parsed)

    def given(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        fields = dataclasses.fields(self)
        return {field.name: value for field in fields if (value := getattr(self, field.name)) is not field.default}


def with_input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of InputOptions in place of the command's parameter `reading`."""
    group = inspect.signature(InputOptions).parameters
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "reading"]

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        command(reading=InputOptions(**{name: arguments.pop(name) for name in group}), **arguments)

    parameters = [*own, *group.values()]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


@contextlib.contextmanager
def naming_the_way_out() -> Iterator[None]:
    try:
        yield
    except RowError as error:
        from onnxdrop.pipeline.skipping import WAY_OUT

        raise RowError(f"{error} {WAY_OUT}") from error


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX,]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise OptionError(f"--image-size must be a side or HEIGHTxWIDTH, such as 224 or 480x640, but is {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(text: str | None, flag: str) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise OptionError(
            f"{flag} must be numbers with commas between, such as 0.5,0.5,0.5, but is {text!r}."
        ) from None
