"""Writing a file so that its final name never holds half of it, and so that no input is lost."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from onnxdrop.errors import OutputError

_WAYS_OUT: Final[dict[int | None, str]] = {
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EROFS: "Write to another folder",
}
# It ends the names of this process's temporary files, so that those of a killed run can be told from live ones.
PROCESS_MARK: Final = secrets.token_hex(4)

_Identity = tuple[int, int]


@dataclass
class _Files:
    """What one command reads and writes. A file is known by its device and number, which all its links share."""

    read: dict[_Identity, str | os.PathLike[str]] = field(default_factory=dict)
    written: dict[_Identity, str | os.PathLike[str]] = field(default_factory=dict)
    in_place: set[_Identity] = field(default_factory=set)

    def check(self, file: _Identity) -> None:
        if file in self.read and file in self.written and file not in self.in_place:
            raise OutputError(
                f"cannot write {self.written[file]}: this command reads that file, so it would overwrite an input. "
                "Choose another name."
            )


_FILES: ContextVar[_Files] = ContextVar("files")


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """Within the block, no file can be both read and written, whichever is announced first. Blocks may nest."""
    token = _FILES.set(_FILES.get(_Files()))
    try:
        yield
    finally:
        _FILES.reset(token)


def note_read(*paths: str | os.PathLike[str]) -> None:
    """Whatever opens a user's file announces it here."""
    if files := _FILES.get(None):
        for path in paths:
            if file := _identity(path):
                files.read.setdefault(file, path)
                files.check(file)


def files_read() -> list[Path]:
    return list(map(Path, _FILES.get().read.values()))


def check_output(path: str | os.PathLike[str] | None, *, in_place: Path | None = None) -> None:
    """Refuse, before the work, a file that cannot be written or that is read. It may be the model `in_place`."""
    if path is not None:
        if in_place and (file := _identity(in_place)) and file == _identity(path):
            _FILES.get(_Files()).in_place.add(file)
        # Saving replaces a link to the model, whose target may lie in a read-only cache.
        is_model = in_place is not None and os.path.realpath(path) == os.path.realpath(in_place)
        with _temporary(path, destination(path, follow_link=not is_model)):
            pass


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
    with _temporary(path, target) as temporary:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if os.path.exists(target):
            # The permissions are for the file's group, so they go only where that can.
            with contextlib.suppress(OSError, AttributeError):
                os.chown(temporary, -1, target.stat().st_gid)
            is_same_group = temporary.stat().st_gid == target.stat().st_gid
            temporary.chmod(stat.S_IMODE(target.stat().st_mode) & ~(0 if is_same_group else stat.S_IRWXG))
        temporary.replace(target)


def open_like(path: Path, result: Path, flags: int) -> int:
    """Open a file that will hold what `result` is to hold, so that no one can read it who cannot read that."""
    is_replaced = os.path.exists(result)
    descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600 if is_replaced else 0o666)
    if is_replaced:
        with contextlib.suppress(OSError):
            path.chmod(0o600)
    return descriptor


def remove_temporaries(folder: Path, mark: str) -> None:
    """Those that the process with this PROCESS_MARK left when it was killed."""
    for path in folder.glob(".*.tmp"):
        if path.name.endswith(f".{mark}.tmp"):
            path.unlink()


def cannot_write(path: str | os.PathLike[str], error: OSError) -> OutputError:
    way_out = _WAYS_OUT.get(error.errno, "Check the free space and the permissions there")
    return OutputError(f"cannot write {path}: {error.strerror or error}. {way_out}.")


@contextlib.contextmanager
def _temporary(path: str | os.PathLike[str], target: Path) -> Iterator[Path]:
    if os.path.exists(target) and not os.path.isfile(target):
        raise OutputError(f"cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not os.path.isdir(target.parent):
        raise OutputError(f"cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    if (files := _FILES.get(None)) and (file := _identity(target)):
        files.written[file] = path
        files.check(file)
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.{PROCESS_MARK}.tmp")
    try:
        with contextlib.suppress(FileNotFoundError):
            target.lstat()  # fails for a name that is too long
        os.close(open_like(temporary, target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        yield temporary
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _identity(path: str | os.PathLike[str]) -> _Identity | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
