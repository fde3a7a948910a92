"""Writes a file that the user has named, which may be a link, a pipe or a device."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

_OPEN_FILES = "/dev/fd/", "/dev/stderr", "/proc/self/fd/"


def is_same_file(path: Path, other: Path) -> bool:
    """Whether two paths lead to one file, by any name or link, even if it does not exist yet."""
    with contextlib.suppress(OSError):
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def is_standard_output(path: Path) -> bool:
    """Whether `path` is the file that standard output writes to."""
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False


def write_file(path: Path, text: str) -> None:
    """Writes `text` to `path`, which stays a link, a pipe or a device if it is one.

    A plain file is replaced atomically, so that a failure loses nothing.
    """
    if os.path.abspath(path).startswith(_OPEN_FILES):
        with path.open("a", encoding="utf-8") as file:  # The shell has emptied it, if that was wanted.
            file.write(text)
        return
    real = Path(os.path.realpath(path))
    is_new = not os.path.exists(path) and not os.path.lexists(real)
    if not (is_new or _is_replaceable(real)):
        path.write_text(text, encoding="utf-8")
        return
    draft = real.with_name(f".convengine-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if not is_new:
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _is_replaceable(path: Path) -> bool:
    """Whether a new file can take its place, and would differ from it only in its contents."""
    if not (path.is_file() and all(os.access(each, os.W_OK) for each in (path, path.parent))):
        return False
    facts = path.stat()
    is_ours = (facts.st_uid, facts.st_gid) == (os.geteuid(), os.getegid())
    return is_ours and (facts.st_nlink, facts.st_dev) == (1, path.parent.stat().st_dev)
