"""Where users' files are, reading those that they write, and reporting what is wrong in them."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import pydantic
import tomli

from convengine._support.limits import MAX_NESTING, MAX_VALUES, MIB
from convengine.errors import ConfigError, brief, printable

_MAX_FINDINGS = 5
# No JSON library bounds the number of values, so they are counted first, outside strings. A string need not
# be closed to match, so no search starts again inside one.
_JSON_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')


def cache_directory() -> Path:
    """The user's cache folder. Without a home, it is a path where nothing can be written."""
    try:
        return platformdirs.user_cache_path("convengine")
    except RuntimeError:
        return Path(os.devnull, "convengine")


def read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    """A file's contents. One past `max_bytes` is refused before it is read."""
    chunks: list[bytes] = []
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe or a device has no size, and may never end.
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
    """A file's text, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = read_bytes(path, max_bytes)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not valid text; save it as UTF-8") from error


def read_toml(path: str | os.PathLike[str], max_bytes: int) -> dict[str, Any]:
    """A TOML file's table. tomli bounds the parts of a key, which cost tomllib quadratic time and memory."""
    table: dict[str, Any] = _parse(path, "TOML", tomli.loads, _read_text(path, max_bytes))
    return table


def read_json(path: str | os.PathLike[str], max_bytes: int) -> Any:
    """A JSON file's value."""
    return parse_json(path, _read_text(path, max_bytes))


def parse_json(source: object, text: str) -> Any:
    """The value of a JSON text. Errors start with `source`."""
    if len(text) > MAX_VALUES and (
        text.count('"') > 4 * MAX_VALUES  # A value and its name have four quotes.
        or sum(map(_JSON_STRING.sub("", text).count, ",[{")) > MAX_VALUES
    ):
        raise ConfigError(f"{source}: it has more than the limit of {MAX_VALUES:,} values")
    return _parse(source, "JSON", functools.partial(json.loads, object_pairs_hook=_each_field_once), text)


def _parse(source: object, language: str, loads: Callable[[str], Any], text: str) -> Any:
    too_deep = ConfigError(f"{source}: it is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        value = loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ConfigError(f"{source}: not valid {language}: {error}") from error
    # A TOML file's own table has no brackets, and is not counted.
    level = list(value.values()) if language == "TOML" else [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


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
