// Winograd's algorithm, in all three passes. The tiling's `rows` and `columns` are the transform's points,
// and the depth is not transformed. On each axis the stride or the dilation must be 1, and the padding at the
// start must not be negative. The filter has at most FILTER_VECTORS taps.
//
// A task takes a block of tiles and a set of panels. It transforms the tiles, runs one GEMM for each point,
// and transforms back, all within its own scratch. In a backward-filter pass, it sums over one split of the
// tiles for one set of source channels. The packed filter is [group][panel][target phase][point][source
// phase][source channel][lane].

#include "product.h"
#include "transforms.h"
#include "winograd_tiles.h"

enum { STRIP_COLUMNS = 64, FILTER_VECTORS = 512 };  // These keep a transform within the L1 cache.

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    AxisTiling tilings[AXES];
    long points, source_phases, target_phases, tiles;
    long width, panels, panel_sets;  // A panel's channels, a group's panels, and the sets that tasks take.
    long channels, channel_sets;     // A task's source channels, and the number of such sets in a group.
    long point_size, panel_size;     // In the packed filter.
    long strip_tiles, strip_pitch;
    long source_pitch, target_pitch;  // From one point to the next.
    real* strip;                      // Rows of vectors.
    // [point][tile][phase][channel] or, in a backward-filter pass, [point][phase][vector][tile][lane].
    real* sources;
    long tile_step, phase_step, channel_step;    // In `sources`. The last holds from one vector to the next.
    real* targets;                               // [phase of the width][point][tile][lane]
    int *source_tiles, *source_channels, *rows;  // The offsets of a backward-filter pass's GEMM.
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    Partition p = {.tilings = {axis_tiling_of(conv, DEPTH, 1), axis_tiling_of(conv, HEIGHT, t->rows),
                               axis_tiling_of(conv, WIDTH, t->columns)},
                   .points = t->rows * t->columns,
                   .source_phases = 1,
                   .target_phases = 1,
                   .width = t->vectors * LANES};
    UNROLL (i, AXES) {
        p.source_phases *= p.tilings[i].source_phases;
        p.target_phases *= p.tilings[i].target_phases;
    }
    p.tiles = count_tiles(conv, p.tilings);
    p.panels = ceil_div(outputs_of(conv), p.width);
    p.panel_sets = ceil_div(p.panels, t->panels);
    p.channels = conv->pass == TO_FILTER ? t->channels : inputs_of(conv);
    p.channel_sets = ceil_div(inputs_of(conv), p.channels);
    p.point_size = odd_vectors(p.source_phases * inputs_of(conv) * p.width);
    p.panel_size = p.target_phases * p.points * p.point_size;

    const AxisTiling* w = &p.tilings[WIDTH];
    const long phases = w->interleaved * w->target_phases, terms = p.source_phases * p.channels;
    p.strip_tiles = max(STRIP_COLUMNS / (w->size * phases), 1);
    p.strip_pitch = odd_vectors((p.strip_tiles * w->size + w->points * t->pieces) * phases * LANES);
    const bool to_filter = conv->pass == TO_FILTER;
    const long padded_terms = p.source_phases * whole_vectors(p.channels);
    p.channel_step = to_filter ? t->tiles : 1;
    p.phase_step = whole_vectors(p.channels) * p.channel_step;
    p.tile_step = to_filter ? LANES : odd_vectors(padded_terms);
    p.source_pitch = odd_vectors((to_filter ? padded_terms : p.tile_step) * t->tiles);
    p.target_pitch = odd_vectors(t->tiles * p.width);
    p.strip = TAKE(arena, real, t->rows * p.strip_pitch);
    p.sources = TAKE(arena, real, p.points * p.source_pitch);
    p.targets = TAKE(arena, real, w->target_phases * p.points * p.target_pitch);
    p.source_tiles = TAKE(arena, int, to_filter * t->tiles);
    p.source_channels = TAKE(arena, int, to_filter* terms);
    p.rows = TAKE(arena, int, to_filter* terms);
    return p;
}

INLINE long filter_channels(const ConvDescriptor* conv) { return min(FILTER_VECTORS / taps_of(conv), LANES); }

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    const long parts = conv->pass == TO_FILTER ? conv->tiling.splits : ceil_div(p.tiles, conv->tiling.tiles);
    const long panels = conv->groups * p.panels;
    return (Counts){parts * conv->groups * p.channel_sets * p.panel_sets,
                    panels * ceil_div(inputs_of(conv), filter_channels(conv)), panels * p.panel_size};
}

// Transforms `taps`, as [tap][channel], into the packed points of one pair of phases. A backward-filter pass
// transforms the other way.
static void transform_filter(const ConvDescriptor* conv, const Partition* p, long phases, vec* taps,
                             long channels, real* packed) {
    long source[AXES], target[AXES];
    for (int i = WIDTH; i >= DEPTH; --i) source[i] = pop_digit(&phases, p->tilings[i].source_phases);
    for (int i = WIDTH; i >= DEPTH; --i) target[i] = pop_digit(&phases, p->tilings[i].target_phases);
    const AxisTiling *h = &p->tilings[HEIGHT], *w = &p->tilings[WIDTH];
    const long depth = tap_of(&conv->axes[DEPTH], &p->tilings[DEPTH], 0, source[DEPTH], target[DEPTH]);
    const bool packs = conv->pass != TO_FILTER;
    vec tile[h->points][w->taps][channels];
    const Lines columns = {(real*)tile, w->taps * channels * LANES, LANES};

    for (long i = 0; !packs && i < h->points; ++i)
        project(w->points, w->taps, channels, &(Lines){(real*)tile[i], channels * LANES, LANES},
                &(Lines){packed + i * w->points * p->point_size, p->point_size, p->width});
    if (!packs) project(h->points, h->taps, w->taps * channels, &columns, &columns);
    for (long i = 0; i < h->taps; ++i) {
        for (long j = 0; j < w->taps; ++j) {
            const long row = tap_of(&conv->axes[HEIGHT], h, i, source[HEIGHT], target[HEIGHT]);
            const long column = tap_of(&conv->axes[WIDTH], w, j, source[WIDTH], target[WIDTH]);
            const long tap = (depth * conv->axes[HEIGHT].taps + row) * conv->axes[WIDTH].taps + column;
            const bool exists = depth >= 0 && row >= 0 && column >= 0;
            for (long c = 0; c < channels; ++c) {
                if (packs) tile[i][j][c] = exists ? taps[tap * channels + c] : splat(0);
                else if (exists) taps[tap * channels + c] = tile[i][j][c];
            }
        }
    }
    if (packs) evaluate(h->points, h->taps, w->taps * channels, &columns, &columns);
    for (long i = 0; packs && i < h->points; ++i)
        evaluate(w->points, w->taps, channels,
                 &(Lines){packed + i * w->points * p->point_size, p->point_size, p->width},
                 &(Lines){(real*)tile[i], channels * LANES, LANES});
}

static void move_filter(const Call* call, long task) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &(Arena){0});
    const long inputs = inputs_of(conv), step = filter_channels(conv);
    const long channel = pop_digit(&task, ceil_div(inputs, step)) * step,
               channels = min(inputs - channel, step);
    real* panel = call->packed + task * p.panel_size + channel * p.width;
    const long first = pop_digit(&task, p.panels) * p.width, stop = min(first + p.width, outputs_of(conv));
    const long input_stride = conv->pass == TO_WIDE ? conv->filter_narrow : conv->filter_wide;
    const long output_stride = conv->pass == TO_WIDE ? conv->filter_wide : conv->filter_narrow;
    const Extent taps = {taps_of(conv), conv->filter_tap, channels * LANES},
                 across = {channels, input_stride, LANES};

    vec buffer[FILTER_VECTORS];
    for (long output = first; output < stop; output += LANES) {
        const Extent lanes = {min(stop - output, LANES), output_stride};
        const long start = task * conv->narrow_channels * conv->filter_narrow + output * output_stride +
                           channel * input_stride;
        if (conv->pass != TO_FILTER) move_weights(call, (real*)buffer, start, lanes, LANES, taps, across);
        for (long target = 0; target < p.target_phases; ++target)
            for (long source = 0; source < p.source_phases; ++source)
                transform_filter(
                    conv, &p, target * p.source_phases + source, buffer, channels,
                    panel + target * p.points * p.point_size + source * inputs * p.width + output - first);
        if (conv->pass == TO_FILTER) move_weights(call, (real*)buffer, start, lanes, LANES, taps, across);
    }
}

static void tabulate_sources(const ConvDescriptor* conv, const Partition* p, long channels) {
    tabulate(p->source_tiles, 0, 1, 0, conv->tiling.tiles, LANES);
    int* table = p->source_channels;
    for (long phase = 0; phase < p->source_phases; ++phase)
        for (long c = 0; c < channels; c += LANES)
            table = tabulate(table, (phase * whole_vectors(p->channels) + c) * conv->tiling.tiles, 1, 0,
                             min(channels - c, LANES), 1);
}

// A range of tiles, with a range of one tensor's channels.
typedef struct {
    long tile, tiles, channel, channels;
} TileRange;

INLINE TileRange panel_range(const ConvDescriptor* conv, const Partition* p, long tile, long tiles,
                             long group, long panel) {
    const long first = panel * p->width;
    return (TileRange){tile, tiles, group * outputs_of(conv) + first,
                       min(outputs_of(conv) - first, p->width)};
}

// Queues prefetches for a range of tiles. In the source it takes only the last plane, since the tiles at the
// previous depth have read most of the others.
static void prefetch_tiles(const Call* call, const Partition* p, TileRange range, bool in_source,
                           long plane) {
    const AxisTiling *d = &p->tilings[DEPTH], *h = &p->tilings[HEIGHT], *w = &p->tilings[WIDTH];
    for (long done = 0; done < range.tiles;) {
        const Strip strip = strip_of(p->tilings, range.tile + done, range.tiles - done);
        Position position = in_source ? strip.source : strip.target;
        position.channel = range.channel;
        if (in_source) {
            position.at[DEPTH] += (d->source_phases - 1) * d->source_gap;
            prefetch_rows(call->prefetches, source_of(call), position, range.channels,
                          source_columns(w, strip.tiles), h->points * h->source_phases, h->subgrids);
        } else {
            position.at[DEPTH] += plane / h->target_phases;
            position.at[HEIGHT] += plane % h->target_phases;
            prefetch_rows(call->prefetches, target_of(call), position, range.channels,
                          strip.tiles * w->size * w->target_phases, h->size, h->target_step);
        }
        done += strip.tiles;
    }
}

// Fills the strip with `count` columns of the source, transformed along the height. If the tensor holds
// vectors already, the transform reads them where they lie.
static void expand_columns(const Call* call, const Partition* p, Position position, long lanes, long count) {
    const AxisTiling* h = &p->tilings[HEIGHT];
    const Tensor* source = source_of(call);
    if (h->points == 1 || source->prologue || source->type != REAL || source->strides->channel != 1) {
        const Lines columns = {p->strip, p->strip_pitch, LANES};
        for (long i = 0; i < h->points; ++i, position.at[HEIGHT] += h->source_step)
            read_row(&(Block){p->strip + i * p->strip_pitch, LANES, lanes, count}, LANES, source, &position);
        return expand(h->points, count, &columns, &columns);
    }
    unsigned rows = 0;
    for (long i = 0; i < h->points; ++i)
        rows |= is_inside(source, HEIGHT, position.at[HEIGHT] + i * h->source_step) << i;
    const Range range =
        is_inside(source, DEPTH, position.at[DEPTH]) ? columns_inside(source, &position, count) : (Range){0};
    const long stop = range.first + range.count;
    const StridedView view = view_of(source, &position, range.first);
    expand_padded(
        h->points, range.count, &(Lines){p->strip + range.first * LANES, p->strip_pitch, LANES},
        &(Lines){(real*)view.data, h->source_step * source->strides->axes[HEIGHT], view.column_stride}, rows,
        lanes);
    if (range.first) clear(p->strip, p->strip_pitch, range.first * LANES, h->points);
    if (stop < count) clear(p->strip + stop * LANES, p->strip_pitch, (count - stop) * LANES, h->points);
}

// Reads a range of source tiles, and transforms them into `sources`.
static void read_sources(const Call* call, const Partition* p, TileRange range) {
    const AxisTiling *d = &p->tilings[DEPTH], *h = &p->tilings[HEIGHT], *w = &p->tilings[WIDTH];
    const long step = w->interleaved * LANES, gap = phase_columns(w) * LANES;
    for (long done = 0; done < range.tiles;) {
        const Strip strip = strip_of(p->tilings, range.tile + done, min(range.tiles - done, p->strip_tiles));
        const long count = source_columns(w, strip.tiles);
        for (long plane = 0; plane < d->source_phases * h->source_phases; ++plane) {
            for (long c = 0; c < range.channels; c += LANES) {
                Position position = strip.source;
                position.channel = range.channel + c;
                position.at[DEPTH] += plane / h->source_phases * d->source_gap;
                position.at[HEIGHT] += plane % h->source_phases * h->source_gap;
                expand_columns(call, p, position, min(range.channels - c, LANES), count);
                real* to = p->sources + plane * w->source_phases * p->phase_step + c * p->channel_step +
                           done * p->tile_step;
                for (long phase = 0; phase < w->source_phases; ++phase, to += p->phase_step)
                    for (long i = 0; i < h->points; ++i)
                        expand(w->points, strip.tiles,
                               &(Lines){to + i * w->points * p->source_pitch, p->source_pitch, p->tile_step},
                               &(Lines){p->strip + i * p->strip_pitch + phase * gap, step, w->size * step});
            }
        }
        done += strip.tiles;
    }
}

// Writes a panel's results for one phase of the depth and the height, or reads its gradients.
static void move_targets(const Call* call, const Partition* p, TileRange range, long plane) {
    const AxisTiling *h = &p->tilings[HEIGHT], *w = &p->tilings[WIDTH];
    const bool reads = call->conv->pass == TO_FILTER;
    const long step = w->target_phases * LANES;
    const Lines columns = {p->strip, p->strip_pitch, LANES};
    for (long done = 0; done < range.tiles;) {
        const Strip strip = strip_of(p->tilings, range.tile + done, min(range.tiles - done, p->strip_tiles));
        const long count = strip.tiles * w->size * w->target_phases;
        for (long c = 0; c < range.channels; c += LANES) {
            Position position = strip.target;
            position.channel = range.channel + c;
            position.at[DEPTH] += plane / h->target_phases;
            position.at[HEIGHT] += plane % h->target_phases;
            Block row = {p->strip, LANES, min(range.channels - c, LANES), count};
            for (long i = 0; reads && i < h->size;
                 ++i, row.values += p->strip_pitch, position.at[HEIGHT] += h->target_step)
                read_row(&row, LANES, target_of(call), &position);
            if (reads) evaluate(h->points, h->size, count, &columns, &columns);
            for (long phase = 0; phase < w->target_phases; ++phase) {
                for (long i = 0; i < h->points; ++i) {
                    const long point = phase * p->points + i * w->points;
                    const Lines positions = {p->strip + i * p->strip_pitch + phase * LANES, step,
                                             w->size * step};
                    const Lines points = {p->targets + point * p->target_pitch + done * p->width + c,
                                          p->target_pitch, p->width};
                    if (reads) evaluate(w->points, w->size, strip.tiles, &points, &positions);
                    else project(w->points, w->size, strip.tiles, &positions, &points);
                }
            }
            if (!reads) project(h->points, h->size, count, &columns, &columns);
            for (long i = 0; !reads && i < h->size;
                 ++i, row.values += p->strip_pitch, position.at[HEIGHT] += h->target_step)
                write_row(call, &row, &position);
        }
        done += strip.tiles;
    }
}

// Multiplies one point of the tiles by its weights, in short K-blocks, which limit rounding errors.
static void multiply_point(const Call* call, const Partition* p, Product whole, RowBlocks blocks) {
    const bool is_seamless = p->channels % LANES == 0;  // The phases' channels are then one run.
    const long runs = is_seamless ? 1 : p->source_phases, length = p->source_phases / runs * p->channels;
    const long step = ceil_div(length, ceil_div(length, SHORT_K_BLOCK));
    for (long run = 0; run < runs; ++run, whole.a += p->phase_step) {
        for (long done = 0; done < length; done += step, whole.start = whole.c) {
            Product part = whole;
            part.a += done;
            part.terms = min(length - done, step);
            part.ahead = following_weights(&part, blocks.count);
            whole.b += part.terms * p->width;
            for (long block = 0; block < blocks.count; ++block) {
                part.other = next_prefetch(call->prefetches, part.terms);
                multiply_rows(&part, height_of(blocks, block));
            }
        }
    }
}

static void compute_data(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Tiling* t = &conv->tiling;
    const Partition p = partition_of(conv, &arena);
    const long group = pop_digit(&task, conv->groups),
               tile = pop_digit(&task, ceil_div(p.tiles, t->tiles)) * t->tiles;
    const long tiles = min(p.tiles - tile, t->tiles), first = task * t->panels;
    const long last = min(first + t->panels, p.panels) - 1;
    const long width_phases = p.tilings[WIDTH].target_phases, planes = p.target_phases / width_phases;
    const TileRange next = {tile + tiles, min(p.tiles - tile - tiles, tiles), group * p.channels, p.channels};

    read_sources(call, &p, (TileRange){tile, tiles, group * p.channels, p.channels});
    for (long panel = first; panel <= last; ++panel) {
        const TileRange results = panel_range(conv, &p, tile, tiles, group, panel);
        const long lanes = whole_vectors(results.channels);
        const RowBlocks blocks = row_blocks(tiles, lanes);
        const real* weights = call->packed + (group * p.panels + panel) * p.panel_size;
        for (long plane = 0; plane < planes; ++plane) {
            clear_prefetches(call->prefetches);
            prefetch_tiles(call, &p, results, false, plane);
            if (panel == last && plane == planes - 1) prefetch_tiles(call, &p, next, true, 0);
            for (long point = 0; point < width_phases * p.points; ++point, weights += p.point_size) {
                const Product product = {.a = p.sources + point % p.points * p.source_pitch,
                                         .b = weights,
                                         .c = p.targets + point * p.target_pitch,
                                         .a_pitch = p.tile_step,
                                         .b_pitch = p.width,
                                         .start_pitch = p.width,
                                         .c_pitch = p.width,
                                         .lanes = lanes,
                                         .low = -INFINITY,
                                         .high = INFINITY};
                multiply_point(call, &p, product, blocks);
            }
            move_targets(call, &p, results, plane);
        }
    }
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Tiling* t = &conv->tiling;
    const Partition p = partition_of(conv, &arena);
    const long first = pop_digit(&task, p.panel_sets) * t->panels,
               channel = pop_digit(&task, p.channel_sets) * p.channels;
    const long group = pop_digit(&task, conv->groups), split = task;
    const long last = min(first + t->panels, p.panels) - 1,
               channels = min(conv->wide_channels - channel, p.channels);
    const long start = split * p.tiles / t->splits, stop = (split + 1) * p.tiles / t->splits;
    real* sums = call->packed + (split * conv->groups + group) * p.panels * p.panel_size;

    tabulate_sources(conv, &p, channels);
    tabulate(p.rows, channel * p.width, p.source_phases, conv->wide_channels * p.width, channels, p.width);
    for (long tile = start; tile < stop; tile += t->tiles) {
        const long tiles = min(stop - tile, t->tiles);
        read_sources(call, &p, (TileRange){tile, tiles, group * conv->wide_channels + channel, channels});
        for (long panel = first; panel <= last; ++panel) {
            const TileRange gradients = panel_range(conv, &p, tile, tiles, group, panel);
            const long lanes = gradients.channels, next = min(stop - tile - tiles, t->tiles);
            move_targets(call, &p, gradients, 0);
            clear_prefetches(call->prefetches);
            if (panel < last) {
                prefetch_tiles(call, &p, panel_range(conv, &p, tile, tiles, group, panel + 1), false, 0);
            } else {
                prefetch_tiles(
                    call, &p,
                    (TileRange){tile + tiles, next, group * conv->wide_channels + channel, channels}, true,
                    0);
                prefetch_tiles(call, &p, panel_range(conv, &p, tile + tiles, next, group, first), false, 0);
            }
            for (long point = 0; point < p.points; ++point) {
                gemm(&(Gemm){.a = p.sources + point * p.source_pitch,
                             .b = p.targets + point * p.target_pitch,
                             .c = sums + panel * p.panel_size + point * p.point_size,
                             .a_rows = p.source_channels,
                             .a_terms = p.source_tiles,
                             .c_rows = p.rows,
                             .rows = p.source_phases * channels,
                             .terms = tiles,
                             .vectors = ceil_div(lanes, LANES),
                             .b_pitch = p.width,
                             .adds = tile > start,
                             .k_block = SHORT_K_BLOCK,
                             .prefetches = call->prefetches});
            }
        }
    }
}

const Method winograd_to_data = {count, compute_data, move_filter};
const Method winograd_to_filter = {count, compute_filter, move_filter};
