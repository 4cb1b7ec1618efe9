"""New names for tensors and nodes."""

from collections.abc import Callable, Iterable
from functools import cached_property


class Names:
    """Hands out names that no scope of a model uses, so that a new one can neither clash nor hide another."""

    def __init__(self, in_use: Callable[[], Iterable[str]]) -> None:
        self._in_use = in_use
        self._counts: dict[str, int] = {}

    @cached_property
    def _taken(self) -> set[str]:
        return set(self._in_use())

    def refresh(self) -> None:
        """Free the names of what has been removed."""
        self._taken = set(self._in_use())
        self._counts.clear()

    def fresh(self, stem: str) -> str:
        """`stem` if it is free, or else `stem` with a number."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
