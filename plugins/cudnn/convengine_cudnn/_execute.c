// The native kernel of an execution plan: it binds addresses to the plan, and runs it.
//
// It links to nothing. ctypes has loaded cuDNN, and a KernelContext holds the addresses of its functions.

#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "convengine.h"

enum { VARIANT_PACK = 16, PACK_IDS = 1000, PACK_ADDRESSES = 1001, PACK_WORKSPACE = 1003 };
enum { TYPE_INT64 = 3, TYPE_POINTER = 6 };
enum { HOST_ALLOCATION_FAILED = 4003, DEVICE_ALLOCATION_FAILED = 4004 };

// cuDNN's functions, the handle and the plan, as kernel.py packs them.
typedef struct {
    int (*create)(int kind, void** descriptor);
    int (*set)(void* descriptor, int attribute, int type, int64_t count, const void* values);
    int (*finalize)(void* descriptor);
    int (*destroy)(void* descriptor);
    int (*set_stream)(void* handle, void* stream);
    int (*execute)(void* handle, void* plan, void* pack);
    void *handle, *plan;
    void** handles_stream;  // Guarded by the lock, like the handle and the plan.
    PyThread_type_lock lock;
    int64_t count, ids[];  // A tensor's id is its position among the operands.
} KernelContext;

static int bind_and_run(const KernelContext* kernel, void** addresses, void* workspace, void* stream) {
    void* pack;
    int status = kernel->create(VARIANT_PACK, &pack);
    if (status) return status;
    status = kernel->set(pack, PACK_IDS, TYPE_INT64, kernel->count, kernel->ids);
    if (!status) status = kernel->set(pack, PACK_ADDRESSES, TYPE_POINTER, kernel->count, addresses);
    if (!status) status = kernel->set(pack, PACK_WORKSPACE, TYPE_POINTER, 1, &workspace);
    if (!status) status = kernel->finalize(pack);
    if (!status && stream != *kernel->handles_stream &&
        !(status = kernel->set_stream(kernel->handle, stream)))
        *kernel->handles_stream = stream;
    if (!status) status = kernel->execute(kernel->handle, kernel->plan, pack);
    kernel->destroy(pack);
    return status;
}

static int run(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const KernelContext* kernel = context;
    void *by_role[CONVENGINE_ROLE_COUNT], *addresses[CONVENGINE_ROLE_COUNT];
    memcpy(by_role, operands, sizeof by_role);
    for (int i = 0; i < kernel->count; ++i) addresses[i] = by_role[kernel->ids[i]];
    PyThread_acquire_lock(kernel->lock, WAIT_LOCK);
    const int code = bind_and_run(kernel, addresses, workspace, stream);
    PyThread_release_lock(kernel->lock);
    if (!code) return CONVENGINE_OK;
    const int lacks_memory = code == HOST_ALLOCATION_FAILED || code == DEVICE_ALLOCATION_FAILED;
    return CONVENGINE_STATUS(lacks_memory ? CONVENGINE_OUT_OF_MEMORY : CONVENGINE_KERNEL_FAILED, code);
}

// The address of a new lock. It is never freed, like the handle that it guards.
static PyObject* new_lock(PyObject* module, PyObject* unused) {
    PyThread_type_lock lock = PyThread_allocate_lock();
    return lock ? PyLong_FromVoidPtr(lock) : PyErr_NoMemory();
}

static int add_constants(PyObject* module) { return PyModule_AddIntConstant(module, "RUN", (intptr_t)run); }

static PyMethodDef methods[] = {{"new_lock", new_lock, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_cudnn._execute",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__execute(void) { return PyModuleDef_Init(&definition); }
