"""Telling a file's format, and opening it as arrays or as a table."""

import itertools
import os
import re
from pathlib import Path

from onnxdrop.cells import listing, shorten
from onnxdrop.data import arrays, images
from onnxdrop.data.arrays import Members, Stored
from onnxdrop.data.decoding import inner_suffix, open_text
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.tables import arrow, delimited, records, workbook
from onnxdrop.data.tables.table import Table
from onnxdrop.errors import InputError

_TEXT = {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".json", ".jsonl", ".ndjson", ""}
_BINARY = {".npy", ".npz", ".pb", ".parquet", ".pq", ".feather", ".arrow", ".xlsx", ".xlsm"}
SUFFIXES = frozenset({*_TEXT, *_BINARY, ".gz", ".bz2", ".xz", ".zip"}) - {""}
_CURES = {
    **dict.fromkeys((".xls", ".ods"), "Save the sheet as CSV, or as .xlsx."),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "Loading a pickle can run code: save the array as .npy."),
}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def is_prose(path: Path, context: Context) -> bool:
    """Whether a .txt file starts with lines that are mostly letters."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    head = "".join(line[:200] for line in itertools.islice(open_text(path, context).lines(), 50))
    return not context.options.columns and sum(map(str.isalpha, head)) > 10 * sum(map(str.isdigit, head))


def split_key(text: str) -> tuple[Path, str | None]:
    """A path, and the array or the column that `FILE:KEY` picks from it."""
    for suffix in sorted(SUFFIXES) if not Path(text).exists() else ():
        if found := re.search(f"{re.escape(suffix)}:", text, re.IGNORECASE):
            return Path(text[: found.end() - 1]), text[found.end() :]
    return Path(text), None


def open_file(path: Path, key: str | None, context: Context, words: bool) -> Stored | Members | Table:
    """One array, arrays by name, or a table. `words` says that the file should hold text rather than numbers."""
    if " " in str(path) and words and not os.path.exists(path) and not path.suffix[1:].isalnum():
        raise InputError(
            f"{shorten(str(path))} is no file. Put texts in a .txt file, or give Python's functions {{'text': [...]}}."
        )
    if str(path) != "-":
        with reading(path, "a file"):
            path.stat()
    if not path.is_file():
        raise InputError(f"{path} is a folder, a pipe or a device. Save the data to a file, and give that.")
    suffix = inner_suffix(path)
    if suffix not in _TEXT and not (suffix == path.suffix.lower() in _BINARY):
        known = ".npy, .npz, .pb, .json, .jsonl, .csv, .tsv, .xlsx, .parquet, .feather, .txt or an image"
        raise InputError(f"cannot read {path}: its name must end in {known}. {_CURES.get(suffix, '')}".strip())
    opened = _open(path, suffix, context, words)
    if key is None:
        return opened
    if isinstance(opened, Stored | Table) or key not in opened:
        held = "no named arrays" if isinstance(opened, Stored | Table) else listing(list(opened))
        raise InputError(f"{path} has no array {key!r}: it holds {held}.")
    return opened[key]()


def _open(path: Path, suffix: str, context: Context, words: bool) -> Stored | Members | Table:
    match suffix:
        case ".npy":
            return arrays.open_npy(path)
        case ".npz":
            return arrays.open_npz(path)
        case ".pb":
            name, tensor = arrays.open_tensor(path)
            return {name: lambda: tensor} if name in context.input_names and len(context.input_names) > 1 else tensor
        case ".parquet" | ".pq" | ".feather" | ".arrow":
            return arrow.open_arrow(path, context, is_parquet=suffix in (".parquet", ".pq"))
        case ".xlsx" | ".xlsm":
            return workbook.open_workbook(path, context, numeric=not words)
        case ".jsonl" | ".ndjson":
            return records.open_json_lines(open_text(path, context), context)
        case ".json":
            return records.open_json(path, context, words)
        case ".txt" | "" if words and not (context.options.columns or context.options.delimiter):
            return delimited.open_lines(open_text(path, context), context)
    return delimited.open_delimited(open_text(path, context), context, numeric=not words)
