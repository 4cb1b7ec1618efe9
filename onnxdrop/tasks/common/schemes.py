"""What a tagger's labels say of a word's place in an entity."""

import functools
import re
from collections import defaultdict
from typing import Final

OUTSIDE: Final = "O"
# A word begins an entity, is inside it (or in its middle), ends it (or is its last), or is a single one (or a unit).
BEGINNINGS, ENDS = frozenset("BSU"), frozenset("ELSU")
_SPELLINGS: Final = [
    re.compile(each, re.IGNORECASE | re.DOTALL)
    for each in (
        r"(?P<place>[BIMELSU])[-_](?P<kind>.+)",
        r"(?P<kind>.+)[-_](?P<place>[BIMELSU])",
        "(?P<place>[BIMELSU])(?P<kind>)",
    )
]


@functools.lru_cache(8)
def tags_of(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each label's place, or none, and its type. The whole list decides, since E-MAIL alone looks like an end."""
    readings = (_read(names, spelling) for spelling in _SPELLINGS)
    tags = max(readings, key=lambda each: (len(each), -len({kind for _, kind in each.values()})))
    return [tags.get(name, ("", name)) for name in names]


def _read(names: tuple[str, ...], spelling: re.Pattern[str]) -> dict[str, tuple[str, str]]:
    """The labels that follow a scheme in this spelling."""
    matches = ((name, spelling.fullmatch(name)) for name in names)
    tags = {name: (found["place"].upper(), found["kind"] or "entity") for name, found in matches if found}
    by_kind = defaultdict[str, set[str]](set)
    for place, kind in tags.values():
        by_kind[kind].add(place)
    # A letter is a place if some type comes with it and with a beginning or an inside too.
    places = {place for each in by_kind.values() if len(each) > 1 and each & {"B", "I"} for place in each}
    if places or all(name == OUTSIDE or (name in tags and tags[name][0] in "BI") for name in names):
        places |= {"B", "I"}
    places |= {single for end, single in ("ES", "LU") if end in places}
    return {name: tag for name, tag in tags.items() if tag[0] in places}
