// Runs a job's steps on the threads of the process's OpenMP runtime.
#pragma once

#include "convengine.h"
#include "descriptor.h"

typedef struct {
    long workspace_bytes, packed_bytes, thread_bytes, tasks;
} Needs;

Needs needs_of(const Job* job);
void pack_filter(const Job* job, char* w, char* packed);
void run_job(const Job* job, const convengine_operands* operands, char* workspace);
