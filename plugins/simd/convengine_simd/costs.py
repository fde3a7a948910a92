"""What the methods' cost models share. A cycle is the time of one multiply-add of vectors.

The estimates only rank tilings. The best few are then timed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

MOVE_CYCLES = 5  # To move one vector between a tensor and a buffer.
CALL_CYCLES = 60  # The overhead of one call that copies a row or runs a GEMM.
TASK_CYCLES = 600
_L2_BYTES = 512 * 2**10  # The private cache that a core can count on.
_SHARED_CACHE_BYTES_PER_CYCLE = 8
_CACHED_TENSOR_BYTES = 4 * 2**20  # For each thread. Smaller tensors are mostly in some cache.
_FORK_JOIN_CYCLES = 6000  # To start the other threads, and to bring the result back from their caches.


class Machine(NamedTuple):
    """The processor as the cost models see it: its vectors and its threads."""

    lanes: int
    max_vectors: int  # In a panel.
    itemsize: int
    threads: int
    # A tiling that won on other extents. If given, only tilings like it, with the same packing, are tried.
    like: Tiling | None = None

    def wall_cycles(self, tasks: int, task_cycles: float, spread_cycles: float = 0) -> float:
        """The elapsed cycles for `tasks` equal tasks, plus `spread_cycles` of work that divides evenly.

        A small margin is added, because threads never finish quite together.
        """
        if self.threads == 1:
            return tasks * (task_cycles + TASK_CYCLES) + spread_cycles
        rounds = ceil_div(tasks, self.threads) + 0.05
        return rounds * (task_cycles + TASK_CYCLES) + spread_cycles / self.threads + _FORK_JOIN_CYCLES

    def shared_cache_cycles(self, elements: float) -> float:
        """The cycles to fetch that many elements from the cache that the cores share."""
        return elements * self.itemsize / _SHARED_CACHE_BYTES_PER_CYCLE

    def spill(self, elements: float) -> float:
        """The fraction of a working set that does not fit in a core's private cache."""
        return max(1 - _L2_BYTES / (elements * self.itemsize), 0)

    def panel_vectors(self, channels: int) -> list[int]:
        """The panel widths to try, in vectors: the best, and smaller ones if threads would lack panels."""
        if self.like:
            return [self.like.vectors]
        total = ceil_div(channels, self.lanes)
        best = min(range(1, self.max_vectors + 1), key=lambda n: (self.row_cycles(total, n), n))
        return [best, *(n for n in (2, 1) if n < best and self.threads > total // best)]

    def row_cycles(self, vectors: int, in_panel: int) -> float:
        """The cycles for one row and one term of a GEMM. Small panels load more for each multiply-add."""
        whole, rest = divmod(vectors, in_panel)
        return whole * max(in_panel + 0.2, 1.6) + (rest > 0) * max(rest + 0.2, 1.6)

    def part_sizes(self, count: int) -> list[int]:
        """The sizes that cut `count` into even parts, up to as many parts as the threads could use."""
        return _part_sizes(count, self.threads)

    def split_counts(self, conv: ConvDescriptor, tasks: int, parts: int) -> list[int]:
        """The split-K factors that keep all threads busy, if each split has `tasks` tasks.

        Only a backward-filter pass splits its sum. In the others, each of the `parts` is independent.
        """
        if conv.pass_ is not Pass.TO_FILTER:
            return [parts]
        filling = self.threads // math.gcd(tasks, self.threads)
        return sorted({min(count, parts) for count in (1, ceil_div(self.threads, tasks), filling)})


@functools.lru_cache(256)
def _part_sizes(count: int, threads: int) -> list[int]:
    parts = (2**power for power in range((2 * threads).bit_length()))
    return sorted({ceil_div(count, number) for number in parts}, reverse=True)


class Estimate(NamedTuple):
    """A tiling with its estimated cost."""

    cycles: float
    tiling: Tiling
    kind: Hashable = None  # Among estimates of one kind, only the best is offered.


def ceil_div(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


def even_size(extent: int, limit: int, unit: int = 1) -> int:
    """The size, about `limit` at most, that cuts `extent` into even parts of whole units."""
    size = ceil_div(extent, ceil_div(extent, max(limit, 1)))
    return min(ceil_div(size, unit) * unit, extent)


def output_tiles(
    conv: ConvDescriptor, machine: Machine, sizes: tuple[int, ...]
) -> Iterator[tuple[int, int, int]]:
    """The rows, columns and number of output tiles, for tiles of about each of `sizes` positions."""
    depth, height, width = conv.extents
    seen = set()
    per_thread = ceil_div(conv.batch * depth * height * width * 3 // 4, machine.threads)
    if machine.like:
        lent = min(max(machine.like.rows * machine.like.columns, sizes[3]), sizes[-1])
        # With few tiles for each thread, smaller ones may divide the work more evenly.
        sizes = (lent,) if per_thread > 4 * lent else (lent // 2, lent)
    for positions in (*sizes, min(max(per_thread, sizes[0]), sizes[-1])):
        columns = even_size(width, positions * 4 // 3, machine.lanes if positions > 2 * machine.lanes else 1)
        rows = even_size(height, positions * 4 // 3 // columns)
        if (rows, columns) not in seen:
            seen.add((rows, columns))
            yield rows, columns, conv.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)


def channel_blocks(conv: ConvDescriptor, machine: Machine) -> list[int]:
    """The numbers of source channels that one task might take."""
    if conv.pass_ is not Pass.TO_FILTER:
        return [conv.inputs]
    if machine.like:
        return [machine.like.channels]
    return sorted({even_size(conv.inputs, limit, machine.lanes) for limit in (16, 32, 64, 128, 256, 512)})


def fits_cache(conv: ConvDescriptor, machine: Machine) -> int:
    """1 if the activations are small enough to stay cached, so that prefetching is a waste, else 0."""
    return int(conv.problem.x.span_bytes + conv.problem.y.span_bytes < machine.threads * _CACHED_TENSOR_BYTES)


def filter_cycles(conv: ConvDescriptor, machine: Machine, elements: int, splits: int) -> float:
    """The cycles to pack the weights, or to reduce the split-K partial sums and unpack them."""
    if conv.problem.prepacked:
        return 0
    copies = splits if conv.pass_ is Pass.TO_FILTER else 1
    return elements / machine.lanes * MOVE_CYCLES + copies * machine.shared_cache_cycles(elements)
