// Runs a method's tasks in one OpenMP parallel region.
//
// The workspace holds the values by channel (the bias, the slope, and a 16-bit prologue's scale and shift),
// the packed filter (or each split's partial sums), and each thread's scratch. A call has up to three steps,
// with barriers between them: it packs the filter and computes or, in a backward-filter pass, computes,
// reduces the split-K partial sums and unpacks the gradient.

#include "driver.h"

#include <omp.h>

#include "blocks.h"
#include "tasks.h"

enum { ADDED_AT_ONCE = 4096, STENCIL = 6 };

static const Method* const METHODS[][3] = {
    {&direct_to_narrow, &direct_to_wide, &direct_to_filter},
    {&winograd_to_data, &winograd_to_data, &winograd_to_filter},
    {&depthwise_to_data, &depthwise_to_data, &depthwise_to_filter},
    {&spectral, &spectral, &spectral},
    {&planar, &planar, NULL},
    {&pointwise, NULL, NULL},
    [STENCIL] = {&stencil, NULL, NULL},
    {&im2col, NULL, NULL},
};

// The parallel steps of a call.
typedef enum { MOVE_FILTER, COMPUTE, REDUCE_SPLITS } Step;

// A convolution's method, its task counts, and where each buffer lies in the workspace.
typedef struct {
    const Method* method;
    Counts counts;
    long thread_bytes;
    real *bias, *slope, *x_scale, *x_shift, *packed;
    char* scratch;
} WorkspaceLayout;

INLINE bool has_epilogue(const ConvDescriptor* conv) {
    return conv->pass == (conv->is_deconv ? TO_WIDE : TO_NARROW);
}

static WorkspaceLayout lay_out(const ConvDescriptor* conv, Arena* workspace) {
    WorkspaceLayout layout = {METHODS[conv->method][conv->pass]};
    Arena thread = {0};
    layout.counts = layout.method->count(conv, &thread);
    layout.thread_bytes = thread.next;
    const long copies = conv->pass == TO_FILTER ? conv->tiling.splits : !conv->is_prepacked;
    layout.bias = TAKE(workspace, real, has_epilogue(conv) ? conv->groups * outputs_of(conv) + LANES : 0);
    layout.slope =
        TAKE(workspace, real, conv->activation == PRELU ? conv->groups * outputs_of(conv) + LANES : 0);
    const long converted = conv->type == REAL ? 0 : conv->groups * inputs_of(conv);
    layout.x_scale = TAKE(workspace, real, conv->prologue.scale_rows * converted);
    layout.x_shift = TAKE(workspace, real, conv->prologue.shift_rows * converted);
    layout.packed = TAKE(workspace, real, copies * layout.counts.packed);
    layout.scratch = TAKE(workspace, char, conv->tiling.threads* layout.thread_bytes);
    return layout;
}

Needs needs_of(const ConvDescriptor* conv) {
    Arena workspace = {0};
    const WorkspaceLayout layout = lay_out(conv, &workspace);
    return (Needs){workspace.next, layout.counts.packed * sizeof(real), layout.thread_bytes,
                   layout.counts.tasks};
}

// Adds the partial sums of all splits to those of the first, in a fixed order.
static void reduce_splits(const Call* call, long size, long task) {
    const long start = task * ADDED_AT_ONCE, stop = min(start + ADDED_AT_ONCE, size);
    real* sums = call->packed;
    for (long split = 1; split < call->conv->tiling.splits; ++split)
        for (long i = start; i < stop; i += LANES)
            store(sums + i, load(sums + i) + load(sums + split * size + i));
}

// Runs tasks of one step until none is left.
static void run_tasks(Call call, const WorkspaceLayout* layout, Queue* queues, Step step, long thread) {
    PrefetchQueue prefetches;
    clear_prefetches(call.prefetches = &prefetches);
    const Counts* counts = &layout->counts;
    const long tasks = step == COMPUTE       ? counts->tasks
                       : step == MOVE_FILTER ? counts->filter_tasks
                                             : ceil_div(counts->packed, ADDED_AT_ONCE);
    const Arena arena = {(uintptr_t)layout->scratch + thread * layout->thread_bytes};
    Worker worker = {queues, call.conv->tiling.threads, tasks, thread};
    for (long task; (task = take_task(&worker)) >= 0;) {
        if (step == COMPUTE) layout->method->compute(&call, task, arena);
        else if (step == MOVE_FILTER) layout->method->move_filter(&call, task);
        else reduce_splits(&call, counts->packed, task);
    }
}

static void run_steps(const Call* call, const WorkspaceLayout* layout, const Step* steps, int count) {
    const int threads = call->conv->tiling.threads;
    Queue queues[count][threads];
    memset(queues, 0, sizeof queues);
    if (threads == 1) {
        for (int i = 0; i < count; ++i) run_tasks(*call, layout, queues[i], steps[i], 0);
        return;
    }
// There is no num_threads clause: a team of another size than the host program's would make OpenMP stop
// worker threads, and start them again later.
#pragma omp parallel
    for (int i = 0, thread = omp_get_thread_num(); i < count; ++i) {
        if (i) {
#pragma omp barrier
        }
        if (thread < threads) run_tasks(*call, layout, queues[i], steps[i], thread);
    }
}

void pack_filter(const ConvDescriptor* conv, char* w, char* packed) {
    const WorkspaceLayout layout = lay_out(conv, &(Arena){0});
    run_steps(&(Call){conv, .filter = w, .packed = (real*)packed}, &layout, (Step[]){MOVE_FILTER}, 1);
}

static const real* read_bias(const ConvDescriptor* conv, const convengine_operands* operands, real* bias) {
    if (!operands->bias && !operands->side_input && !conv->activation && conv->conv_scale == 1) return NULL;
    const long channels = conv->groups * outputs_of(conv);
    // A copy would have to travel from this thread's cache to all the others, in every call.
    const bool has_whole_vectors = channels % LANES == 0 && (conv->groups == 1 || conv->method == STENCIL);
    if (operands->bias && conv->bias_type == REAL && conv->bias_stride == 1 && has_whole_vectors)
        return operands->bias;
    clear(bias, 0, channels + LANES, 1);
    if (operands->bias)
        gather(&(Block){bias, 0, channels, 1}, channels,
               &(StridedView){operands->bias, conv->bias_type, conv->bias_stride});
    return bias;
}

static const real* read_slope(const ConvDescriptor* conv, char* given, real* slope) {
    if (conv->activation != PRELU) return NULL;
    const long channels = conv->groups * outputs_of(conv);
    gather(&(Block){slope, 0, channels, 1}, channels + LANES, &(StridedView){given, conv->type, 1});
    return slope;
}

// A prologue's scale or shift as `real`: where it is given or, if it has 16 bits, converted into `buffer`.
static const real* read_rows(const ConvDescriptor* conv, char* given, long rows, real* buffer) {
    if (!rows) return NULL;
    if (conv->type == REAL) return (const real*)given;
    const long count = rows * conv->groups * inputs_of(conv);
    gather(&(Block){buffer, 0, count, 1}, count, &(StridedView){given, conv->type, 1});
    return buffer;
}

static Prologue read_prologue(const ConvDescriptor* conv, const convengine_operands* operands,
                              const WorkspaceLayout* layout) {
    const PrologueDescriptor* p = &conv->prologue;
    const long channels = conv->groups * inputs_of(conv);
    return (Prologue){.scale = read_rows(conv, operands->x_scale, p->scale_rows, layout->x_scale),
                      .shift = read_rows(conv, operands->x_shift, p->shift_rows, layout->x_shift),
                      .scale_pitch = p->scale_rows > 1 ? channels : 0,
                      .shift_pitch = p->shift_rows > 1 ? channels : 0,
                      .activation = p->activation,
                      .alpha = p->alpha,
                      .beta = p->beta};
}

void run_convolution(const ConvDescriptor* conv, const convengine_operands* operands, char* workspace) {
    const WorkspaceLayout layout = lay_out(conv, &(Arena){(uintptr_t)workspace});
    Call call = {.conv = conv,
                 .wide = {conv->is_deconv ? operands->y : operands->x, conv->type, &conv->wide},
                 .narrow = {conv->is_deconv ? operands->x : operands->y, conv->type, &conv->narrow},
                 .side_input = {operands->side_input, conv->type, &conv->side_input},
                 .filter = operands->w,
                 .packed = conv->is_prepacked ? (real*)operands->packed : layout.packed,
                 .bias = read_bias(conv, operands, layout.bias),
                 .slope = read_slope(conv, operands->slope, layout.slope)};
    const Prologue prologue = read_prologue(conv, operands, &layout);
    if (prologue.scale || prologue.shift || prologue.activation)
        (conv->is_deconv ? &call.narrow : &call.wide)->prologue = &prologue;
    UNROLL (i, AXES) {
        call.wide.extents[i] = conv->axes[i].wide;
        call.narrow.extents[i] = conv->axes[i].narrow;
    }
    if (conv->is_prepacked) run_steps(&call, &layout, (Step[]){COMPUTE}, 1);
    else if (conv->pass != TO_FILTER) run_steps(&call, &layout, (Step[]){MOVE_FILTER, COMPUTE}, 2);
    else if (conv->tiling.splits == 1) run_steps(&call, &layout, (Step[]){COMPUTE, MOVE_FILTER}, 2);
    else run_steps(&call, &layout, (Step[]){COMPUTE, REDUCE_SPLITS, MOVE_FILTER}, 3);
}
