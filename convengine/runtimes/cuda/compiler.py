"""Compiles CUDA source with NVRTC, and keeps the machine code on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from convengine._support.files import cache_directory
from convengine.errors import BackendError, UnavailableError
from convengine.plugin_api.gpu import Source
from convengine.runtimes.cuda.libraries import libraries_hint

_MAX_KEPT_BYTES = 256 * 2**20
_DIGEST_BYTES = 32


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's major and minor version. Raises UnavailableError if NVRTC is missing."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise UnavailableError(f"NVRTC is missing; {libraries_hint()}") from error
    return major, minor


def capabilities() -> list[int]:
    """The compute capabilities that NVRTC compiles for, with 90 for sm_90."""
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def architecture_of(capability: int) -> str:
    """What to compile for. Only a build for sm_90a has Hopper's warpgroup products."""
    return f"sm_{capability}" + "a" * (capability == 90)


def cached_cubin(source: Source, architecture: str) -> bytes | None:
    """The cubin that `compile_cubin` cached on disk, or None unless it is intact and the user's own."""
    path = _path(source, architecture)
    try:
        with path.open("rb") as file:
            is_own, data = os.fstat(file.fileno()).st_uid == os.getuid(), file.read()
    except OSError:
        return None
    cubin = data[_DIGEST_BYTES:]
    return cubin if is_own and data[:_DIGEST_BYTES] == _checksum(path, cubin) else None


def compile_cubin(source: Source, architecture: str) -> bytes:
    """Compiles a source to a cubin, and caches that on disk.

    It makes machine code, not PTX, which a driver older than NVRTC would refuse. Other threads run meanwhile.
    """
    texts = _texts(source.package)
    headers = {name.encode(): text for name, text in texts.items() if name.endswith(".cuh")}
    options = _options(source, architecture)
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            texts[source.file], source.file.encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendError(
                f"{source.file} does not compile with {options}:\n{log.decode(errors='replace')}"
            )
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    with contextlib.suppress(OSError):  # Without a place to keep it, the next process compiles it again.
        _keep(_path(source, architecture), cubin)
    return cubin


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise BackendError(f"NVRTC reports {outcome[0].name}")
    return outcome[-1]


def _options(source: Source, architecture: str) -> list[str]:
    return [f"-arch={architecture}", "-std=c++17", *(f"-D{define}" for define in source.defines)]


@functools.cache
def _texts(package: str) -> dict[str, bytes]:
    """The CUDA files of `package` and of this one, by name."""
    files = (file for each in (__package__, package) for file in resources.files(each).iterdir())
    return {file.name: file.read_bytes() for file in files if file.name.endswith((".cu", ".cuh"))}


@functools.cache
def _text_digest(package: str) -> str:
    return hashlib.sha256(repr(sorted(_texts(package).items())).encode()).hexdigest()


def _path(source: Source, architecture: str) -> Path:
    facts = version(), _text_digest(source.package), source.file, _options(source, architecture)
    return cache_directory() / "kernels" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.cubin"


def _checksum(path: Path, cubin: bytes) -> bytes:
    """The checksum that a cached cubin's file starts with.

    It covers the file's name too, so that one kernel's file cannot pass for another's.
    """
    return hashlib.sha256(path.name.encode() + cubin).digest()


def _keep(path: Path, cubin: bytes) -> None:
    _make_room(path.parent)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        whole.write_bytes(_checksum(path, cubin) + cubin)
        whole.replace(path)


@functools.cache  # Once in a process, since it reads the whole directory.
def _make_room(folder: Path) -> None:
    """Removes the oldest files that are over the size limit."""
    facts = sorted(((file.stat(), file) for file in folder.glob("*.cubin")), key=lambda f: -f[0].st_mtime)
    total = 0
    for stat, file in facts:
        total += stat.st_size
        if total > _MAX_KEPT_BYTES:
            file.unlink(missing_ok=True)
