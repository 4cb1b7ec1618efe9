"""How much memory this process can have."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Final

# A container's limit, under each version of control groups.
_LIMIT_FILES: Final = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def most_bytes() -> int:
    """The least of the machine's, the container's and that of `ulimit -v`. Windows reports a lack by itself."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text(encoding="ascii")))
    return min(limit for limit in limits if limit > 0)


def lack_of(needed: float) -> str | None:
    """Words for a message, if so many bytes cannot be had."""
    if needed <= most_bytes():
        return None
    return f"about {needed / 1e9:,.1f} GB of memory, and there are {most_bytes() / 1e9:,.1f} GB"
