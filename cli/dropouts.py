"""The table of dropouts that `inspect` and `strip` print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .console import say_table

if TYPE_CHECKING:
    from onnxdrop.passes.found import DropoutInfo


def say_dropouts(dropouts: Sequence["DropoutInfo"]) -> None:
    say_table(
        ("dropout", "place", "form", "kind", "ratio", "state", "reason"),
        (
            (each.name, each.place or "main", each.form, each.kind, rate_text(each.ratio), each.state, each.reason)
            for each in dropouts
        ),
    )


def rate_text(rate: float | None) -> str:
    return "varies" if rate is None else f"{rate:g}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
