"""CSV and its relatives. Python's csv module and NumPy parse the cells; this finds the delimiter and reads the rows."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from onnxdrop import limits
from onnxdrop.data.decoding import TextFile
from onnxdrop.data.features import tells_spaces_apart
from onnxdrop.data.feed import CHUNK_BYTES, Context
from onnxdrop.data.tables.header import (
    FIRST_LINE,
    TITLE_LINES,
    USUAL_NAMES,
    Record,
    asked_names,
    filled,
    heads_sentences,
    usual_size,
)
from onnxdrop.data.tables.layout import chunks_of, find_layout
from onnxdrop.data.tables.numbers import is_missing, is_number
from onnxdrop.data.tables.table import CHUNK_CELLS, TEXT_NAMES, Cells, Table, fold
from onnxdrop.errors import InputError
from onnxdrop.options.reading import DELIMITED

# On a tie the earlier wins, since a comma may be a decimal mark and a space may be anything.
_DELIMITERS = "\t;|, "
_HEAD_LINES = 200
# R's write.table: a line of quoted names, then a quoted row name and a space before the first cell.
_BY_R = re.compile(r'"[^"]*"( "[^"]*")*\n"[^"]*" (["\d-]|NA|TRUE|FALSE)')


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    keeps_spaces: bool = False


def open_delimited(file: TextFile, context: Context, numeric: bool) -> Table:
    """`numeric` says that the table should hold numbers, so that spaces may be what separates them."""
    context.used |= DELIMITED
    # The limit is process-wide, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    path, head = file.path, _head(file)
    hint = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    spaced = _is_spaced(head)
    given = context.options.delimiter or (hint and hint[1]) or " " * spaced
    lone = not (numeric or spaced) and _names_one_column(head[bool(hint) :], context)
    delimiter = given or _guess_delimiter([] if lone else head, path, numeric, context)
    quoted = file.last_quote > 0 and (delimiter != "\t" or _quotes_are_syntax(file))
    dialect = _Dialect(delimiter, quoted, delimiter != " " and any(map(tells_spaces_apart, context.stated)))
    records = [
        record
        for record in itertools.takewhile(lambda record: record[0] <= len(head), _records(file, dialect))
        if filled(record[1]) and not (hint and record[0] == 1)
    ]
    # Without a header to end it, a title cannot be told from a text whose other cells are empty.
    may_have_title = not spaced and (numeric or not (lone or context.options.header is False))
    names, start, records = find_layout(records, path, context, numeric, may_have_title=may_have_title, lone=lone)
    width = len(names)
    # Many writers quote only the header.
    has_quoted_rows = quoted and file.last_quote >= start
    unsplit = not (has_quoted_rows or dialect.keeps_spaces) and delimiter in _DELIMITERS[:-1]

    def chunks() -> Iterator[Cells]:
        records = _full_lines(file, delimiter, width) if unsplit else _records(file, dialect)
        rows = itertools.dropwhile(lambda record: record[0] < start, records)
        return chunks_of(rows, width, step, path, context, delimiter if unsplit else None)

    line_length = sum(map(len, head)) // len(head) + 1
    step = max(1, min(CHUNK_CELLS // width, CHUNK_BYTES // line_length))
    first = next(chunks_of(records, width, len(records), path, Context(context.options)))
    total = max(len(records), file.line_count - start + 1)
    # Between commas, only a quoted cell can have a decimal comma.
    decimal = context.options.decimal or ("." if delimiter == "," and not has_quoted_rows else None)
    return Table(str(path), names, total, first, chunks, decimal, delimiter, guessed_page=file.guessed_page)


def open_lines(file: TextFile, context: Context) -> Table:
    """A text file with a text on each line, unless tabs or a header show it to be a table."""
    path, head = file.path, [line.strip("\r\n") for line in _head(file) if line.strip()]
    names = [fold(cell).strip('"') for line in head[:1] for cell in re.split("[\t,;]", line)]
    tabs = [line.count("\t") for line in head]
    headed = len(names) > 1 and any(map(TEXT_NAMES.fullmatch, names)) and not re.search(" ", head[0])
    indexed = re.match(r'("")?[,;].*\n"?\d+"?[,;]', "\n".join(head[:2])) or _is_spaced(head)
    if headed or indexed or (len(tabs) > 1 and tabs.count(tabs[0]) * 10 >= len(tabs) * 9 and "\t" in head[0].strip()):
        return open_delimited(file, context, numeric=False)
    if context.options.header is None and len(names) == 1 and USUAL_NAMES.fullmatch(names[0]):
        context.notices.add(
            FIRST_LINE, f"{path}: its first line, {head[0]!r}, is read as a row. If it is a header, give --header."
        )
    context.used.add("header")

    def chunks() -> Iterator[Cells]:
        records = ((line, [text.rstrip("\r\n")] * bool(text.strip())) for line, text in enumerate(file.lines(), 1))
        return chunks_of(itertools.islice(records, bool(context.options.header), None), 1, 256, path, context)

    first = next(chunks(), None)
    if first is None:
        raise InputError(f"{path} holds no rows.")
    return Table(str(path), [""], file.line_count - bool(context.options.header), first, chunks)


def _is_spaced(head: list[str]) -> bool:
    return bool(_BY_R.match("\n".join(line.strip() for line in head[:2])))


def _head(file: TextFile) -> list[str]:
    lines: list[str] = []
    size = full = 0
    for line in file.lines():
        lines.append(line)
        size += len(line)
        full += bool(line.strip(_DELIMITERS + "\r\n"))
        if full >= _HEAD_LINES or (full >= 20 and size > 1 << 17) or (full >= 3 and size > 1 << 22):
            break
    return lines


def _split(lines: Iterable[str], dialect: _Dialect, strict: bool) -> Iterator[Record]:
    if dialect.delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    elif dialect.quoted:
        # Spaces after a closing quote are harmless, but strict parsing would stop at them.
        padded = re.compile(f'(?<=[^"{re.escape(dialect.delimiter)} ]") +(?={re.escape(dialect.delimiter)}|\r?$)')
        lines = (padded.sub("", line) if '" ' in line else line for line in lines)
    quoting: Final = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=not dialect.keeps_spaces, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from None


def _records(file: TextFile, dialect: _Dialect) -> Iterator[Record]:
    try:
        yield from _split(file.lines(), dialect, strict=True)
    except csv.Error as error:
        line, cause = error.args
        raise InputError(
            f"{file.path}, line {line}: a quoted cell does not end properly ({cause}). "
            "Close the quote, and double any quote inside the cell."
        ) from None


def _full_lines(file: TextFile, delimiter: str, width: int) -> Iterator[tuple[int, list[str] | str]]:
    """Each line of a file without quoting: as it is where it plainly is a row, and else split."""
    for number, line in enumerate(file.lines(), 1):
        is_row = line.count(delimiter) == width - 1 and line[:1].strip() not in ("", delimiter)
        yield number, line if is_row else line.rstrip("\r\n").split(delimiter) * bool(line.strip(" \r\n"))


def _guess_delimiter(head: list[str], path: Path, numeric: bool, context: Context) -> str:
    """The delimiter that gives the most lines the same number of cells."""
    tabbed = bool({".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes})
    if tabbed and not numeric and (not asked_names(context) or any("\t" in line for line in head)):
        return "\t"
    name, *below = [line.strip() for line in head if line.strip()] or [""]
    if below and "," not in name and not is_number(name) and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in below):
        return ";"  # one named column, with decimal commas
    best, best_share = "\t" if tabbed else ",", 0.0
    marks = (context.hint("delimiter") or "") + (_DELIMITERS if numeric else _DELIMITERS[:-1])
    for dialect in (_Dialect("\t", quoted=False), *map(_Dialect, marks)):
        delimiter = dialect.delimiter
        if not any(delimiter in line for line in head):
            continue
        rows = [cells for _, cells in _split(head, dialect, strict=False) if filled(cells)]
        # Lines of words above the table are a title under any delimiter.
        if numeric:
            rows = list(itertools.dropwhile(lambda cells: not any(map(is_number, cells)), rows)) or rows
        if not rows or (delimiter == " " and (best_share or not _has_numbers(rows))):
            continue
        width = usual_size(map(len, rows))
        share = sum(len(cells) == width for cells in rows) / len(rows)
        if width > 1 and share > best_share and (share >= 0.5 or delimiter == ","):
            best, best_share = delimiter, share
    return best


def _has_numbers(rows: list[list[str]]) -> bool:
    """Whether spaces part the cells of a table, and not the words of a text: some column holds numbers throughout."""
    width = usual_size(map(len, rows))
    full = [cells for cells in rows if len(cells) == width][-20:]
    known = ([cell for cell in column if not is_missing(cell)] for column in zip(*full[len(full) > 1 :], strict=True))
    return any(cells and all(map(is_number, cells)) for cells in known)


def _names_one_column(head: list[str], context: Context) -> bool:
    """Whether the first line is just the name of a column of texts, whose punctuation then delimits nothing."""
    asked = asked_names(context)
    first, *below = [line for line in head if line.strip()][: TITLE_LINES + 1] or [""]
    name = fold(first).strip('"')
    cells = (fold(cell).strip('"') for line in below for cell in re.split(f"[{_DELIMITERS[:-1]}]", line))
    above_names = any(cell in asked or USUAL_NAMES.fullmatch(cell) for cell in cells)
    # Unlike punctuation, a delimiter is on every line and has no space after it.
    above_cells = any(all(re.search(f"[{mark}][^ ]", line.strip()) for line in below) for mark in _DELIMITERS[:-1])
    is_usual = bool(TEXT_NAMES.fullmatch(name)) or heads_sentences(first.strip().strip('"'), below)
    return not above_names and (name in asked or (is_usual and not above_cells))


def _quotes_are_syntax(file: TextFile) -> bool:
    """Spreadsheets quote cells of a TSV file. Most other writers do not, and then a quote is just a character."""
    previous: Record = (0, [])
    try:
        for record in itertools.chain(_split(file.lines(), _Dialect("\t"), True), [(file.line_count + 1, [])]):
            spanned = record[0] - previous[0]
            swallowed = sum(cell.count("\t") for cell in previous[1]) if spanned > 1 else 0
            if swallowed and swallowed >= (spanned - 1) * (len(previous[1]) - 1):
                return False
            previous = record
    except csv.Error:
        return False
    return True
