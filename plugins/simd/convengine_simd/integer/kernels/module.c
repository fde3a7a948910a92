// The Python module of one instruction set.

#include <Python.h>

#include "dot.h"
#include "driver.h"
#include "processor.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

// Takes the bytes of a Layer, and returns the fields of its Needs as a tuple.
static PyObject* needs(PyObject* module, PyObject* bytes) {
    Layer layer;
    if (PyBytes_Size(bytes) != sizeof layer)
        return PyErr_Format(PyExc_TypeError, "expected a layer of %zu bytes", sizeof layer);
    memcpy(&layer, PyBytes_AsString(bytes), sizeof layer);
    const Needs n = needs_of(&layer);
    return Py_BuildValue("lll", n.workspace, n.packed, n.thread);
}

// Linux gives a process the tiles' registers only if it asks, since they enlarge each signal's frame.
static bool has_amx(void) {
#if defined(__x86_64__) && defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, AMX_INT8 = 3 << 24 };
    return has_avx512() && (extended_features(0).edx & AMX_INT8) == AMX_INT8 &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return false;
#endif
}

// Whether this process can run each of the builds that have dot products of bytes.
static PyObject* support(PyObject* module, PyObject* unused) {
    enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4 };
    return Py_BuildValue("{sNsNsN}", "amx", PyBool_FromLong(has_amx()), "avx512_vnni",
                         PyBool_FromLong(has_avx512() && extended_features(0).ecx & AVX512_VNNI), "avx2_vnni",
                         PyBool_FromLong(has_avx2() && extended_features(1).eax & AVX_VNNI));
}

static int add_constants(PyObject* module) {
    return PyModule_AddIntMacro(module, LANES) | PyModule_AddIntMacro(module, TERMS) |
           PyModule_AddIntConstant(module, "RUN", (intptr_t)run_layer) |
           PyModule_AddIntConstant(module, "PACK", (intptr_t)pack_weights);
}

static PyMethodDef methods[] = {
    {"needs", needs, METH_O, NULL}, {"support", support, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_simd.integer",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
