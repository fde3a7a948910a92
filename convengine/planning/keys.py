"""The key of a selection. Its fields go from general to particular, so a prefix finds similar problems."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from convengine.ir.problem import Problem
from convengine.planning.policy import Policy

_SEPARATOR = "\t"
_spell_policy = functools.lru_cache(64)(str)


class Key(NamedTuple):
    """What a Selection is stored under: the device model, the policy and the problem."""

    model: str
    policy: str
    family: str
    weights: str
    flops: str
    problem: str

    @classmethod
    def of(cls, problem: Problem, model: str, policy: Policy) -> Key:
        """The key of `problem` on a device of that model, under `policy`."""
        return cls.outline(problem, model, policy)._replace(problem=unscaled_line(problem))

    @classmethod
    def outline(cls, problem: Problem, model: str, policy: Policy) -> Key:
        """The key without the problem's line, which is slow to write and not needed for borrowing."""
        weights = "x".join(map(str, problem.w.shape[:2]))
        return cls(model, _spell_policy(policy), family_of(problem), weights, str(problem.flops), "")

    @classmethod
    def parse(cls, text: str) -> Key | None:
        """The key that `str(key)` wrote as `text`, or None if the text is malformed."""
        fields = text.split(_SEPARATOR)
        key = cls(*fields) if len(fields) == len(cls._fields) else None
        return key if key and key.flops.isdecimal() and len(key.flops) < 40 and int(key.flops) else None

    def __str__(self) -> str:
        return _SEPARATOR.join(self)

    def prefix(self, same_weights: bool) -> str:
        """The start of the keys in this one's family, or only of those with its weights' channel counts."""
        return _SEPARATOR.join(self[: 4 if same_weights else 3]) + _SEPARATOR

    def distance(self, other: Key) -> float:
        """The ratio of the two problems' flops, the larger to the smaller."""
        smaller, larger = sorted((int(self.flops), int(other.flops)))
        return larger / smaller


def unscaled_line(problem: Problem) -> str:
    """The problem's line without the values of its scales, alpha and beta, which share one selection."""
    return str(problem.with_default_scalars())


def family_of(problem: Problem) -> str:
    """All of the problem but its batch, extents and channels."""
    storages = tuple([(role, s.dtype, s.layout, s.alignment) for role, s in problem.tensors.items()])
    axes = tuple(zip(problem.w.shape[2:], problem.stride, problem.dilation, problem.padding, strict=True))
    before = f"x_{problem.prologue.activation}" if problem.prologue.activation else ""
    extras: tuple[str, ...] = (
        f"g{problem.groups}",
        before,
        problem.epilogue.activation or "",
        "prepacked" * problem.prepacked,
    )
    if encodings := problem.encodings:
        extras += (
            f"{encodings.w_bits} bits",
            "rounded" * bool(encodings.sums),
            "table" * bool(encodings.table),
        )
    return _spell_family(problem.kind, axes, storages, extras)


@functools.lru_cache(1024)
def _spell_family(
    kind: str, axes: tuple[Any, ...], storages: tuple[Any, ...], extras: tuple[str, ...]
) -> str:
    steps = (f"{taps}s{s}d{d}p{before}:{after}" for taps, s, d, (before, after) in axes)
    tensors = (
        f"{role}={dtype}/{layout or 'strided'}@{alignment}" for role, dtype, layout, alignment in storages
    )
    return " ".join(filter(None, (kind, *steps, *tensors, *extras)))
