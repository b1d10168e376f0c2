"""Finds out why a file cannot be written. SQLite, linkers and TVM report that only vaguely."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autosched.errors import AutoschedError

# A write that failed for want of space is undone, which frees a little again.
_NEARLY_FULL_BYTES = 2**20


def why_unwritable(path: Path) -> str | None:
    """Returns the cause and the fix, or None if nothing is seen to be in the way."""
    try:
        path = path.resolve()
        folder = next(parent for parent in path.parents if os.path.lexists(parent))
        disk = os.statvfs(folder)
    except (OSError, RuntimeError):  # The last is for a loop of links.
        return None
    if not folder.is_dir():
        return f"{folder} is a file, not a folder; name another place"
    if disk.f_flag & os.ST_RDONLY:
        return f"{folder} is on a read-only file system; name another place"
    for place in (path, folder):
        if os.path.lexists(place) and not os.access(place, os.W_OK):
            return f"{place} is read-only for this user; allow writing, or name another place"
    if _is_full(disk):
        return f"the disk of {folder} is full; free some disk space"
    return None


def cannot_write(path: Path, error: OSError) -> str:
    return f"cannot write {path}: {why_unwritable(path) or error.strerror}"


def temporary_folder_trouble() -> str | None:
    """Returns the cause and the fix if the temporary folder is full."""
    fix = "free some space there, or set TMPDIR to another folder"
    try:
        folder = tempfile.gettempdir()
        is_full = _is_full(os.statvfs(folder))
    except OSError:
        return f"no temporary folder can be written; {fix}"
    return f"the temporary folder {folder} is full; {fix}" if is_full else None


@contextmanager
def blaming_full_disks(*written: Path) -> Iterator[None]:
    """Gives the true cause if work fails that writes these files, or in the temporary folder.

    Enter it inside of any block that deletes those files, which would free the disk again.
    """
    try:
        yield
    except Exception as error:
        causes = [*map(why_unwritable, written), temporary_folder_trouble()]
        if cause := next(filter(None, causes), None):
            raise AutoschedError(cause) from error
        raise


def _is_full(disk: os.statvfs_result) -> bool:
    # Some file systems count no blocks or no files, and report zero for both.
    no_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES
    return no_blocks or (disk.f_files > 0 and disk.f_favail == 0)
