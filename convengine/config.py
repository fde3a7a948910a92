"""The user's settings."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from convengine._support.exits import delaying_exit
from convengine._support.files import explain_invalid, parse_json, read_toml
from convengine._support.limits import MAX_CONFIG_BYTES
from convengine.errors import ConfigError, brief, nearest_known
from convengine.ir.precision import Precision

_PREFIX = "CONVENGINE_"
_UNITS = {"": 1, "b": 1} | {
    f"{letter}{infix}b": base**power
    for power, letter in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}


def _size_in_bytes(value: object) -> object:
    if not isinstance(value, str):
        return _not_bool(value)
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in _UNITS or (float(match[1]) % 1 and _UNITS[match[2]] == 1):
        raise ValueError("expected a number of bytes, or a size such as '512MiB' or '1 GB'")
    return round(float(match[1]) * _UNITS[match[2]])


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _nameable(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("expected no NUL character")
    return path


def _folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Size = Annotated[int, BeforeValidator(_size_in_bytes), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(_not_bool), Field(ge=0)]
AnyCase = BeforeValidator(_folded)


class Fields(pydantic.BaseModel):
    """A frozen pydantic model that rejects an unknown field, and suggests the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        for name in data if isinstance(data, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(
                    f"the field {brief(name)} is unknown. {nearest_known(str(name), cls.model_fields)}"
                )
        return data

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Gives the fields that are newer than a pickle their defaults."""
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in type(self).model_fields.items()
        }
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


class CacheConfig(Fields):
    """The settings of the selection cache: the `[cache]` table of a Config."""

    mode: Annotated[Literal["read_write", "read_only", "memory"], AnyCase] = "read_write"
    path: Annotated[Path, AfterValidator(_nameable)] | None = None
    capacity: Annotated[int, BeforeValidator(_not_bool), Field(ge=1)] = 1000
    key: Annotated[Literal["auto", "exact", "filter"], AnyCase] = "auto"
    max_size: Annotated[Size, Field(ge=65536)] = 64 * 2**20
    timeout: Annotated[Seconds, Field(le=86400)] = 5.0
    plan_memory: Annotated[Size, Field(ge=1)] = 64 * 2**20


class Config(Fields):
    """An engine's settings; docs/configuration.md describes each. Bad ones raise ConfigError."""

    backends: Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True)] | None = None
    exclude: Annotated[tuple[str, ...], Field(fail_fast=True)] = ()
    pin: dict[str, str] = Field(default_factory=dict)
    selection: Annotated[Literal["tune", "borrow", "heuristic", "cached_only"], AnyCase] = "tune"
    tuning_budget: Seconds = 2.0
    precision: Annotated[Precision, AnyCase] = "standard"
    deterministic: bool = False
    workspace_limit: Size = 2**30
    cache: CacheConfig = CacheConfig()
    verify: Annotated[Literal["family", "every_shape"], AnyCase] = "family"

    def __init__(self, /, **fields: Any) -> None:
        try:
            with delaying_exit():
                super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise ConfigError(explain_invalid(error)) from error

    @pydantic.field_validator("backends")
    @classmethod
    def _each_once(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(dict.fromkeys(names))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML file. A relative `cache.path` in it starts from the file's own folder."""
        fields = read_toml(path, MAX_CONFIG_BYTES)
        cache = fields.get("cache")
        if isinstance(cache, dict) and isinstance(cache.get("path"), str) and "\0" not in cache["path"]:
            cache["path"] = Path(path).absolute().parent / os.path.expanduser(cache["path"])
        return cls._from(str(path), fields)

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the file that CONVENGINE_CONFIG names, then applies variables like CONVENGINE_CACHE__MODE."""
        path = os.environ.get(f"{_PREFIX}CONFIG")
        config = cls.load(path) if path else cls()
        for variable, text in sorted(os.environ.items()):
            if text and _is_setting(variable):
                table, _, name = variable.removeprefix(_PREFIX).lower().rpartition("__")
                fields = config.model_dump(exclude_unset=True)
                value = _variable_value(variable, name, text)
                if table == "cache":
                    fields.setdefault(table, {})[name] = value
                else:
                    fields[f"{table}.{name}" if table else name] = value
                config = cls._from(variable, fields)
        return config

    @classmethod
    def _from(cls, source: str, fields: dict[str, Any]) -> Self:
        try:
            return cls(**fields)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from error


def _is_setting(variable: str) -> bool:
    """Whether an environment variable names a field, or is a likely misspelling of one.

    Other programs may use our prefix too.
    """
    name = variable.removeprefix(_PREFIX).lower()
    known = [*Config.model_fields, *(f"cache__{field}" for field in CacheConfig.model_fields)]
    ours = name.startswith("cache__") or bool(difflib.get_close_matches(name, known, cutoff=0.8))
    return ours and variable.startswith(_PREFIX)


def _variable_value(variable: str, name: str, text: str) -> object:
    """The value that an environment variable's text stands for.

    Lists are JSON or separated by commas, and tables are JSON.
    """
    if name not in ("backends", "exclude", "pin"):
        return text
    if not text.lstrip().startswith(("[", "{")):
        return [item.strip() for item in re.split(r",(?![^(]*\))", text)]
    return parse_json(variable, text)
