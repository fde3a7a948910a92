// Depthwise layers on row-major tensors, with a lane for each column, so that nothing is transposed.
//
// It is the depthwise method's sweep, turned on its side: the filter slides down a plane, and each tap along
// the width meets a shifted view of it. A stride along the width splits the plane into phases. The filter has
// no depth, and the pass that writes the wide tensor has no stride.

#include "output_tiles.h"
#include "depthwise_row.h"

typedef struct {
    long phases, pitch, rows, phase_size, target_pitch;  // Of the copy of the source, but for the last.
    real *source, *target, *weights, *bias;
    Run* runs;
    Meeting* meetings;
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const Tiling* t = &job->tiling;
    const Axis *h = &job->axes[HEIGHT], *w = &job->axes[WIDTH];
    Plan p = {.phases = least(w->stride, window_of(w)), .target_pitch = whole_vectors(t->columns)};
    p.pitch = odd_vectors(p.target_pitch + (window_of(w) - 1) / w->stride);
    p.rows = (t->rows - 1) * h->stride + window_of(h);
    p.phase_size = p.rows * p.pitch;
    p.source = TAKE(arena, real, p.phases * p.phase_size + LANES);
    p.target = TAKE(arena, real, t->rows * p.target_pitch);
    p.weights = TAKE(arena, real, taps_of(job) * LANES);
    p.bias = TAKE(arena, real, p.target_pitch);
    p.runs = TAKE(arena, Run, h->taps);
    p.meetings = TAKE(arena, Meeting, w->taps);
    return p;
}

static Counts count(const Job* job, Arena* arena) {
    plan_of(job, arena);
    const long sets = ceil_div(job->groups, job->tiling.channels);
    return (Counts){count_boxes(job) * sets, sets, job->groups * taps_of(job)};
}

static void pack(const Call* call, long task) {
    const Job* job = call->job;
    const long first = task * job->tiling.channels, taps = taps_of(job);
    move_weights(
        call, call->packed + first * taps, first * job->filter_narrow, (Extent){taps, job->filter_tap}, taps,
        (Extent){least(job->groups - first, job->tiling.channels), job->filter_narrow, taps}, (Extent){1});
}

static void spread_weights(const Call* call, const Plan* p, long channel) {
    const long rows = call->job->axes[HEIGHT].taps, columns = call->job->axes[WIDTH].taps;
    const real* weight = call->packed + channel * rows * columns;
    for (long row = 0; row < rows; ++row)
        for (long column = 0; column < columns; ++column)
            store(p->weights + (column * rows + row) * LANES, splat(*weight++));
    for (long i = 0; call->bias && i < p->target_pitch; i += LANES)
        store(p->bias + i, splat(call->bias[channel]));
}

static void compute(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const Axis *h = &job->axes[HEIGHT], *w = &job->axes[WIDTH];
    const Tensor* source = source_of(call);
    const long first = pop_digit(&task, ceil_div(job->groups, job->tiling.channels)) * job->tiling.channels;
    const Box box = box_of(job, task);
    Spot origin = {box.sample, first, .gap = w->stride};
    UNROLL (i, AXES) origin.at[i] = first_met(job, i, box.at[i]);
    origin.at[HEIGHT] = most(origin.at[HEIGHT], 0);
    const bool has_depth = origin.at[DEPTH] >= 0 && origin.at[DEPTH] < source->extents[DEPTH];
    const long rows = has_depth ? most(least(source->extents[HEIGHT] - origin.at[HEIGHT], p.rows), 0) : 0;
    const long columns = box.counts[WIDTH] + (window_of(w) - 1) / w->stride;

    // The padding stays zero from one channel to the next, and the copies start on whole vectors.
    real* planes = p.source + (-most(ceil_div(-origin.at[WIDTH], w->stride), 0) & (LANES - 1));
    clear(p.source, 0, p.phases * p.phase_size + LANES, 1);
    for (long tap = 0; tap < w->taps; ++tap) {
        const long shift = (job->pass == TO_WIDE ? w->taps - 1 - tap : tap) * w->dilation;
        p.meetings[tap] =
            (Meeting){planes + shift % w->stride * p.phase_size + shift / w->stride, tap * h->taps * LANES};
    }
    int run_count;
    find_runs(job, HEIGHT, box.at[HEIGHT], origin.at[HEIGHT], p.runs, &run_count);
    const Sweep s = {.meetings = p.meetings,
                     .meetings_end = p.meetings + w->taps,
                     .runs = p.runs,
                     .runs_end = p.runs + run_count,
                     .pitch = p.pitch,
                     .step = h->stride * p.pitch,
                     .limit = rows * p.pitch,
                     .filter = p.weights,
                     .target = p.target,
                     .tap_step = tap_step_of(job, HEIGHT) * LANES,
                     .target_step = p.target_pitch,
                     .vectors = ceil_div(box.counts[WIDTH], LANES),
                     .source_lanes = LANES,
                     .target_lanes = LANES,
                     .errands = call->errands,
                     .lines = job->tiling.is_near ? 0 : 1 + h->stride * w->stride};

    for (long channel = first; channel < least(first + job->tiling.channels, job->groups); ++channel) {
        Spot spot = origin;
        spot.channel = channel;
        for (long phase = 0; phase < p.phases; ++phase, ++spot.at[WIDTH])
            read_plane(&(Block){planes + phase * p.phase_size, p.pitch, columns, rows}, source, &spot);
        if (s.lines) {
            forget_errands(call->errands);
            expect_box(call->errands, target_of(call), &box, channel, 1);
            const Spot next = {
                box.sample, channel + 1, {origin.at[DEPTH], origin.at[HEIGHT], origin.at[WIDTH]}, 1};
            expect_rows(call->errands, source, next, 1, columns * w->stride, rows, 1);
        }
        spread_weights(call, &p, channel);
        sweep(&s, box.counts[HEIGHT]);
        spot = spot_of(&box, channel, 0);
        write_plane(call, &(Block){p.target, p.target_pitch, box.counts[WIDTH], box.counts[HEIGHT]}, &spot,
                    p.bias);
    }
}

const Method planar = {count, compute, pack};
