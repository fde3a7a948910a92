// What a framework in C or C++ does with `plan.native`: it runs the plan on a thread of its own. This file
// needs neither Python's headers nor any library of convengine's.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "convengine.h"

typedef struct {
    const convengine_kernel* kernel;
    convengine_operands operands;
    int status;
} Request;

static void* serve(void* argument) {
    Request* request = argument;
    const convengine_kernel* kernel = request->kernel;
    void* workspace = malloc(kernel->workspace_bytes);  // A server would keep one for each thread.
    request->status = kernel->run(kernel->context, &request->operands, workspace, NULL);
    if (request->status != CONVENGINE_OK) fprintf(stderr, "the plan failed: %s\n", kernel->last_error());
    free(workspace);
    return NULL;
}

// y = the forward pass of a CPU plan that has a bias and prepacked weights. It returns the plan's status.
int run_on_new_thread(const convengine_kernel* kernel, void* x, void* bias, void* y) {
    Request request = {.kernel = kernel, .operands = {.x = x, .bias = bias, .y = y}};
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, &request)) return CONVENGINE_OUT_OF_MEMORY;
    pthread_join(thread, NULL);
    return request.status;
}
