// Depthwise convolutions on row-major (NCHW) tensors, with one lane for each column, so that nothing is
// transposed.
//
// It uses the depthwise microkernel with rows and columns swapped: the filter slides down a plane, and each
// tap along the width reads a shifted view of the plane. A stride along the width splits the plane into
// phases. The filter must have one tap in depth, a pass that writes the wide tensor must have stride 1, and
// there is no backward-filter pass. The packed filter is [channel][tap].
//
// A task computes one output tile for a set of channels, one channel at a time.

#include "depthwise_row.h"
#include "output_tiles.h"

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long phases, pitch, rows, phase_size, target_pitch;  // All but the last describe the copy of the source.
    real *source, *target, *weights, *bias;
    TapRun* runs;
    SourceRow* source_rows;
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    const Axis *h = &conv->axes[HEIGHT], *w = &conv->axes[WIDTH];
    Partition p = {.phases = min(w->stride, window_of(w)), .target_pitch = whole_vectors(t->columns)};
    p.pitch = odd_vectors(p.target_pitch + (window_of(w) - 1) / w->stride);
    p.rows = (t->rows - 1) * h->stride + window_of(h);
    p.phase_size = p.rows * p.pitch;
    p.source = TAKE(arena, real, p.phases * p.phase_size + LANES);
    p.target = TAKE(arena, real, t->rows * p.target_pitch);
    p.weights = TAKE(arena, real, taps_of(conv) * LANES);
    p.bias = TAKE(arena, real, p.target_pitch);
    p.runs = TAKE(arena, TapRun, h->taps);
    p.source_rows = TAKE(arena, SourceRow, w->taps);
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    partition_of(conv, arena);
    const long sets = ceil_div(conv->groups, conv->tiling.channels);
    return (Counts){count_output_tiles(conv) * sets, sets, conv->groups * taps_of(conv)};
}

static void pack(const Call* call, long task) {
    const ConvDescriptor* conv = call->conv;
    const long first = task * conv->tiling.channels, taps = taps_of(conv);
    move_weights(call, call->packed + first * taps, first * conv->filter_narrow,
                 (Extent){taps, conv->filter_tap}, taps,
                 (Extent){min(conv->groups - first, conv->tiling.channels), conv->filter_narrow, taps},
                 (Extent){1});
}

// Broadcasts one channel's weights and bias to whole vectors.
static void spread_weights(const Call* call, const Partition* p, long channel) {
    const long rows = call->conv->axes[HEIGHT].taps, columns = call->conv->axes[WIDTH].taps;
    const real* weight = call->packed + channel * rows * columns;
    for (long row = 0; row < rows; ++row)
        for (long column = 0; column < columns; ++column)
            store(p->weights + (column * rows + row) * LANES, splat(*weight++));
    for (long i = 0; call->bias && i < p->target_pitch; i += LANES)
        store(p->bias + i, splat(call->bias[channel]));
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const Axis *h = &conv->axes[HEIGHT], *w = &conv->axes[WIDTH];
    const Tensor* source = source_of(call);
    const long first =
        pop_digit(&task, ceil_div(conv->groups, conv->tiling.channels)) * conv->tiling.channels;
    const OutputTile tile = output_tile_of(conv, task);
    Position origin = {tile.sample, first, .gap = w->stride};
    UNROLL (i, AXES) origin.at[i] = first_source_index(conv, i, tile.at[i]);
    origin.at[HEIGHT] = max(origin.at[HEIGHT], 0);
    const bool has_depth = origin.at[DEPTH] >= 0 && origin.at[DEPTH] < source->extents[DEPTH];
    const long rows = has_depth ? max(min(source->extents[HEIGHT] - origin.at[HEIGHT], p.rows), 0) : 0;
    const long columns = tile.counts[WIDTH] + (window_of(w) - 1) / w->stride;

    // The padding stays zero from one channel to the next, and the copies start on whole vectors.
    real* planes = p.source + (-max(ceil_div(-origin.at[WIDTH], w->stride), 0) & (LANES - 1));
    clear(p.source, 0, p.phases * p.phase_size + LANES, 1);
    for (long tap = 0; tap < w->taps; ++tap) {
        const long shift = (conv->pass == TO_WIDE ? w->taps - 1 - tap : tap) * w->dilation;
        p.source_rows[tap] =
            (SourceRow){planes + shift % w->stride * p.phase_size + shift / w->stride, tap * h->taps * LANES};
    }
    int run_count;
    find_runs(conv, HEIGHT, tile.at[HEIGHT], origin.at[HEIGHT], p.runs, &run_count);
    const RowArguments args = {.source_rows = p.source_rows,
                               .source_rows_end = p.source_rows + w->taps,
                               .runs = p.runs,
                               .runs_end = p.runs + run_count,
                               .pitch = p.pitch,
                               .step = h->stride * p.pitch,
                               .limit = rows * p.pitch,
                               .filter = p.weights,
                               .target = p.target,
                               .tap_step = tap_step_of(conv, HEIGHT) * LANES,
                               .target_step = p.target_pitch,
                               .vectors = ceil_div(tile.counts[WIDTH], LANES),
                               .source_lanes = LANES,
                               .target_lanes = LANES,
                               .prefetches = call->prefetches,
                               .lines = conv->tiling.fits_cache ? 0 : 1 + h->stride * w->stride};

    for (long channel = first; channel < min(first + conv->tiling.channels, conv->groups); ++channel) {
        Position position = origin;
        position.channel = channel;
        for (long phase = 0; phase < p.phases; ++phase, ++position.at[WIDTH])
            read_plane(&(Block){planes + phase * p.phase_size, p.pitch, columns, rows}, source, &position);
        if (args.lines) {
            clear_prefetches(call->prefetches);
            prefetch_output_tile(call->prefetches, target_of(call), &tile, channel, 1);
            const Position next = {
                tile.sample, channel + 1, {origin.at[DEPTH], origin.at[HEIGHT], origin.at[WIDTH]}, 1};
            prefetch_rows(call->prefetches, source, next, 1, columns * w->stride, rows, 1);
        }
        spread_weights(call, &p, channel);
        convolve_row(&args, tile.counts[HEIGHT]);
        position = position_of(&tile, channel, 0);
        write_plane(call, &(Block){p.target, p.target_pitch, tile.counts[WIDTH], tile.counts[HEIGHT]},
                    &position, p.bias);
    }
}

const Method planar = {count, compute, pack};
