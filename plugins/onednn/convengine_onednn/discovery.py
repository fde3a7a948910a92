"""Which copy of oneDNN to load."""

from __future__ import annotations

import os
import sys
from pathlib import Path

VARIABLE = "CONVENGINE_ONEDNN_LIBRARY"

_SONAME = "libdnnl.so.3"
_BUNDLED = Path(__file__).parent / "lib"  # setup.py fills it.


def paths() -> list[str]:
    """The paths of the libraries to try, in order.

    If the user names one, it is the only one. Otherwise ours and the environment's come first, from the
    newest to the oldest, and then the system's.
    """
    chosen = os.environ.get(VARIABLE)
    if chosen == "bundled":
        return _newest_first([_BUNDLED])
    if chosen:
        return [os.path.expanduser(chosen)]
    prefixes = filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX")))
    return [*_newest_first([_BUNDLED, *(Path(prefix, "lib") for prefix in prefixes)]), _SONAME]


def _newest_first(folders: list[Path]) -> list[str]:
    """Sorts the folders' libraries by the version in their names, since a loaded one cannot be unloaded."""
    files = (file for folder in dict.fromkeys(folders) for file in folder.glob(f"{_SONAME}.*"))
    minors = {str(file): file.name.split(".")[3] for file in files}
    return sorted((path for path in minors if minors[path].isdecimal()), key=lambda path: -int(minors[path]))
