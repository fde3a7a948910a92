// Direct sums as matrix products, for the pass that writes the wide tensor.
//
// A task keeps sums for a box of the wide tensor. For each tap, it multiplies the narrow places that reach
// the box and adds them where they land, so no stride inserts zeros. Few channels would leave most lanes
// idle: with `merges`, a whole row of taps is one run of lanes, as it is in the sums. The packed filter is
// [group][panel][run][narrow channel][lane].

#include "output_tiles.h"
#include "gemm.h"

typedef struct {
    long width, panels, panel_sets;  // Of a panel, in a group, and of as many as a task takes.
    long merged, runs, run_lanes;    // The taps in a run, the runs in the filter, and the lanes in one.
    long margin, row_pitch;          // Of the sums, which runs may overhang.
    bool lands_once;                 // Whether exactly one run lands on each place.
    Patch patch;
    int *places, *channels, *landings;  // Offsets in the patch, and in the sums.
    real* sums;
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const Tiling* t = &job->tiling;
    Plan p = {.width = t->merges ? job->wide_channels : t->vectors * LANES,
              .merged = t->merges ? job->axes[WIDTH].taps : 1};
    p.panels = ceil_div(job->wide_channels, p.width);
    p.panel_sets = ceil_div(p.panels, t->panels);
    p.runs = taps_of(job) / p.merged;
    p.run_lanes = whole_vectors(p.merged * p.width);
    p.margin = p.merged - 1;
    p.row_pitch = whole_vectors((t->columns + 2 * p.margin) * p.width + t->merges * LANES);

    Span spans[AXES];
    p.lands_once = !t->merges || p.merged * p.width == p.run_lanes;
    UNROLL (i, AXES) {
        const Axis* axis = &job->axes[i];
        const long count = ceil_div(box_extent(job, i) + window_of(axis) - 1, axis->stride);
        spans[i] = (Span){1, 0, least(count, axis->narrow), 1};
        p.lands_once &= axis->taps == axis->stride && axis->dilation == 1 && axis->before >= 0 &&
                        axis->narrow * axis->stride >= axis->before + axis->wide;
    }
    p.patch = take_patch(arena, &job->narrow, job->narrow_channels, spans);
    p.places = TAKE(arena, int, spans[HEIGHT].count* spans[WIDTH].count);
    p.landings = TAKE(arena, int, spans[HEIGHT].count* spans[WIDTH].count);
    p.channels = TAKE(arena, int, job->narrow_channels);
    p.sums = TAKE(arena, real, t->rows * p.row_pitch);
    return p;
}

static Counts count(const Job* job, Arena* arena) {
    const Plan p = plan_of(job, arena);
    const long panels = job->groups * p.panels, pieces = panels * p.runs / (job->axes[WIDTH].taps / p.merged);
    return (Counts){count_boxes(job) * job->groups * p.panel_sets, job->tiling.merges ? pieces : panels,
                    panels * p.runs * job->narrow_channels * p.run_lanes};
}

// A task is a merged run, or else a panel.
static void pack(const Call* call, long task) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &(Arena){0});
    const bool merges = job->tiling.merges;
    const long run_size = job->narrow_channels * p.run_lanes, size = merges ? run_size : p.runs * run_size;
    real* values = call->packed + task * size;
    const long tap = merges ? pop_digit(&task, p.runs) * p.merged : 0;
    const long first = pop_digit(&task, p.panels) * p.width,
               lanes = least(job->wide_channels - first, p.width);
    if (merges) clear(values, 0, size, 1);
    move_weights(
        call, values,
        task * job->narrow_channels * job->filter_narrow + first * job->filter_wide + tap * job->filter_tap,
        (Extent){lanes, job->filter_wide}, merges ? lanes : whole_vectors(lanes),
        merges ? (Extent){p.merged, job->filter_tap, p.width} : (Extent){p.runs, job->filter_tap, run_size},
        (Extent){job->narrow_channels, job->filter_narrow, p.run_lanes});
}

typedef struct {
    long first, count;
    long landing;  // Where the first place's first tap lands, from the box's start.
} Reach;

// The narrow places from which any of `taps` taps, starting at `tap`, lands in the box.
INLINE Reach reach_of(const Job* job, const Box* box, int i, long tap, long taps) {
    const Axis* axis = &job->axes[i];
    const long shift = tap * axis->dilation - axis->before - box->at[i];
    const long first = most(ceil_div(-shift - (taps - 1) * axis->dilation, axis->stride), 0);
    const long stop = least(ceil_div(box->counts[i] - shift, axis->stride), axis->narrow);
    return (Reach){first, most(stop - first, 0), first * axis->stride + shift};
}

static void add_run(const Call* call, const Plan* p, const Box* box, const Spot* origin, long run,
                    const real* weights, long lanes) {
    const Job* job = call->job;
    const long column = pop_digit(&run, job->axes[WIDTH].taps / p->merged),
               row = pop_digit(&run, job->axes[HEIGHT].taps);
    const Reach reaches[] = {reach_of(job, box, DEPTH, run, 1), reach_of(job, box, HEIGHT, row, 1),
                             reach_of(job, box, WIDTH, column, p->merged)};
    const long rows = reaches[DEPTH].count * reaches[HEIGHT].count, columns = reaches[WIDTH].count;
    long start = 0;
    UNROLL (i, AXES) start += (reaches[i].first - origin->at[i]) * p->patch.pitches[i];
    const long landing =
        reaches[HEIGHT].landing * p->row_pitch + (p->margin + reaches[WIDTH].landing) * p->width;
    const long down = job->axes[HEIGHT].stride * p->row_pitch, across = job->axes[WIDTH].stride * p->width;
    if (p->merged > job->axes[WIDTH].stride) {  // A sum would wait for its neighbour's, which it overlaps.
        tabulate(p->places, start, columns, p->patch.pitches[WIDTH], rows, p->patch.pitches[HEIGHT]);
        tabulate(p->landings, landing, columns, across, rows, down);
    } else {
        tabulate(p->places, start, rows, p->patch.pitches[HEIGHT], columns, p->patch.pitches[WIDTH]);
        tabulate(p->landings, landing, rows, down, columns, across);
    }
    for (long lane = 0; lane < lanes; lane += job->tiling.vectors * LANES) {
        multiply(&(Product){.a = p->patch.values,
                            .b = weights + lane,
                            .c = p->sums + lane,
                            .a_rows = p->places,
                            .a_terms = p->channels,
                            .c_rows = p->landings,
                            .rows = rows * columns,
                            .terms = job->narrow_channels,
                            .vectors = least(ceil_div(lanes - lane, LANES), job->tiling.vectors),
                            .b_pitch = p->run_lanes,
                            .adds = !p->lands_once,
                            .burst = LONG_BURST,
                            .errands = call->errands});
    }
}

static Cover cover_of(const Job* job, const Box* box, long group) {
    Cover cover = {{box->sample, group * job->narrow_channels, .gap = 1}, job->narrow_channels};
    UNROLL (i, AXES) {
        const Reach reach = reach_of(job, box, i, 0, job->axes[i].taps);
        cover.origin.at[i] = reach.first;
        cover.counts[i] = reach.count;
    }
    return cover;
}

static void compute(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const long group = pop_digit(&task, job->groups), boxes = count_boxes(job),
               number = pop_digit(&task, boxes);
    const Box box = box_of(job, number), next = box_of(job, (number + 1) % boxes);
    const Cover cover = cover_of(job, &box, group), next_cover = cover_of(job, &next, group);
    const long first = task * job->tiling.panels, last = least(first + job->tiling.panels, p.panels) - 1;
    const long run_size = job->narrow_channels * p.run_lanes;

    fill_patch(&p.patch, &call->narrow, &cover);
    tabulate(p.channels, 0, 1, 0, job->narrow_channels, p.patch.channel_pitch);
    for (long panel = first; panel <= last; ++panel) {
        const long channel = group * job->wide_channels + panel * p.width;
        const long lanes = least(job->wide_channels - panel * p.width, p.width);
        const real* weights = call->packed + (group * p.panels + panel) * p.runs * run_size;
        forget_errands(call->errands);
        expect_box(call->errands, &call->wide, &box, channel, lanes);
        if (panel == last) expect_patch(call->errands, &p.patch, &call->narrow, &next_cover);
        if (!p.lands_once) clear(p.sums, 0, box.counts[HEIGHT] * p.row_pitch, 1);
        for (long run = 0; run < p.runs; ++run)
            add_run(call, &p, &box, &cover.origin, run, weights + run * run_size, p.merged * lanes);
        for (long row = 0; row < box.counts[HEIGHT]; ++row) {
            const Block block = {p.sums + row * p.row_pitch + p.margin * p.width, p.width, lanes,
                                 box.counts[WIDTH]};
            const Spot spot = spot_of(&box, channel, row);
            write_row(call, &block, &spot);
        }
    }
}

const Method direct_to_wide = {count, compute, pack};
