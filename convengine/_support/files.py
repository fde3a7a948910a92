"""Where users' files are, reading those that they write, and reporting what is wrong in them."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from convengine._support.limits import MAX_NESTING, MAX_VALUES, MIB
from convengine.errors import ConfigError, brief, printable

_MAX_FINDINGS = 5
# A string need not be closed to match, so no search starts again inside one.
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_TOML_PROSE = re.compile(
    "|".join(
        (
            r'"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}',
            r"'{3}(?:[^']++|'(?!''))*+'{0,5}",
            _STRING.pattern,
            r"'[^'\n]*+'?",
            r"#.*",
        )
    )
)
_DEEP_KEY = re.compile(rf"\.(?:[^.,=\n]*+\.){{{MAX_NESTING - 1}}}")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def cache_directory() -> Path:
    folder = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(folder):
        home = os.path.expanduser("~")
        # Without a home, a place where nothing can be written.
        folder = os.path.join(home if os.path.isabs(home) else os.devnull, ".cache")
    return Path(folder, "convengine")


def read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    chunks: list[bytes] = []
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe or a device tells none, and may never end.
            while size <= max_bytes and (chunk := file.read(MIB)):
                chunks.append(chunk)
                size = max(size, (len(chunks) - 1) * MIB + len(chunk))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except (TypeError, ValueError) as error:
        raise ConfigError(f"path is {path!r}; expected a file's name") from error
    if size > max_bytes:
        raise ConfigError(f"{path}: the file is larger than the limit of {max_bytes // MIB} MiB")
    return b"".join(chunks)


def _read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = read_bytes(path, max_bytes)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not valid text; save it as UTF-8") from error


def _require_modest(source: object, text: str, prose: re.Pattern[str]) -> None:
    """Looks at a text without its strings and comments, before a parser spends memory and time on it."""
    # A value and its name have four quotes.
    structure = prose.sub("", text) if text.count('"') <= 4 * MAX_VALUES else None
    if structure is None or sum(map(structure.count, ",[{")) > MAX_VALUES:
        raise ConfigError(f"{source}: it has more than the limit of {MAX_VALUES:,} values")
    steps = np.frombuffer(structure.encode("ascii", "ignore").translate(_STEPS, _NOT_BRACKETS), np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING or _DEEP_KEY.search(structure):
        raise ConfigError(f"{source}: it is nested deeper than the limit of {MAX_NESTING} levels")


def read_toml(path: str | os.PathLike[str], max_bytes: int) -> dict[str, Any]:
    text = _read_text(path, max_bytes)
    _require_modest(path, text, _TOML_PROSE)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from error


def read_json(path: str | os.PathLike[str], max_bytes: int) -> Any:
    return parse_json(path, _read_text(path, max_bytes))


def parse_json(source: object, text: str) -> Any:
    _require_modest(source, text, _STRING)
    try:
        return json.loads(text, object_pairs_hook=_each_field_once)
    except ValueError as error:
        raise ConfigError(f"{source}: not valid JSON: {error}") from error


def _each_field_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs if len(fields) < len(pairs) else ():
        if value != fields[name]:
            raise ValueError(
                f"{brief(name)} is both {brief(value)} and {brief(fields[name])}; expected it once"
            )
    return fields


def explain_invalid(error: pydantic.ValidationError) -> str:
    """Pydantic's findings as one line: the field, its value and what was expected."""
    findings = []
    for item in error.errors(include_url=False, include_context=False)[:_MAX_FINDINGS]:
        field = ".".join(map(str, item["loc"]))
        cause = item["msg"].removeprefix("Value error, ")
        cause = "expected an object with named fields" if item["type"] == "model_type" else cause
        if item["type"] == "missing":
            findings.append(f"{field} is missing")
        elif not field or isinstance(item["input"], dict):
            findings.append(f"{field}: {cause}" if field else cause)
        else:
            findings.append(f"{field} is {brief(item['input'])}: {cause[0].lower()}{cause[1:]}")
    return printable("; ".join(findings))
