"""The grammar of `--sites`."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from onnxdrop.errors import OptionError
from onnxdrop.passes.sites.site import FURTHER_KINDS, KINDS

AUTO: Final = "auto"
EXISTING: Final = "existing"
TRAINED: Final = "trained"
USUAL: Final = "usual"
WORDS: Final = (AUTO, TRAINED, USUAL, EXISTING, *KINDS, *FURTHER_KINDS)
MAIN_ONLY: Final = "in=main"
_FIXED_QUERIES: Final = "in=queries"
_EVEN_PATHS: Final = "paths=even"
_LAST: Final = "last"
_TENSOR: Final = "tensor:"

SPEC_HELP: Final = (
    "Where dropout goes, as a comma-separated list of: auto (the default), trained, usual, existing, a kind "
    f"({', '.join(KINDS)}), a tensor's name or glob, and last=N for the last N blocks only. Each takes a rate, as in "
    "ffn=0.1,head=0.2."
)


@dataclass
class Spec:
    """`words` holds those of WORDS, and `patterns` names and globs, each with its own rate or None."""

    words: dict[str, float | None] = field(default_factory=dict)
    patterns: dict[str, float | None] = field(default_factory=dict)
    last: int | None = None
    main_only: bool = False
    fixed_queries: bool = False
    even_paths: bool = False

    def __str__(self) -> str:
        """What `parse` reads back, unless a name holds a comma."""
        names = {_TENSOR * (name in WORDS) + name: rate for name, rate in self.patterns.items()}
        items = [name if rate is None else f"{name}={rate!r}" for name, rate in (self.words | names).items()]
        items += [f"{_LAST}={self.last}"] * (self.last is not None)
        flags = {_EVEN_PATHS: self.even_paths, _FIXED_QUERIES: self.fixed_queries, MAIN_ONLY: self.main_only}
        return ",".join([*items, *(flag for flag, is_set in flags.items() if is_set)])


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
    if len(both := [word for word in (AUTO, TRAINED, USUAL) if word in parsed.words]) > 1:
        raise OptionError(f"sites has both {both[0]!r} and {both[1]!r}. Keep one of the two.")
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
    if item in (MAIN_ONLY, _FIXED_QUERIES, _EVEN_PATHS):
        spec.main_only |= item == MAIN_ONLY
        spec.fixed_queries |= item == _FIXED_QUERIES
        spec.even_paths |= item == _EVEN_PATHS
        return
    if name == _LAST:
        if spec.last is not None or not (value.isascii() and value.isdigit() and len(value) < 10 and int(value)):
            raise OptionError(f"sites takes one last=N, where N is a number of blocks from 1 up, but has {item!r}.")
        spec.last = int(value)
        return
    is_word = name in WORDS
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
