// The Python module of one instruction set and precision. The context of both its kernels is a
// ConvDescriptor.

#include <Python.h>
#include <omp.h>

#include "driver.h"
#include "gemm.h"
#include "processor.h"

static int run(void* conv, const convengine_operands* operands, void* workspace, void* stream) {
    run_convolution(conv, operands, workspace);
    return CONVENGINE_OK;
}

static int pack(void* conv, const convengine_operands* operands, void* workspace, void* stream) {
    pack_filter(conv, operands->w, operands->packed);
    return CONVENGINE_OK;
}

// Takes the bytes of a ConvDescriptor, and returns the fields of its Needs as a tuple.
static PyObject* needs(PyObject* module, PyObject* bytes) {
    ConvDescriptor conv;
    if (PyBytes_Size(bytes) != sizeof conv)
        return PyErr_Format(PyExc_TypeError, "expected a descriptor of %zu bytes", sizeof conv);
    memcpy(&conv, PyBytes_AsString(bytes), sizeof conv);
    const Needs n = needs_of(&conv);
    return Py_BuildValue("llll", n.workspace_bytes, n.packed_bytes, n.thread_bytes, n.tasks);
}

// The number of threads that a parallel region would have.
static PyObject* threads(PyObject* module, PyObject* unused) {
    return PyLong_FromLong(min(omp_get_max_threads(), omp_get_thread_limit()));
}

// Whether the processor and the system can run AVX2 and AVX-512 builds.
static PyObject* support(PyObject* module, PyObject* unused) {
    return Py_BuildValue("{sNsN}", "avx2", PyBool_FromLong(has_avx2()), "avx512",
                         PyBool_FromLong(has_avx512()));
}

static int add_constants(PyObject* module) {
    return PyModule_AddIntMacro(module, LANES) | PyModule_AddIntMacro(module, MAX_VECTORS) |
           PyModule_AddIntConstant(module, "RUN", (intptr_t)run) |
           PyModule_AddIntConstant(module, "PACK", (intptr_t)pack);
}

static PyMethodDef methods[] = {
    {"needs", needs, METH_O, NULL},
    {"threads", threads, METH_NOARGS, NULL},
    {"support", support, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_simd", .m_methods = methods,
                                 .m_slots = slots};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
