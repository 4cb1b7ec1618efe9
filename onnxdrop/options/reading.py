"""How to read a file, where the file itself does not say."""

import codecs
import math
import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Final

from onnxdrop import limits
from onnxdrop.errors import OptionError
from onnxdrop.options.declaring import check_integer, names_in, option, store

_TEXT, _IMAGES = "Reading text", "Reading images"
_LEAST_TILE: Final = 4
CENTRED, TOP_LEFT, STRETCHED, UNPADDED = PADDINGS = ("centre", "top-left", "stretch", "none")


@dataclass(frozen=True)
class Remembered:
    """How a calibration's rows were read.

    Attributes:
        options: those that were given, or decided from the data.
        features: each input's columns by name, and `width` the table's.
        steps: a digest of what the tokenizer or the images' preprocessing does.
        assumes_scale: nothing had to state how pixels are scaled, as before calibrations 3.
        resized: the model saw some image larger or smaller than it is.
    """

    options: dict[str, Any]
    features: dict[str, list[str]]
    width: int | None
    steps: str | None = None
    assumes_scale: bool = False
    resized: bool = False


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX,]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise OptionError(f"--image-size must be a side or HEIGHTxWIDTH, such as 224 or 480x640, but is {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise OptionError(
            f"--image-mean and --image-std must be numbers with commas between, such as 0.5,0.5,0.5, not {text!r}."
        ) from None


def _fraction(text: str) -> float:
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        raise OptionError(f"--image-scale must be a number, such as 1 or 1/255, but is {text!r}.") from None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options of `Source`. Each mirrors the command-line flag of the same name, and None means "find out".

    Attributes:
        pairs: whether the model reads pairs of texts, `prompt` what it puts before a text, and `lower_case` whether it
            lowers both. Only its card states these.
        label_column: --labels, the true answers. Never a feature. For images, "folder" means each file's folder.
        label_set: if a row can have any number of labels, their names as far as they are known.
        remembered: set by `Calibration.read_options`. Its columns are found by name, and its options fill in for these.
    """

    columns: str | Sequence[str] = option(
        (),
        list[str],
        "LIST",
        "The table's features or text: names, positions from 1 and ranges, such as age,3,a:f. "
        "Repeat as NAME=LIST for each of several inputs.",
    )
    id_column: str | None = option(None, str, "COLUMN", "The column that names each row. It is no feature.")
    exclude: str | None = option(None, list[str], "LIST", "Columns that are no features.", parse=",".join)
    keep_columns: str | None = option(None, list[str], "LIST", "Columns to copy to the results.", parse=",".join)
    sheet: str | None = option(None, str, "NAME", "A workbook's sheet. By default the first.")
    header: bool | None = option(
        None, bool, None, "Whether the table has a header, if that is not plain.", spelled="--header/--no-header"
    )
    delimiter: str | None = option(None, str, "CHAR", "One character, tab or space.")
    decimal: str | None = option(None, str, "MARK", "The decimal mark: a point or a comma.")
    encoding: str | None = option(None, str, "NAME", "The text encoding, such as shift_jis.")
    tokenizer: str | None = option(
        None,
        str,
        "SOURCE",
        "A tokenizer.json, its folder, or a Hugging Face name. By default the model's own.",
        section=_TEXT,
    )
    max_length: int | None = option(None, int, "N", "The tokens at which a text is cut, or of a window.", section=_TEXT)
    preprocessor: str | None = option(
        None,
        str,
        "SOURCE",
        "A preprocessor_config.json, its folder, or a Hugging Face name. By default the model's own.",
        section=_IMAGES,
    )
    image_size: tuple[int, int] | None = option(
        None, str, "N|HxW", "The size that the model gets. By default, its own.", parse=_size, section=_IMAGES
    )
    image_resize: int | None = option(
        None, int, "N", "Resize the shorter side to N and crop the centre, not stretch.", section=_IMAGES
    )
    image_pad: str | None = option(
        None,
        str,
        "|".join(PADDINGS),
        "Put the image here and pad the rest, or stretch it as OpenCV does. By default as the model says, or none.",
        section=_IMAGES,
    )
    image_fill: int | None = option(None, int, "N", "The grey of that padding. By default 114.", section=_IMAGES)
    image_stride: int | None = option(
        None, int, "N", "Pad only up to a multiple of N, if the model takes any size.", section=_IMAGES
    )
    image_scale: float | None = option(
        None,
        str,
        "X",
        "Multiply pixels of 0 to 255 by this, such as 1 or 1/255. With a mean or a std, it is 1/255 by default.",
        parse=_fraction,
        section=_IMAGES,
    )
    image_mean: Sequence[float] | None = option(
        None, str, "R,G,B", "Subtract this from the scaled pixels.", parse=_numbers, section=_IMAGES
    )
    image_std: Sequence[float] | None = option(
        None, str, "R,G,B", "Then divide by this.", parse=_numbers, section=_IMAGES
    )
    image_white: int | None = option(
        None, int, "N", "The value of white in images of over 8 bits. By default all of them decide.", section=_IMAGES
    )
    bgr: bool = option(
        False, bool, None, "The model takes blue first, and the mean and std are in that order.", section=_IMAGES
    )
    tile: int | None = option(
        None, int, "N", "Run masks, maps and boxes in overlapping tiles of N x N pixels, unshrunk.", section=_IMAGES
    )
    on_error: str = option(
        "stop", str, "stop|skip", "With skip, go on past a row that is unreadable or gives NaN, and say why."
    )
    pairs: str | None = None
    prompt: str | None = None
    lower_case: bool = False
    label_column: str | None = None
    label_set: tuple[str, ...] | None = None
    remembered: Remembered | None = None

    def __post_init__(self) -> None:
        self._normalise()
        if self.tile is not None:
            check_integer(self, "tile", _LEAST_TILE, limits.IMAGE_SIDE, " 512 is usual.")
        if self.image_white is not None:
            check_integer(self, "image_white", 1, 65535)
        if self.image_pad not in (None, *PADDINGS):
            raise OptionError(f"--image-pad must be one of {', '.join(PADDINGS)}, but is {self.image_pad!r}.")
        if self.image_fill is not None:
            check_integer(self, "image_fill", 0, 255)
        if self.image_stride is not None:
            check_integer(self, "image_stride", 1, limits.IMAGE_SIDE)
        if self.on_error not in ("stop", "skip"):
            raise OptionError(f"--on-error must be stop or skip, but is {self.on_error!r}.")
        if self.delimiter is not None:
            store(self, "delimiter", _SPELLED.get(self.delimiter.lower(), self.delimiter))
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise OptionError(f"--delimiter must be one character, 'tab' or 'space', but is {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise OptionError(f"--decimal must be '.' or ',', but is {self.decimal!r}.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, ValueError):
                raise OptionError(f"--encoding {self.encoding!r} is unknown. Try utf-8, utf-16 or cp1252.") from None
        if self.max_length is not None and not 1 <= self.max_length < 1 << 31:
            raise OptionError(f"--max-length must be a positive number of tokens, but is {self.max_length}.")
        for side in (*(self.image_size or ()), *(() if self.image_resize is None else (self.image_resize,))):
            if not 1 <= side <= limits.IMAGE_SIDE:
                raise OptionError(f"an image's side must be from 1 to {limits.IMAGE_SIDE} pixels, but is {side}.")
        for value in (*(self.image_std or ()), *(() if self.image_scale is None else (self.image_scale,))):
            if not 0 < value < math.inf:
                raise OptionError(f"--image-std and --image-scale must be positive, but one is {value}.")
        if not all(map(math.isfinite, self.image_mean or ())):
            raise OptionError(f"--image-mean must be finite, but is {self.image_mean}.")

    def _normalise(self) -> None:
        """One form for each value, whether it came from a flag, a program or a file."""
        store(
            self, "columns", (self.columns,) if isinstance(self.columns, str) and self.columns else tuple(self.columns)
        )
        for name in PATH_OPTIONS:
            if isinstance(getattr(self, name), os.PathLike):
                store(self, name, os.fspath(getattr(self, name)))
        for name in ("exclude", "keep_columns"):
            if not isinstance(getattr(self, name), str | None):
                store(self, name, ",".join(map(str, getattr(self, name))))
        for name, parse in (("size", _size), ("scale", _fraction), ("mean", _numbers), ("std", _numbers)):
            value = getattr(self, f"image_{name}")
            if isinstance(value, str) or (isinstance(value, numbers.Real) and name != "scale"):
                store(self, f"image_{name}", parse(str(value)))
        for name, kind in (("image_size", int), ("image_mean", float), ("image_std", float)):
            if getattr(self, name) is not None:
                store(self, name, tuple(map(kind, getattr(self, name))))


_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}

# The options that a kind of input uses. One that no input uses draws a notice.
DELIMITED = frozenset({"header", "delimiter", "decimal", "encoding"})
KEYS = ("columns", "id_column", "label_column", "exclude", "keep_columns")
TEXT = frozenset({"tokenizer", "max_length"})
IMAGE = frozenset(name for name in names_in(ReadOptions) if name.startswith("image_")) | {"preprocessor", "bgr", "tile"}
SCALING: Final = ("image_scale", "image_mean", "image_std")
# Those that name a file or a folder.
PATH_OPTIONS: Final = ("tokenizer", "preprocessor")
