"""What commands print: results on stdout, everything else on stderr."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that a name in a user's file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    print(printable(text))


def notice(text: str, label: str = "notice") -> None:
    print(f"{label}: {printable(text)}", file=sys.stderr)


class NoticePrinter:
    """Prints each notice once, however often it is asked to."""

    def __init__(self) -> None:
        self._printed: set[str] = set()

    def tell(self, notices: Iterable[str]) -> None:
        for text in notices:
            if text not in self._printed:
                self._printed.add(text)
                notice(text)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is cut or wrapped, so the output can be searched."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
