// Depthwise layers and small groups, with a lane for each channel of the target.
//
// A vector holds whole groups. For each channel of a group in turn, a permutation gives every lane that
// channel of its own group, so a group is a depthwise layer with more rows of taps. Rows are used where they
// lie if they are vectors already, and otherwise pass through a ring. The packed filter is
// [vector][source channel][tap][lane].

#include "output_tiles.h"
#include "depthwise_row.h"

typedef struct {
    long groups, vectors, vector_sets;  // `groups` are those in one vector.
    long source_lanes, target_lanes, vector_size;
    long phases, step;            // Columns a phase apart read `step` apart, and have the same runs.
    long span, slots, slot_size;  // The ring's columns, and its rows for each tap of the depth.
    long pitch;                   // From one column to the next, in both buffers.
    real *ring, *row;
    long* held;  // The row in each slot.
    Run* runs;
    int* phase_ends;  // In the runs.
    Meeting* meetings;
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const Tiling* t = &job->tiling;
    const Axis *d = &job->axes[DEPTH], *h = &job->axes[HEIGHT], *w = &job->axes[WIDTH];
    const bool to_wide = job->pass == TO_WIDE;
    Plan p = {.groups = LANES / most(job->wide_channels, job->narrow_channels)};
    p.vectors = ceil_div(job->groups, p.groups);
    p.vector_sets = ceil_div(p.vectors, t->vectors);
    p.source_lanes = p.groups * inputs_of(job);
    p.target_lanes = p.groups * outputs_of(job);
    p.vector_size = inputs_of(job) * taps_of(job) * LANES;
    p.phases = to_wide ? w->stride : 1;
    p.step = to_wide ? 1 : w->stride;
    p.span = to_wide ? (t->columns + window_of(w) - 2) / w->stride + 1
                     : (t->columns - 1) * w->stride + window_of(w);
    p.span = least(p.span, to_wide ? w->narrow : w->wide);
    p.slots = least(window_of(h), to_wide ? h->narrow : h->wide);
    p.pitch = odd_vectors(t->vectors * LANES);
    p.slot_size = odd_vectors(p.span * p.pitch);

    p.ring = TAKE(arena, real, d->taps * p.slots * p.slot_size);
    p.row = TAKE(arena, real, t->columns * p.pitch);
    p.held = TAKE(arena, long, d->taps* p.slots);
    p.runs = TAKE(arena, Run, w->taps);
    p.phase_ends = TAKE(arena, int, p.phases);
    p.meetings = TAKE(arena, Meeting, d->taps * h->taps * inputs_of(job));
    return p;
}

static Counts count(const Job* job, Arena* arena) {
    const Plan p = plan_of(job, arena);
    const long parts = job->pass == TO_FILTER ? job->tiling.shares : count_boxes(job);
    return (Counts){parts * p.vector_sets, p.vectors, p.vectors * p.vector_size};
}

static void move_filter(const Call* call, long vector) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &(Arena){0});
    const long groups = least(job->groups - vector * p.groups, p.groups), outputs = outputs_of(job);
    const long group_stride = job->narrow_channels * job->filter_narrow,
               start = vector * p.groups * group_stride;
    const Extent taps = {taps_of(job), job->filter_tap, LANES};
    const Extent inputs = {inputs_of(job), job->pass == TO_WIDE ? job->filter_narrow : job->filter_wide,
                           taps.count * LANES};
    real* values = call->packed + vector * p.vector_size;
    if (job->pass != TO_WIDE || outputs == 1) {
        const Extent lanes = {groups * outputs, outputs == 1 ? group_stride : job->filter_narrow};
        return move_weights(call, values, start, lanes, LANES, taps, inputs);
    }
    clear(values, 0, p.vector_size, 1);
    for (long g = 0; g < groups; ++g)
        move_weights(call, values + g * outputs, start + g * group_stride,
                     (Extent){outputs, job->filter_wide}, outputs, taps, inputs);
}

// The vectors of a task.
typedef struct {
    long first, count, groups;
    bool copies_source, copies_target;
} Set;

INLINE bool has_vectors(const Tensor* tensor) {
    return tensor->type == REAL && tensor->strides->channel == 1 && tensor->strides->axes[WIDTH] > 0;
}

INLINE Set set_of(const Call* call, const Plan* p, long number) {
    const Job* job = call->job;
    const long first = number * job->tiling.vectors, count = least(p->vectors - first, job->tiling.vectors);
    const long groups = least(job->groups - first * p->groups, count * p->groups);
    const bool overhangs = (first + count - 1) * p->source_lanes + LANES > job->groups * inputs_of(job);
    const bool is_whole = groups * outputs_of(job) == count * LANES && has_plain_epilogue(call);
    return (Set){first, count, groups, job->tiling.copies || overhangs || !has_vectors(source_of(call)),
                 !is_whole || !has_vectors(target_of(call))};
}

// Lists what one row of the target meets, with padding left out. `spot` has the source's first column.
static long meet_rows(const Call* call, const Plan* p, const Set* set, const Spot* target, Spot spot,
                      long span) {
    const Job* job = call->job;
    const Tensor* source = source_of(call);
    const long rows = job->axes[HEIGHT].taps, columns = job->axes[WIDTH].taps;
    long count = 0;
    for (long d = 0; d < job->axes[DEPTH].taps; ++d) {
        if (!meets(job, DEPTH, target->at[DEPTH], d, &spot.at[DEPTH])) continue;
        if (spot.at[DEPTH] < 0 || spot.at[DEPTH] >= source->extents[DEPTH]) continue;
        for (long h = 0; h < rows; ++h) {
            if (!meets(job, HEIGHT, target->at[HEIGHT], h, &spot.at[HEIGHT])) continue;
            if (spot.at[HEIGHT] < 0 || spot.at[HEIGHT] >= source->extents[HEIGHT]) continue;
            real* row = (real*)place_of(source, &spot, 0).data;
            if (set->copies_source) {
                const long slot = d * p->slots + spot.at[HEIGHT] % p->slots;
                row = p->ring + slot * p->slot_size;
                if (p->held[slot] != spot.at[HEIGHT])
                    read_row(&(Block){row, p->pitch, set->groups * inputs_of(job), span}, set->count * LANES,
                             source, &spot);
                p->held[slot] = spot.at[HEIGHT];
            }
            for (long input = 0; input < inputs_of(job); ++input)
                p->meetings[count++] =
                    (Meeting){row, (input * taps_of(job) + (d * rows + h) * columns) * LANES, input};
        }
    }
    return count;
}

// The rows that the target's next one adds.
static void expect_next_row(const Call* call, Sweep* s, const Block* row, Spot source, Spot target,
                            long channels, long span) {
    const Job* job = call->job;
    const Axis* h = &job->axes[HEIGHT];
    const long rows = job->pass == TO_WIDE ? 1 : least(h->stride, h->taps);
    ++target.at[HEIGHT];
    UNROLL (i, WIDTH)
        meets(job, i, target.at[i], job->pass == TO_WIDE ? 0 : job->axes[i].taps - 1, &source.at[i]);
    source.at[HEIGHT] -= rows - 1;
    forget_errands(s->errands);
    expect_rows(s->errands, source_of(call), source, channels, span, rows, 1);
    expect_rows(s->errands, target_of(call), target, row->lanes, row->columns, 1, 1);
    s->lines = ceil_div(rows * span + row->columns, row->columns);
}

static void compute_box(const Call* call, const Plan* p, const Set* set, Box box, real* packed) {
    const Job* job = call->job;
    const bool to_filter = job->pass == TO_FILTER;
    const long first = box.at[WIDTH], columns = box.counts[WIDTH];
    const long origin = most(first_met(job, WIDTH, first), 0);
    const long span = most(least(source_of(call)->extents[WIDTH] - origin, p->span), 0);
    const Spot source = {box.sample, set->first * p->source_lanes, {[WIDTH] = origin}, 1};
    Spot target = spot_of(&box, set->first * p->target_lanes, 0);
    const Block row = {p->row, p->pitch, set->groups * outputs_of(job), columns};
    const long pitch = set->copies_source ? p->pitch : source_of(call)->strides->axes[WIDTH];
    const long target_pitch = set->copies_target ? p->pitch : target_of(call)->strides->axes[WIDTH];
    Sweep s = {.to_filter = to_filter,
               .permutes = p->groups < LANES,
               .meetings = p->meetings,
               .pitch = pitch,
               .step = p->step * pitch,
               .limit = span * pitch,
               .filter = packed + set->first * p->vector_size,
               .tap_step = tap_step_of(job, WIDTH) * LANES,
               .target_step = p->phases * target_pitch,
               .errands = call->errands,
               .vectors = set->count,
               .source_lanes = p->source_lanes,
               .target_lanes = p->target_lanes,
               .vector_size = p->vector_size};
    if (!set->copies_target) s.finish = finish_of(call, call->bias + target.channel);
    for (int i = 0; s.permutes && i < LANES; ++i)
        s.firsts[i] = least(i / outputs_of(job), p->groups - 1) * inputs_of(job);
    find_runs(job, WIDTH, first, origin, p->runs, p->phase_ends);
    memset(p->held, -1, job->axes[DEPTH].taps * p->slots * sizeof(long));

    for (; target.at[HEIGHT] < box.at[HEIGHT] + box.counts[HEIGHT]; ++target.at[HEIGHT]) {
        s.meetings_end = s.meetings + meet_rows(call, p, set, &target, source, span);
        if (set->copies_target && to_filter) read_row(&row, set->count * LANES, target_of(call), &target);
        s.target = set->copies_target ? p->row : (real*)place_of(target_of(call), &target, 0).data;
        if (!job->tiling.is_near)
            expect_next_row(call, &s, &row, source, target, set->groups * inputs_of(job), span);
        s.runs_end = p->runs;
        for (long phase = 0; phase < least(p->phases, columns); ++phase, s.target += target_pitch) {
            s.runs = s.runs_end;
            s.runs_end = p->runs + p->phase_ends[phase];
            sweep(&s, ceil_div(columns - phase, p->phases));
        }
        if (set->copies_target && !to_filter) write_row(call, &row, &target);
    }
}

static void compute_data(const Call* call, long task, Arena arena) {
    const Plan p = plan_of(call->job, &arena);
    const Set set = set_of(call, &p, pop_digit(&task, p.vector_sets));
    compute_box(call, &p, &set, box_of(call->job, task), call->packed);
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const Set set = set_of(call, &p, pop_digit(&task, p.vector_sets));
    const long share = task, shares = job->tiling.shares, boxes = count_boxes(job);
    real* sums = call->packed + share * p.vectors * p.vector_size;
    clear(sums + set.first * p.vector_size, 0, set.count * p.vector_size, 1);
    for (long number = share * boxes / shares; number < (share + 1) * boxes / shares; ++number)
        compute_box(call, &p, &set, box_of(job, number), sums);
}

const Method depthwise_to_data = {count, compute_data, move_filter};
const Method depthwise_to_filter = {count, compute_filter, move_filter};
