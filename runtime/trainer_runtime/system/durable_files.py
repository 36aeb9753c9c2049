"""Writing files and folders so that a crash leaves the old state or the new one, never a mixture."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

Chunk = bytes | memoryview
# Called as long work moves on, so that a watchdog can tell it from a stall.
Heartbeat = Callable[[], None]

UNFINISHED_SUFFIX = ".unfinished"
# Bounds the dirty pages that a large file leaves in memory, and how long one fsync can take.
_SYNC_BYTES = 1 << 30


def no_heartbeat() -> None:
    """Does nothing, for work that no watchdog watches."""


def unfinished(path: Path) -> Path:
    """The hidden name that `path` has while it is being written or deleted."""
    return path.with_name(f".{path.name}{UNFINISHED_SUFFIX}")


def write_file(path: Path, chunks: Iterable[Chunk], heartbeat: Heartbeat = no_heartbeat) -> None:
    """Returns once the bytes are on the disk."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            unsynced = 0
            for chunk in chunks:
                unsynced += file.write(chunk)
                if unsynced >= _SYNC_BYTES:
                    os.fsync(file.fileno())
                    unsynced = 0
                heartbeat()
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path, keep_cached: bool = True) -> None:
    """Returns once a file that something else wrote is on the disk."""
    try:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if not keep_cached and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def replace_file(path: Path, contents: bytes) -> None:
    """Writes a whole file under a hidden name, and then renames it."""
    write_file(unfinished(path), [contents])
    rename(unfinished(path), path)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a private draft that becomes `folder` at the end, unless another process has made that first."""
    draft = unfinished(folder.with_name(f"{folder.name}.{secrets.token_hex(4)}"))
    draft.mkdir(mode=0o700, parents=True)
    try:
        yield draft
        try:
            rename(draft, folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        remove(draft)


def publish(folder: Path) -> None:
    """Gives `unfinished(folder)`, whose files are all on the disk, its real name."""
    for inner, _, _ in os.walk(unfinished(folder)):
        _sync_folder(Path(inner))
    rename(unfinished(folder), folder)


def rename(old: Path, new: Path) -> None:
    os.replace(old, new)
    _sync_folder(new.parent)


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder loses its name first, so half of one never passes for whole."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if not path.name.endswith(UNFINISHED_SUFFIX):
        remove(unfinished(path))
        os.replace(path, unfinished(path))
        path = unfinished(path)
    # Network file systems keep a stub for a file that is still open. The next start sweeps it up.
    shutil.rmtree(path, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
