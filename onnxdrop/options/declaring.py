"""An option is declared once, as a field of its group. Its flag, its keyword and its stored form follow from that."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from onnxdrop.errors import OptionError


class Flag(NamedTuple):
    """How the command line takes an option.

    Attributes:
        kind: the type in which it arrives there, and `parse` what turns that into the option's value.
        spelled: the flag, unless it is the option's name with dashes.
        section: its heading in `--help`, unless that is its group's.
    """

    kind: Any
    metavar: str | None
    help: str
    parse: Callable[[Any], Any] | None = None
    spelled: str | None = None
    section: str | None = None


def option(default: Any, kind: Any, metavar: str | None, help: str, *, free: bool = False, **more: Any) -> Any:
    """A field with a flag. A calibration holds for any value of a sampling option that is `free`, and fixes others."""
    return dataclasses.field(default=default, metadata={"flag": Flag(kind, metavar, help, **more), "free": free})


def names_in(group: Any, *, without: Collection[str] = ()) -> tuple[str, ...]:
    """The options of a group that have a flag."""
    return tuple(
        each.name for each in dataclasses.fields(group) if "flag" in each.metadata and each.name not in without
    )


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def changed_in(group: Any) -> dict[str, Any]:
    """The options of an instance that have a flag, and differ from their defaults."""
    fields = (each for each in dataclasses.fields(group) if "flag" in each.metadata)
    return {each.name: getattr(group, each.name) for each in fields if getattr(group, each.name) != each.default}


def store(group: Any, name: str, value: Any) -> None:
    """Give a frozen group's option its normal form, as the group is checked."""
    object.__setattr__(group, name, value)


def check_integer(group: Any, name: str, lowest: int, highest: int, advice: str = "") -> None:
    value = getattr(group, name)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise OptionError(f"{name} must be an integer from {lowest} to {highest}, but is {value!r}.{advice}")
    store(group, name, int(value))


def check_number(group: Any, name: str, is_valid: Callable[[float], bool], expected: str) -> None:
    """For an option that may be None."""
    value = getattr(group, name)
    if value is None:
        return
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and is_valid(float(value))):
        raise OptionError(f"{name} must be {expected}, but is {value!r}.")
    store(group, name, float(value))


def check_share(share: float, what: str, usual: float) -> float:
    if not isinstance(share, numbers.Real) or not 0 < share < 1:
        raise OptionError(
            f"the {what} must lie strictly between 0 and 1, but is {share!r}. For {usual:.0%}, give {usual}."
        )
    return float(share)
