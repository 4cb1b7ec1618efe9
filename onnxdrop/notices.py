"""What onnxdrop chose or assumed for its caller. A result that is likely to be wrong gets an error instead."""

from collections.abc import Iterable
from typing import Self


class Notice(str):
    """A text for people, with a `code` for programs. The wording may change, and the code does not."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


class Notices(list[Notice]):
    """Collects notices, each of them once, in the order that they came."""

    def __init__(self, *groups: Iterable[Notice]) -> None:
        super().__init__(dict.fromkeys(notice for group in groups for notice in group))
        self._places: dict[tuple[str, str], int] = {}

    def add(self, code: str, text: str, about: str | None = None) -> None:
        """A later notice with this code that is `about` the same thing replaces this one."""
        if about is not None:
            at = self._places.setdefault((code, about), len(self))
            self[at : at + 1] = [Notice(code, text)]
        elif text not in self:
            self.append(Notice(code, text))

    def add_all(self, code: str, texts: Iterable[str]) -> None:
        for text in texts:
            self.add(code, text)

    def merge(self, others: Iterable[Notice]) -> None:
        for notice in others:
            self.add(notice.code, str(notice))

    def has(self, code: str) -> bool:
        return any(notice.code == code for notice in self)
