"""Finds plugins, and tells which of their backends can run on a device."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pluggy

from convengine._support.locks import KeyedLock
from convengine.errors import ConfigError, ConvEngineWarning, UnavailableError, brief, nearest_known
from convengine.plugin_api import hookspecs
from convengine.plugin_api.kernel import API_VERSION, Backend, is_last_resort
from convengine.runtimes import device_model, gpu_names

_loading: KeyedLock[str] = KeyedLock()  # By type of device.


class AvailableBackends(NamedTuple):
    """The backends that can run on one device, and why the others cannot."""

    backends: tuple[Backend, ...]  # In rank order.
    fingerprints: dict[str, str]
    absent: dict[str, str]  # The reason, for each allowed backend that cannot.
    ours: frozenset[str] = frozenset()  # Those that came with convengine, and that its own tests cover.


@functools.cache  # It reads the metadata of every installed distribution.
def _entry_points() -> list[importlib.metadata.EntryPoint]:
    """The installed plugins' entry points.

    Ours come first, so that installing a plugin does not change an untimed choice.
    """
    found = importlib.metadata.entry_points(group=hookspecs.GROUP)
    return sorted(found, key=lambda point: (not _is_ours(point), point.name))


@functools.cache  # It parses the distribution's metadata.
def _is_ours(point: importlib.metadata.EntryPoint) -> bool:
    distribution = getattr(point, "dist", None)
    return distribution is not None and distribution.name == "convengine"


def describe_error(error: BaseException) -> str:
    """An exception's type and message, as one string."""
    return f"{type(error).__name__}: {error}"


class Registry:
    """The backends of the installed plugins and of `plugins`. A plugin that fails to load is left out."""

    def __init__(self, plugins: Iterable[object] = (), allowed: Sequence[str] | None = None) -> None:
        self.backends: dict[str, Backend] = {}
        self.failures: dict[str, str] = {}
        self._available: dict[str, AvailableBackends] = {}
        self._ours: set[str] = set()
        self._listed = allowed is not None
        for plugin in plugins:
            self._load(getattr(plugin, "__name__", type(plugin).__name__), functools.partial(_same, plugin))
        given = list(self.backends)
        # A plugin that the config does not need stays unimported, so that one which kills the process
        # on import can be switched off. Entry points named like a wanted backend are tried first.
        wanted = {name.lower() for name in allowed or ()}
        for point in sorted(_entry_points(), key=lambda point: point.name.lower() not in wanted):
            if allowed is None or not wanted <= {name.lower() for name in (*self.backends, *self.failures)}:
                known = set(self.backends)
                self._load(point.name, point.load)
                self._ours.update(self.backends.keys() - known if _is_ours(point) else ())
        if allowed is None:
            allowed = sorted(
                self.backends, key=lambda name: (is_last_resort(self.backends[name]), name in given)
            )
        self.allowed = [self.backends[name] for name in dict.fromkeys(map(self._own_spelling, allowed))]

    @classmethod
    def for_config(cls, names: Sequence[str] | None, plugins: Iterable[object] = ()) -> Registry:
        """The registry for a config's `backends`.

        It warns of each plugin that failed, and raises if a backend that is named cannot run here.
        """
        registry = cls(plugins, names)
        for name, reason in registry.failures.items():
            warnings.warn(f"the plugin {name!r} is left out: {reason}", ConvEngineWarning, stacklevel=3)
        for backend in registry.allowed if names else ():
            if why := registry.available(home_device(backend)).absent.get(backend.name):
                raise UnavailableError(f"the backend {backend.name!r} cannot run here: {why}")
        return registry

    @property
    def preferred_device(self) -> str:
        """The device of the first backend that the config lists, and the CPU if it lists none."""
        return home_device(self.allowed[0]) if self._listed else "cpu"

    def available(self, device: str) -> AvailableBackends:
        """The allowed backends that can run on `device`. The first call may load their libraries."""
        if device not in self._available:
            # A backend loads its library when it is first asked, and should not have to guard that itself.
            with _loading.hold(device.partition(":")[0]):
                if device not in self._available:
                    self._available[device] = self._find_available(device)
        return self._available[device]

    def _own_spelling(self, name: str) -> str:
        """The name of the loaded backend that `name` stands for, in any letter case."""
        known = [*self.backends, *self.failures]
        found = name if name in known else next((n for n in known if n.lower() == name.lower()), None)
        if found is None:
            raise ConfigError(f"backends: {brief(name)} is unknown. {nearest_known(name, self.backends)}")
        if found not in self.backends:
            raise UnavailableError(f"the plugin {found!r} failed to load: {self.failures[found]}")
        return found

    def _find_available(self, device: str) -> AvailableBackends:
        fingerprints, absent = {}, {}
        for backend in self.allowed:
            if backend.device_type not in ("any", device.partition(":")[0]):
                absent[backend.name] = f"takes arrays on {backend.device_type}, and these are on {device}"
                continue
            try:
                fingerprints[backend.name] = str(backend.fingerprint(device))
            except UnavailableError as error:
                absent[backend.name] = str(error)
            except Exception as error:
                absent[backend.name] = f"its fingerprint raised {describe_error(error)}"
        return AvailableBackends(
            tuple(b for b in self.allowed if b.name in fingerprints),
            fingerprints,
            absent,
            frozenset(self._ours),
        )

    def _load(self, name: str, load: Callable[[], object]) -> None:
        try:
            plugin = load()
            backends = [plugin] if isinstance(plugin, Backend) else _call_hook(plugin)
            for backend in backends:
                self._check(backend)
        except (Exception, SystemExit) as error:
            self.failures[name] = describe_error(error)
            return
        for backend in backends:
            self.backends.setdefault(backend.name, backend)

    def _check(self, backend: object) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"{backend!r} lacks part of convengine.backend.Backend")
        if backend.api_version != API_VERSION:
            raise ValueError(f"it is written for API version {backend.api_version}, not {API_VERSION}")
        if not re.fullmatch(r"[\w.-]+", backend.name):
            raise ValueError(f"the name {backend.name!r} must be letters, digits, '_', '.' and '-'")
        if type(self.backends.get(backend.name, backend)) is not type(backend):
            raise ValueError(f"another plugin already has a backend named {backend.name!r}")


def home_device(backend: Backend) -> str:
    """The first device of the type that `backend` serves: of several GPUs, the first that can be used."""
    if backend.device_type != "cuda":
        return "cpu"
    for device in gpu_names():
        with contextlib.suppress(UnavailableError):
            device_model(device)
            return device
    return "cuda:0"


def _same(plugin: object) -> object:
    return plugin


def _call_hook(plugin: object) -> list[Backend]:
    # A manager for each plugin, because pluggy lets one plugin's exception abort the others' hooks.
    manager = pluggy.PluginManager(hookspecs.GROUP)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    if not manager.hook.convengine_backends.get_hookimpls():
        raise TypeError("it has no convengine_backends function marked with @hookimpl")
    return [backend for backends in manager.hook.convengine_backends() for backend in backends]
