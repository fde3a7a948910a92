// The warm path for the commonest calls, at a fraction of its cost in Python.
//
// `identify` is identity.py's, with a string of bytes for its key, and `follow` takes one of routes.py's
// routes. Neither knows a library or a device: a Shortcut says how each type of array is read. Whatever
// they cannot do is left to the Python code, which also words every error.

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { MAX_ALIGNMENT = 16, SCRATCH_ALIGNMENT = 256, DLPACK_CPU = 1, DLPACK_CUDA = 2 };
enum { FIRST, SECOND, BIAS, SIDE_INPUT, OUT, ARRAYS, PACKED = ARRAYS, OPERANDS };
// The fields of a Route.
enum {
    TOUCHES,
    IS_READY,
    NEW_RESULT,
    NEW_SCRATCH,
    ACCESS,
    BOUNDS,
    MARK_WRITTEN,
    PACKING,
    ORDER,
    NEW_OPERANDS,
    RUN
};
// The arguments of both functions. The extra one is `identify`'s fallback, or `follow`'s routes.
enum { SHORTCUTS, THREAD_COUNT, EXTRA, KIND, ARRAY_TUPLE, STREAM, OPTIONS, ARGUMENTS };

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
} Place;

typedef struct {
    Key key;
    Place places[ARRAYS];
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

static bool read_exchanged(Key* key, PyObject* array, PyObject* capsule, Place* place, bool wants_stream) {
    const Exchange* exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Tensor t;
    if (!exchange || exchange->major != 1 || !exchange->view || exchange->view(array, &t)) return false;
    place->address = t.data + t.byte_offset;
    place->on_gpu = t.device_type == DLPACK_CUDA;
    place->device_index = t.device_index;
    if (!t.data || !t.strides || !(place->on_gpu || t.device_type == DLPACK_CPU)) return false;
    if (wants_stream && place->on_gpu &&
        exchange->current_stream(t.device_type, t.device_index, &place->stream))
        return false;
    const int32_t facts[] = {t.device_type, t.device_index, t.rank, t.dtype,
                             (uintptr_t)place->address % MAX_ALIGNMENT};
    const size_t length = t.rank * sizeof(int64_t);
    return put(key, facts, sizeof facts) && put(key, t.shape, length) && put(key, t.strides, length);
}

static bool read_buffer(Key* key, PyObject* array, Place* place) {
    Py_buffer b;
    if (PyObject_GetBuffer(array, &b, PyBUF_STRIDES)) return false;
    place->address = b.buf;
    uintptr_t offsets = (uintptr_t)b.buf;
    for (int axis = 0; axis < b.ndim; ++axis) offsets |= b.strides[axis];
    const size_t length = b.ndim * sizeof(Py_ssize_t);
    const bool going = b.len && offsets % b.itemsize == 0 && put_tagged(key, b.readonly, b.ndim) &&
                       put(key, b.shape, length) && put(key, b.strides, length);
    PyBuffer_Release(&b);
    return going;
}

static bool read_array(Key* key, PyObject* shortcuts, PyObject* array, Place* place, bool wants_stream) {
    PyObject* shortcut = PyObject_GetItem(shortcuts, (PyObject*)Py_TYPE(array));
    PyObject* label = shortcut && PyTuple_Check(shortcut)
                          ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, 0), array, NULL)
                          : NULL;
    bool going =
        label && label != Py_None && put_tagged(key, 'a', (intptr_t)Py_TYPE(array)) && put_value(key, label);
    if (going) {
        PyObject* access = PyTuple_GetItem(shortcut, 1);
        if (access == Py_None) {
            going = read_buffer(key, array, place);
        } else if (PyCapsule_CheckExact(access)) {
            going = read_exchanged(key, array, access, place, wants_stream);
        } else {
            PyObject* address = PyObject_GetAttr(array, access);
            going = address && (place->address = PyLong_AsVoidPtr(address));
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
    memset(call->places, 0, sizeof call->places);
    bool going = put_tagged(key, 'k', (intptr_t)arguments[KIND]) && put_value(key, arguments[OPTIONS]);
    for (int i = 0; going && i < ARRAYS; ++i) {
        PyObject* array = PyTuple_GetItem(arguments[ARRAY_TUPLE], i);
        const bool wants_stream = i == FIRST && arguments[STREAM] == Py_None;
        going = array == Py_None
                    ? i > SECOND && put(key, "n", 1)
                    : array && read_array(key, arguments[SHORTCUTS], array, &call->places[i], wants_stream);
    }
    if (!going || call->places[FIRST].on_gpu) return going;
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
    for (int i = 0; i < ARRAYS; ++i) addresses[i] = call.places[i].address;
    PyObject* key = PyBytes_FromStringAndSize(call.key.bytes, call.key.length);
    PyObject* handle = stream == Py_None ? PyLong_FromVoidPtr(call.places[FIRST].stream) : Py_NewRef(stream);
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

static long long number_at(PyObject* tuple, int index) {
    return PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
}

// `maker` gives an array with its address, or a bare one, which must be on the device of `first`.
static PyObject* make(PyObject* maker, PyObject* access, const Place* first, char** address) {
    PyObject* made = PyObject_CallNoArgs(maker);
    if (made && PyTuple_CheckExact(made)) {
        PyObject* array = Py_NewRef(PyTuple_GetItem(made, 0));
        *address = PyLong_AsVoidPtr(PyTuple_GetItem(made, 1));
        Py_DECREF(made);
        return array;
    }
    Key unused;
    unused.length = 0;
    Place place = {0};
    if (made &&
        !(read_exchanged(&unused, made, access, &place, false) && place.device_index == first->device_index))
        Py_CLEAR(made);
    *address = place.address;
    return made;
}

// `bounds` has a (position, low, high) for each array, with the result's last.
static bool lies_apart(PyObject* bounds, char* const* addresses) {
    const Py_ssize_t last = PyTuple_Size(bounds) - 1;
    PyObject* out = PyTuple_GetItem(bounds, last);
    const char *start = addresses[OUT] + number_at(out, 1), *end = addresses[OUT] + number_at(out, 2);
    for (Py_ssize_t i = 0; i < last; ++i) {
        PyObject* other = PyTuple_GetItem(bounds, i);
        const char* at = addresses[number_at(other, 0)];
        if (at + number_at(other, 1) < end && start < at + number_at(other, 2)) return false;
    }
    return true;
}

static bool find_packed(PyObject* weights, PyObject* packing, char** address) {
    static PyObject* name;
    if (!name && !(name = PyUnicode_InternFromString("_copies"))) return false;
    PyObject* copies = PyObject_GetAttr(weights, name);
    PyObject* copy = copies ? PyDict_GetItemWithError(copies, packing) : NULL;
    if (copy) *address = PyLong_AsVoidPtr(PyTuple_GetItem(copy, 1));
    Py_XDECREF(copies);
    return copy;
}

static bool run(PyObject* route, char* const* addresses, const char* workspace, void* stream) {
    char* by_role[OPERANDS];
    for (int i = 0; i < OPERANDS; ++i) by_role[i] = addresses[number_at(PyTuple_GetItem(route, ORDER), i)];
    PyObject* plain = tuple_of(by_role, OPERANDS);
    PyObject* operands =
        plain ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(route, NEW_OPERANDS), plain, NULL) : NULL;
    PyObject* start =
        PyLong_FromSize_t(((size_t)workspace + SCRATCH_ALIGNMENT - 1) & -(size_t)SCRATCH_ALIGNMENT);
    PyObject* handle = PyLong_FromVoidPtr(stream);
    const bool going =
        operands && start && handle &&
        succeeded(PyObject_CallFunctionObjArgs(PyTuple_GetItem(route, RUN), operands, start, handle, NULL));
    Py_XDECREF(plain);
    Py_XDECREF(operands);
    Py_XDECREF(start);
    Py_XDECREF(handle);
    return going;
}

// Does all that comes before the kernel's run but for allocating.
static bool is_clear(PyObject* route, PyObject* arrays, char** addresses) {
    PyObject *touches = PyTuple_GetItem(route, TOUCHES), *packing = PyTuple_GetItem(route, PACKING);
    for (Py_ssize_t i = 0; i < PyTuple_Size(touches); ++i)
        if (!succeeded(PyObject_CallNoArgs(PyTuple_GetItem(touches, i)))) return false;
    return is_true(PyObject_CallNoArgs(PyTuple_GetItem(route, IS_READY))) &&
           (!addresses[OUT] || lies_apart(PyTuple_GetItem(route, BOUNDS), addresses)) &&
           (packing == Py_None || find_packed(PyTuple_GetItem(arrays, SECOND), packing, &addresses[PACKED]));
}

static PyObject* declined(void) { return may_retry() ? Py_NewRef(Py_None) : NULL; }

static PyObject* take(PyObject* route, const Call* call, PyObject* arrays) {
    PyObject *access = PyTuple_GetItem(route, ACCESS), *new_scratch = PyTuple_GetItem(route, NEW_SCRATCH);
    const Place* first = &call->places[FIRST];
    char *addresses[OPERANDS] = {0}, *workspace = NULL;
    for (int i = 0; i < ARRAYS; ++i) addresses[i] = call->places[i].address;
    if (!is_clear(route, arrays, addresses)) return declined();

    const bool has_out = addresses[OUT];
    PyObject* result = has_out ? Py_NewRef(PyTuple_GetItem(arrays, OUT))
                               : make(PyTuple_GetItem(route, NEW_RESULT), access, first, &addresses[OUT]);
    if (!result) return declined();
    PyObject* scratch =
        new_scratch == Py_None ? Py_NewRef(Py_None) : make(new_scratch, access, first, &workspace);
    if (!scratch) {
        Py_DECREF(result);
        return declined();
    }
    PyObject* mark_written = PyTuple_GetItem(route, MARK_WRITTEN);
    if (!run(route, addresses, workspace, first->stream) ||
        (has_out && !succeeded(PyObject_CallFunctionObjArgs(mark_written, result, NULL))))
        Py_CLEAR(result);
    Py_DECREF(scratch);
    return result;
}

static PyObject* follow(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "expected %d arguments", ARGUMENTS);
    PyObject* routes = arguments[EXTRA];
    Call call;
    if (arguments[STREAM] != Py_None || PyDict_Size(routes) < 1 || !read_call(&call, arguments) ||
        !put(&call.key, &call.places[FIRST].stream, sizeof(void*)))
        return declined();
    PyObject* key = PyBytes_FromStringAndSize(call.key.bytes, call.key.length);
    // Another thread may drop the route while its kernel runs.
    PyObject* route = Py_XNewRef(key ? PyDict_GetItemWithError(routes, key) : NULL);
    Py_XDECREF(key);
    if (!route) return declined();
    PyObject* result = take(route, &call, arguments[ARRAY_TUPLE]);
    Py_DECREF(route);
    return result;
}

static PyMethodDef methods[] = {
    {"identify", (PyCFunction)(void (*)(void))identify, METH_FASTCALL, NULL},
    {"follow", (PyCFunction)(void (*)(void))follow, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.dispatch._fast_path", .m_methods = methods};

PyMODINIT_FUNC PyInit__fast_path(void) { return PyModuleDef_Init(&definition); }
