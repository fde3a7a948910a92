// The calls of the CUDA driver and of cuFFT that a warm launch makes. calls.py lays out the structs.
//
// It links to nothing: each struct holds the addresses of the functions that it needs.

#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "convengine.h"

enum { MAX_PARAMETER_BYTES = 4096, OUT_OF_MEMORY = 2 };  // The driver and cuFFT agree on that code.

static int status_of(int code, int kind) {
    return code ? CONVENGINE_STATUS(code == OUT_OF_MEMORY ? CONVENGINE_OUT_OF_MEMORY : kind, code)
                : CONVENGINE_OK;
}

// A CUlaunchConfig.
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
} Config;

// A kernel launch. The kernel's one parameter is the addresses in `slots`, followed by constants.
typedef struct {
    int (*launch)(const Config*, void* function, void** parameters, void** extra);
    void* function;
    Config config;
    int64_t slot_count, constant_bytes;
    int64_t slots[];  // The constants follow these.
} Launch;

static int run_launch(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Launch* launch = context;
    void *table[CONVENGINE_ROLE_COUNT + 1], *parameter[MAX_PARAMETER_BYTES / sizeof(void*)];
    memcpy(table, operands, sizeof *operands);
    table[CONVENGINE_ROLE_COUNT] = workspace;
    for (int i = 0; i < launch->slot_count; ++i) parameter[i] = table[launch->slots[i]];
    memcpy(parameter + launch->slot_count, launch->slots + launch->slot_count, launch->constant_bytes);
    Config config = launch->config;
    config.stream = stream;
    return status_of(launch->launch(&config, launch->function, (void*[]){parameter}, NULL),
                     CONVENGINE_DEVICE_FAILED);
}

// A device-to-device copy from x to y.
typedef struct {
    int (*copy)(void* to, void* from, size_t bytes, void* stream);
    size_t bytes;
} Copy;

static int run_copy(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Copy* copy = context;
    return status_of(copy->copy(operands->y, operands->x, copy->bytes, stream), CONVENGINE_DEVICE_FAILED);
}

// An FFT of y, in place. A cuFFT plan holds its stream and workspace, so one thread at a time may use it.
typedef struct {
    int (*set_stream)(int plan, void* stream);
    int (*set_workspace)(int plan, void* workspace);
    int (*execute)(int plan, void* from, void* to);
    PyThread_type_lock lock;
    int plan;
} Fourier;

static int run_fourier(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Fourier* fourier = context;
    PyThread_acquire_lock(fourier->lock, WAIT_LOCK);
    int code = fourier->set_stream(fourier->plan, stream);
    if (!code) code = fourier->set_workspace(fourier->plan, workspace);
    if (!code) code = fourier->execute(fourier->plan, operands->y, operands->y);
    PyThread_release_lock(fourier->lock);
    return status_of(code, CONVENGINE_KERNEL_FAILED);
}

// Another native kernel, to be run with a CUDA context made current.
typedef struct {
    int (*push)(void* cuda_context);
    int (*pop)(void** cuda_context);
    void* cuda_context;
    convengine_run run;
    void* context;
} Activation;

static int run_activated(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Activation* activation = context;
    const int code = activation->push(activation->cuda_context);
    if (code) return status_of(code, CONVENGINE_DEVICE_FAILED);
    const int status = activation->run(activation->context, operands, workspace, stream);
    activation->pop(&(void*){NULL});
    return status;
}

// What `is_ready` checks before a call takes the fast path.
typedef struct {
    int (*get_current)(void** cuda_context);
    int (*is_capturing)(void* stream, int* state);
    void *cuda_context, *stream;  // The stream is NULL if it is one that cannot be captured.
} Readiness;

// Takes a Readiness as bytes, and says whether its context is current and its stream is not being captured.
static PyObject* is_ready(PyObject* module, PyObject* bytes) {
    if (PyBytes_Size(bytes) != sizeof(Readiness))
        return PyErr_Format(PyExc_TypeError, "expected a Readiness");
    Readiness r;
    memcpy(&r, PyBytes_AsString(bytes), sizeof r);
    void* current;
    int state = 0;
    return PyBool_FromLong(!r.get_current(&current) && current == r.cuda_context &&
                           !(r.stream && r.is_capturing(r.stream, &state)) && !state);
}

// The address of a new lock. It is never freed, like the plan that it guards.
static PyObject* new_lock(PyObject* module, PyObject* unused) {
    PyThread_type_lock lock = PyThread_allocate_lock();
    return lock ? PyLong_FromVoidPtr(lock) : PyErr_NoMemory();
}

static int add_constants(PyObject* module) {
    return PyModule_AddIntConstant(module, "RUN_LAUNCH", (intptr_t)run_launch) |
           PyModule_AddIntConstant(module, "RUN_COPY", (intptr_t)run_copy) |
           PyModule_AddIntConstant(module, "RUN_FOURIER", (intptr_t)run_fourier) |
           PyModule_AddIntConstant(module, "RUN_ACTIVATED", (intptr_t)run_activated);
}

static PyMethodDef methods[] = {
    {"is_ready", is_ready, METH_O, NULL},
    {"new_lock", new_lock, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.runtimes.cuda._calls",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__calls(void) { return PyModuleDef_Init(&definition); }
