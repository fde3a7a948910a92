"""Whether one of PyTorch's modes, transforms or tracers has to see a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_pre_dispatch_mode = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode is at work, such as a tracer's, before autograd or after it."""
    return _count_dispatch_modes() > 0 or _has_pre_dispatch_mode()


def is_intercepted() -> bool:
    """Whether forward-mode AD, `torch.func` or a dispatch mode must see the call."""
    return forward_ad._current_level >= 0 or _are_transforms_active() or has_dispatch_mode()


def global_of(module: dict[str, Any], name: str) -> Callable[[], Any]:
    """A function in C that reads one of a module's globals."""
    return functools.partial(module.__getitem__, name)


# Functions in C whose results tell whether anything has to see a call: those above, a tracer or the profiler.
OBSERVERS = (
    global_of(vars(forward_ad), "_current_level"),
    _are_transforms_active,
    _count_dispatch_modes,
    _has_pre_dispatch_mode,
    torch._C._is_tracing,
    global_of(vars(torch.compiler), "_is_compiling_flag"),
    global_of(vars(profiler), "_is_profiler_enabled"),
)


def is_observed() -> bool:
    """Whether any of those is at work."""
    return is_intercepted() or any(each() for each in OBSERVERS[1:])
