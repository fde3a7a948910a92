"""Which candidates a config allows for one problem."""

from __future__ import annotations

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase

from convengine.ir.precision import Precision
from convengine.planning.records import CHAIN
from convengine.plugin_api.kernel import Candidate, Note

_FORBIDDEN_NOTES: dict[Precision, set[Note]] = {
    "strict": {Note.TF32, Note.INDIRECT, Note.DROPS_NAN},
    "standard": {Note.TF32},
    "tf32": set(),
}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), pattern.lower())


@dataclass(frozen=True)
class Policy:
    """The settings that decide which candidates may run. Selections are stored separately for each."""

    backends: tuple[str, ...] | None = None
    precision: Precision = "standard"
    deterministic: bool = False
    workspace_limit: int = 2**30
    exclude: tuple[str, ...] = ()
    pin: str = ""
    direct: bool = False  # Only direct sums, whatever else the precision allows.

    def __str__(self) -> str:
        """Part of every stored key. A field that is added must be left out while it has its default."""
        return json.dumps({name: value for name, value in vars(self).items() if value}, separators=(",", ":"))

    def objection(self, path: tuple[str, ...], candidate: Candidate, is_rewrite: bool) -> str:
        """Why the candidate may not run, or "". `path` has the outer rewrites' labels, then its own."""
        for note in sorted(candidate.notes):
            if note in _FORBIDDEN_NOTES[self.precision]:
                return f"it {note}, and precision is {self.precision!r}"
            if note is Note.INDIRECT and self.direct:
                return f"it {note}, which a signal filter needs unless the config names a precision"
            if note is Note.NONDETERMINISTIC and self.deterministic:
                return f"it {note}"
        if not (self.exclude or self.pin):
            return ""
        spellings = path[-1], str(candidate), CHAIN.join(path)
        for pattern in self.exclude:
            if any(_matches(spelling, pattern) for spelling in spellings):
                return f"exclude has {pattern!r}"
        links = [link.strip() for link in self.pin.split(CHAIN.strip())] if self.pin else []
        ends_early = not is_rewrite and len(path) < len(links)
        if ends_early or not all(map(_matches, path, links)):
            return f"the problem is pinned to {self.pin!r}"
        return ""
