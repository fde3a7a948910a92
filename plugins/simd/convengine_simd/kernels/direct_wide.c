// Direct convolution as GEMMs, for the pass that writes the wide tensor (a conv's backward-data pass, or a
// deconv). It takes any stride, dilation and padding.
//
// A task accumulates one output tile of the wide tensor, for a set of panels. For each tap, it multiplies the
// narrow positions that contribute to the tile and adds the products at their destinations, so a stride
// inserts no zeros. A run is the taps of one GEMM: usually one. Few channels would leave most lanes idle, so
// with `merges` a run is a whole filter row, whose outputs are contiguous in the accumulator. The packed
// filter is [group][panel][run][narrow channel][lane].

#include "gemm.h"
#include "output_tiles.h"

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long width, panels, panel_sets;  // A panel's channels, a group's panels, and the sets that tasks take.
    long merged, runs, run_lanes;    // The taps in a run, the runs in the filter, and the lanes in one.
    long margin, row_pitch;          // The accumulator's spare columns at each side, and its row pitch.
    bool writes_once;  // Whether exactly one run writes each position, so that none needs to add.
    Patch patch;
    int *positions, *channels, *destinations;  // Offsets in the patch, and in the sums.
    real* sums;
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    Partition p = {.width = t->merges ? conv->wide_channels : t->vectors * LANES,
                   .merged = t->merges ? conv->axes[WIDTH].taps : 1};
    p.panels = ceil_div(conv->wide_channels, p.width);
    p.panel_sets = ceil_div(p.panels, t->panels);
    p.runs = taps_of(conv) / p.merged;
    p.run_lanes = whole_vectors(p.merged * p.width);
    p.margin = p.merged - 1;
    p.row_pitch = whole_vectors((t->columns + 2 * p.margin) * p.width + t->merges * LANES);

    PatchAxis spans[AXES];
    p.writes_once = !t->merges || p.merged * p.width == p.run_lanes;
    UNROLL (i, AXES) {
        const Axis* axis = &conv->axes[i];
        const long count = ceil_div(tile_extent(conv, i) + window_of(axis) - 1, axis->stride);
        spans[i] = (PatchAxis){1, 0, min(count, axis->narrow), 1};
        p.writes_once &= axis->taps == axis->stride && axis->dilation == 1 && axis->before >= 0 &&
                         axis->narrow * axis->stride >= axis->before + axis->wide;
    }
    p.patch = take_patch(arena, &conv->narrow, conv->narrow_channels, spans);
    p.positions = TAKE(arena, int, spans[HEIGHT].count* spans[WIDTH].count);
    p.destinations = TAKE(arena, int, spans[HEIGHT].count* spans[WIDTH].count);
    p.channels = TAKE(arena, int, conv->narrow_channels);
    p.sums = TAKE(arena, real, t->rows * p.row_pitch);
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    const long panels = conv->groups * p.panels,
               pieces = panels * p.runs / (conv->axes[WIDTH].taps / p.merged);
    return (Counts){count_output_tiles(conv) * conv->groups * p.panel_sets,
                    conv->tiling.merges ? pieces : panels,
                    panels * p.runs * conv->narrow_channels * p.run_lanes};
}

// Packs one merged run or, without `merges`, one panel.
static void pack(const Call* call, long task) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &(Arena){0});
    const bool merges = conv->tiling.merges;
    const long run_size = conv->narrow_channels * p.run_lanes, size = merges ? run_size : p.runs * run_size;
    real* values = call->packed + task * size;
    const long tap = merges ? pop_digit(&task, p.runs) * p.merged : 0;
    const long first = pop_digit(&task, p.panels) * p.width,
               lanes = min(conv->wide_channels - first, p.width);
    if (merges) clear(values, 0, size, 1);
    move_weights(
        call, values,
        task * conv->narrow_channels * conv->filter_narrow + first * conv->filter_wide +
            tap * conv->filter_tap,
        (Extent){lanes, conv->filter_wide}, merges ? lanes : whole_vectors(lanes),
        merges ? (Extent){p.merged, conv->filter_tap, p.width} : (Extent){p.runs, conv->filter_tap, run_size},
        (Extent){conv->narrow_channels, conv->filter_narrow, p.run_lanes});
}

// A range of narrow positions on one axis.
typedef struct {
    long first, count;
    long destination;  // The index in the tile that the first tap of the first position writes.
} NarrowRange;

// The narrow positions that contribute to the tile through any of `taps` taps, starting at `tap`.
INLINE NarrowRange narrow_range_of(const ConvDescriptor* conv, const OutputTile* tile, int i, long tap,
                                   long taps) {
    const Axis* axis = &conv->axes[i];
    const long shift = tap * axis->dilation - axis->before - tile->at[i];
    const long first = max(ceil_div(-shift - (taps - 1) * axis->dilation, axis->stride), 0);
    const long stop = min(ceil_div(tile->counts[i] - shift, axis->stride), axis->narrow);
    return (NarrowRange){first, max(stop - first, 0), first * axis->stride + shift};
}

// Adds the products of one run of taps to the accumulator.
static void add_run(const Call* call, const Partition* p, const OutputTile* tile, const Position* origin,
                    long run, const real* weights, long lanes) {
    const ConvDescriptor* conv = call->conv;
    const long column = pop_digit(&run, conv->axes[WIDTH].taps / p->merged),
               row = pop_digit(&run, conv->axes[HEIGHT].taps);
    const NarrowRange ranges[] = {narrow_range_of(conv, tile, DEPTH, run, 1),
                                  narrow_range_of(conv, tile, HEIGHT, row, 1),
                                  narrow_range_of(conv, tile, WIDTH, column, p->merged)};
    const long rows = ranges[DEPTH].count * ranges[HEIGHT].count, columns = ranges[WIDTH].count;
    long start = 0;
    UNROLL (i, AXES) start += (ranges[i].first - origin->at[i]) * p->patch.pitches[i];
    const long destination =
        ranges[HEIGHT].destination * p->row_pitch + (p->margin + ranges[WIDTH].destination) * p->width;
    const long down = conv->axes[HEIGHT].stride * p->row_pitch, across = conv->axes[WIDTH].stride * p->width;
    // Where neighbouring columns overlap, each update would wait for the previous store, so rows go
    // innermost.
    if (p->merged > conv->axes[WIDTH].stride) {
        tabulate(p->positions, start, columns, p->patch.pitches[WIDTH], rows, p->patch.pitches[HEIGHT]);
        tabulate(p->destinations, destination, columns, across, rows, down);
    } else {
        tabulate(p->positions, start, rows, p->patch.pitches[HEIGHT], columns, p->patch.pitches[WIDTH]);
        tabulate(p->destinations, destination, rows, down, columns, across);
    }
    for (long lane = 0; lane < lanes; lane += conv->tiling.vectors * LANES) {
        gemm(&(Gemm){.a = p->patch.values,
                     .b = weights + lane,
                     .c = p->sums + lane,
                     .a_rows = p->positions,
                     .a_terms = p->channels,
                     .c_rows = p->destinations,
                     .rows = rows * columns,
                     .terms = conv->narrow_channels,
                     .vectors = min(ceil_div(lanes - lane, LANES), conv->tiling.vectors),
                     .b_pitch = p->run_lanes,
                     .adds = !p->writes_once,
                     .k_block = LONG_K_BLOCK,
                     .prefetches = call->prefetches});
    }
}

static PatchRegion region_of(const ConvDescriptor* conv, const OutputTile* tile, long group) {
    PatchRegion region = {{tile->sample, group * conv->narrow_channels, .gap = 1}, conv->narrow_channels};
    UNROLL (i, AXES) {
        const NarrowRange range = narrow_range_of(conv, tile, i, 0, conv->axes[i].taps);
        region.origin.at[i] = range.first;
        region.counts[i] = range.count;
    }
    return region;
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const long group = pop_digit(&task, conv->groups), tiles = count_output_tiles(conv),
               number = pop_digit(&task, tiles);
    const OutputTile tile = output_tile_of(conv, number), next = output_tile_of(conv, (number + 1) % tiles);
    const PatchRegion region = region_of(conv, &tile, group), next_region = region_of(conv, &next, group);
    const long first = task * conv->tiling.panels, last = min(first + conv->tiling.panels, p.panels) - 1;
    const long run_size = conv->narrow_channels * p.run_lanes;

    fill_patch(&p.patch, &call->narrow, &region);
    tabulate(p.channels, 0, 1, 0, conv->narrow_channels, p.patch.channel_pitch);
    for (long panel = first; panel <= last; ++panel) {
        const long channel = group * conv->wide_channels + panel * p.width;
        const long lanes = min(conv->wide_channels - panel * p.width, p.width);
        const real* weights = call->packed + (group * p.panels + panel) * p.runs * run_size;
        clear_prefetches(call->prefetches);
        prefetch_output_tile(call->prefetches, &call->wide, &tile, channel, lanes);
        if (panel == last) prefetch_patch(call->prefetches, &p.patch, &call->narrow, &next_region);
        if (!p.writes_once) clear(p.sums, 0, tile.counts[HEIGHT] * p.row_pitch, 1);
        for (long run = 0; run < p.runs; ++run)
            add_run(call, &p, &tile, &region.origin, run, weights + run * run_size, p.merged * lanes);
        for (long row = 0; row < tile.counts[HEIGHT]; ++row) {
            const Block block = {p.sums + row * p.row_pitch + p.margin * p.width, p.width, lanes,
                                 tile.counts[WIDTH]};
            const Position position = position_of(&tile, channel, row);
            write_row(call, &block, &position);
        }
    }
}

const Method direct_to_wide = {count, compute, pack};
