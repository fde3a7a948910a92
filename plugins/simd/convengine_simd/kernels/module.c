// The Python module of one instruction set and precision. Each function's first argument is a Job's bytes.

#include <Python.h>
#include <omp.h>

#include "product.h"
#include "team.h"

static bool read_job(Job* job, PyObject* const* arguments, Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected || !PyBytes_Check(arguments[0]) || PyBytes_Size(arguments[0]) != sizeof *job) {
        PyErr_Format(PyExc_TypeError, "expected a job of %zu bytes and %zd more arguments", sizeof *job,
                     expected - 1);
        return false;
    }
    memcpy(job, PyBytes_AsString(arguments[0]), sizeof *job);
    return true;
}

// (job) -> the fields of Needs.
static PyObject* needs(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    Job job;
    if (!read_job(&job, arguments, count, 1)) return NULL;
    const Needs n = needs_of(&job);
    return Py_BuildValue("llll", n.workspace_bytes, n.packed_bytes, n.thread_bytes, n.tasks);
}

// (job, w, packed, stream)
static PyObject* pack(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    Job job;
    if (!read_job(&job, arguments, count, 4)) return NULL;
    char *w = PyLong_AsVoidPtr(arguments[1]), *packed = PyLong_AsVoidPtr(arguments[2]);
    if (PyErr_Occurred()) return NULL;
    PyThreadState* state = PyEval_SaveThread();
    pack_filter(&job, w, packed);
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static char* address_at(PyObject* tuple, int index) {
    PyObject* item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsVoidPtr(item) : NULL;
}

// (job, operands, workspace, stream)
static PyObject* run(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    Job job;
    if (!read_job(&job, arguments, count, 4)) return NULL;
    PyObject* all = arguments[1];
    const Operands operands = {address_at(all, 0), address_at(all, 1), address_at(all, 2),
                               address_at(all, 3), address_at(all, 4), address_at(all, 5)};
    char* workspace = PyLong_AsVoidPtr(arguments[2]);
    if (PyErr_Occurred()) return NULL;
    PyThreadState* state = PyEval_SaveThread();
    run_job(&job, &operands, workspace);
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static PyObject* threads(PyObject* module, PyObject* unused) {
    return PyLong_FromLong(least(omp_get_max_threads(), omp_get_thread_limit()));
}

// Whether the processor and the system can run AVX2 and AVX-512 builds.
static PyObject* support(PyObject* module, PyObject* unused) {
    bool avx2 = false, avx512 = false;
#ifdef __x86_64__
    avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // All such have F16C.
    avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
    return Py_BuildValue("{sNsN}", "avx2", PyBool_FromLong(avx2), "avx512", PyBool_FromLong(avx512));
}

static int add_constants(PyObject* module) {
    return PyModule_AddIntMacro(module, LANES) | PyModule_AddIntMacro(module, MAX_VECTORS);
}

static PyMethodDef methods[] = {
    {"needs", (PyCFunction)(void (*)(void))needs, METH_FASTCALL, NULL},
    {"pack", (PyCFunction)(void (*)(void))pack, METH_FASTCALL, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"threads", threads, METH_NOARGS, NULL},
    {"support", support, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_simd", .m_methods = methods,
                                 .m_slots = slots};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
