// The Python module of one instruction set and precision, which gives the addresses of the kernels.

#include <Python.h>

#include "kernels.h"
#include "processor.h"
#include "vector.h"

// Copies x to y. Its context is the number of bytes.
static int run_copy(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    memcpy(operands->y, operands->x, *(const size_t*)context);
    return CONVENGINE_OK;
}

// The context of a kernel that runs another with a fixed number of threads, as `OpenMP.exactly` does in
// Python. The functions are those of the OpenMP runtime that oneDNN uses.
typedef struct {
    int (*get_threads)(void), (*get_dynamic)(void);
    void (*set_threads)(int), (*set_dynamic)(int);
    convengine_run run;
    void* context;
    long threads;
} ThreadScope;

static int run_with_threads(void* context, const convengine_operands* operands, void* workspace,
                            void* stream) {
    const ThreadScope* scope = context;
    const int threads = scope->get_threads(), is_dynamic = scope->get_dynamic();
    scope->set_threads(scope->threads);
    scope->set_dynamic(0);
    const int status = scope->run(scope->context, operands, workspace, stream);
    scope->set_threads(threads);
    scope->set_dynamic(is_dynamic);
    return status;
}

static int add_constants(PyObject* module) {
    return PyModule_AddIntMacro(module, LANES) | PyModule_AddIntConstant(module, "HAS_AVX2", has_avx2()) |
           PyModule_AddIntConstant(module, "RUN_COPY", (intptr_t)run_copy) |
           PyModule_AddIntConstant(module, "RUN_ELEMENTWISE", (intptr_t)run_elementwise) |
           PyModule_AddIntConstant(module, "RUN_SPECTRAL_PRODUCT", (intptr_t)run_spectral_product) |
           PyModule_AddIntConstant(module, "RUN_LINE_TRANSFORMS", (intptr_t)run_line_transforms) |
           PyModule_AddIntConstant(module, "RUN_REAL_BUTTERFLIES", (intptr_t)run_real_butterflies) |
           PyModule_AddIntConstant(module, "RUN_WITH_THREADS", (intptr_t)run_with_threads);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.runtimes.cpu",
                                 .m_slots = slots};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
