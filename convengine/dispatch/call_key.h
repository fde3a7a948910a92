// Describes a call's arguments as a string of bytes, which is its key in a dictionary.

#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { MAX_ALIGNMENT = 16, DLPACK_CPU = 1, DLPACK_CUDA = 2 };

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

// A call's key: everything about the call but its arrays' addresses.
typedef struct {
    size_t length;
    char bytes[1024];
} Key;

// Where one array's data lies. `stream` is its library's current one, if that was asked for.
typedef struct {
    char* address;
    void* stream;
    bool on_gpu;
    int device_index;
} Location;

// The `put` and `read` functions append to a key. Each returns false if it cannot, perhaps with an exception
// set.

static bool put(Key* key, const void* data, size_t length) {
    if (length > sizeof key->bytes - key->length) return false;
    if (length) memcpy(key->bytes + key->length, data, length);
    key->length += length;
    return true;
}

static bool put_tagged(Key* key, char tag, int64_t value) {
    return put(key, &tag, 1) && put(key, &value, sizeof value);
}

// Appends an option's value with its type, since 2.0 == 2 and True == 1. The key's size bounds the recursion.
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
    if (!is_tuple && !PyList_CheckExact(value)) {
        PyObject* text = PyObject_GetAttrString(value, "_call_key");  // A Quantization has one.
        const bool ok = text && PyUnicode_CheckExact(text) && put(key, "q", 1) && put_value(key, text);
        Py_XDECREF(text);
        return ok;
    }
    const Py_ssize_t count = is_tuple ? PyTuple_Size(value) : PyList_Size(value);
    bool ok = put_tagged(key, 't', count);
    for (Py_ssize_t i = 0; ok && i < count; ++i)
        ok = put_value(key, is_tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i));
    return ok;
}

// Reads an array through DLPack's C exchange API.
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

// Clears any pending exception so that Python can retry the call. After an interrupt, returns false instead.
static bool may_retry(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return true;
}

// Consumes a call's result, which is NULL if the call raised, and says whether it is true.
static bool is_true(PyObject* outcome) {
    const bool truth = outcome && PyObject_IsTrue(outcome) == 1;
    Py_XDECREF(outcome);
    return truth;
}

static bool succeeded(PyObject* outcome) {
    Py_XDECREF(outcome);
    return outcome;
}
