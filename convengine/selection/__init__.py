"""Lazy selection by timing, for any kind of work: nothing here knows about convolution."""

from convengine.selection.cache import SelectionCache, Store
from convengine.selection.store import SqliteStore
from convengine.selection.tuner import Race, fastest

__all__ = ["Race", "SelectionCache", "SqliteStore", "Store", "fastest"]
