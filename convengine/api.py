"""The six passes as functions, on one default engine that the environment configures."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from convengine.config import Config
from convengine.engine import Engine
from convengine.selection import SelectionCache

P = ParamSpec("P")

_default: SelectionCache[str, Engine] = SelectionCache(1)


def default_engine() -> Engine:
    """The engine that `convengine.conv` and the other module-level functions run on.

    It reads the environment when it is first needed.
    """
    return _default.recall("") or _default.get_or_select("", lambda: Engine(Config.from_environment()))


def get_include() -> str:
    """The folder of convengine.h, which declares what `plan.native` holds, for a compiler's `-I`."""
    return str(Path(__file__).parent / "include")


def _on_default_engine(method: Callable[Concatenate[Engine, P], Any]) -> Callable[P, Any]:
    """Turns a method of Engine into a function that calls it on the default engine."""

    @functools.wraps(method)
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        return method(default_engine(), *args, **kwargs)

    signature = inspect.signature(method)
    vars(function)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    function.__module__, function.__qualname__ = __name__, method.__name__
    return function


conv = _on_default_engine(Engine.conv)
deconv = _on_default_engine(Engine.deconv)
conv_backward_data = _on_default_engine(Engine.conv_backward_data)
conv_backward_filter = _on_default_engine(Engine.conv_backward_filter)
deconv_backward_data = _on_default_engine(Engine.deconv_backward_data)
deconv_backward_filter = _on_default_engine(Engine.deconv_backward_filter)
