"""What the methods' cost models share. A cycle is the time of one multiply-add of vectors.

The guesses only rank tilings. The contest times the few best.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

MOVE_CYCLES = 5  # For a vector between a tensor and a buffer.
CALL_CYCLES = 60  # For a row, or a matrix product.
TASK_CYCLES = 600
_L2_BYTES = 512 * 2**10  # What a core can count on in its own cache.
_SHARED_CACHE_BYTES_PER_CYCLE = 8
_CACHED_TENSOR_BYTES = 4 * 2**20  # For each thread. They are then mostly in some cache.
_FORK_JOIN_CYCLES = 6000  # To start the other threads, and to bring the result back from their caches.


class Machine(NamedTuple):
    lanes: int
    max_vectors: int  # In a panel.
    itemsize: int
    threads: int

    def wall_cycles(self, tasks: int, task_cycles: float, spread_cycles: float = 0) -> float:
        """`spread_cycles` is work that divides evenly. Threads never finish quite together."""
        if self.threads == 1:
            return tasks * (task_cycles + TASK_CYCLES) + spread_cycles
        rounds = ceil_div(tasks, self.threads) + 0.05
        return rounds * (task_cycles + TASK_CYCLES) + spread_cycles / self.threads + _FORK_JOIN_CYCLES

    def shared_cache_cycles(self, elements: float) -> float:
        """To fetch them from a cache that the cores share."""
        return elements * self.itemsize / _SHARED_CACHE_BYTES_PER_CYCLE

    def spill(self, elements: float) -> float:
        """The share of a working set that does not stay near, from 0 to 1."""
        return max(1 - _L2_BYTES / (elements * self.itemsize), 0)

    def panel_vectors(self, channels: int) -> list[int]:
        """The best number, and smaller ones that leave more panels for many threads."""
        total = ceil_div(channels, self.lanes)
        best = min(range(1, self.max_vectors + 1), key=lambda n: (self.row_cycles(total, n), n))
        return [best, *(n for n in (2, 1) if n < best and self.threads > total // best)]

    def row_cycles(self, vectors: int, in_panel: int) -> float:
        """For one row and term of a product. Narrow panels load more for each multiplication."""
        whole, rest = divmod(vectors, in_panel)
        return sum(count * max(n + 0.2, 1.6) for count, n in ((whole, in_panel), (rest > 0, rest)))

    def part_sizes(self, count: int) -> list[int]:
        """Sizes that cut `count` into even parts, up to as many as the threads could use."""
        parts = (2**power for power in range((2 * self.threads).bit_length()))
        return sorted({ceil_div(count, number) for number in parts}, reverse=True)

    def split_counts(self, conv: ConvDescriptor, tasks: int, parts: int) -> list[int]:
        """Numbers of shares that fill the threads, given `tasks` for each."""
        if conv.pass_ is not Pass.TO_FILTER:
            return [parts]
        filling = self.threads // math.gcd(tasks, self.threads)
        return sorted({min(count, parts) for count in (1, ceil_div(self.threads, tasks), filling)})


class Estimate(NamedTuple):
    cycles: float
    tiling: Tiling
    kind: Hashable = None  # Of guesses of one kind, only the best is offered.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_size(extent: int, limit: int, unit: int = 1) -> int:
    """The size, about `limit` at most, that cuts `extent` into even parts of whole units."""
    size = ceil_div(extent, ceil_div(extent, max(limit, 1)))
    return min(ceil_div(size, unit) * unit, extent)


def output_tiles(
    conv: ConvDescriptor, machine: Machine, sizes: tuple[int, ...]
) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and the count of boxes, for about each of `sizes` places in one."""
    depth, height, width = conv.extents
    seen = set()
    per_thread = ceil_div(conv.batch * depth * height * width * 3 // 4, machine.threads)
    for positions in (*sizes, min(max(per_thread, sizes[0]), sizes[-1])):
        columns = even_size(width, positions * 4 // 3, machine.lanes if positions > 2 * machine.lanes else 1)
        rows = even_size(height, positions * 4 // 3 // columns)
        if (rows, columns) not in seen:
            seen.add((rows, columns))
            yield rows, columns, conv.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)


def channel_blocks(conv: ConvDescriptor, machine: Machine) -> list[int]:
    """How many of the source's channels a task might take."""
    if conv.pass_ is not Pass.TO_FILTER:
        return [conv.inputs]
    return sorted({even_size(conv.inputs, limit, machine.lanes) for limit in (16, 32, 64, 128, 256, 512)})


def fits_cache(conv: ConvDescriptor, machine: Machine) -> int:
    return int(conv.problem.x.span_bytes + conv.problem.y.span_bytes < machine.threads * _CACHED_TENSOR_BYTES)


def filter_cycles(conv: ConvDescriptor, machine: Machine, elements: int, splits: int) -> float:
    """To pack the weights, or to add up the shares and unpack them."""
    if conv.problem.prepacked:
        return 0
    copies = splits if conv.pass_ is Pass.TO_FILTER else 1
    return elements / machine.lanes * MOVE_CYCLES + copies * machine.shared_cache_cycles(elements)
