// Shares a layer's tasks among the threads of the process's OpenMP runtime.

#include "driver.h"

#include <omp.h>

#include "tasks.h"

static const Method* method_of(const Layer* l) {
    return l->method == DEPTHWISE ? &depthwise : l->method == WINOGRAD ? &winograd : &product;
}
static long vectors_of(const Layer* l) { return blocks_of(l) * ceil_div(block_outputs(l), LANES); }

static long scratch_bytes(const Layer* l) {
    Arena scratch = {0};
    method_of(l)->reserve(l, &scratch);
    return scratch.next;
}

// Takes the packed weights from that arena.
static Call call_of(const Layer* l, const convengine_operands* operands, Arena* packed) {
    Call call = {l, operands, TAKE(packed, int32_t, vectors_of(l) * LANES)};
    call.weights = TAKE(packed, ivec, vectors_of(l) * method_of(l)->depth(l));
    return call;
}

Needs needs_of(const Layer* l) {
    Arena packed = {0};
    call_of(l, NULL, &packed);
    const long thread = scratch_bytes(l);
    return (Needs){l->tiling.threads * thread + (l->is_prepacked ? 0 : packed.next), packed.next, thread};
}

static void pack_all(const Call* call) {
    const long vectors = ceil_div(block_outputs(call->layer), LANES);
#pragma omp parallel for if (call->layer->tiling.threads > 1)
    for (long i = 0; i < vectors_of(call->layer); ++i)
        method_of(call->layer)->pack(call, i / vectors, i % vectors);
}

int pack_weights(void* layer, const convengine_operands* operands, void* workspace, void* stream) {
    const Call call = call_of(layer, operands, &(Arena){(uintptr_t)operands->packed});
    pack_all(&call);
    return CONVENGINE_OK;
}

// The task with that number, after the thread's last. Strips are outermost, so that threads can divide the
// weights between them.
static Task task_of(const Layer* l, long number, const Task* last) {
    const Tiling* t = &l->tiling;
    const long sizes[AXES] = {1, t->rows, t->columns};
    Task task = {.block = pop_digit(&number, blocks_of(l))};
    for (int i = WIDTH; i >= 0; --i)
        task.at[i] = pop_digit(&number, ceil_div(l->axes[i].narrow, sizes[i])) * sizes[i];
    task.sample = pop_digit(&number, l->batch);
    task.rows = min(l->axes[HEIGHT].narrow - task.at[HEIGHT], t->rows);
    task.columns = min(l->axes[WIDTH].narrow - task.at[WIDTH], t->columns);
    task.first_strip = number * t->strips;
    task.strips = min(ceil_div(block_outputs(l), STRIP) - task.first_strip, t->strips);
    task.is_like_last = task.rows == last->rows && task.columns == last->columns;
    task.is_first_of_strips = !last->strips || task.first_strip != last->first_strip;
    return task;
}

static void run_tasks(const Call* call, Queue* queues, long thread, Arena scratch) {
    const Layer* l = call->layer;
    const Tiling* t = &l->tiling;
    const Method* method = method_of(l);
    const long tasks = ceil_div(ceil_div(block_outputs(l), STRIP), t->strips) * l->batch *
                       l->axes[DEPTH].narrow * ceil_div(l->axes[HEIGHT].narrow, t->rows) *
                       ceil_div(l->axes[WIDTH].narrow, t->columns) * blocks_of(l);
    scratch.next += thread * scratch_bytes(l);
    if (method->enter) method->enter(l);
    Task task = {0};
    Worker worker = {queues, t->threads, tasks, thread};
    for (long number; (number = take_task(&worker)) >= 0;) {
        task = task_of(l, number, &task);
        method->compute(call, &task, scratch);
    }
    if (method->leave) method->leave();
}

int run_layer(void* layer, const convengine_operands* operands, void* workspace, void* stream) {
    const Layer* l = layer;
    Arena scratch = {(uintptr_t)workspace}, packed = {(uintptr_t)operands->packed};
    const Call call = call_of(l, operands, l->is_prepacked ? &packed : &scratch);
    if (!l->is_prepacked) pack_all(&call);
    const long threads = l->tiling.threads;
    Queue queues[threads];
    memset(queues, 0, sizeof queues);
    if (threads == 1) {
        run_tasks(&call, queues, 0, scratch);
        return CONVENGINE_OK;
    }
#pragma omp parallel
    if (omp_get_thread_num() < threads) run_tasks(&call, queues, omp_get_thread_num(), scratch);
    return CONVENGINE_OK;
}
