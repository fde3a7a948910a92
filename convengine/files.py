"""Where users' files are, reading those that they write, and reporting what is wrong in them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

import pydantic

from convengine.errors import ConfigError


def cache_directory() -> Path:
    folder = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(folder):
        home = os.path.expanduser("~")
        # Without a home, a place where nothing can be written.
        folder = os.path.join(home if os.path.isabs(home) else os.devnull, ".cache")
    return Path(folder, "convengine")


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark, as Windows tools save it."""
    try:
        data = Path(path).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not valid text; save it as UTF-8") from error
    except (TypeError, ValueError) as error:
        raise ConfigError(f"path is {path!r}; expected a file's name") from error


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from error


def explain_invalid(error: pydantic.ValidationError) -> str:
    """Pydantic's findings as one line: the field, its value and what was expected."""
    findings = []
    for item in error.errors():
        field = ".".join(map(str, item["loc"]))
        cause = item["msg"].removeprefix("Value error, ")
        cause = "expected an object with named fields" if item["type"] == "model_type" else cause
        if item["type"] == "missing":
            findings.append(f"{field} is missing")
        elif not field or isinstance(item["input"], dict):
            findings.append(f"{field}: {cause}" if field else cause)
        else:
            findings.append(f"{field} is {item['input']!r}: {cause[0].lower()}{cause[1:]}")
    return "; ".join(findings)
