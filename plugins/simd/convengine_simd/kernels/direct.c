// Direct convolution as an implicit GEMM, for the two passes that read the wide tensor: TO_NARROW and
// TO_FILTER. It takes any stride, dilation and padding.
//
// A task copies the patch of the wide tensor that one output tile of the narrow tensor reads, and multiplies
// it for a set of panels. In TO_NARROW, M is the tile's positions, K is taps by wide channels, and N is a
// panel of narrow channels. TO_FILTER swaps M and K, and a task sums over one split of the tiles for one set
// of wide channels. The packed filter is [group][panel][tap][wide channel][lane].

#include "gemm.h"
#include "output_tiles.h"

enum { L1_BYTES = 32 << 10 };

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long width, panels, panel_sets;  // A panel's channels, a group's panels, and the sets that tasks take.
    long channels, channel_sets;     // A task's wide channels, and the number of such sets in a group.
    long filter_rows;
    Patch patch;
    long position_steps[AXES], tap_steps[AXES];  // Index steps in the patch.
    int *positions, *window, *rows;              // The GEMM's offsets: into the patch, and into its result.
    real* panel;                                 // One panel of the output tile, as [position][lane].
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    Partition p = {.width = t->vectors * LANES, .filter_rows = taps_of(conv) * conv->wide_channels};
    p.panels = ceil_div(conv->narrow_channels, p.width);
    p.panel_sets = ceil_div(p.panels, t->panels);
    p.channels = conv->pass == TO_FILTER ? t->channels : conv->wide_channels;
    p.channel_sets = ceil_div(conv->wide_channels, p.channels);

    PatchAxis spans[AXES];
    // The patch holds the whole range that the windows cover or, if that is smaller, one piece for each tap.
    UNROLL (i, AXES) {
        const Axis* axis = &conv->axes[i];
        const long positions = tile_extent(conv, i),
                   covered = (positions - 1) * axis->stride + window_of(axis);
        const bool by_tap = axis->taps * positions < covered;
        spans[i] = by_tap ? (PatchAxis){axis->taps, axis->dilation, positions, axis->stride}
                          : (PatchAxis){1, 0, covered, 1};
        p.position_steps[i] = by_tap ? 1 : axis->stride;
        p.tap_steps[i] = by_tap ? positions : axis->dilation;
    }
    p.patch = take_patch(arena, &conv->wide, p.channels, spans);
    const long positions = t->rows * t->columns, elements = taps_of(conv) * p.channels;
    p.positions = TAKE(arena, int, positions);
    p.window = TAKE(arena, int, elements);
    p.rows = TAKE(arena, int, conv->pass == TO_FILTER ? elements : positions);
    p.panel = TAKE(arena, real, positions * p.width);
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    const long parts = conv->pass == TO_FILTER ? conv->tiling.splits : count_output_tiles(conv);
    const long panels = conv->groups * p.panels;
    return (Counts){parts * conv->groups * p.channel_sets * p.panel_sets, panels,
                    panels * p.filter_rows * p.width};
}

void move_direct_filter(const Call* call, long task) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &(Arena){0});
    const long first = task % p.panels * p.width, lanes = min(conv->narrow_channels - first, p.width);
    move_weights(call, call->packed + task * p.filter_rows * p.width,
                 (task / p.panels * conv->narrow_channels + first) * conv->filter_narrow,
                 (Extent){lanes, conv->filter_narrow}, whole_vectors(lanes),
                 (Extent){taps_of(conv), conv->filter_tap, conv->wide_channels * p.width},
                 (Extent){conv->wide_channels, conv->filter_wide, p.width});
}

static void tabulate_window(const ConvDescriptor* conv, const Partition* p, long channels) {
    long steps[AXES];
    UNROLL (i, AXES) steps[i] = p->tap_steps[i] * p->patch.pitches[i];
    int* table = p->window;
    for (long d = 0; d < conv->axes[DEPTH].taps; ++d)
        for (long h = 0; h < conv->axes[HEIGHT].taps; ++h)
            table = tabulate(table, d * steps[DEPTH] + h * steps[HEIGHT], conv->axes[WIDTH].taps,
                             steps[WIDTH], channels, p->patch.channel_pitch);
}

static PatchRegion region_of(const ConvDescriptor* conv, const Partition* p, const OutputTile* tile,
                             long channel, long channels) {
    PatchRegion region = {{tile->sample, channel, .gap = p->patch.spans[WIDTH].gap}, channels};
    UNROLL (i, AXES) {
        region.origin.at[i] = tile->at[i] * conv->axes[i].stride - conv->axes[i].before;
        region.counts[i] =
            p->patch.spans[i].count - (tile_extent(conv, i) - tile->counts[i]) * p->position_steps[i];
    }
    return region;
}

static void read_patch(const Call* call, const Partition* p, const OutputTile* tile, long channel,
                       long channels) {
    const PatchRegion region = region_of(call->conv, p, tile, channel, channels);
    fill_patch(&p->patch, &call->wide, &region);
    tabulate(p->positions, 0, tile->counts[HEIGHT], p->position_steps[HEIGHT] * p->patch.pitches[HEIGHT],
             tile->counts[WIDTH], p->position_steps[WIDTH] * p->patch.pitches[WIDTH]);
}

static void prefetch_patch_of(const Call* call, const Partition* p, const OutputTile* tile, long channel,
                              long channels) {
    const PatchRegion region = region_of(call->conv, p, tile, channel, channels);
    prefetch_patch(call->prefetches, &p->patch, &call->wide, &region);
}

static void move_panel(const Call* call, const Partition* p, const OutputTile* tile, long channel,
                       long lanes) {
    for (long row = 0; row < tile->counts[HEIGHT]; ++row) {
        const Block block = {p->panel + row * tile->counts[WIDTH] * p->width, p->width, lanes,
                             tile->counts[WIDTH]};
        const Position position = position_of(tile, channel, row);
        if (call->conv->pass == TO_FILTER) read_row(&block, whole_vectors(lanes), &call->narrow, &position);
        else write_row(call, &block, &position);
    }
}

static void compute_narrow(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const long group = pop_digit(&task, conv->groups), tiles = count_output_tiles(conv),
               number = pop_digit(&task, tiles);
    const OutputTile tile = output_tile_of(conv, number), next = output_tile_of(conv, (number + 1) % tiles);
    const long first = task * conv->tiling.panels, last = min(first + conv->tiling.panels, p.panels) - 1;
    const long positions = tile.counts[HEIGHT] * tile.counts[WIDTH];
    // Each term of a planar patch lies in a cache line of its own, so the weights must stay in the L1 cache.
    const long k_block =
        min(p.patch.is_planar ? L1_BYTES / (p.width * (long)sizeof(real)) : LONG_K_BLOCK, LONG_K_BLOCK);

    read_patch(call, &p, &tile, group * p.channels, p.channels);
    tabulate_window(conv, &p, p.channels);
    tabulate(p.rows, 0, 1, 0, positions, p.width);
    for (long panel = first; panel <= last; ++panel) {
        const long channel = group * conv->narrow_channels + panel * p.width;
        const long lanes = min(conv->narrow_channels - panel * p.width, p.width);
        clear_prefetches(call->prefetches);
        prefetch_output_tile(call->prefetches, &call->narrow, &tile, channel, lanes);
        if (panel == last) prefetch_patch_of(call, &p, &next, group * p.channels, p.channels);
        gemm(&(Gemm){.a = p.patch.values,
                     .b = call->packed + (group * p.panels + panel) * p.filter_rows * p.width,
                     .c = p.panel,
                     .a_rows = p.positions,
                     .a_terms = p.window,
                     .c_rows = p.rows,
                     .rows = positions,
                     .terms = p.filter_rows,
                     .vectors = ceil_div(lanes, LANES),
                     .b_pitch = p.width,
                     .k_block = k_block,
                     .prefetches = call->prefetches});
        move_panel(call, &p, &tile, channel, lanes);
    }
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const long first = pop_digit(&task, p.panel_sets) * conv->tiling.panels;
    const long last = min(first + conv->tiling.panels, p.panels) - 1;
    const long channel = pop_digit(&task, p.channel_sets) * p.channels;
    const long group = pop_digit(&task, conv->groups), split = task;
    const long channels = min(conv->wide_channels - channel, p.channels), tiles = count_output_tiles(conv);
    const long start = split * tiles / conv->tiling.splits, stop = (split + 1) * tiles / conv->tiling.splits;
    const long wide_start = group * conv->wide_channels + channel,
               narrow_start = group * conv->narrow_channels;
    real* sums = call->packed + (split * conv->groups + group) * p.panels * p.filter_rows * p.width;

    tabulate_window(conv, &p, channels);
    tabulate(p.rows, channel * p.width, taps_of(conv), conv->wide_channels * p.width, channels, p.width);
    for (long number = start; number < stop; ++number) {
        const OutputTile tile = output_tile_of(conv, number),
                         next = output_tile_of(conv, (number + 1) % tiles);
        read_patch(call, &p, &tile, wide_start, channels);
        for (long panel = first; panel <= last; ++panel) {
            const long lanes = min(conv->narrow_channels - panel * p.width, p.width);
            const long following = (panel == last ? first : panel + 1) * p.width;
            move_panel(call, &p, &tile, narrow_start + panel * p.width, lanes);
            clear_prefetches(call->prefetches);
            prefetch_output_tile(call->prefetches, &call->narrow, panel == last ? &next : &tile,
                                 narrow_start + following, min(conv->narrow_channels - following, p.width));
            if (panel == last) prefetch_patch_of(call, &p, &next, wide_start, channels);
            gemm(&(Gemm){.a = p.patch.values,
                         .b = p.panel,
                         .c = sums + panel * p.filter_rows * p.width,
                         .a_rows = p.window,
                         .a_terms = p.positions,
                         .c_rows = p.rows,
                         .rows = taps_of(conv) * channels,
                         .terms = tile.counts[HEIGHT] * tile.counts[WIDTH],
                         .vectors = ceil_div(lanes, LANES),
                         .b_pitch = p.width,
                         .adds = number > start,
                         .k_block = LONG_K_BLOCK,
                         .prefetches = call->prefetches});
        }
    }
}

const Method direct_to_narrow = {count, compute_narrow, move_direct_filter};
const Method direct_to_filter = {count, compute_filter, move_direct_filter};
