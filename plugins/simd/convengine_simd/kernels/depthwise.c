// Depthwise convolutions and small groups, in all three passes, with one lane for each channel of the target.
//
// A group's channels must fit in one vector, and a vector holds whole groups. For each input channel of a
// group in turn, a permutation gives every lane that channel of its own group. So a small group is computed
// like a depthwise layer with more filter rows. Source rows are read in place if they are already vectors of
// `real` with no prologue, and are otherwise copied into a ring buffer. The packed filter is [vector][source
// channel][tap][lane].
//
// A task computes one output tile for one set of vectors. In a backward-filter pass, it sums over one split
// of the tiles.

#include "depthwise_row.h"
#include "output_tiles.h"

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long groups, vectors, vector_sets;  // `groups` are those in one vector.
    long source_lanes, target_lanes, vector_size;
    long phases, step;  // Target columns `phases` apart use the same runs, on source columns `step` apart.
    long span, slots, slot_size;  // The ring's columns, its rows for each depth tap, and the size of a row.
    long pitch;                   // From one column to the next, in both buffers.
    real *ring, *row;
    long* held;  // The index of the source row that each slot holds.
    TapRun* runs;
    int* phase_ends;  // Indices into `runs`.
    SourceRow* source_rows;
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    const Axis *d = &conv->axes[DEPTH], *h = &conv->axes[HEIGHT], *w = &conv->axes[WIDTH];
    const bool to_wide = conv->pass == TO_WIDE;
    Partition p = {.groups = LANES / max(conv->wide_channels, conv->narrow_channels)};
    p.vectors = ceil_div(conv->groups, p.groups);
    p.vector_sets = ceil_div(p.vectors, t->vectors);
    p.source_lanes = p.groups * inputs_of(conv);
    p.target_lanes = p.groups * outputs_of(conv);
    p.vector_size = inputs_of(conv) * taps_of(conv) * LANES;
    p.phases = to_wide ? w->stride : 1;
    p.step = to_wide ? 1 : w->stride;
    p.span = to_wide ? (t->columns + window_of(w) - 2) / w->stride + 1
                     : (t->columns - 1) * w->stride + window_of(w);
    p.span = min(p.span, to_wide ? w->narrow : w->wide);
    p.slots = min(window_of(h), to_wide ? h->narrow : h->wide);
    p.pitch = odd_vectors(t->vectors * LANES);
    p.slot_size = odd_vectors(p.span * p.pitch);

    p.ring = TAKE(arena, real, d->taps * p.slots * p.slot_size);
    p.row = TAKE(arena, real, t->columns * p.pitch);
    p.held = TAKE(arena, long, d->taps* p.slots);
    p.runs = TAKE(arena, TapRun, w->taps);
    p.phase_ends = TAKE(arena, int, p.phases);
    p.source_rows = TAKE(arena, SourceRow, d->taps * h->taps * inputs_of(conv));
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    const long parts = conv->pass == TO_FILTER ? conv->tiling.splits : count_output_tiles(conv);
    return (Counts){parts * p.vector_sets, p.vectors, p.vectors * p.vector_size};
}

void move_depthwise_filter(const Call* call, long vector) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &(Arena){0});
    const long groups = min(conv->groups - vector * p.groups, p.groups), outputs = outputs_of(conv);
    const long group_stride = conv->narrow_channels * conv->filter_narrow,
               start = vector * p.groups * group_stride;
    const Extent taps = {taps_of(conv), conv->filter_tap, LANES};
    const Extent inputs = {inputs_of(conv), conv->pass == TO_WIDE ? conv->filter_narrow : conv->filter_wide,
                           taps.count * LANES};
    real* values = call->packed + vector * p.vector_size;
    if (conv->pass != TO_WIDE || outputs == 1) {
        const Extent lanes = {groups * outputs, outputs == 1 ? group_stride : conv->filter_narrow};
        return move_weights(call, values, start, lanes, LANES, taps, inputs);
    }
    clear(values, 0, p.vector_size, 1);
    for (long g = 0; g < groups; ++g)
        move_weights(call, values + g * outputs, start + g * group_stride,
                     (Extent){outputs, conv->filter_wide}, outputs, taps, inputs);
}

// The vectors of channels that one task computes, and which tensors it must copy through buffers.
typedef struct {
    long first, count, groups;
    bool copies_source, copies_target;
} VectorSet;

INLINE bool has_vectors(const Tensor* tensor) {
    return tensor->type == REAL && tensor->strides->channel == 1 && tensor->strides->axes[WIDTH] > 0;
}

INLINE VectorSet set_of(const Call* call, const Partition* p, long number) {
    const ConvDescriptor* conv = call->conv;
    const long first = number * conv->tiling.vectors, count = min(p->vectors - first, conv->tiling.vectors);
    const long groups = min(conv->groups - first * p->groups, count * p->groups);
    const bool overhangs = (first + count - 1) * p->source_lanes + LANES > conv->groups * inputs_of(conv);
    const bool is_whole = groups * outputs_of(conv) == count * LANES && has_plain_epilogue(call);
    return (VectorSet){
        first, count, groups,
        conv->tiling.copies || overhangs || source_of(call)->prologue || !has_vectors(source_of(call)),
        !is_whole || !has_vectors(target_of(call))};
}

// Lists the source rows that one row of the target reads, except padding, and returns their number. It copies
// them into the ring if need be. `position` holds the source's first column.
static long list_source_rows(const Call* call, const Partition* p, const VectorSet* set,
                             const Position* target, Position position, long span) {
    const ConvDescriptor* conv = call->conv;
    const Tensor* source = source_of(call);
    const long rows = conv->axes[HEIGHT].taps, columns = conv->axes[WIDTH].taps;
    long count = 0;
    for (long d = 0; d < conv->axes[DEPTH].taps; ++d) {
        if (!find_source_index(conv, DEPTH, target->at[DEPTH], d, &position.at[DEPTH])) continue;
        if (position.at[DEPTH] < 0 || position.at[DEPTH] >= source->extents[DEPTH]) continue;
        for (long h = 0; h < rows; ++h) {
            if (!find_source_index(conv, HEIGHT, target->at[HEIGHT], h, &position.at[HEIGHT])) continue;
            if (position.at[HEIGHT] < 0 || position.at[HEIGHT] >= source->extents[HEIGHT]) continue;
            real* row = (real*)view_of(source, &position, 0).data;
            if (set->copies_source) {
                const long slot = d * p->slots + position.at[HEIGHT] % p->slots;
                row = p->ring + slot * p->slot_size;
                if (p->held[slot] != position.at[HEIGHT])
                    read_row(&(Block){row, p->pitch, set->groups * inputs_of(conv), span}, set->count * LANES,
                             source, &position);
                p->held[slot] = position.at[HEIGHT];
            }
            for (long input = 0; input < inputs_of(conv); ++input)
                p->source_rows[count++] =
                    (SourceRow){row, (input * taps_of(conv) + (d * rows + h) * columns) * LANES, input};
        }
    }
    return count;
}

// Queues prefetches for the target's next row, and for the source rows that it is the first to read.
static void prefetch_next_row(const Call* call, RowArguments* args, const Block* row, Position source,
                              Position target, long channels, long span) {
    const ConvDescriptor* conv = call->conv;
    const Axis* h = &conv->axes[HEIGHT];
    const long rows = conv->pass == TO_WIDE ? 1 : min(h->stride, h->taps);
    ++target.at[HEIGHT];
    UNROLL (i, WIDTH)
        find_source_index(conv, i, target.at[i], conv->pass == TO_WIDE ? 0 : conv->axes[i].taps - 1,
                          &source.at[i]);
    source.at[HEIGHT] -= rows - 1;
    clear_prefetches(args->prefetches);
    prefetch_rows(args->prefetches, source_of(call), source, channels, span, rows, 1);
    prefetch_rows(args->prefetches, target_of(call), target, row->lanes, row->columns, 1, 1);
    args->lines = ceil_div(rows * span + row->columns, row->columns);
}

static void compute_tile(const Call* call, const Partition* p, const VectorSet* set, OutputTile tile,
                         real* packed) {
    const ConvDescriptor* conv = call->conv;
    const bool to_filter = conv->pass == TO_FILTER;
    const long first = tile.at[WIDTH], columns = tile.counts[WIDTH];
    const long origin = max(first_source_index(conv, WIDTH, first), 0);
    const long span = max(min(source_of(call)->extents[WIDTH] - origin, p->span), 0);
    const Position source = {tile.sample, set->first * p->source_lanes, {[WIDTH] = origin}, 1};
    Position target = position_of(&tile, set->first * p->target_lanes, 0);
    const Block row = {p->row, p->pitch, set->groups * outputs_of(conv), columns};
    const long pitch = set->copies_source ? p->pitch : source_of(call)->strides->axes[WIDTH];
    const long target_pitch = set->copies_target ? p->pitch : target_of(call)->strides->axes[WIDTH];
    RowArguments args = {.to_filter = to_filter,
                         .permutes = p->groups < LANES,
                         .source_rows = p->source_rows,
                         .pitch = pitch,
                         .step = p->step * pitch,
                         .limit = span * pitch,
                         .filter = packed + set->first * p->vector_size,
                         .tap_step = tap_step_of(conv, WIDTH) * LANES,
                         .target_step = p->phases * target_pitch,
                         .prefetches = call->prefetches,
                         .vectors = set->count,
                         .source_lanes = p->source_lanes,
                         .target_lanes = p->target_lanes,
                         .vector_size = p->vector_size};
    if (!set->copies_target) args.post_ops = post_ops_of(call, call->bias + target.channel);
    for (int i = 0; args.permutes && i < LANES; ++i)
        args.firsts[i] = min(i / outputs_of(conv), p->groups - 1) * inputs_of(conv);
    find_runs(conv, WIDTH, first, origin, p->runs, p->phase_ends);
    memset(p->held, -1, conv->axes[DEPTH].taps * p->slots * sizeof(long));

    for (; target.at[HEIGHT] < tile.at[HEIGHT] + tile.counts[HEIGHT]; ++target.at[HEIGHT]) {
        args.source_rows_end = args.source_rows + list_source_rows(call, p, set, &target, source, span);
        if (set->copies_target && to_filter) read_row(&row, set->count * LANES, target_of(call), &target);
        args.target = set->copies_target ? p->row : (real*)view_of(target_of(call), &target, 0).data;
        if (!conv->tiling.fits_cache)
            prefetch_next_row(call, &args, &row, source, target, set->groups * inputs_of(conv), span);
        args.runs_end = p->runs;
        for (long phase = 0; phase < min(p->phases, columns); ++phase, args.target += target_pitch) {
            args.runs = args.runs_end;
            args.runs_end = p->runs + p->phase_ends[phase];
            convolve_row(&args, ceil_div(columns - phase, p->phases));
        }
        if (set->copies_target && !to_filter) write_row(call, &row, &target);
    }
}

static void compute_data(const Call* call, long task, Arena arena) {
    const Partition p = partition_of(call->conv, &arena);
    const VectorSet set = set_of(call, &p, pop_digit(&task, p.vector_sets));
    compute_tile(call, &p, &set, output_tile_of(call->conv, task), call->packed);
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const VectorSet set = set_of(call, &p, pop_digit(&task, p.vector_sets));
    const long split = task, splits = conv->tiling.splits, tiles = count_output_tiles(conv);
    real* sums = call->packed + split * p.vectors * p.vector_size;
    clear(sums + set.first * p.vector_size, 0, set.count * p.vector_size, 1);
    for (long number = split * tiles / splits; number < (split + 1) * tiles / splits; ++number)
        compute_tile(call, &p, &set, output_tile_of(conv, number), sums);
}

const Method depthwise_to_data = {count, compute_data, move_depthwise_filter};
const Method depthwise_to_filter = {count, compute_filter, move_depthwise_filter};
