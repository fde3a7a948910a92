// The two calls of the CUDA driver that every launch makes, without the cost of ctypes or the bindings.
//
// It links to nothing: each function is given the address of the driver's.

#include <Python.h>
#include <string.h>

// A CUlaunchConfig.
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
} Config;

enum { DRIVERS, FUNCTION, CONFIG, CHECK, PARAMETER, STREAM, ARGUMENTS };

// Takes cuLaunchKernelEx. `check(status)` raises.
static PyObject* launch(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS || PyBytes_Size(arguments[CONFIG]) != sizeof(Config))
        return PyErr_Format(PyExc_TypeError, "expected %d arguments, with a launch's config", ARGUMENTS);
    int (*drivers)(const Config*, void*, void**, void**) = PyLong_AsVoidPtr(arguments[DRIVERS]);
    void *function = PyLong_AsVoidPtr(arguments[FUNCTION]),
         *parameter = PyBytes_AsString(arguments[PARAMETER]);
    Config config;
    memcpy(&config, PyBytes_AsString(arguments[CONFIG]), sizeof config);
    config.stream = PyLong_AsVoidPtr(arguments[STREAM]);
    if (PyErr_Occurred()) return NULL;

    PyThreadState* state = PyEval_SaveThread();  // It waits if the stream's queue is full.
    const int status = drivers(&config, function, &parameter, NULL);
    PyEval_RestoreThread(state);
    return status ? PyObject_CallFunction(arguments[CHECK], "i", status) : Py_NewRef(Py_None);
}

// Takes cuCtxGetCurrent, and a context.
static PyObject* is_current(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected 2 arguments");
    int (*drivers)(void**) = PyLong_AsVoidPtr(arguments[0]);
    void *context = PyLong_AsVoidPtr(arguments[1]), *current;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(!drivers(&current) && current == context);
}

static PyMethodDef methods[] = {
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL},
    {"is_current", (PyCFunction)(void (*)(void))is_current, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.runtimes.cuda._calls",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__calls(void) { return PyModuleDef_Init(&definition); }
