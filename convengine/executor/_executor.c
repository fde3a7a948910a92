// The one loop that runs every kernel, without the GIL. step_list.py and dispatch/export.py lay out its
// structs.

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "convengine.h"

enum { ROLES = CONVENGINE_ROLE_COUNT, WORKSPACE = ROLES, SLOTS, NOWHERE = SLOTS };
enum { WORKSPACE_ALIGNMENT = 256 };

// A kernel's operands and workspace by slot, followed by the null that absent tensors lie at.
typedef union {
    convengine_operands operands;
    uintptr_t slots[SLOTS + 1];
} Table;

typedef struct {
    convengine_run run;
    void* context;
    PyObject* check;  // Raises for the library's own code in a status. The step's owner keeps it alive.
    struct {
        int64_t slot, offset;
    } addresses[SLOTS];  // Where each of its own lies, in the list's table.
} Step;

typedef struct {
    int64_t count;
    Step steps[];
} StepList;

// What a status cannot carry.
static _Thread_local struct {
    PyObject* check;
    PyObject *type, *value, *traceback;  // What a step in Python has raised, if Python called the list.
    bool is_called_from_c;
    char message[512];
} failure;

// Runs a list over a table of addresses, which may go on past a Table's.
static int run_list(const StepList* list, const uintptr_t* slots, void* stream) {
    Table own;
    for (const Step* step = list->steps; step < list->steps + list->count; ++step) {
        for (int i = 0; i < SLOTS; ++i)
            own.slots[i] = slots[step->addresses[i].slot] + step->addresses[i].offset;
        const int status = step->run(step->context, &own.operands, (void*)own.slots[WORKSPACE], stream);
        if (status) {
            failure.check = step->check;
            return status;
        }
    }
    return CONVENGINE_OK;
}

static int run_steps(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    Table table = {*operands};
    table.slots[WORKSPACE] = (uintptr_t)workspace;
    table.slots[NOWHERE] = 0;
    return run_list(context, table.slots, stream);
}

// Keeps the exception for `raise_failure`, or for a caller in C its text.
static int note_exception(bool is_called_from_c) {
    const int status =
        PyErr_ExceptionMatches(PyExc_MemoryError) ? CONVENGINE_OUT_OF_MEMORY : CONVENGINE_KERNEL_FAILED;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!is_called_from_c) {
        failure.type = type, failure.value = value, failure.traceback = traceback;
        return status;
    }
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject* text = PyObject_Repr(value);
    const char* bytes = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    snprintf(failure.message, sizeof failure.message, "a step in Python raised %s",
             bytes ? bytes : "an exception");
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return status;
}

// The trampoline. Its context is a Python function of the operands' addresses, the workspace and the stream.
static int run_python(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Table table = {*operands};
    const bool is_called_from_c = failure.is_called_from_c;
    failure.is_called_from_c = false;  // The function may run lists of its own.
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* addresses = PyTuple_New(ROLES);
    for (int i = 0; addresses && i < ROLES; ++i) {
        PyObject* address = PyLong_FromVoidPtr((void*)table.slots[i]);
        if (!address || PyTuple_SetItem(addresses, i, address)) Py_CLEAR(addresses);
    }
    PyObject* outcome = addresses
                            ? PyObject_CallFunction(context, "NKK", addresses, (unsigned long long)workspace,
                                                    (unsigned long long)stream)
                            : NULL;
    const int status = outcome ? CONVENGINE_OK : note_exception(is_called_from_c);
    Py_XDECREF(outcome);
    PyGILState_Release(gil);
    failure.is_called_from_c = is_called_from_c;
    return status;
}

// What a plan requires of one of its operands.
typedef struct {
    char name[16];
    int64_t alignment;  // 0 if the caller does not provide it. Its address is then `constant`.
    uintptr_t constant;
    int64_t dense_bytes;  // 0 if it has gaps, which another tensor may lie in.
    int64_t may_be_result;
} Requirement;

typedef struct {
    convengine_run run;
    void* context;
    int64_t workspace_bytes, result;
    Requirement operands[ROLES];
} Export;

static int refuse(const char* name, const char* why) {
    snprintf(failure.message, sizeof failure.message, "%s %s", name, why);
    return CONVENGINE_BAD_ARGUMENT;
}

static bool overlap(uintptr_t one, int64_t one_bytes, uintptr_t other, int64_t other_bytes) {
    return one_bytes && other_bytes && one < other + other_bytes && other < one + one_bytes;
}

// The `run` of `plan.native`. It reads only the operands that its problem has, so the caller's struct may be
// older.
static int run_export(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Export* plan = context;
    if (!operands) return refuse("operands", "is NULL");
    if (plan->workspace_bytes && !workspace) return refuse("workspace", "is NULL");
    Table table;
    for (int i = 0; i < ROLES; ++i) {
        const Requirement* needs = &plan->operands[i];
        table.slots[i] = needs->constant;
        if (!needs->alignment) continue;
        memcpy(&table.slots[i], (const char*)operands + i * sizeof(void*), sizeof(void*));
        if (!table.slots[i]) return refuse(needs->name, "is NULL");
        if (table.slots[i] % needs->alignment) return refuse(needs->name, "has less alignment than planned");
    }
    const uintptr_t result = table.slots[plan->result];
    for (int i = 0; i < ROLES; ++i) {
        const Requirement* needs = &plan->operands[i];
        if (overlap(table.slots[i], needs->dense_bytes, (uintptr_t)workspace, plan->workspace_bytes))
            return refuse(needs->name, "overlaps the workspace");
        if (!(needs->may_be_result && table.slots[i] == result) &&
            overlap(table.slots[i], needs->dense_bytes, result, plan->operands[plan->result].dense_bytes))
            return refuse(needs->name, "overlaps the result");
    }
    const uintptr_t start =
        ((uintptr_t)workspace + WORKSPACE_ALIGNMENT - 1) & -(uintptr_t)WORKSPACE_ALIGNMENT;
    failure.message[0] = 0;
    failure.is_called_from_c = true;
    const int status = plan->run(plan->context, &table.operands, (void*)start, stream);
    failure.is_called_from_c = false;
    if (status && !failure.message[0])
        snprintf(failure.message, sizeof failure.message, "a step failed with its library's code %d",
                 status >> 8);
    return status;
}

static const char* last_error(void) { return failure.message; }

// (status) Raises for the list that has just returned it on this thread.
static PyObject* raise_failure(PyObject* module, PyObject* status) {
    if (!failure.type) return PyObject_CallFunctionObjArgs(failure.check, status, NULL);
    PyErr_Restore(failure.type, failure.value, failure.traceback);
    failure.type = NULL;
    return NULL;
}

// (the list's address, the tuple of all its table's addresses, stream)
static PyObject* run(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    const Py_ssize_t size = count == 3 ? PyTuple_Size(arguments[1]) : 0;
    if (size <= NOWHERE) return PyErr_Format(PyExc_TypeError, "expected a list, its table and a stream");
    uintptr_t* slots = PyMem_Malloc(size * sizeof *slots);
    if (!slots) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < size; ++i)
        slots[i] = (uintptr_t)PyLong_AsVoidPtr(PyTuple_GetItem(arguments[1], i));
    void *list = PyLong_AsVoidPtr(arguments[0]), *stream = PyLong_AsVoidPtr(arguments[2]);
    if (PyErr_Occurred()) return PyMem_Free(slots), NULL;
    PyThreadState* state = PyEval_SaveThread();
    const int status = run_list(list, slots, stream);
    PyEval_RestoreThread(state);
    PyMem_Free(slots);
    if (!status) Py_RETURN_NONE;
    PyObject* number = PyLong_FromLong(status);
    PyObject* outcome = number ? raise_failure(module, number) : NULL;
    Py_XDECREF(number);
    return outcome;
}

static void release_owner(PyObject* capsule) { Py_XDECREF(PyCapsule_GetContext(capsule)); }

// (a convengine_kernel's address, the object that keeps it valid)
static PyObject* capsule(PyObject* module, PyObject* arguments) {
    PyObject *address, *owner;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyLong_Type, &address, &owner)) return NULL;
    PyObject* made = PyCapsule_New(PyLong_AsVoidPtr(address), CONVENGINE_CAPSULE_NAME, release_owner);
    if (made) PyCapsule_SetContext(made, Py_NewRef(owner));
    return made;
}

static int add_addresses(PyObject* module) {
    return PyModule_AddIntConstant(module, "RUN_STEPS", (intptr_t)run_steps) ||
                   PyModule_AddIntConstant(module, "RUN_PYTHON", (intptr_t)run_python) ||
                   PyModule_AddIntConstant(module, "RUN_EXPORT", (intptr_t)run_export) ||
                   PyModule_AddIntConstant(module, "LAST_ERROR", (intptr_t)last_error)
               ? -1
               : 0;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"capsule", capsule, METH_VARARGS, NULL},
    {"raise_failure", raise_failure, METH_O, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_addresses}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.executor._executor",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__executor(void) { return PyModuleDef_Init(&definition); }
