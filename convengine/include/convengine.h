/* A convengine kernel, as C, C++ and Numba call it. `convengine.get_include()` gives this file's folder.
 *
 * The header is plain C99, and there is nothing to link to. `plan.native` is a capsule that holds a
 * convengine_kernel, and a backend may offer its kernels as convengine_run functions.
 */
#ifndef CONVENGINE_H
#define CONVENGINE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add members at the end of a struct. */
#define CONVENGINE_VERSION 1
#define CONVENGINE_CAPSULE_NAME "convengine.kernel"

/* The address of the first element of each tensor, by role, and NULL for those that a problem does not have.
 *
 * A gradient takes its tensor's role: y is dy in both backward passes, x is dx in backward-data, and w is dw
 * in backward-filter. side_input may equal y if the two have the same strides. Nothing else may overlap the
 * result.
 */
typedef struct convengine_operands {
    void *x, *w, *y, *bias, *side_input;
    void* packed; /* Transformed weights, which the engine provides. Callers of a plan leave it NULL. */
    void *x_scale, *x_shift,
        *slope;    /* Of a prologue and a PReLU. A plan has neither, and never reads these. */
    void* w_scale; /* Of quantized weights. A plan has its own, and never reads this. */
} convengine_operands;
#define CONVENGINE_ROLE_COUNT (sizeof(convengine_operands) / sizeof(void*))

/* A status has one of these in its low byte, and may have a library's own code above that. */
enum {
    CONVENGINE_OK = 0,
    CONVENGINE_BAD_ARGUMENT = 1, /* Nothing has been written. */
    CONVENGINE_OUT_OF_MEMORY = 2,
    CONVENGINE_KERNEL_FAILED = 3, /* Another kernel may work. */
    CONVENGINE_DEVICE_FAILED = 4
};
#define CONVENGINE_STATUS(kind, code) ((kind) | (code) * 256)
#define CONVENGINE_STATUS_KIND(status) ((status) & 255)

/* Runs a kernel, and returns a status. Any number of threads may do so at once, each with a workspace of its
 * own.
 *
 * On a CPU it returns when the result is written, and stream is NULL. On a GPU it queues its work on stream,
 * a CUstream or cudaStream_t, and does not wait.
 */
typedef int (*convengine_run)(void* context, const convengine_operands* operands, void* workspace,
                              void* stream);

/* A plan. It stays valid for as long as its capsule lives.
 *
 * Any thread may call run(context, ...), and need not hold the GIL. The plan makes its device current, or
 * sets its number of threads, and restores both. Only a step that is written in Python takes the GIL while it
 * runs.
 */
typedef struct convengine_kernel {
    int version;
    convengine_run run;
    void* context;
    size_t workspace_bytes;          /* The workspace may have any alignment, and be NULL if this is 0. */
    const char* (*last_error)(void); /* Why this thread's last run failed. Valid until its next one. */
} convengine_kernel;

#ifdef __cplusplus
}
#endif

#endif
