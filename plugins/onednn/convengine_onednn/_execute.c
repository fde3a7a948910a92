// The native kernel of one primitive. execution.py lays out its KernelContext.
//
// It links to nothing. ctypes has loaded oneDNN, and the context holds the addresses of its functions. Memory
// objects hold addresses, so each run makes its own, and any number of threads may share a context.

#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "convengine.h"

enum { IN_ORDER = 1, OUT_OF_MEMORY = 1 };

// One argument of a primitive's execution: a dnnl_exec_arg_t.
typedef struct {
    int kind;
    void* memory;
} Argument;

// oneDNN's functions, the primitive, and where each of its tensors lies.
typedef struct {
    int (*create_stream)(void** stream, void* engine, unsigned flags);
    int (*destroy_stream)(void* stream);
    int (*create_memory)(void** memory, void* layout, void* engine, void* address);
    int (*destroy_memory)(void* memory);
    int (*execute)(void* primitive, void* stream, int count, const Argument*);
    void *engine, *primitive;
    int64_t copies_side_input;  // To y, which may be the same memory.
    int64_t count;
    struct {
        int64_t kind;
        void* layout;
        int64_t slot, offset;  // Among the operands, followed by the workspace and a null.
    } tensors[];
} KernelContext;

static int run(void* context, const convengine_operands* operands, void* workspace, void* unused) {
    const KernelContext* kernel = context;
    if (kernel->copies_side_input && operands->side_input == operands->y) return CONVENGINE_OK;
    char* table[CONVENGINE_ROLE_COUNT + 2] = {0};
    memcpy(table, operands, sizeof *operands);
    table[CONVENGINE_ROLE_COUNT] = workspace;

    Argument arguments[kernel->count];
    void* stream = NULL;
    int made = 0, code = kernel->create_stream(&stream, kernel->engine, IN_ORDER);
    while (!code && made < kernel->count) {
        arguments[made].kind = kernel->tensors[made].kind;
        char* address = table[kernel->tensors[made].slot] + kernel->tensors[made].offset;
        code = kernel->create_memory(&arguments[made].memory, kernel->tensors[made].layout, kernel->engine,
                                     address);
        made += !code;
    }
    if (!code) code = kernel->execute(kernel->primitive, stream, made, arguments);
    while (made) kernel->destroy_memory(arguments[--made].memory);
    if (stream) kernel->destroy_stream(stream);
    if (!code) return CONVENGINE_OK;
    return CONVENGINE_STATUS(code == OUT_OF_MEMORY ? CONVENGINE_OUT_OF_MEMORY : CONVENGINE_KERNEL_FAILED,
                             code);
}

static int add_constants(PyObject* module) { return PyModule_AddIntConstant(module, "RUN", (intptr_t)run); }

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine_onednn._execute",
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit__execute(void) { return PyModuleDef_Init(&definition); }
