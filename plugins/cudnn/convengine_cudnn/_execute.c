// kernel.py's `_execute_in_python`, at a fraction of its cost: it binds addresses to a plan, and runs it.
//
// It links to nothing. ctypes has loaded cuDNN, and a Job holds the addresses of its functions.

#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { MAX_TENSORS = 5 };
enum { VARIANT_PACK = 16, PACK_IDS = 1000, PACK_ADDRESSES = 1001, PACK_WORKSPACE = 1003 };
enum { TYPE_INT64 = 3, TYPE_POINTER = 6 };
enum { JOB, LOCK, FAIL, KEPT, OPERANDS, WORKSPACE, STREAM, ARGUMENTS };

typedef struct {
    int (*create)(int kind, void** descriptor);
    int (*set)(void* descriptor, int attribute, int type, int64_t count, const void* values);
    int (*finalize)(void* descriptor);
    int (*destroy)(void* descriptor);
    int (*set_stream)(void* handle, void* stream);
    int (*execute)(void* handle, void* plan, void* pack);
    void *handle, *plan;
    void** handles_stream;  // Guarded by the lock, like the handle and the plan.
    int64_t count, ids[MAX_TENSORS];
} Job;

static int bind_and_run(const Job* job, void** addresses, void* workspace, void* stream) {
    void* pack;
    int status = job->create(VARIANT_PACK, &pack);
    if (status) return status;
    status = job->set(pack, PACK_IDS, TYPE_INT64, job->count, job->ids);
    if (!status) status = job->set(pack, PACK_ADDRESSES, TYPE_POINTER, job->count, addresses);
    if (!status) status = job->set(pack, PACK_WORKSPACE, TYPE_POINTER, 1, &workspace);
    if (!status) status = job->finalize(pack);
    if (!status && stream != *job->handles_stream && !(status = job->set_stream(job->handle, stream)))
        *job->handles_stream = stream;
    if (!status) status = job->execute(job->handle, job->plan, pack);
    job->destroy(pack);
    return status;
}

// `fail(status)` raises. The argument after it only keeps the plan alive.
static PyObject* execute(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS || PyBytes_Size(arguments[JOB]) != sizeof(Job))
        return PyErr_Format(PyExc_TypeError, "expected a job and %d more arguments", ARGUMENTS - 1);
    Job job;
    memcpy(&job, PyBytes_AsString(arguments[JOB]), sizeof job);
    void* addresses[MAX_TENSORS];
    for (int i = 0; i < job.count; ++i) {
        PyObject* address = PyTuple_GetItem(arguments[OPERANDS], job.ids[i]);
        addresses[i] = address ? PyLong_AsVoidPtr(address) : NULL;
    }
    void *workspace = PyLong_AsVoidPtr(arguments[WORKSPACE]), *stream = PyLong_AsVoidPtr(arguments[STREAM]);
    PyThread_type_lock lock = PyLong_AsVoidPtr(arguments[LOCK]);
    if (PyErr_Occurred()) return NULL;

    PyThreadState* state = PyEval_SaveThread();
    PyThread_acquire_lock(lock, WAIT_LOCK);
    const int status = bind_and_run(&job, addresses, workspace, stream);
    PyThread_release_lock(lock);
    PyEval_RestoreThread(state);
    return status ? PyObject_CallFunction(arguments[FAIL], "i", status) : Py_NewRef(Py_None);
}

// Its address. It is never freed, like the handle that it guards.
static PyObject* new_lock(PyObject* module, PyObject* unused) {
    PyThread_type_lock lock = PyThread_allocate_lock();
    return lock ? PyLong_FromVoidPtr(lock) : PyErr_NoMemory();
}

static PyMethodDef methods[] = {
    {"execute", (PyCFunction)(void (*)(void))execute, METH_FASTCALL, NULL},
    {"new_lock", new_lock, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_cudnn._execute",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__execute(void) { return PyModuleDef_Init(&definition); }
