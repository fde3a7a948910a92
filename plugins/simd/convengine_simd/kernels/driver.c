#include "driver.h"

#include <omp.h>
#include <stdatomic.h>

#include "blocks.h"

enum { ADDED_AT_ONCE = 4096 };

static const Method* const METHODS[][3] = {
    {&direct_to_narrow, &direct_to_wide, &direct_to_filter},
    {&winograd_to_data, &winograd_to_data, &winograd_to_filter},
    {&depthwise_to_data, &depthwise_to_data, &depthwise_to_filter},
    {&spectral, &spectral, &spectral},
    {&planar, &planar, NULL},
};

typedef enum { MOVE_FILTER, COMPUTE, ADD_SHARES, STEPS } Step;

// One thread's next task of each step.
typedef struct {
    _Alignas(CACHE_LINE) atomic_long next[STEPS];
} Queue;

typedef struct {
    const Method* method;
    Counts counts;
    long thread_bytes;
    real *bias, *packed;
    char* scratch;
} Layout;

INLINE bool has_epilogue(const Job* job) { return job->pass == (job->is_deconv ? TO_WIDE : TO_NARROW); }

static Layout lay_out(const Job* job, Arena* workspace) {
    Layout layout = {METHODS[job->method][job->pass]};
    Arena thread = {0};
    layout.counts = layout.method->count(job, &thread);
    layout.thread_bytes = thread.next;
    const long copies = job->pass == TO_FILTER ? job->tiling.shares : !job->is_prepacked;
    layout.bias = TAKE(workspace, real, has_epilogue(job) ? job->groups * outputs_of(job) + LANES : 0);
    layout.packed = TAKE(workspace, real, copies * layout.counts.packed);
    layout.scratch = TAKE(workspace, char, job->tiling.threads* layout.thread_bytes);
    return layout;
}

Needs needs_of(const Job* job) {
    Arena workspace = {0};
    const Layout layout = lay_out(job, &workspace);
    return (Needs){workspace.next, layout.counts.packed * sizeof(real), layout.thread_bytes,
                   layout.counts.tasks};
}

static void add_shares(const Call* call, long size, long task) {
    const long start = task * ADDED_AT_ONCE, stop = least(start + ADDED_AT_ONCE, size);
    real* sums = call->packed;
    for (long share = 1; share < call->job->tiling.shares; ++share)
        for (long i = start; i < stop; i += LANES)
            store(sums + i, load(sums + i) + load(sums + share * size + i));
}

// A thread starts on a range of its own, whose data it may still hold from the layer before, and then helps
// the others. So a team that is smaller than was asked for still does everything.
static void work(Call call, const Layout* layout, Queue* queues, Step step, long thread) {
    Errands errands;
    forget_errands(call.errands = &errands);
    const Counts* counts = &layout->counts;
    const long threads = call.job->tiling.threads;
    const long tasks = step == COMPUTE       ? counts->tasks
                       : step == MOVE_FILTER ? counts->filter_tasks
                                             : ceil_div(counts->packed, ADDED_AT_ONCE);
    const Arena arena = {(uintptr_t)layout->scratch + thread * layout->thread_bytes};
    for (long turn = 0; turn < threads; ++turn) {
        const long owner = (thread + turn) % threads;
        const long start = owner * tasks / threads, count = (owner + 1) * tasks / threads - start;
        atomic_long* next = &queues[owner].next[step];
        for (long i;
             *next < count && (i = atomic_fetch_add_explicit(next, 1, memory_order_relaxed)) < count;) {
            if (step == COMPUTE) layout->method->compute(&call, start + i, arena);
            else if (step == MOVE_FILTER) layout->method->move_filter(&call, start + i);
            else add_shares(&call, counts->packed, start + i);
        }
    }
}

static void run_steps(const Call* call, const Layout* layout, const Step* steps, int count) {
    const int threads = call->job->tiling.threads;
    Queue queues[threads];
    memset(queues, 0, sizeof queues);
    if (threads == 1) {
        for (int i = 0; i < count; ++i) work(*call, layout, queues, steps[i], 0);
        return;
    }
    // A team of another size than the host's would make the runtime end workers, and start them again later.
#pragma omp parallel
    for (int i = 0, thread = omp_get_thread_num(); i < count; ++i) {
        if (i) {
#pragma omp barrier
        }
        if (thread < threads) work(*call, layout, queues, steps[i], thread);
    }
}

void pack_filter(const Job* job, char* w, char* packed) {
    const Layout layout = lay_out(job, &(Arena){0});
    run_steps(&(Call){job, .filter = w, .packed = (real*)packed}, &layout, (Step[]){MOVE_FILTER}, 1);
}

static const real* read_bias(const Job* job, const convengine_operands* operands, real* bias) {
    if (!operands->bias && !operands->side_input && !job->activation && job->conv_scale == 1) return NULL;
    const long channels = job->groups * outputs_of(job);
    clear(bias, 0, channels + LANES, 1);
    if (operands->bias)
        gather(&(Block){bias, 0, channels, 1}, channels,
               &(Place){operands->bias, job->bias_type, job->bias_stride});
    return bias;
}

void run_job(const Job* job, const convengine_operands* operands, char* workspace) {
    const Layout layout = lay_out(job, &(Arena){(uintptr_t)workspace});
    Call call = {.job = job,
                 .wide = {job->is_deconv ? operands->y : operands->x, job->type, &job->wide},
                 .narrow = {job->is_deconv ? operands->x : operands->y, job->type, &job->narrow},
                 .side_input = {operands->side_input, job->type, &job->side_input},
                 .filter = operands->w,
                 .packed = job->is_prepacked ? (real*)operands->packed : layout.packed,
                 .bias = read_bias(job, operands, layout.bias)};
    UNROLL (i, AXES) {
        call.wide.extents[i] = job->axes[i].wide;
        call.narrow.extents[i] = job->axes[i].narrow;
    }
    if (job->is_prepacked) run_steps(&call, &layout, (Step[]){COMPUTE}, 1);
    else if (job->pass != TO_FILTER) run_steps(&call, &layout, (Step[]){MOVE_FILTER, COMPUTE}, 2);
    else if (job->tiling.shares == 1) run_steps(&call, &layout, (Step[]){COMPUTE, MOVE_FILTER}, 2);
    else run_steps(&call, &layout, (Step[]){COMPUTE, ADD_SHARES, MOVE_FILTER}, 3);
}
