"""CSV and its relatives. Python's csv module and NumPy parse the cells; this finds the delimiter, title and header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop.data import limits
from onnxdrop.data.decoding import TextFile, open_text
from onnxdrop.data.feed import CHUNK_BYTES, Context, shorten
from onnxdrop.data.options import DELIMITED
from onnxdrop.data.tables.numbers import is_missing, is_number
from onnxdrop.data.tables.table import CHUNK_CELLS, TEXT_NAMES, Cells, Table, check_width, fold
from onnxdrop.errors import InputError

# On a tie the earlier wins, since a comma may be a decimal mark and a space may be anything.
_DELIMITERS = "\t;|, "
_HEAD_LINES = 200
_TITLE_LINES = 6
# Fewer numbers than this fall into even steps by chance.
_LEAST_SCALE = 8
_USUAL_NAMES = re.compile(rf"{TEXT_NAMES.pattern}|(question|label|class|category|target|name|truth|id|y)s?\d?")

# The line on which a record starts, and its cells.
Record = tuple[int, list[str]]


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True


def open_delimited(path: Path, context: Context, numeric: bool) -> Table:
    """`numeric` says that the table should hold numbers, so that spaces may be what separates them."""
    context.used |= DELIMITED
    # The limit is process-wide, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    file = open_text(path, context)
    head = _head(file)
    hint = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    lone = not numeric and _names_one_column(head[bool(hint) :], context)
    delimiter = context.options.delimiter or (
        hint[1] if hint else _guess_delimiter([] if lone else head, path, numeric, _asked_names(context))
    )
    dialect = _Dialect(delimiter, file.has_quotes and (delimiter != "\t" or _quotes_are_syntax(file)))
    records = [
        record
        for record in itertools.takewhile(lambda record: record[0] <= len(head), _records(file, dialect))
        if _filled(record[1]) and not (hint and record[0] == 1)
    ]
    if not records:
        raise InputError(f"{path} holds no rows.")
    width = _usual(len(cells) for _, cells in records)
    check_width(path, width)
    # Without a header to end it, a title cannot be told from a text whose other cells are empty.
    if numeric or not (lone or context.options.header is False):
        records = _below_title(records, path, context, numeric)
    names: list[str] = []
    if _has_header(records, path, context, numeric):
        names = [" ".join(cell.split()) for cell in records.pop(0)[1]]
        names[0] = names[0].removeprefix("#").strip() or names[0]
        if not records:
            raise InputError(f"{path} holds a header and no rows. If that line is data, give --no-header.")
        if len(names) == len(records[0][1]) + 1 and names[0] == "#":  # as numpy.savetxt writes it
            del names[0]
        elif not lone and _extent(names) + 1 == _usual(_extent(row) for _, row in records) and _counts_up(records):
            names.insert(0, "")  # R leaves the column of row names out of the header
    width = _extent(names) if names else _usual(_extent(cells) for _, cells in records)
    # A last column that is seldom filled is still a column.
    width = max(width, 0 if names else min(len(records[0][1]), max(_extent(cells) for _, cells in records)))
    names = names[:width] or [""] * width
    start = records[0][0]

    def chunks() -> Iterator[Cells]:
        unsplit = not dialect.quoted and delimiter in _DELIMITERS[:-1]
        records = _full_lines(file, delimiter, width) if unsplit else _records(file, dialect)
        rows = itertools.dropwhile(lambda record: record[0] < start, records)
        return _chunks(rows, width, step, path, context, delimiter if unsplit else None)

    line_length = sum(map(len, head)) // len(head) + 1
    step = max(1, min(CHUNK_CELLS // width, CHUNK_BYTES // line_length))
    first = next(_chunks(records, width, len(records), path, Context(context.options)))
    total = max(len(records), file.line_count - start + 1)
    return Table(str(path), names, total, first, chunks, context.options.decimal, delimiter)


def open_lines(path: Path, context: Context) -> Table:
    """A text file as a table of one column, with a row on each line."""
    file = open_text(path, context)
    context.used.add("header")

    def chunks() -> Iterator[Cells]:
        records = ((line, [text.rstrip("\r\n")]) for line, text in enumerate(file.lines(), 1))
        return _chunks(itertools.islice(records, bool(context.options.header), None), 1, 256, path, context)

    first = next(chunks(), None)
    if first is None:
        raise InputError(f"{path} holds no rows.")
    return Table(str(path), [""], file.line_count - bool(context.options.header), first, chunks)


def _head(file: TextFile) -> list[str]:
    lines: list[str] = []
    size = filled = 0
    for line in file.lines():
        lines.append(line)
        size += len(line)
        filled += bool(line.strip(_DELIMITERS + "\r\n"))
        if filled >= _HEAD_LINES or (filled >= 20 and size > 1 << 17) or (filled >= 3 and size > 1 << 22):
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
    reader = csv.reader(lines, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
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
        yield number, line if is_row else line.rstrip("\r\n").split(delimiter)


def _guess_delimiter(head: list[str], path: Path, numeric: bool, asked: set[str]) -> str:
    """The delimiter that gives the most lines the same number of cells."""
    tabbed = bool({".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes})
    if tabbed and not numeric and (not asked or any("\t" in line for line in head)):
        return "\t"
    name, *below = [line.strip() for line in head if line.strip()] or [""]
    if below and "," not in name and not is_number(name) and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in below):
        return ";"  # one named column, with decimal commas
    best, best_share = "\t" if tabbed else ",", 0.0
    for dialect in (_Dialect("\t", quoted=False), *map(_Dialect, _DELIMITERS if numeric else _DELIMITERS[:-1])):
        delimiter = dialect.delimiter
        if not any(delimiter in line for line in head):
            continue
        rows = [cells for _, cells in _split(head, dialect, strict=False) if _filled(cells)]
        # Lines of words above the table are a title under any delimiter.
        if numeric:
            rows = list(itertools.dropwhile(lambda cells: not any(map(is_number, cells)), rows)) or rows
        if not rows or (delimiter == " " and (best_share or not all(map(is_number, rows[-1])))):
            continue
        width = _usual(map(len, rows))
        share = sum(len(cells) == width for cells in rows) / len(rows)
        if width > 1 and share > best_share and (share >= 0.5 or delimiter == ","):
            best, best_share = delimiter, share
    return best


def _names_one_column(head: list[str], context: Context) -> bool:
    """Whether the first line is just the name of a column of texts, whose punctuation then delimits nothing."""
    asked = _asked_names(context)
    first, *below = [line for line in head if line.strip()][: _TITLE_LINES + 1] or [""]
    name = fold(first).strip('"')
    cells = (fold(cell).strip('"') for line in below for cell in re.split(f"[{_DELIMITERS[:-1]}]", line))
    above_names = any(cell in asked or _USUAL_NAMES.fullmatch(cell) for cell in cells)
    # Unlike punctuation, a delimiter is on every line and has no space after it.
    above_cells = any(all(re.search(f"[{mark}][^ ]", line.strip()) for line in below) for mark in _DELIMITERS[:-1])
    return not above_names and (name in asked or bool(TEXT_NAMES.fullmatch(name) and not above_cells))


def _asked_names(context: Context) -> set[str]:
    """The names of columns that the options mention."""
    options = context.options
    selections = [options.columns] if isinstance(options.columns, str) else options.columns
    asked = re.split("[,:=]", ",".join([*selections, options.id_column or "", options.label_column or ""]))
    return {fold(name) for name in asked if not re.fullmatch(r"[\d\s-]*", name)}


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


def _below_title(records: list[Record], path: Path, context: Context, numeric: bool) -> list[Record]:
    """Drop the lines above the table: comments, and lines that start with words and fill few of its columns."""
    full = _usual(_filled(cells) for _, cells in records)

    def is_title(index: int) -> bool:
        cells = [cell.strip() for cell in records[index][1] if cell.strip()]
        below = records[index + 1][1]
        if is_number(cells[0]) or is_missing(cells[0]):
            return False
        if cells[0].startswith("#") and not any(map(is_number, cells[1:])) and abs(len(cells) - full) > 1:
            return True
        if full == 1:
            above_numbers = numeric and is_number(records[-1][1][0])
            return above_numbers and not any(map(is_number, below)) and index + 2 < len(records)
        return len(cells) < full and (len(cells) <= 2 or not any(map(is_number, below)))

    skipped = next((index for index in range(len(records) - 1) if not is_title(index)), len(records) - 1)
    # A sparse line right above the data may be the header, or a first row with holes, and must then stay.
    if skipped and not _is_header(records[skipped:], context):
        last = records[skipped - 1][1]
        sparse = _filled(last) > 1 or not last[0].strip()
        if sparse and (_filled(last) + 1 >= full or any(map(is_number, last))):
            skipped -= 1
    # Whatever stands in words above the names that were asked for is a title too, such as a row of group names.
    usual = {"label", "labels"} if numeric else {"text", "sentence"}
    asked = _asked_names(context) or (usual if full == 1 else set())
    for index, (_, cells) in enumerate(records[skipped : skipped + _TITLE_LINES], skipped):
        if asked & set(map(fold, cells)):
            skipped = index
            break
        if any(map(is_number, cells)):
            break
    if skipped:
        lines = f"line {records[0][0]}" if skipped == 1 else f"lines {records[0][0]} to {records[skipped][0] - 1}"
        title = " ".join(cell for cell in records[0][1] if cell.strip())
        context.notice(f"{path}: skipped {lines} as a title ({shorten(title)}).")
    return records[skipped:]


def _is_header(records: Sequence[Record], context: Context) -> bool | None:
    """Whether the first record names the columns, or None where every column holds text."""
    first = records[0][1]
    if _asked_names(context) & set(map(fold, first)):
        return True
    body = [cells for _, cells in records[1:21]]
    above_numbers = [
        cell
        for column, cell in enumerate(first)
        if 2 * sum(column < len(cells) and is_number(cells[column]) for cells in body) > len(body)
    ] or [cell for cell in first if is_number(cell)]
    if above_numbers:
        return not any(map(is_number, above_numbers)) and not all(map(is_missing, above_numbers))
    repeated = any(cell == cells[0] for cell in first[:1] for cells in body)
    if not repeated and any(_is_usual_name(first, column, body) for column in range(len(first))):
        return True
    return False if repeated else None


def _is_usual_name(first: list[str], column: int, body: list[list[str]]) -> bool:
    """A value can look like a name, as "question" or the "y" of yes do. Then it tends to come again."""
    name = fold(first[column])
    below = {fold(cells[column]) for cells in body if column < len(cells)}
    return bool(_USUAL_NAMES.fullmatch(name)) and name not in below and not (name == "y" and "n" in below)


def _has_header(records: list[Record], path: Path, context: Context, numeric: bool) -> bool:
    if context.options.header is not None:
        return context.options.header
    line, first = records[0]
    if _numbers_the_columns(records):
        context.notice(f"{path}: line {line} counts the columns, so it is the header. If it is data, give --no-header.")
        return True
    found = _is_header(records, context)
    if (found is None and not numeric) or (not found and (_could_be_a_scale(records) or _has_a_corner(records))):
        raise InputError(
            f"line {line} of {path} ({shorten(first[0])}) may be a header or a row. Give --header or --no-header."
        )
    if not found and _may_number_the_columns(records):
        context.notice(f"{path}: line {line} is read as data. If it only numbers the columns, give --header.")
    return bool(found) or (found is None and len(records) == 1)


def _has_a_corner(records: list[Record]) -> bool:
    """Whether numbers follow a first cell that could head the row names below it, as in "name,2019,2020"."""
    first, *body = (cells for _, cells in records[:21])
    named = all(cells[0].strip() and not is_number(cells[0]) for cells in body)
    return bool(body) and named and (not first[0].strip() or _is_usual_name(first, 0, body))


def _may_number_the_columns(records: list[Record]) -> bool:
    """Whether the first record is 0, 1, 2..., but too short or too like the rest to be sure of."""
    first = [cell.strip() for cell in records[0][1]]
    counts = len(records) > 1 and first == [str(number) for number in range(len(first))]
    return counts and (len(first) >= 3 or _are_fractional(records[1:]))


def _are_fractional(records: list[Record]) -> bool:
    return all(any("." in cell or "," in cell for cell in cells) for _, cells in records)


def _numbers_the_columns(records: list[Record]) -> bool:
    """Whether the first record is 0, 1, 2..., as pandas writes for unnamed columns, and unlike the rest."""
    first = [cell.strip() for cell in records[0][1]]
    counted = [cell for cell in first if cell.isdigit()]
    if len(records) < 2 or not counted or counted != [str(number) for number in range(len(counted))]:
        return False
    if first[0] == "" and len(counted) == len(first) - 1:
        return _counts_up(records[1:])
    if len(counted) >= _LEAST_SCALE:
        return str(len(counted)) != records[1][1][0].strip()
    fractional = _are_fractional(records[1:])
    return len(counted) >= 3 and all(cell.isdigit() or not is_number(cell) for cell in first) and fractional


def _could_be_a_scale(records: list[Record]) -> bool:
    """Whether only the first record rises in even steps, as a header of years or wavelengths does."""

    def rises_evenly(cells: list[str]) -> bool:
        numbers = [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\s*\d{1,9}([.,]\d+)?\s*", cell)]
        steps = np.diff(numbers)
        return len(numbers) >= max(_LEAST_SCALE, len(cells) // 2) and steps[0] > 0 and np.allclose(steps, steps[0])

    return len(records) > 1 and rises_evenly(records[0][1]) and not rises_evenly(records[1][1])


def _counts_up(records: list[Record]) -> bool:
    """Whether the first column could name the rows."""
    cells = [cells[0].strip() for _, cells in records]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not is_number(cell) for cell in cells)


def _chunks(
    records: Iterable[tuple[int, list[str] | str]],
    width: int,
    step: int,
    path: Path,
    context: Context,
    joint: str | None = None,
) -> Iterator[Cells]:
    """With a `joint`, rows are kept as lines with that delimiter, and a record may be such a line already."""
    rows: list[Any] = []
    lines: list[int] = []

    def chunk() -> Cells:
        return Cells(rows, done, lines, joint) if joint else Cells(np.array(rows, object), done, lines)

    done = blank = reported = first_blank = 0
    for line, cells in records:
        if isinstance(cells, list) and (len(cells) != width or not cells[0].strip()):
            if not _filled(cells):
                blank, first_blank = blank + 1, first_blank or line
                continue
            if len(cells) < width or _extent(cells) > width:
                cure = "Put the cell in double quotes" if width == 1 else "Correct the line"
                raise InputError(
                    f"{path}, row {done + len(rows) + 1} (line {line}) has {len(cells)} cells, but the table has "
                    f"{width} columns. {cure}, or give --delimiter if the file was split wrongly."
                )
            cells = cells[:width]
        # Blank lines at the end shift nothing, so they count only once a row follows.
        if blank > reported:
            reported = blank
            context.notice(
                f"{path}: skipped {blank} blank {'line' if blank == 1 else 'lines'} between rows, "
                f"from line {first_blank} on. Row numbers do not count them.",
                f"blank lines of {path}",
            )
        rows.append(joint.join(cells) if joint and isinstance(cells, list) else cells)
        lines.append(line)
        if len(rows) == step:
            yield chunk()
            done, rows, lines = done + step, [], []
    if rows:
        yield chunk()


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that holds something."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _usual(sizes: Iterable[int]) -> int:
    """The most common size, and of equally common ones the largest."""
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size), default=0)
