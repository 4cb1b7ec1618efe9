"""Opening text files in the encodings that editors and spreadsheets write."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from onnxdrop.data import limits
from onnxdrop.data.feed import Context, reading, shorten
from onnxdrop.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SIGNATURES = {b"PK\x03\x04": "a zip archive or a workbook", b"\xd0\xcf\x11\xe0": "an Excel 97 workbook"}
_BLOCK = 1 << 20
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


@dataclass(frozen=True)
class TextFile:
    """A file whose encoding has been checked from end to end. `line_count` may count a last, empty line."""

    path: Path
    encoding: str
    line_count: int
    has_quotes: bool

    def lines(self) -> Iterator[str]:
        """Each line with its ending, without byte-order marks, which joined files have in their middle too."""
        with reading(self.path, "text"), io.TextIOWrapper(_open(self.path), self.encoding, newline="") as file:
            for line in file:
                if line == "\x1a":  # DOS's end of file
                    return
                yield line.lstrip("\ufeff")


def open_text(path: Path, context: Context) -> TextFile:
    context.used.add("encoding")
    with reading(path, "text"):
        with _open(path) as file:
            head = file.read(4096)
        for signature, kind in _SIGNATURES.items():
            if head.startswith(signature):
                raise InputError(f"{path} is {kind}, not text. Save the sheet as CSV.")
        declared = context.options.encoding or _declared(head)
        for encoding in [declared] if declared else ["utf-8", "cp1252"]:
            try:
                text = _scan(path, encoding)
            except UnicodeError:
                if encoding == "utf-8" and not declared and _has_utf8(path):
                    raise InputError(
                        f"{path} mixes UTF-8 with another encoding. Save it as UTF-8, or give --encoding."
                    ) from None
                continue
            if encoding == "cp1252" and not declared:
                context.notice(
                    f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, give --encoding."
                )
            return text
    raise InputError(f"{path} is not valid {declared or 'UTF-8 or Windows-1252'}. Name its encoding with --encoding.")


def load_json(path: Path, context: Context) -> Any:
    """The value of a whole JSON file."""
    with reading(path, "JSON"), _open(path) as file:
        # Seeking finds the size of a compressed file too, without holding it.
        file.seek(limits.JSON_BYTES)
        if file.read(1):
            raise InputError(
                f"{path} is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON, which is read whole. "
                "Use JSON Lines, .npy or Parquet, which stream."
            )
    encoding = context.options.encoding
    with reading(path, "JSON"), _open(path) as file:
        data = file.read()
        try:
            text = data.decode(encoding or _declared(data[:4096]) or "utf-8")
        except UnicodeError:
            text = "".join(open_text(path, context).lines())
    context.used.add("encoding")
    return parse_json(text.lstrip("\ufeff").rstrip("\x1a"), str(path))


def parse_json(text: str, where: str) -> Any:
    if text.count("[") + text.count("{") > limits.JSON_DEPTH and _depth(text) > limits.JSON_DEPTH:
        raise InputError(f"{where} nests deeper than the limit of {limits.JSON_DEPTH} levels. Flatten it.")
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, character {error.colno}" if "\n" in text.strip() else f"character {error.colno}"
        cure = "If it has a value on each line, name it .jsonl." if error.msg == "Extra data" else "Correct it there."
        raise InputError(f"{where} is not valid JSON: {error.msg} ({place}). {cure}") from None
    except ValueError as error:
        raise InputError(f"{where} is not usable JSON: {str(error)[:100]}. Correct it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {shorten(key)} appears twice in one object")
            seen.add(key)
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _depth(text: str) -> int:
    codes = np.frombuffer(_JSON_STRING.sub("", text).encode(errors="replace"), np.uint8) | 0x20  # folds [] into {}
    brackets = codes[(codes == ord("{")) | (codes == ord("}"))]
    return int(np.cumsum(np.where(brackets == ord("{"), np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0))


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _declared(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) < max(even, odd) // 4 + 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _scan(path: Path, encoding: str) -> TextFile:
    decoder = codecs.getincrementaldecoder(encoding)()
    lines = run = 0
    quotes = False
    with _open(path) as file:
        while block := file.read(_BLOCK):
            text = decoder.decode(block)
            if "\0" in text:
                raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. Check it, or give --encoding.")
            lines += text.count("\n") or text.count("\r")
            quotes = quotes or '"' in text
            end = max(text.rfind("\n"), text.rfind("\r"))
            run = run + len(text) if end < 0 else len(text) - end - 1
            if run > limits.LINE_CHARACTERS:
                raise InputError(
                    f"line {lines + 1} of {path} is over the limit of {limits.LINE_CHARACTERS:,} characters. "
                    "Put each row on a line of its own."
                )
    decoder.decode(b"", final=True)
    return TextFile(path, encoding, lines + (run > 0), quotes)


def _has_utf8(path: Path) -> bool:
    """Whether valid UTF-8 sequences are too common to be chance, as they would be in a legacy encoding."""
    valid = invalid = 0
    with _open(path) as file:
        while block := file.read(_BLOCK):
            text = block.decode(errors="ignore")
            valid += len(text) - len(text.encode("ascii", "ignore"))
            invalid += len(block) - len(text.encode())
    return valid >= invalid
