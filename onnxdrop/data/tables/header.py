"""Which of a delimited file's first records are a title, which is the header, and where the data starts."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from onnxdrop.cells import shorten
from onnxdrop.data.feed import Context
from onnxdrop.data.tables.numbers import is_missing, is_number
from onnxdrop.data.tables.table import TEXT_NAMES, fold, mentioned_columns
from onnxdrop.errors import InputError

TITLE_LINES = 6
# Fewer numbers than this fall into even steps by chance.
_LEAST_SCALE = 8
# The codes of the notices that a first line was taken as data, or as a header, though it could be the other.
FIRST_LINE, COUNTING_HEADER = "first-line", "counting-header"
USUAL_NAMES = re.compile(
    rf"{TEXT_NAMES.pattern}|query|premise|(question|label|class|category|target|name|truth|id|y)s?\d?"
)
_NAMES_OF_SENTENCES = re.compile(
    rf"((customer|product|user|full|search|input)?({TEXT_NAMES.pattern}|quer(y|ies)|summar(y|ies)|"
    r"(abstract|answer|article|body|caption|context|description|doc|document|feedback|headline|hypothesis|note|"
    r"paragraph|passage|post|premise|prompt|question|response|subject|title|transcript|utterance)s?)){1,2}"
)

# The line on which a record starts, and its cells.
Record = tuple[int, list[str]]


def asked_names(context: Context) -> set[str]:
    """The names of columns that the options mention, or that the model has an input for."""
    asked = re.split("[,:=]", mentioned_columns(context.options))
    if context.stated:
        asked += [name for name, width in zip(context.input_names, context.widths, strict=True) if width == 1]
    asked += (context.hint("id_column") or "").split(",")
    asked += itertools.chain(*(context.options.remembered.features.values() if context.options.remembered else ()))
    return {fold(name) for name in asked if not re.fullmatch(r"[\d\s-]*", name)}


def below_title(records: list[Record], path: Path, context: Context, numeric: bool) -> list[Record]:
    """Drop the lines above the table: comments, and lines that start with words and fill few of its columns."""
    full = usual_size(filled(cells) for _, cells in records)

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
        sparse = filled(last) > 1 or not last[0].strip()
        if sparse and (filled(last) + 1 >= full or any(map(is_number, last))):
            skipped -= 1
    # Whatever stands in words above the names that were asked for is a title too, such as a row of group names.
    usual = {"label", "labels"} if numeric else {"text", "sentence"}
    asked = asked_names(context) or (usual if full == 1 else set())
    for index, (_, cells) in enumerate(records[skipped : skipped + TITLE_LINES], skipped):
        if asked & set(map(fold, cells)):
            skipped = index
            break
        if any(map(is_number, cells)):
            break
    if skipped:
        lines = f"line {records[0][0]}" if skipped == 1 else f"lines {records[0][0]} to {records[skipped][0] - 1}"
        title = " ".join(cell for cell in records[0][1] if cell.strip())
        context.notices.add("title", f"{path}: skipped {lines} as a title ({shorten(title)}).")
    return records[skipped:]


def _is_header(records: Sequence[Record], context: Context) -> bool | None:
    """Whether the first record names the columns, or None where every column holds text."""
    first = records[0][1]
    if asked_names(context) & set(map(fold, first)):
        return True
    body = [cells for _, cells in records[1:21]]
    above_numbers = [
        cell
        for column, cell in enumerate(first)
        if 2 * sum(column < len(cells) and is_number(cells[column]) for cells in body) > len(body)
    ] or [cell for cell in first if is_number(cell)]
    # pandas and R give their index no name.
    if above_numbers == [""] == first[:1] and len(first) > 1 and counts_up(records[1:]):
        return True
    if above_numbers:
        return not any(map(is_number, above_numbers)) and not all(map(is_missing, above_numbers))
    if (found := _heads_categories(first, body, context)) is not None:
        return found
    repeated = any(cell == cells[0] for cell in first[:1] for cells in body)
    if not repeated and any(_is_usual_name(first, column, body) for column in range(len(first))):
        return True
    return False if repeated else None


def _heads_categories(first: list[str], body: list[list[str]], context: Context) -> bool | None:
    """Whether no cell is a category of its own column, or None where the records hold none that the model knows.

    The file's columns may be in any order, so each gets the features that best fit the cells below its first.
    """
    known = [
        {each.strip() for each in feature.categories if isinstance(each, str)} - {""} for feature in context.stated
    ]
    every = set().union(*known)
    if not any(cell.strip() in every for cells in (first, *body) for cell in cells):
        return None
    for column, cell in enumerate(first):
        if cell.strip() in every:
            below = {cells[column].strip() for cells in body if column < len(cells)}
            best = max(len(below & each) for each in known)
            if any(cell.strip() in each and len(below & each) == best for each in known):
                return False
    return True


def _is_usual_name(first: list[str], column: int, body: list[list[str]]) -> bool:
    """A value can look like a name, as "question" or the "y" of yes do. Then it tends to come again."""
    name, cells = fold(first[column]), [cells[column] for cells in body if column < len(cells)]
    if heads_sentences(first[column], cells):
        return True
    below = set(map(fold, cells))
    return bool(USUAL_NAMES.fullmatch(name)) and name not in below and not (name == "y" and "n" in below)


def heads_sentences(name: str, below: Sequence[str]) -> bool:
    """Whether a cell such as "Product description" or "msg_raw" stands above texts of several words."""
    is_name = _NAMES_OF_SENTENCES.fullmatch(fold(name)) or re.fullmatch(r"[^\W_]+(_[^\W_]+)+", name.strip())
    return bool(is_name) and 2 * sum(len(cell.split()) > 2 for cell in below) > len(below)


def has_header(records: list[Record], path: Path, context: Context, numeric: bool) -> bool:
    if context.options.header is not None:
        return context.options.header
    line, first = records[0]
    known = set(itertools.chain(*context.features.values()))
    if (counts := _numbers_the_columns(records)) or (known and all(map(is_number, known)) and known <= set(first)):
        does = "counts the columns" if counts else "has the names that the columns had before"
        context.notices.add(
            COUNTING_HEADER, f"{path}: line {line} {does}, so it is the header. If it is data, give --no-header."
        )
        return True
    found = _is_header(records, context)
    if (found is None and not numeric) or (not found and (_could_be_a_scale(records) or _has_a_corner(records))):
        if (before := context.hint("header")) is not None:
            return bool(before)
        raise InputError(
            f"line {line} of {path} ({shorten(first[0])}) may be a header or a row. Give --header or --no-header."
        )
    if not found and not numeric and first == ["0"] and not any(is_number(cells[0]) for _, cells in records[1:]):
        return True
    if len(records) > 1 and not found and (found is None or _may_name_the_columns(records)):
        context.notices.add(FIRST_LINE, f"{path}: line {line} is read as data. If it names the columns, give --header.")
    return bool(found) or (found is None and len(records) == 1)


def _has_a_corner(records: list[Record]) -> bool:
    """Whether numbers follow a first cell that could head the row names below it, as in "name,2019,2020"."""
    first, *body = (cells for _, cells in records[:21])
    named = all(cells[0].strip() and not is_number(cells[0]) for cells in body)
    return bool(body) and named and (not first[0].strip() or _is_usual_name(first, 0, body))


def _may_name_the_columns(records: list[Record]) -> bool:
    """Whether the first record has whole numbers that rise, as years do, and is not plainly like the rest."""
    first = [int(cell) for cell in records[0][1] if re.fullmatch(r"\s*[0-9]{1,9}\s*", cell)]
    if not first or len(first) < sum(map(is_number, records[0][1])) or sorted(set(first)) != first:
        return False
    even = first == list(range(len(first))) or (len(set(np.diff(first))) == 1 and first[0] > 99)
    return even or _are_fractional(records[1:])


def _are_fractional(records: list[Record]) -> bool:
    return all(any("." in cell or "," in cell for cell in cells) for _, cells in records)


def _numbers_the_columns(records: list[Record]) -> bool:
    """Whether the first record is 0, 1, 2..., as pandas writes for unnamed columns, and unlike the rest."""
    first = [cell.strip() for cell in records[0][1]]
    counted = [cell for cell in first if cell.isdigit()]
    if len(records) < 2 or not counted or counted != [str(number) for number in range(len(counted))]:
        return False
    if first[0] == "" and len(counted) == len(first) - 1:
        return counts_up(records[1:])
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


def counts_up(records: Sequence[Record]) -> bool:
    """Whether the first column could name the rows."""
    cells = [cells[0].strip() for _, cells in records]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not is_number(cell) for cell in cells)


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def usual_size(sizes: Iterable[int]) -> int:
    """The most common size, and of equally common ones the largest."""
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size), default=0)
