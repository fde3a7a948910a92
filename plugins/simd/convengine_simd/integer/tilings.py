"""Ways to divide a quantized layer into tasks, each with an estimate of its cycles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from convengine_simd.costs import ceil_div, even_size
from convengine_simd.integer.layer import Layer, Tiling

_POSITIONS = 32, 64, 128, 256, 512, 1024  # Of a task.
_COLUMNS = 16, 32, 64  # Of a depthwise task.
_STRIP_VECTORS = 4
_TILE_ROWS = _TILE_WORDS = 16
_TASK_CYCLES, _STRIP_CYCLES, _TEAM_CYCLES = 300, 80, 2500
_FINISH_CYCLES = 4  # For a vector of results.
_COLD_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 5, 10  # From memory, and from the cache that cores share.
_WINOGRAD_BATCH = 24  # The tiles that share a pass over the weights.
_MAX_WINOGRAD_INPUTS = 2**29 // (9 * 255 * 128)
_L1_BYTES, _L2_BYTES = 32 * 2**10, 2**20


class Machine(NamedTuple):
    """What the costs depend on."""

    lanes: int
    terms: int  # In a word.
    has_tiles: bool
    threads: int
    # A tiling that won on other extents. If given, only tilings like it, with the same packing, are tried.
    like: Tiling | None = None


class Estimate(NamedTuple):
    """A tiling with its cost. Of those with the same `kind`, only the best is worth timing."""

    cycles: float
    tiling: Tiling
    kind: tuple[int, ...]


def products(layer: Layer, m: Machine) -> Iterator[Estimate]:
    """Those of product.c."""
    depth, height, width = layer.axes
    span = width.taps if width.dilation == 1 else 1
    step = 1 if width.taps == 1 else width.stride
    for merges in _merges(layer, m):
        inputs, vectors = merges * layer.inputs, ceil_div(merges * layer.outputs, m.lanes)
        words, segments, blocks = ceil_div(span * inputs, m.terms), layer.taps // span, layer.groups // merges
        # For one position and one vector of channels.
        products = (
            ceil_div(words, _TILE_WORDS) * (1.3 if vectors > 1 else 2) if m.has_tiles else words * 2 / m.terms
        )
        for (rows, columns), (sets, strips) in itertools.product(_tiles(layer, m), _sets(vectors, m)):
            own, pitch = min(strips * _STRIP_VECTORS, vectors), columns + (width.window - 1) // step
            computed = rows * columns + 1
            if m.has_tiles:
                computed = ceil_div((rows - 1) * pitch + columns, _TILE_ROWS) * _TILE_ROWS + _TILE_ROWS // 4
            pixels = (
                depth.taps * ((rows - 1) * min(height.stride, height.taps) + height.window) * pitch * step
            )
            copied = pixels * inputs * 4 / m.terms
            weights = own * m.lanes * 4 * words * segments
            task = own * (computed * products * segments + rows * columns * _FINISH_CYCLES)
            task += copied / (16 if copied < _L1_BYTES else 12) + pixels * 2 * (blocks > 1)
            task += _TASK_CYCLES + strips * _STRIP_CYCLES
            task += (weights * blocks + copied > _L2_BYTES) * weights / _SHARED_BYTES_A_CYCLE
            fetching = weights * blocks * ceil_div(sets, m.threads) / _COLD_BYTES_A_CYCLE
            cycles = _wall_cycles(layer, m, rows, columns, sets * blocks, task) + fetching
            tiling = Tiling(m.threads, rows, columns, strips, merges)
            yield Estimate(cycles, tiling, (merges, (rows * columns).bit_length(), sets))


def depthwise(layer: Layer, m: Machine) -> Iterator[Estimate]:
    """Those of depthwise.c."""
    if not layer.inputs == layer.outputs == 1 < layer.groups:
        return
    depth, height, width = layer.axes
    vectors, words = ceil_div(layer.groups, m.lanes), layer.taps // width.taps * ceil_div(width.taps, m.terms)
    all_columns = {even_size(width.narrow, limit) for limit in _limits(_COLUMNS, m.like and m.like.columns)}
    all_parts = (2, 8) if m.like else (1, 2, 4, 8, 16)
    all_rows = {even_size(height.narrow, max(height.narrow // parts, 1)) for parts in all_parts}
    for rows, columns, (sets, strips) in itertools.product(all_rows, all_columns, _sets(vectors, m)):
        own = min(strips * _STRIP_VECTORS, vectors)
        wide_rows, wide_columns = (
            (rows - 1) * height.stride + height.window,
            (columns - 1) * width.stride + width.window,
        )
        ring = depth.taps * height.window * (columns + width.taps) * 4 * _STRIP_VECTORS * m.lanes
        task = own * depth.taps * wide_rows * wide_columns * 1.5
        task += (
            own * rows * (columns + -columns % 4) * (words * (1 if ring < _L1_BYTES else 2) + _FINISH_CYCLES)
        )
        task += _TASK_CYCLES + strips * _STRIP_CYCLES * (rows + 1)
        task += (wide_rows * wide_columns * layer.groups > _L2_BYTES / 4) * task / 4
        tiling = Tiling(m.threads, rows, columns, strips, layer.groups)
        yield Estimate(_wall_cycles(layer, m, rows, columns, sets, task), tiling, (columns, sets))


def winograd(layer: Layer, m: Machine) -> Iterator[Estimate]:
    """Those of winograd.c."""
    depth, height, width = layer.axes
    fits = depth.taps == 1 and all(
        (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in (height, width)
    )
    if not fits or m.terms != 2 or not m.lanes <= layer.inputs <= _MAX_WINOGRAD_INPUTS:
        return
    vectors, words = ceil_div(layer.outputs, m.lanes), ceil_div(layer.inputs, m.terms)
    even = {(rows + rows % 2, columns + columns % 2) for rows, columns in _tiles(layer, m)}
    for (rows, columns), (sets, strips) in itertools.product(even, _sets(vectors, m)):
        own, tiles = min(strips * _STRIP_VECTORS, vectors), rows * columns // 4
        weights = own * m.lanes * 4 * 16 * words
        task: float = own * (max(tiles, 4) + 1) * (16 * (words + 2) + 16 + 4 * _FINISH_CYCLES)
        task += tiles * words / m.lanes * 40 + _TASK_CYCLES + strips * _STRIP_CYCLES
        task += ceil_div(tiles, _WINOGRAD_BATCH) * weights / _SHARED_BYTES_A_CYCLE / 4
        fetching = weights * layer.groups * ceil_div(sets, m.threads) / _COLD_BYTES_A_CYCLE
        cycles = _wall_cycles(layer, m, rows, columns, sets * layer.groups, task) + fetching
        yield Estimate(cycles, Tiling(m.threads, rows, columns, strips), (tiles.bit_length(), sets))


def _wall_cycles(
    layer: Layer, m: Machine, rows: int, columns: int, repeats: int, task_cycles: float
) -> float:
    depth, height, width = layer.axes
    tasks = (
        repeats * layer.batch * depth.narrow * ceil_div(height.narrow, rows) * ceil_div(width.narrow, columns)
    )
    # Threads never run quite in step, so one waits for a part of another's last task.
    return (ceil_div(tasks, m.threads) + 0.1 * (m.threads > 1)) * task_cycles + _TEAM_CYCLES * (m.threads > 1)


def _merges(layer: Layer, m: Machine) -> list[int]:
    """The numbers of groups that might be computed as one: they fill up to a strip."""
    if m.like:
        return [m.like.merges]
    divisors = [count for count in range(1, min(layer.groups, 4 * m.lanes) + 1) if not layer.groups % count]
    return [count for count in divisors if count == 1 or count * layer.outputs <= 4 * m.lanes][-4:]


def _limits(limits: tuple[int, ...], lent: int | None) -> tuple[int, ...]:
    """All the limits on a size or, if a tiling is lent, one that its size is within."""
    return (next((each for each in limits[1:] if each >= lent), limits[-1]),) if lent else limits


def _tiles(layer: Layer, m: Machine) -> set[tuple[int, int]]:
    """The rows and columns that a task might take."""
    _, height, width = layer.axes
    limits = _limits(_POSITIONS, m.like and m.like.rows * m.like.columns)
    tiles = {
        (even_size(height.narrow, limit // width.narrow), width.narrow)
        for limit in limits
        if limit >= width.narrow
    }
    tiles |= (
        {(ceil_div(height.narrow, m.threads), width.narrow)}
        if height.narrow * width.narrow <= _POSITIONS[-1]
        else set()
    )
    for limit in (each for each in limits if each < width.narrow):
        count = ceil_div(width.narrow, limit)
        for pieces in (count, ceil_div(count, m.threads) * m.threads) if height.narrow == 1 else ():
            tiles.add((1, ceil_div(width.narrow, pieces * _TILE_ROWS) * _TILE_ROWS))
        tiles.add((even_size(height.narrow, 4), ceil_div(width.narrow, count)))
    return tiles


def _sets(vectors: int, m: Machine) -> set[tuple[int, int]]:
    """Into how many sets a block's strips might be divided, each with the strips of one."""
    strips = ceil_div(vectors, _STRIP_VECTORS)
    counts = (
        (1, m.threads, ceil_div(strips, m.like.strips)) if m.like else (1, 2, 4, 8, m.threads, 2 * m.threads)
    )
    sizes = {ceil_div(strips, count) for count in counts}
    return {(ceil_div(strips, size), size) for size in sizes}
