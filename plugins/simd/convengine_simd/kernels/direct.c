// Direct sums as matrix products, for the two passes that read the wide tensor.
//
// A task copies the patch of the wide tensor that a box of the narrow one meets. The product's three axes are
// the box's places, the windows' elements, and a panel of narrow channels. The packed filter is
// [group][panel][tap][wide channel][lane].

#include "output_tiles.h"
#include "gemm.h"

typedef struct {
    long width, panels, panel_sets;  // Of a panel, in a group, and of as many as a task takes.
    long channels, channel_sets;     // Likewise of the wide tensor.
    long filter_rows;
    Patch patch;
    long place_steps[AXES], tap_steps[AXES];  // In the patch.
    int *places, *window, *rows;              // Offsets in the patch, and in a panel.
    real* panel;                              // The narrow tensor's box, as [place][lane].
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const Tiling* t = &job->tiling;
    Plan p = {.width = t->vectors * LANES, .filter_rows = taps_of(job) * job->wide_channels};
    p.panels = ceil_div(job->narrow_channels, p.width);
    p.panel_sets = ceil_div(p.panels, t->panels);
    p.channels = job->pass == TO_FILTER ? t->channels : job->wide_channels;
    p.channel_sets = ceil_div(job->wide_channels, p.channels);

    Span spans[AXES];
    UNROLL (i, AXES) {  // Everything that the windows cover, or else what each tap meets, if that is less.
        const Axis* axis = &job->axes[i];
        const long places = box_extent(job, i), covered = (places - 1) * axis->stride + window_of(axis);
        const bool by_tap = axis->taps * places < covered;
        spans[i] =
            by_tap ? (Span){axis->taps, axis->dilation, places, axis->stride} : (Span){1, 0, covered, 1};
        p.place_steps[i] = by_tap ? 1 : axis->stride;
        p.tap_steps[i] = by_tap ? places : axis->dilation;
    }
    p.patch = take_patch(arena, &job->wide, p.channels, spans);
    const long places = t->rows * t->columns, elements = taps_of(job) * p.channels;
    p.places = TAKE(arena, int, places);
    p.window = TAKE(arena, int, elements);
    p.rows = TAKE(arena, int, job->pass == TO_FILTER ? elements : places);
    p.panel = TAKE(arena, real, places * p.width);
    return p;
}

static Counts count(const Job* job, Arena* arena) {
    const Plan p = plan_of(job, arena);
    const long parts = job->pass == TO_FILTER ? job->tiling.shares : count_boxes(job);
    const long panels = job->groups * p.panels;
    return (Counts){parts * job->groups * p.channel_sets * p.panel_sets, panels,
                    panels * p.filter_rows * p.width};
}

static void move_filter(const Call* call, long task) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &(Arena){0});
    const long first = task % p.panels * p.width, lanes = least(job->narrow_channels - first, p.width);
    move_weights(call, call->packed + task * p.filter_rows * p.width,
                 (task / p.panels * job->narrow_channels + first) * job->filter_narrow,
                 (Extent){lanes, job->filter_narrow}, whole_vectors(lanes),
                 (Extent){taps_of(job), job->filter_tap, job->wide_channels * p.width},
                 (Extent){job->wide_channels, job->filter_wide, p.width});
}

static void tabulate_window(const Job* job, const Plan* p, long channels) {
    long steps[AXES];
    UNROLL (i, AXES) steps[i] = p->tap_steps[i] * p->patch.pitches[i];
    int* table = p->window;
    for (long d = 0; d < job->axes[DEPTH].taps; ++d)
        for (long h = 0; h < job->axes[HEIGHT].taps; ++h)
            table = tabulate(table, d * steps[DEPTH] + h * steps[HEIGHT], job->axes[WIDTH].taps, steps[WIDTH],
                             channels, p->patch.channel_pitch);
}

static Cover cover_of(const Job* job, const Plan* p, const Box* box, long channel, long channels) {
    Cover cover = {{box->sample, channel, .gap = p->patch.spans[WIDTH].gap}, channels};
    UNROLL (i, AXES) {
        cover.origin.at[i] = box->at[i] * job->axes[i].stride - job->axes[i].before;
        cover.counts[i] = p->patch.spans[i].count - (box_extent(job, i) - box->counts[i]) * p->place_steps[i];
    }
    return cover;
}

static void read_patch(const Call* call, const Plan* p, const Box* box, long channel, long channels) {
    const Cover cover = cover_of(call->job, p, box, channel, channels);
    fill_patch(&p->patch, &call->wide, &cover);
    tabulate(p->places, 0, box->counts[HEIGHT], p->place_steps[HEIGHT] * p->patch.pitches[HEIGHT],
             box->counts[WIDTH], p->place_steps[WIDTH] * p->patch.pitches[WIDTH]);
}

static void expect_patch_of(const Call* call, const Plan* p, const Box* box, long channel, long channels) {
    const Cover cover = cover_of(call->job, p, box, channel, channels);
    expect_patch(call->errands, &p->patch, &call->wide, &cover);
}

static void move_panel(const Call* call, const Plan* p, const Box* box, long channel, long lanes) {
    for (long row = 0; row < box->counts[HEIGHT]; ++row) {
        const Block block = {p->panel + row * box->counts[WIDTH] * p->width, p->width, lanes,
                             box->counts[WIDTH]};
        const Spot spot = spot_of(box, channel, row);
        if (call->job->pass == TO_FILTER) read_row(&block, whole_vectors(lanes), &call->narrow, &spot);
        else write_row(call, &block, &spot);
    }
}

static void compute_narrow(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const long group = pop_digit(&task, job->groups), boxes = count_boxes(job),
               number = pop_digit(&task, boxes);
    const Box box = box_of(job, number), next = box_of(job, (number + 1) % boxes);
    const long first = task * job->tiling.panels, last = least(first + job->tiling.panels, p.panels) - 1;
    const long places = box.counts[HEIGHT] * box.counts[WIDTH];

    read_patch(call, &p, &box, group * p.channels, p.channels);
    tabulate_window(job, &p, p.channels);
    tabulate(p.rows, 0, 1, 0, places, p.width);
    for (long panel = first; panel <= last; ++panel) {
        const long channel = group * job->narrow_channels + panel * p.width;
        const long lanes = least(job->narrow_channels - panel * p.width, p.width);
        forget_errands(call->errands);
        expect_box(call->errands, &call->narrow, &box, channel, lanes);
        if (panel == last) expect_patch_of(call, &p, &next, group * p.channels, p.channels);
        multiply(&(Product){.a = p.patch.values,
                            .b = call->packed + (group * p.panels + panel) * p.filter_rows * p.width,
                            .c = p.panel,
                            .a_rows = p.places,
                            .a_terms = p.window,
                            .c_rows = p.rows,
                            .rows = places,
                            .terms = p.filter_rows,
                            .vectors = ceil_div(lanes, LANES),
                            .b_pitch = p.width,
                            .burst = LONG_BURST,
                            .errands = call->errands});
        move_panel(call, &p, &box, channel, lanes);
    }
}

static void compute_filter(const Call* call, long task, Arena arena) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const long first = pop_digit(&task, p.panel_sets) * job->tiling.panels;
    const long last = least(first + job->tiling.panels, p.panels) - 1;
    const long channel = pop_digit(&task, p.channel_sets) * p.channels;
    const long group = pop_digit(&task, job->groups), share = task;
    const long channels = least(job->wide_channels - channel, p.channels), boxes = count_boxes(job);
    const long start = share * boxes / job->tiling.shares, stop = (share + 1) * boxes / job->tiling.shares;
    const long wide_start = group * job->wide_channels + channel, narrow_start = group * job->narrow_channels;
    real* sums = call->packed + (share * job->groups + group) * p.panels * p.filter_rows * p.width;

    tabulate_window(job, &p, channels);
    tabulate(p.rows, channel * p.width, taps_of(job), job->wide_channels * p.width, channels, p.width);
    for (long number = start; number < stop; ++number) {
        const Box box = box_of(job, number), next = box_of(job, (number + 1) % boxes);
        read_patch(call, &p, &box, wide_start, channels);
        for (long panel = first; panel <= last; ++panel) {
            const long lanes = least(job->narrow_channels - panel * p.width, p.width);
            const long following = (panel == last ? first : panel + 1) * p.width;
            move_panel(call, &p, &box, narrow_start + panel * p.width, lanes);
            forget_errands(call->errands);
            expect_box(call->errands, &call->narrow, panel == last ? &next : &box, narrow_start + following,
                       least(job->narrow_channels - following, p.width));
            if (panel == last) expect_patch_of(call, &p, &next, wide_start, channels);
            multiply(&(Product){.a = p.patch.values,
                                .b = p.panel,
                                .c = sums + panel * p.filter_rows * p.width,
                                .a_rows = p.window,
                                .a_terms = p.places,
                                .c_rows = p.rows,
                                .rows = taps_of(job) * channels,
                                .terms = box.counts[HEIGHT] * box.counts[WIDTH],
                                .vectors = ceil_div(lanes, LANES),
                                .b_pitch = p.width,
                                .adds = number > start,
                                .burst = LONG_BURST,
                                .errands = call->errands});
        }
    }
}

const Method direct_to_narrow = {count, compute_narrow, move_filter};
const Method direct_to_filter = {count, compute_filter, move_filter};
