"""Counts the calls that take a slower way, such as PyTorch's own convolution, and logs each reason once."""

from __future__ import annotations

import re

from convengine.api import default_engine
from convengine.engine import Engine, numbered_engines


def hand_back(engine: Engine | None, reason: str) -> None:
    """Counts one call that is left to PyTorch, and logs its reason the first time.

    While `torch.compile` traces, that is once for the graph, not for each run.
    """
    _count(0 if engine is None else engine._number, reason)


def reason_for(error: Exception) -> str:
    """The engine's refusal of a call, without its numbers, so that it is one reason for all shapes."""
    return re.sub(r"\b\d+\b", "N", str(error))


def _count(engine_number: int, reason: str) -> bool:
    engine = numbered_engines[engine_number] if engine_number else default_engine()
    engine._planner.counters.count_fallback("handbacks", f"a convolution stays with PyTorch: {reason}")
    return True


def count_unfused(engine: Engine | None, reason: str) -> None:
    """Counts a frozen or compiled part of a model that takes a slower way, and logs its reason once."""
    counters = (engine or default_engine())._planner.counters
    counters.count_fallback("unfused", f"a model is slower than it could be: {reason}")


# Has Dynamo run it and not trace it. `torch.compiler.assume_constant_result` would import Dynamo to set this.
vars(_count)["_dynamo_marked_constant"] = True
