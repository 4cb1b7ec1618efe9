"""Writing a file so that its final name never holds half of it."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from onnxdrop.errors import OutputError

_WAYS_OUT: Final[dict[int | None, str]] = {
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EROFS: "Write to another folder",
}


def destination(path: str | os.PathLike[str], *, follow_link: bool) -> Path:
    """The real name of the file that writing to `path` replaces."""
    path = Path(path)
    return Path(os.path.realpath(path)) if follow_link else Path(os.path.realpath(path.parent), path.name)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, follow_link: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, and rename it to `path` if the block ends without an error.

    A symbolic link is written through, or else replaced by the file. An existing file keeps its permissions.
    """
    target = destination(path, follow_link=follow_link)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OutputError(f"cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not os.path.isdir(target.parent):
        raise OutputError(f"cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        way_out = _WAYS_OUT.get(error.errno, "Check the free space and the permissions there")
        raise OutputError(f"cannot write {path}: {error.strerror or error}. {way_out}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
