// The Python module of one instruction set and precision, which gives the addresses of the kernels.

#include <Python.h>

#include "kernels.h"
#include "processor.h"

static int add_constants(PyObject* module) {
    return PyModule_AddIntMacro(module, LANES) | PyModule_AddIntConstant(module, "HAS_AVX2", has_avx2()) |
           PyModule_AddIntConstant(module, "HAS_AVX512", has_avx512()) |
           PyModule_AddIntConstant(module, "RUN_POINTWISE", (intptr_t)run_pointwise) |
           PyModule_AddIntConstant(module, "RUN_LOOKUP", (intptr_t)run_lookup) |
           PyModule_AddIntConstant(module, "RUN_REDUCE", (intptr_t)run_reduce) |
           PyModule_AddIntConstant(module, "RUN_GROUP_STATISTICS", (intptr_t)run_group_statistics) |
           PyModule_AddIntConstant(module, "RUN_ROW_NORM", (intptr_t)run_row_norm) |
           PyModule_AddIntConstant(module, "RUN_NORM_RESULT", (intptr_t)run_norm_result) |
           PyModule_AddIntConstant(module, "RUN_NORM_SUMS", (intptr_t)run_norm_sums) |
           PyModule_AddIntConstant(module, "RUN_NORM_GRADIENT", (intptr_t)run_norm_gradient) |
           PyModule_AddIntConstant(module, "RUN_WINDOWS", (intptr_t)run_windows) |
           PyModule_AddIntConstant(module, "RUN_RESAMPLE", (intptr_t)run_resample);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.runtimes.cpu.graph",
                                 .m_slots = slots};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
