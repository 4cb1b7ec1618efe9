"""The grammar of `--sites`."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from onnxdrop.errors import OptionError
from onnxdrop.passes.sites.site import KINDS

AUTO: Final = "auto"
EXISTING: Final = "existing"
MAIN_ONLY: Final = "in=main"
_LAST: Final = "last"
_TENSOR: Final = "tensor:"

SPEC_HELP: Final = (
    f"Where dropout goes, as a comma-separated list of: auto (the default), existing, a kind ({', '.join(KINDS)}), "
    "a tensor's name or glob, and last=N for the last N blocks only. Each takes a rate, as in ffn=0.1,head=0.2."
)


@dataclass
class Spec:
    """`words` holds auto, existing and kinds, and `patterns` names and globs, each with its own rate or None."""

    words: dict[str, float | None] = field(default_factory=dict)
    patterns: dict[str, float | None] = field(default_factory=dict)
    last: int | None = None
    main_only: bool = False


def parse(spec: str | Sequence[str] | None) -> Spec:
    """A sequence is taken item by item, so its names may hold commas."""
    items = [AUTO] if spec is None else spec.split(",") if isinstance(spec, str) else spec
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise OptionError(f"sites must be a string such as 'ffn=0.1,head', or a list of strings, but is {spec!r}.")
    if not items or not all(item.strip() for item in items):
        raise OptionError(f"sites has an empty item in {spec!r}. {SPEC_HELP}")
    parsed = Spec()
    for item in items:
        _add(parsed, item.strip())
    if not parsed.words and not parsed.patterns:
        parsed.words[AUTO] = None
    if parsed.last is not None and not parsed.words.keys() - {EXISTING}:
        raise OptionError(f"last={parsed.last} limits kinds of site, but {spec!r} has none. Add one, such as ffn.")
    return parsed


def checked_rate(rate: object, what: str) -> float:
    # The operators take a float32, in which a rate just under 1 is 1.
    if (
        isinstance(rate, bool)
        or not isinstance(rate, numbers.Real)
        or not 0 <= float(rate) < 1
        or np.float32(rate) == 1
    ):
        raise OptionError(f"{what} must be a number that is at least 0 and below 1, but is {rate!r}.")
    return float(rate)


def _add(spec: Spec, item: str) -> None:
    name, equals, value = (part.strip() for part in item.rpartition("="))
    if not equals:
        name, value = item, ""
    if item == MAIN_ONLY:
        spec.main_only = True
        return
    if name == _LAST:
        if spec.last is not None or not (value.isascii() and value.isdigit() and len(value) < 10 and int(value)):
            raise OptionError(f"sites takes one last=N, where N is a number of blocks from 1 up, but has {item!r}.")
        spec.last = int(value)
        return
    is_word = name in (AUTO, EXISTING, *KINDS)
    rate = None
    if equals:
        try:
            number: float | str = float(value)
        except ValueError:
            number = value
        if isinstance(number, str) and not is_word:
            name = item
        else:
            rate = checked_rate(number, f"the rate of {name!r} in sites")
    target, name = (spec.words, name) if is_word else (spec.patterns, name.removeprefix(_TENSOR))
    if not name:
        raise OptionError(f"sites has an item without a name: {item!r}. {SPEC_HELP}")
    if name in target:
        raise OptionError(f"sites names {name!r} twice. Keep one of the two.")
    target[name] = rate
