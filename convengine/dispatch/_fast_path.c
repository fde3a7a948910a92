// The fast path: runs the commonest repeated calls at a fraction of their cost in Python.
//
// `identify` does what call_key.py's `identify_in_python` does, with a string of bytes for the key. `call`
// looks that key up among the FastPaths of fast_path.py, allocates the result and runs the kernel. Neither
// knows a library or a device: a FastReader says how each type of array is read. Whatever they cannot do is
// left to the Python code, which also writes every error message.

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "call_key.h"
#include "convengine.h"

enum { SCRATCH_ALIGNMENT = 256 };
enum { ROLES = CONVENGINE_ROLE_COUNT };
// A call has an array for each role before the packed weights': its two inputs first, and its result last.
// The later roles take the null address that follows PACKED.
enum {
    ARRAYS = offsetof(convengine_operands, packed) / sizeof(void*),
    FIRST = 0,
    SECOND,
    OUT = ARRAYS - 1,
    PACKED
};
// The fields of a FastPath.
enum { LRU_UPDATES, IS_READY, NEW_RESULT, NEW_SCRATCH, ACCESS, MARK_WRITTEN, PACKING, NUMBERS };
// The arguments of both functions. The extra one is `identify`'s fallback, or `call`'s fast paths.
enum { FAST_READERS, THREAD_COUNT, EXTRA, KIND, ARRAY_TUPLE, STREAM, OPTIONS, ARGUMENTS };

// A FastPath's kernel, and where its operands come from. `pack_binding` in fast_path.py writes it.
typedef struct {
    convengine_run run;
    void* context;
    int64_t order[ROLES];  // The position of each role's array.
    int64_t count;
    struct Bounds {
        int64_t position, low, high;
    } bounds[];  // The bytes of each array that is not empty, with the result's last.
} Binding;

static PyObject *raise_failure, *copies_name;

typedef struct {
    Key key;
    Location locations[ARRAYS];
} Call;

// Reads a host array through Python's buffer protocol.
static bool read_buffer(Key* key, PyObject* array, Location* location) {
    Py_buffer b;
    if (PyObject_GetBuffer(array, &b, PyBUF_STRIDES)) return false;
    location->address = b.buf;
    uintptr_t offsets = (uintptr_t)b.buf;
    for (int axis = 0; axis < b.ndim; ++axis) offsets |= b.strides[axis];
    const size_t length = b.ndim * sizeof(Py_ssize_t);
    const bool ok = b.len && offsets % b.itemsize == 0 && put_tagged(key, b.readonly, b.ndim) &&
                    put(key, b.shape, length) && put(key, b.strides, length);
    PyBuffer_Release(&b);
    return ok;
}

// Reads an array in the way that the FastReader for its type says.
static bool read_array(Key* key, PyObject* fast_readers, PyObject* array, Location* location,
                       bool wants_stream) {
    PyObject* reader = PyObject_GetItem(fast_readers, (PyObject*)Py_TYPE(array));
    PyObject* label = reader && PyTuple_Check(reader)
                          ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(reader, 0), array, NULL)
                          : NULL;
    bool ok =
        label && label != Py_None && put_tagged(key, 'a', (intptr_t)Py_TYPE(array)) && put_value(key, label);
    if (ok) {
        PyObject* access = PyTuple_GetItem(reader, 1);
        if (access == Py_None) {
            ok = read_buffer(key, array, location);
        } else if (PyCapsule_CheckExact(access)) {
            ok = read_exchanged(key, array, access, location, wants_stream);
        } else {
            PyObject* address = PyObject_GetAttr(array, access);
            ok = address && (location->address = PyLong_AsVoidPtr(address));
            Py_XDECREF(address);
        }
    }
    Py_XDECREF(label);
    Py_XDECREF(reader);
    return ok;
}

// Locates a call's arrays and makes its key, which on a CPU includes the thread count.
static bool read_call(Call* call, PyObject* const* arguments) {
    Key* key = &call->key;
    key->length = 0;
    memset(call->locations, 0, sizeof call->locations);
    bool ok = put_tagged(key, 'k', (intptr_t)arguments[KIND]) && put_value(key, arguments[OPTIONS]);
    for (int i = 0; ok && i < ARRAYS; ++i) {
        PyObject* array = PyTuple_GetItem(arguments[ARRAY_TUPLE], i);
        const bool wants_stream = i == FIRST && arguments[STREAM] == Py_None;
        ok = array == Py_None ? i > SECOND && put(key, "n", 1)
                              : array && read_array(key, arguments[FAST_READERS], array, &call->locations[i],
                                                    wants_stream);
    }
    if (!ok || call->locations[FIRST].on_gpu) return ok;
    PyObject* count = PyObject_CallNoArgs(arguments[THREAD_COUNT]);
    ok = count && put_value(key, count);
    Py_XDECREF(count);
    return ok;
}

static PyObject* tuple_of(char* const* addresses, int count) {
    PyObject* tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; ++i) {
        PyObject* address = PyLong_FromVoidPtr(addresses[i]);
        if (!address || PyTuple_SetItem(tuple, i, address)) Py_CLEAR(tuple);
    }
    return tuple;
}

// Returns the call's Identity, from the Python fallback if the call cannot be read here.
static PyObject* identify(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "expected %d arguments", ARGUMENTS);
    PyObject *arrays = arguments[ARRAY_TUPLE], *stream = arguments[STREAM];
    Call call;
    if (!read_call(&call, arguments)) {
        if (!may_retry()) return NULL;
        return PyObject_CallFunctionObjArgs(arguments[EXTRA], arguments[KIND], arrays, stream,
                                            arguments[OPTIONS], NULL);
    }
    char* addresses[ARRAYS];
    for (int i = 0; i < ARRAYS; ++i) addresses[i] = call.locations[i].address;
    PyObject* key = PyBytes_FromStringAndSize(call.key.bytes, call.key.length);
    PyObject* handle =
        stream == Py_None ? PyLong_FromVoidPtr(call.locations[FIRST].stream) : Py_NewRef(stream);
    return Py_BuildValue("NNON", key, tuple_of(addresses, ARRAYS), arrays, handle);
}

// Allocates an array by calling `maker`, and stores its address. `maker` returns an (array, address) pair, or
// just an array, which is then read through `access` and must be on the device of `first`.
static PyObject* make(PyObject* maker, PyObject* access, const Location* first, char** address) {
    PyObject* made = PyObject_CallNoArgs(maker);
    if (made && PyTuple_CheckExact(made)) {
        PyObject* array = Py_NewRef(PyTuple_GetItem(made, 0));
        *address = PyLong_AsVoidPtr(PyTuple_GetItem(made, 1));
        Py_DECREF(made);
        return array;
    }
    Key unused;
    unused.length = 0;
    Location location = {0};
    if (made && !(read_exchanged(&unused, made, access, &location, false) &&
                  location.device_index == first->device_index))
        Py_CLEAR(made);
    *address = location.address;
    return made;
}

// Whether the byte range of `out` overlaps that of no input.
static bool is_out_disjoint(const Binding* binding, char* const* addresses) {
    const struct Bounds* out = &binding->bounds[binding->count - 1];
    const char *start = addresses[OUT] + out->low, *end = addresses[OUT] + out->high;
    for (const struct Bounds* other = binding->bounds; other < out; ++other) {
        const char* at = addresses[other->position];
        if (at + other->low < end && start < at + other->high) return false;
    }
    return true;
}

// Finds the address of the copy that a PackedWeights holds under the key `packing`, if it has been made.
static bool find_packed(PyObject* weights, PyObject* packing, char** address) {
    PyObject* copies = PyObject_GetAttr(weights, copies_name);
    PyObject* copy = copies ? PyDict_GetItemWithError(copies, packing) : NULL;
    if (copy) *address = PyLong_AsVoidPtr(PyTuple_GetItem(copy, 1));
    Py_XDECREF(copies);
    return copy;
}

static const Binding* binding_of(PyObject* path) {
    return (const Binding*)PyBytes_AsString(PyTuple_GetItem(path, NUMBERS));
}

// Runs the kernel without the GIL. If that fails, it raises the error for the status and returns false.
static bool run(const Binding* binding, char* const* addresses, const char* scratch, void* stream) {
    union {
        void* by_role[ROLES];
        convengine_operands operands;
    } table;
    for (int i = 0; i < ROLES; ++i) table.by_role[i] = addresses[binding->order[i]];
    void* workspace = (void*)(((uintptr_t)scratch + SCRATCH_ALIGNMENT - 1) & -(uintptr_t)SCRATCH_ALIGNMENT);
    PyThreadState* state = PyEval_SaveThread();
    const int status = binding->run(binding->context, &table.operands, workspace, stream);
    PyEval_RestoreThread(state);
    return !status || succeeded(PyObject_CallFunction(raise_failure, "i", status));
}

// Does the LRU updates, and says whether the kernel may run: the runtime is current, no graph is being
// captured, `out` overlaps no input, and the packed weights are there.
static bool may_run(PyObject* path, PyObject* arrays, char** addresses) {
    PyObject *updates = PyTuple_GetItem(path, LRU_UPDATES), *packing = PyTuple_GetItem(path, PACKING);
    for (Py_ssize_t i = 0; i < PyTuple_Size(updates); ++i)
        if (!succeeded(PyObject_CallNoArgs(PyTuple_GetItem(updates, i)))) return false;
    return is_true(PyObject_CallNoArgs(PyTuple_GetItem(path, IS_READY))) &&
           (!addresses[OUT] || is_out_disjoint(binding_of(path), addresses)) &&
           (packing == Py_None || find_packed(PyTuple_GetItem(arrays, SECOND), packing, &addresses[PACKED]));
}

// The return value that leaves a call to Python: None, or NULL after an interrupt.
static PyObject* declined(void) { return may_retry() ? Py_NewRef(Py_None) : NULL; }

// Runs a call on its FastPath: checks it, allocates the result and the workspace, and runs the kernel.
static PyObject* take(PyObject* path, const Call* call, PyObject* arrays) {
    PyObject *access = PyTuple_GetItem(path, ACCESS), *new_scratch = PyTuple_GetItem(path, NEW_SCRATCH);
    const Location* first = &call->locations[FIRST];
    char *addresses[ROLES] = {0}, *workspace = NULL;
    for (int i = 0; i < ARRAYS; ++i) addresses[i] = call->locations[i].address;
    if (!may_run(path, arrays, addresses)) return declined();

    const bool has_out = addresses[OUT];
    PyObject* result = has_out ? Py_NewRef(PyTuple_GetItem(arrays, OUT))
                               : make(PyTuple_GetItem(path, NEW_RESULT), access, first, &addresses[OUT]);
    if (!result) return declined();
    PyObject* scratch =
        new_scratch == Py_None ? Py_NewRef(Py_None) : make(new_scratch, access, first, &workspace);
    if (!scratch) {
        Py_DECREF(result);
        return declined();
    }
    PyObject* mark_written = PyTuple_GetItem(path, MARK_WRITTEN);
    if (!run(binding_of(path), addresses, workspace, first->stream) ||
        (has_out && !succeeded(PyObject_CallFunctionObjArgs(mark_written, result, NULL))))
        Py_CLEAR(result);
    Py_DECREF(scratch);
    return result;
}

// The module's `call`: returns the call's result, or None if it has no FastPath or that cannot run it now.
static PyObject* call_fast(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "expected %d arguments", ARGUMENTS);
    PyObject* paths = arguments[EXTRA];
    Call call;
    if (arguments[STREAM] != Py_None || PyDict_Size(paths) < 1 || !read_call(&call, arguments) ||
        !put(&call.key, &call.locations[FIRST].stream, sizeof(void*)))
        return declined();
    PyObject* key = PyBytes_FromStringAndSize(call.key.bytes, call.key.length);
    // Another thread may drop the path while its kernel runs.
    PyObject* path = Py_XNewRef(key ? PyDict_GetItemWithError(paths, key) : NULL);
    Py_XDECREF(key);
    if (!path) return declined();
    PyObject* result = take(path, &call, arguments[ARRAY_TUPLE]);
    Py_DECREF(path);
    return result;
}

static int find_objects(PyObject* module) {
    PyObject* executor = PyImport_ImportModule("convengine.executor._executor");
    raise_failure = executor ? PyObject_GetAttrString(executor, "raise_failure") : NULL;
    Py_XDECREF(executor);
    return raise_failure && (copies_name = PyUnicode_InternFromString("_copies")) ? 0 : -1;
}

static PyMethodDef methods[] = {
    {"identify", (PyCFunction)(void (*)(void))identify, METH_FASTCALL, NULL},
    {"call", (PyCFunction)(void (*)(void))call_fast, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, find_objects}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.dispatch._fast_path",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__fast_path(void) { return PyModuleDef_Init(&definition); }
