"""How to read a file, where the file itself does not say."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from onnxdrop.data import limits
from onnxdrop.errors import OptionError


@dataclass(frozen=True)
class Remembered:
    """How some rows were read: the options that were given, each input's columns by name, and the table's width."""

    options: dict[str, Any]
    features: dict[str, list[str]]
    width: int | None

    def __post_init__(self) -> None:
        """It comes from a file, so the options may be anything."""
        try:
            msgspec.convert(self.options, ReadOptions)
        except (msgspec.ValidationError, OptionError) as error:
            raise ValueError(f"a reading option is wrong: {error}") from None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options of `Source`. Each mirrors the command-line flag of the same name, and None means "find out".

    Attributes:
        columns: names, positions from 1 and ranges, such as "age,3,a:f". "input=a:f" feeds one of several inputs.
        id_column: names each row in the results. Never a feature.
        label_column: --labels, the true answers. Never a feature. For images, "folder" means each file's folder.
        header: whether a delimited file starts with the names of its columns.
        delimiter: one character, "tab" or "space".
        decimal: "." or ",".
        tokenizer: a tokenizer.json, a folder that holds one, or a Hugging Face name.
        max_length: the number of tokens at which text is cut, or in a window of a text that is read whole.
        preprocessor: a preprocessor_config.json, a folder that holds one, or a Hugging Face name.
        image_size: the height and width that the model gets.
        image_resize: resize the shorter side to this, then cut `image_size` from the centre.
        image_scale: multiplies pixel values of 0 to 255, before `image_mean` and `image_std` apply.
        bgr: the model takes blue first.
        exclude: columns that are no features. `keep_columns` are also handed on, as `Batch.kept`.
        on_error: with "skip", unreadable rows come as batches with `errors` and no inputs.
        remembered: set by `Calibration.read_options`. Its columns are found by name, and its options fill in for these.
    """

    columns: str | Sequence[str] = ()
    id_column: str | None = None
    label_column: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    tokenizer: str | None = None
    max_length: int | None = None
    preprocessor: str | None = None
    image_size: tuple[int, int] | None = None
    image_resize: int | None = None
    image_scale: float | None = None
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None
    bgr: bool = False
    exclude: str | None = None
    keep_columns: str | None = None
    sheet: str | None = None
    on_error: str = "stop"
    remembered: Remembered | None = None

    def __post_init__(self) -> None:
        if self.on_error not in ("stop", "skip"):
            raise OptionError(f"--on-error must be stop or skip, but is {self.on_error!r}.")
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _SPELLED.get(self.delimiter.lower(), self.delimiter))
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


@dataclass(frozen=True, kw_only=True)
class Passages(ReadOptions):
    """For a task that answers in a text's own words. Of a row's `texts`, the last is read whole, in windows."""

    texts: int


_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}

# The options that a kind of input uses. One that no input uses draws a notice.
DELIMITED = frozenset({"header", "delimiter", "decimal", "encoding"})
KEYS = ("columns", "id_column", "label_column", "exclude", "keep_columns")
TEXT = frozenset({"tokenizer", "max_length"})
IMAGE = frozenset({"preprocessor", "image_size", "image_resize", "image_scale", "image_mean", "image_std", "bgr"})
