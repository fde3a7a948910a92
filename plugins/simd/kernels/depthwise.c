// Depthwise layers and small groups, with a lane for each channel of the target.
//
// A vector holds whole groups. The source's rows pass through a ring, each as one plane for every channel of a
// group, in which a lane has that channel of its own group. A group is then a depthwise layer with more rows of
// taps. The packed filter is [vector][plane][tap][lane].

#include "boxes.h"

enum { MAX_CHUNK = REGISTERS == 32 ? 14 : 8, MAX_RUN = REGISTERS == 32 ? 7 : 5 };

// Taps along the width, each of which reads what the one before reads for the next column.
typedef struct {
    int column, tap, count;
} Run;

// A row of the source and the first tap that meets it, as offsets in the ring and among a vector's weights.
typedef struct {
    int source, tap;
} Meeting;

typedef struct {
    long planes, groups, vectors, vector_sets;  // `groups` are those in one vector.
    long source_lanes, target_lanes, vector_size;
    bool is_plain;
    long phases, step, tap_step;  // Columns a phase apart read `step` apart, and have the same runs.
    long span, slots;             // The ring's columns, and its rows for each tap of the depth.
    long pitch, plane_size;       // From one column to the next, in every buffer.
    real *ring, *raw, *row;
    long* held;  // The row in each slot.
    Run* runs;
    int* phase_ends;  // In the runs.
    Meeting* meetings;
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const Tiling* t = &job->tiling;
    const Axis *d = &job->axes[DEPTH], *h = &job->axes[HEIGHT], *w = &job->axes[WIDTH];
    const bool to_wide = job->pass == TO_WIDE;
    Plan p = {.planes = inputs_of(job), .groups = LANES / most(job->wide_channels, job->narrow_channels)};
    p.vectors = ceil_div(job->groups, p.groups);
    p.vector_sets = ceil_div(p.vectors, t->vectors);
    p.source_lanes = p.groups * p.planes;
    p.target_lanes = p.groups * outputs_of(job);
    p.vector_size = p.planes * taps_of(job) * LANES;
    p.is_plain = p.groups == LANES;
    p.phases = to_wide ? w->stride : 1;
    p.step = to_wide ? 1 : w->stride;
    p.tap_step = w->dilation > 1 ? 0 : to_wide ? -w->stride : w->stride;
    p.span = to_wide ? (t->columns + window_of(w) - 2) / w->stride + 1 : (t->columns - 1) * w->stride + window_of(w);
    p.slots = least(window_of(h), to_wide ? h->narrow : h->wide);
    p.pitch = odd_vectors(t->vectors * LANES);
    p.plane_size = odd_vectors(p.span * p.pitch);

    p.ring = TAKE(arena, real, d->taps * p.slots * p.planes * p.plane_size);
    p.raw = TAKE(arena, real, p.is_plain ? 0 : p.plane_size);
    p.row = TAKE(arena, real, t->columns * p.pitch);
    p.held = TAKE(arena, long, d->taps * p.slots);
    p.runs = TAKE(arena, Run, w->taps);
    p.phase_ends = TAKE(arena, int, p.phases);
    p.meetings = TAKE(arena, Meeting, d->taps * h->taps * p.planes);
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
    const long group_stride = job->narrow_channels * job->filter_narrow, start = vector * p.groups * group_stride;
    const Extent taps = {taps_of(job), job->filter_tap, LANES};
    Extent planes = {p.planes, job->pass == TO_WIDE ? job->filter_narrow : job->filter_wide, taps.count * LANES};
    real* values = call->packed + vector * p.vector_size;
    if (job->pass != TO_WIDE || outputs == 1) {
        const Extent lanes = {groups * outputs, outputs == 1 ? group_stride : job->filter_narrow};
        return move_weights(call, values, start, lanes, LANES, taps, planes);
    }
    clear(values, 0, p.vector_size, 1);
    for (long g = 0; g < groups; ++g)
        move_weights(call, values + g * outputs, start + g * group_stride, (Extent){outputs, job->filter_wide},
                     outputs, taps, planes);
}

// The source's index that a tap joins to the target's `index`. Returns false if a stride skips it.
INLINE bool meets(const Job* job, int i, long index, long tap, long* source) {
    const Axis* axis = &job->axes[i];
    const long shift = tap * axis->dilation - axis->before;
    *source = job->pass == TO_WIDE ? floor_div(index - shift, axis->stride) : index * axis->stride + shift;
    return job->pass != TO_WIDE || *source * axis->stride == index - shift;
}

// Returns the source's column at which the ring starts.
static long find_runs(const Job* job, const Plan* p, long first) {
    const Axis* w = &job->axes[WIDTH];
    const long origin = job->pass == TO_WIDE ? ceil_div(first + w->before - window_of(w) + 1, w->stride)
                                             : first * w->stride - w->before;
    const long gap = p->tap_step ? w->stride : w->taps;
    Run* run = p->runs;
    for (long phase = 0; phase < p->phases; ++phase) {
        for (long low = 0; low < least(gap, w->taps); ++low) {
            const long taps = ceil_div(w->taps - low, gap), length = ceil_div(taps, ceil_div(taps, MAX_RUN));
            for (long done = 0, column; done < taps; done += length) {
                const long tap = low + (p->tap_step < 0 ? taps - 1 - done : done) * gap;
                if (meets(job, WIDTH, first + phase, tap, &column))
                    *run++ = (Run){column - origin, tap, least(taps - done, length)};
            }
        }
        p->phase_ends[phase] = run - p->runs;
    }
    return origin;
}

// The vectors of a task.
typedef struct {
    long first, count, groups;
} Set;

static void fill_slot(const Call* call, const Plan* p, const Set* set, real* slot, const Spot* spot) {
    const Block block = {p->is_plain ? slot : p->raw, p->pitch, set->groups * p->planes, p->span};
    read_row(&block, set->count * LANES, source_of(call), spot);
    if (p->is_plain) return;
    ivec firsts;
    UNROLL(i, LANES) firsts[i] = least(i / (int)outputs_of(call->job), p->groups - 1) * p->planes;
    for (long v = 0; v < set->count; ++v) {
        for (long plane = 0; plane < p->planes; ++plane) {
            const real* from = p->raw + v * p->source_lanes;
            real* to = slot + plane * p->plane_size + v * LANES;
            for (long at = 0, end = p->span * p->pitch, pitch = p->pitch; at < end; at += pitch)
                store(to + at, permute(load(from + at), firsts + (lane_int)plane));
        }
    }
}

// Lists what one row of the target meets, and brings that into the ring. Padding is left out.
static long meet_rows(const Call* call, const Plan* p, const Set* set, const Spot* target, long origin) {
    const Job* job = call->job;
    const Tensor* source = source_of(call);
    const long rows = job->axes[HEIGHT].taps, columns = job->axes[WIDTH].taps;
    Spot spot = {target->sample, set->first * p->source_lanes, {[WIDTH] = origin}, 1};
    long count = 0;
    for (long d = 0; d < job->axes[DEPTH].taps; ++d) {
        if (!meets(job, DEPTH, target->at[DEPTH], d, &spot.at[DEPTH])) continue;
        if (spot.at[DEPTH] < 0 || spot.at[DEPTH] >= source->extents[DEPTH]) continue;
        for (long h = 0; h < rows; ++h) {
            if (!meets(job, HEIGHT, target->at[HEIGHT], h, &spot.at[HEIGHT])) continue;
            if (spot.at[HEIGHT] < 0 || spot.at[HEIGHT] >= source->extents[HEIGHT]) continue;
            const long slot = d * p->slots + spot.at[HEIGHT] % p->slots, start = slot * p->planes * p->plane_size;
            if (p->held[slot] != spot.at[HEIGHT]) fill_slot(call, p, set, p->ring + start, &spot);
            p->held[slot] = spot.at[HEIGHT];
            for (long plane = 0; plane < p->planes; ++plane)
                p->meetings[count++] = (Meeting){start + plane * p->plane_size,
                                                 plane * taps_of(job) * LANES + (d * rows + h) * columns * LANES};
        }
    }
    return count;
}

// One phase of one vector of a row.
typedef struct {
    const real* source;
    real *filter, *target;
    const Meeting *meetings, *meetings_end;
    const Run *runs, *runs_end;
    long pitch, step, tap_step, target_step;
    long low, high;  // The offsets from `source` that are not padding.
} Sweep;

// Each element of the source is loaded once for all the taps of the run. In a backward-filter pass `chunk`
// holds gradients, and otherwise it takes the sums.
INLINE void slide(bool to_filter, int width, int taps, vec* chunk, const Sweep* s, const real* source, real* filter) {
    const long step = s->step, tap_step = s->tap_step;
    for (const Meeting *m = s->meetings, *end = s->meetings_end; m < end; ++m) {
        const real* x = source + m->source;
        real* w = filter + m->tap;
        vec weights[MAX_RUN];
        UNROLL(t, taps) weights[t] = to_filter ? splat(0) : load(w + t * tap_step);
        UNROLL(column, width + taps - 1) {
            vec value = load(x);
            x += step;
            __asm__("" : "+r"(x));  // Or the compiler would keep every multiple of the step on the stack,
            KEEP(value);            // and load the value again for each tap.
            UNROLL(t, taps) {
                if (column < t || column - t >= width) continue;
                if (to_filter) weights[t] += chunk[column - t] * value;
                else chunk[column - t] += weights[t] * value;
            }
        }
        if (to_filter) UNROLL(t, taps) store(w + t * tap_step, load(w + t * tap_step) + weights[t]);
    }
}

INLINE long sweep_chunk(bool to_filter, int width, const Sweep* s, long column) {
    real* target = s->target + column * s->target_step;
    vec chunk[MAX_CHUNK];
    UNROLL(i, width) chunk[i] = to_filter ? load(target + i * s->target_step) : splat(0);
    for (const Run* run = s->runs; run < s->runs_end; ++run) {
        const long start = column * s->step + run->column * s->pitch;
        if (start >= s->high || start + (width + run->count - 2) * s->step < s->low) continue;
        UNROLL(i, MAX_RUN)
        if (run->count == i + 1) slide(to_filter, width, i + 1, chunk, s, s->source + start, s->filter + run->tap * LANES);
    }
    if (!to_filter) UNROLL(i, width) store(target + i * s->target_step, chunk[i]);
    return width;
}

INLINE void sweep(bool to_filter, const Sweep* s, long columns) {
    for (long column = 0; column < columns;) {
        const long left = columns - column;
        if (MAX_CHUNK > 8 && left >= MAX_CHUNK && left != 16) column += sweep_chunk(to_filter, MAX_CHUNK, s, column);
        else if (left >= 8 && left % 7) column += sweep_chunk(to_filter, 8, s, column);
        else if (left >= 7) column += sweep_chunk(to_filter, 7, s, column);
        else if (left >= 3) column += sweep_chunk(to_filter, 3, s, column);
        else column += sweep_chunk(to_filter, 1, s, column);
    }
}

// Where a vector has idle lanes, the next vector's results overwrite them.
INLINE void compute_box(bool to_filter, const Call* call, const Plan* p, const Set* set, Box box, real* packed) {
    const Job* job = call->job;
    const long origin = find_runs(job, p, box.at[WIDTH]), columns = box.counts[WIDTH];
    const Block row = {p->row, p->pitch, set->groups * outputs_of(job), columns};
    Spot spot = {box.sample, set->first * p->target_lanes, {box.at[DEPTH], box.at[HEIGHT], box.at[WIDTH]}, 1};
    Sweep s = {.meetings = p->meetings,
               .pitch = p->pitch,
               .step = p->step * p->pitch,
               .tap_step = p->tap_step * LANES,
               .target_step = p->phases * p->pitch,
               .low = -origin * p->pitch,
               .high = (source_of(call)->extents[WIDTH] - origin) * p->pitch};
    memset(p->held, -1, job->axes[DEPTH].taps * p->slots * sizeof(long));
    for (; spot.at[HEIGHT] < box.at[HEIGHT] + box.counts[HEIGHT]; ++spot.at[HEIGHT]) {
        s.meetings_end = s.meetings + meet_rows(call, p, set, &spot, origin);
        if (to_filter) read_row(&row, set->count * LANES, target_of(call), &spot);
        for (long v = 0; v < set->count; ++v) {
            s.source = p->ring + v * LANES;
            s.filter = packed + (set->first + v) * p->vector_size;
            s.runs_end = p->runs;
            for (long phase = 0; phase < least(p->phases, columns); ++phase) {
                s.runs = s.runs_end;
                s.runs_end = p->runs + p->phase_ends[phase];
                s.target = p->row + phase * p->pitch + v * p->target_lanes;
                sweep(to_filter, &s, ceil_div(columns - phase, p->phases));
            }
        }
        if (!to_filter) write_row(call, &row, &spot);
    }
}

INLINE Set set_of(const Job* job, const Plan* p, long number) {
    const long first = number * job->tiling.vectors, count = least(p->vectors - first, job->tiling.vectors);
    return (Set){first, count, least(job->groups - first * p->groups, count * p->groups)};
}

static void compute_data(const Call* call, long task, Arena arena) {
    const Plan p = plan_of(call->job, &arena);
    const Set set = set_of(call->job, &p, digit(&task, p.vector_sets));
    compute_box(false, call, &p, &set, box_of(call->job, task), call->packed);
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const Set set = set_of(job, &p, digit(&task, p.vector_sets));
    const long share = task, shares = job->tiling.shares, boxes = count_boxes(job);
    real* sums = call->packed + share * p.vectors * p.vector_size;
    clear(sums + set.first * p.vector_size, 0, set.count * p.vector_size, 1);
    for (long number = share * boxes / shares; number < (share + 1) * boxes / shares; ++number)
        compute_box(true, call, &p, &set, box_of(job, number), sums);
}

const Method depthwise_to_data = {count, compute_data, move_filter};
const Method depthwise_to_filter = {count, compute_filter, move_filter};
