"""The selections that a new shape can borrow, which are those of its layer's other shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from convengine.ir.tensor import Ints
from convengine.planning.keys import Key
from convengine.planning.lender import Lender
from convengine.planning.records import Selection
from convengine.planning.search import Search
from convengine.planning.store import SelectionStore
from convengine.selection import SelectionCache

_CAPACITY = 1000  # Of each kind of thing that is remembered.
_MAX_KEYS = 256  # In one family. The oldest leave.


class Relatives:
    """An index of a planner's selections by family, so that borrowing reads no file.

    With `same_weights`, a family's problems differ only in batch and extents.
    """

    def __init__(
        self, selections: SelectionCache[str, Selection], store: SelectionStore | None, same_weights: bool
    ) -> None:
        self._selections = selections
        self._store = store
        self._same_weights = same_weights
        self._families: SelectionCache[str, dict[Key, None]] = SelectionCache(_CAPACITY)
        self._lenders: SelectionCache[Key, Lender] = SelectionCache(_CAPACITY)
        self._layers: SelectionCache[tuple[object, ...], Ints] = SelectionCache(_CAPACITY)

    def add(self, key: Key, selection: Selection, search: Search) -> None:
        """Notes a selection that was just made or recalled for the search's problem."""
        if selection.provisional:
            return
        family = self._family(key)
        family[key] = None
        for oldest in list(family)[:-_MAX_KEYS]:
            family.pop(oldest, None)
        self._lenders._remember(key, Lender(key, selection, search))
        self.note_layer(search)

    def note_layer(self, search: Search) -> None:
        """Notes that the search's problem has had a kernel."""
        self._layers.get_or_select(_layer(search), lambda: search.problem.x.shape)

    def has_other_size(self, search: Search, counts_batch: bool = True) -> bool:
        """Whether the problem's layer first came with an input of another size, even in another family."""
        first, start = self._layers.recall(_layer(search)), not counts_batch
        return first is not None and first[start:] != search.problem.x.shape[start:]

    def may_be_stored(self, key: Key) -> bool:
        """Whether the file is worth asking for `key`: its family has one of that size, or is not known."""
        family = self._families.recall(key.prefix(self._same_weights))
        return not family or len(family) >= _MAX_KEYS or key.flops in [k.flops for k in family.copy()]

    def nearest(
        self, key: Key, search: Search, is_fresh: Callable[[Selection], bool], wanted: int
    ) -> Iterator[Lender]:
        """The lenders of `key`'s family, the nearest in size first.

        The file is searched again, unless `wanted` of them are known.
        """
        family = self._family(key, wanted)
        for relative in sorted(family.copy(), key=lambda other: (key.distance(other), other)):
            lender = self._lenders.recall(relative)
            if lender is None:
                selection = self._selections.get(str(relative), lambda s: is_fresh(s) and not s.provisional)
                if selection is None:
                    family.pop(relative, None)
                    continue
                self._lenders._remember(relative, lender := Lender(relative, selection, search))
            yield lender

    def clear(self) -> None:
        """Forgets everything."""
        for cache in (self._families, self._lenders, self._layers):
            cache.clear()

    def _family(self, key: Key, wanted: int = 1) -> dict[Key, None]:
        prefix = key.prefix(self._same_weights)
        family = self._families.get_or_select(prefix, dict)
        if len(family) < wanted and self._store:
            family.update(dict.fromkeys(filter(None, map(Key.parse, self._store.file.keys(prefix)))))
        return family


def _layer(search: Search) -> tuple[object, ...]:
    """What stays the same for one layer of a model, whose padding and layouts may follow its input's size."""
    problem, epilogue = search.problem, search.problem.epilogue
    steps = problem.stride, problem.dilation, problem.groups
    extras = epilogue.bias, epilogue.side_input is None, epilogue.activation, problem.prepacked
    prologue = *problem.prologue.tensors, problem.prologue.activation
    return search.context.runtime, problem.kind, problem.w, steps, extras, prologue
