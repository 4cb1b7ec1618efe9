"""Opening text files, however they are packed and encoded."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Final

from onnxdrop import limits
from onnxdrop.cells import shorten
from onnxdrop.data.feed import Context, reading
from onnxdrop.errors import InputError

_PACKED: Final[dict[str, Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK: Final = 1 << 20
_SAMPLE: Final = 1 << 17
_UNICODE: Final = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES: Final = (*(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))), "gb18030", "big5hkscs")
# A word or two with an accent fit many code pages, and the most common one is then the best bet.
_USUAL_PAGE, _LEAST_CONFIDENCE = "cp1252", 0.015


@dataclass(frozen=True)
class TextFile:
    """Text that has been decoded from end to end.

    Attributes:
        line_count: it may count a last, empty line.
        last_quote: the last line that holds a double quote, or 0.
        guessed_page: the code page in which it is read, unless that is Unicode or was given.
    """

    path: Path
    open: Callable[[], contextlib.AbstractContextManager[IO[str]]]
    line_count: int
    last_quote: int
    guessed_page: str | None = None

    def lines(self) -> Iterator[str]:
        """Each line with its ending, without byte-order marks, which joined files have in their middle too."""
        with reading(self.path, "text"), self.open() as file:
            # The first is DOS's end of file.
            yield from (line.lstrip("\ufeff") for line in file if line != "\x1a")


def inner_suffix(path: Path) -> str:
    """The suffix of what the file holds, once it is unpacked."""
    if path.suffix.lower() == ".zip":
        with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
            return Path(_only_member(archive)).suffix.lower()
    return (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()


def open_text(path: Path, context: Context, longest: int | None = None) -> TextFile:
    context.used.add("encoding")
    longest, lines, run, last_quote = longest or limits.LINE_CHARACTERS, 0, 0, 0
    with reading(path, "text"):
        encoding = context.options.encoding or _encoding(path, context)

    @contextlib.contextmanager
    def opened() -> Iterator[IO[str]]:
        try:
            with _unpacked(path) as file:
                yield io.TextIOWrapper(file, encoding, newline="")
        except UnicodeError:
            raise InputError(f"{path} is not {encoding} throughout. Save it as UTF-8, or give --encoding.") from None

    with reading(path, "text"), opened() as file:
        while text := file.read(_BLOCK):
            if "\0" in text:
                raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. Check it, or give --encoding.")
            if (quote := text.rfind('"')) >= 0:
                breaks = text.count("\n", 0, quote) + text.count("\r", 0, quote) - text.count("\r\n", 0, quote)
                last_quote = lines + breaks + 1
            lines += text.count("\n") or text.count("\r")
            end = max(text.rfind("\n"), text.rfind("\r"))
            if (run := run + len(text) if end < 0 else len(text) - end - 1) > longest:
                raise InputError(
                    f"line {lines + 1} of {path} is over the limit of {longest:,} characters. "
                    "Put each row on a line of its own."
                )
    is_guess = not context.options.encoding and encoding not in _UNICODE
    return TextFile(path, opened, lines + (run > 0), last_quote, encoding if is_guess else None)


def other_readings(text: str, page: str) -> dict[str, str]:
    """What the bytes of a text that was read in this code page are in the others, with the page of each."""
    stored = text.encode(page, "replace")
    return {stored.decode(each, "replace"): each for each in ("mac_roman", "cp850", *_CODE_PAGES)}


def load_json(file: TextFile) -> Any:
    with reading(file.path, "JSON"), file.open() as text:
        whole = text.read(limits.JSON_BYTES + 1)
    if len(whole) > limits.JSON_BYTES:
        raise InputError(
            f"{file.path} is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON, which is read whole. "
            "Use JSON Lines, .npy or Parquet, which stream."
        )
    return parse_json(whole.lstrip("\ufeff").rstrip("\x1a"), str(file.path))


def parse_json(text: str, where: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, character {error.colno}" if "\n" in text.strip() else f"character {error.colno}"
        raise InputError(f"{where} is not valid JSON: {error.msg} ({place}). Correct it there.") from None
    except RecursionError:
        raise InputError(f"{where} nests deeper than the limit of 64 axes. Flatten it.") from None
    except ValueError as error:
        raise InputError(f"{where} is not usable JSON: {str(error)[:100]}. Correct it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, after in itertools.pairwise(keys) if key == after)
        raise ValueError(f"the key {shorten(twice)} appears twice in one object")
    return found


_DECODER: Final = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _encoding(path: Path, context: Context) -> str:
    if not (sample := _telling_bytes(path)):
        return "utf-8"
    import chardet

    found = chardet.detect(sample, include_encodings=(*_UNICODE, *_CODE_PAGES), compat_names=False)
    if (encoding := found["encoding"] or "utf-8") in _UNICODE:
        return encoding
    encoding = context.hint("encoding") or (encoding if found["confidence"] >= _LEAST_CONFIDENCE else _USUAL_PAGE)
    name = encoding.replace("cp125", "Windows-125")
    context.notices.add("encoding", f"{path} is not UTF-8, so it is read as {name}. If that is wrong, give --encoding.")
    return encoding


def _telling_bytes(path: Path) -> bytes:
    """The first cells that are not ASCII, which a table's numbers would drown. Wide characters cannot be split."""
    with _unpacked(path) as file:
        block = file.read(_SAMPLE)
        if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a zip archive or a workbook, not text. Save the sheet as CSV, or as .xlsx.")
        if b"\0" in block or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return block
        while block and block.isascii():
            block = file.read(_SAMPLE)
        cells = re.split(rb"[\x00-\x1f,;]", block + file.readline(_SAMPLE))
    return b" ".join(dict.fromkeys(cell for cell in cells if not cell.isascii()))


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(archive)) as member:
            yield member
    else:
        with _PACKED.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise InputError(f"{archive.filename} holds {len(names)} files, where one table is expected. Unpack it.")
    return names[0]
