// The warm path for the commonest calls, at a fraction of its cost in Python.
//
// `identify` is call_key.py's, with a string of bytes for its key, and `call` takes one of fast_path.py's
// fast paths. Neither knows a library or a device: a Shortcut says how each type of array is read. Whatever
// they cannot do is left to the Python code, which also words every error.

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "convengine.h"

enum { MAX_ALIGNMENT = 16, SCRATCH_ALIGNMENT = 256, DLPACK_CPU = 1, DLPACK_CUDA = 2 };
// A call has an array for each role but the packed weights': its two inputs first, and its result last.
enum { ROLES = CONVENGINE_ROLE_COUNT, ARRAYS = ROLES - 1, FIRST = 0, SECOND, OUT = ARRAYS - 1, PACKED };
// The fields of a FastPath.
enum { LRU_UPDATES, IS_READY, NEW_RESULT, NEW_SCRATCH, ACCESS, MARK_WRITTEN, PACKING, NUMBERS };
// The arguments of both functions. The extra one is `identify`'s fallback, or `call`'s fast paths.
enum { SHORTCUTS, THREAD_COUNT, EXTRA, KIND, ARRAY_TUPLE, STREAM, OPTIONS, ARGUMENTS };

typedef struct {
    convengine_run run;
    void* context;
    int64_t order[ROLES];  // The position of each role's array.
    int64_t count;
    struct Bounds {
        int64_t position, low, high;
    } bounds[];  // The bytes of each array that is not empty, with the result's last.
} Numbers;

static PyObject *raise_failure, *copies_name;

// DLPack's DLTensor and DLPackExchangeAPI, of major version 1.
typedef struct {
    char* data;
    int32_t device_type, device_index, rank;
    uint32_t dtype;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    uint32_t major, minor;
    void* unused[4];
    int (*view)(PyObject* array, Tensor* tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
} Exchange;

typedef struct {
    size_t length;
    char bytes[1024];
} Key;

typedef struct {
    char* address;
    void* stream;
    bool on_gpu;
    int device_index;
} Location;

typedef struct {
    Key key;
    Location locations[ARRAYS];
} Call;

// Each of these returns false where it cannot go on, perhaps with an exception set.

static bool put(Key* key, const void* data, size_t length) {
    if (length > sizeof key->bytes - key->length) return false;
    if (length) memcpy(key->bytes + key->length, data, length);
    key->length += length;
    return true;
}

static bool put_tagged(Key* key, char tag, int64_t value) {
    return put(key, &tag, 1) && put(key, &value, sizeof value);
}

// Types count, since 2.0 == 2 and True == 1. The key's size bounds the recursion.
static bool put_value(Key* key, PyObject* value) {
    if (value == Py_None) return put(key, "n", 1);
    if (PyLong_CheckExact(value)) {
        int overflow;
        const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_tagged(key, 'i', number);
    }
    if (PyFloat_CheckExact(value)) {
        const double number = PyFloat_AsDouble(value);
        return put(key, "f", 1) && put(key, &number, sizeof number);
    }
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length;
        const char* text = PyUnicode_AsUTF8AndSize(value, &length);
        return text && put_tagged(key, 's', length) && put(key, text, length);
    }
    const bool is_tuple = PyTuple_CheckExact(value);
    if (!is_tuple && !PyList_CheckExact(value)) return false;
    const Py_ssize_t count = is_tuple ? PyTuple_Size(value) : PyList_Size(value);
    bool going = put_tagged(key, 't', count);
    for (Py_ssize_t i = 0; going && i < count; ++i)
        going = put_value(key, is_tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i));
    return going;
}

static bool read_exchanged(Key* key, PyObject* array, PyObject* capsule, Location* location,
                           bool wants_stream) {
    const Exchange* exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Tensor t;
    if (!exchange || exchange->major != 1 || !exchange->view || exchange->view(array, &t)) return false;
    location->address = t.data + t.byte_offset;
    location->on_gpu = t.device_type == DLPACK_CUDA;
    location->device_index = t.device_index;
    if (!t.data || !t.strides || !(location->on_gpu || t.device_type == DLPACK_CPU)) return false;
    if (wants_stream && location->on_gpu &&
        exchange->current_stream(t.device_type, t.device_index, &location->stream))
        return false;
    const int32_t facts[] = {t.device_type, t.device_index, t.rank, t.dtype,
                             (uintptr_t)location->address % MAX_ALIGNMENT};
    const size_t length = t.rank * sizeof(int64_t);
    return put(key, facts, sizeof facts) && put(key, t.shape, length) && put(key, t.strides, length);
}

static bool read_buffer(Key* key, PyObject* array, Location* location) {
    Py_buffer b;
    if (PyObject_GetBuffer(array, &b, PyBUF_STRIDES)) return false;
    location->address = b.buf;
    uintptr_t offsets = (uintptr_t)b.buf;
    for (int axis = 0; axis < b.ndim; ++axis) offsets |= b.strides[axis];
    const size_t length = b.ndim * sizeof(Py_ssize_t);
    const bool going = b.len && offsets % b.itemsize == 0 && put_tagged(key, b.readonly, b.ndim) &&
                       put(key, b.shape, length) && put(key, b.strides, length);
    PyBuffer_Release(&b);
    return going;
}

static bool read_array(Key* key, PyObject* shortcuts, PyObject* array, Location* location,
                       bool wants_stream) {
    PyObject* shortcut = PyObject_GetItem(shortcuts, (PyObject*)Py_TYPE(array));
    PyObject* label = shortcut && PyTuple_Check(shortcut)
                          ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, 0), array, NULL)
                          : NULL;
    bool going =
        label && label != Py_None && put_tagged(key, 'a', (intptr_t)Py_TYPE(array)) && put_value(key, label);
    if (going) {
        PyObject* access = PyTuple_GetItem(shortcut, 1);
        if (access == Py_None) {
            going = read_buffer(key, array, location);
        } else if (PyCapsule_CheckExact(access)) {
            going = read_exchanged(key, array, access, location, wants_stream);
        } else {
            PyObject* address = PyObject_GetAttr(array, access);
            going = address && (location->address = PyLong_AsVoidPtr(address));
            Py_XDECREF(address);
        }
    }
    Py_XDECREF(label);
    Py_XDECREF(shortcut);
    return going;
}

static bool read_call(Call* call, PyObject* const* arguments) {
    Key* key = &call->key;
    key->length = 0;
    memset(call->locations, 0, sizeof call->locations);
    bool going = put_tagged(key, 'k', (intptr_t)arguments[KIND]) && put_value(key, arguments[OPTIONS]);
    for (int i = 0; going && i < ARRAYS; ++i) {
        PyObject* array = PyTuple_GetItem(arguments[ARRAY_TUPLE], i);
        const bool wants_stream = i == FIRST && arguments[STREAM] == Py_None;
        going = array == Py_None ? i > SECOND && put(key, "n", 1)
                                 : array && read_array(key, arguments[SHORTCUTS], array, &call->locations[i],
                                                       wants_stream);
    }
    if (!going || call->locations[FIRST].on_gpu) return going;
    PyObject* count = PyObject_CallNoArgs(arguments[THREAD_COUNT]);
    going = count && put_value(key, count);
    Py_XDECREF(count);
    return going;
}

// Whether the Python code may try what failed here. It may not after an interrupt.
static bool may_retry(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return true;
}

static PyObject* tuple_of(char* const* addresses, int count) {
    PyObject* tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; ++i) {
        PyObject* address = PyLong_FromVoidPtr(addresses[i]);
        if (!address || PyTuple_SetItem(tuple, i, address)) Py_CLEAR(tuple);
    }
    return tuple;
}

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

// Takes a new reference, and says whether it is to something true.
static bool is_true(PyObject* outcome) {
    const bool truth = outcome && PyObject_IsTrue(outcome) == 1;
    Py_XDECREF(outcome);
    return truth;
}

static bool succeeded(PyObject* outcome) {
    Py_XDECREF(outcome);
    return outcome;
}

// `maker` gives an array with its address, or a bare one, which must be on the device of `first`.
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

static bool lies_apart(const Numbers* numbers, char* const* addresses) {
    const struct Bounds* out = &numbers->bounds[numbers->count - 1];
    const char *start = addresses[OUT] + out->low, *end = addresses[OUT] + out->high;
    for (const struct Bounds* other = numbers->bounds; other < out; ++other) {
        const char* at = addresses[other->position];
        if (at + other->low < end && start < at + other->high) return false;
    }
    return true;
}

static bool find_packed(PyObject* weights, PyObject* packing, char** address) {
    PyObject* copies = PyObject_GetAttr(weights, copies_name);
    PyObject* copy = copies ? PyDict_GetItemWithError(copies, packing) : NULL;
    if (copy) *address = PyLong_AsVoidPtr(PyTuple_GetItem(copy, 1));
    Py_XDECREF(copies);
    return copy;
}

static const Numbers* numbers_of(PyObject* path) {
    return (const Numbers*)PyBytes_AsString(PyTuple_GetItem(path, NUMBERS));
}

static bool run(const Numbers* numbers, char* const* addresses, const char* scratch, void* stream) {
    union {
        void* by_role[ROLES];
        convengine_operands operands;
    } table;
    for (int i = 0; i < ROLES; ++i) table.by_role[i] = addresses[numbers->order[i]];
    void* workspace = (void*)(((uintptr_t)scratch + SCRATCH_ALIGNMENT - 1) & -(uintptr_t)SCRATCH_ALIGNMENT);
    PyThreadState* state = PyEval_SaveThread();
    const int status = numbers->run(numbers->context, &table.operands, workspace, stream);
    PyEval_RestoreThread(state);
    return !status || succeeded(PyObject_CallFunction(raise_failure, "i", status));
}

// Does all that comes before the kernel's run but for allocating.
static bool is_clear(PyObject* path, PyObject* arrays, char** addresses) {
    PyObject *updates = PyTuple_GetItem(path, LRU_UPDATES), *packing = PyTuple_GetItem(path, PACKING);
    for (Py_ssize_t i = 0; i < PyTuple_Size(updates); ++i)
        if (!succeeded(PyObject_CallNoArgs(PyTuple_GetItem(updates, i)))) return false;
    return is_true(PyObject_CallNoArgs(PyTuple_GetItem(path, IS_READY))) &&
           (!addresses[OUT] || lies_apart(numbers_of(path), addresses)) &&
           (packing == Py_None || find_packed(PyTuple_GetItem(arrays, SECOND), packing, &addresses[PACKED]));
}

static PyObject* declined(void) { return may_retry() ? Py_NewRef(Py_None) : NULL; }

static PyObject* take(PyObject* path, const Call* call, PyObject* arrays) {
    PyObject *access = PyTuple_GetItem(path, ACCESS), *new_scratch = PyTuple_GetItem(path, NEW_SCRATCH);
    const Location* first = &call->locations[FIRST];
    char *addresses[ROLES] = {0}, *workspace = NULL;
    for (int i = 0; i < ARRAYS; ++i) addresses[i] = call->locations[i].address;
    if (!is_clear(path, arrays, addresses)) return declined();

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
    if (!run(numbers_of(path), addresses, workspace, first->stream) ||
        (has_out && !succeeded(PyObject_CallFunctionObjArgs(mark_written, result, NULL))))
        Py_CLEAR(result);
    Py_DECREF(scratch);
    return result;
}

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
