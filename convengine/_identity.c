// identity.py's `identify` for the commonest arrays and arguments, in a fraction of its time.
//
// The key is a string of bytes, which is equal for two calls only if the Python version's keys are. It
// knows no library: arrays/adapter.py's Shortcut says how each type of array is read. Whatever it cannot
// read goes to the Python version, which also words every error.

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { ARRAYS = 5, MAX_ALIGNMENT = 16, DLPACK_CPU = 1, DLPACK_CUDA = 2 };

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
    void *address, *stream;
    bool on_gpu;
} Place;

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
    if (!t.data || !t.strides || !(place->on_gpu || t.device_type == DLPACK_CPU)) return false;
    if (wants_stream && place->on_gpu && exchange->current_stream(t.device_type, t.device_index, &place->stream))
        return false;
    const int32_t facts[] = {t.device_type, t.device_index, t.rank, t.dtype, (uintptr_t)place->address % MAX_ALIGNMENT};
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
        ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, 0), array, NULL) : NULL;
    bool going = label && label != Py_None && put_tagged(key, 'a', (intptr_t)Py_TYPE(array)) && put_value(key, label);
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

static bool put_thread_count(Key* key, PyObject* thread_count) {
    PyObject* count = PyObject_CallNoArgs(thread_count);
    const bool going = count && put_value(key, count);
    Py_XDECREF(count);
    return going;
}

// identify(shortcuts, thread_count, fallback, kind, arrays, stream, options)
static PyObject* identify(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 7 || !PyTuple_Check(arguments[4]) || PyTuple_Size(arguments[4]) != ARRAYS)
        return PyErr_Format(PyExc_TypeError, "expected seven arguments, the fifth a tuple of five arrays");
    PyObject *kind = arguments[3], *arrays = arguments[4], *stream = arguments[5], *options = arguments[6];
    Key key;
    key.length = 0;
    Place places[ARRAYS] = {0};
    bool going = put_tagged(&key, 'k', (intptr_t)kind) && put_value(&key, options);
    for (int i = 0; going && i < ARRAYS; ++i) {
        PyObject* array = PyTuple_GetItem(arrays, i);
        going = array == Py_None ? i >= 2 && put(&key, "n", 1)
                                 : read_array(&key, arguments[0], array, &places[i], i == 0 && stream == Py_None);
    }
    if (!going || !(places[0].on_gpu || put_thread_count(&key, arguments[1]))) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear();
        return PyObject_CallFunctionObjArgs(arguments[2], kind, arrays, stream, options, NULL);
    }
    PyObject* addresses = PyTuple_New(ARRAYS);
    for (int i = 0; addresses && i < ARRAYS; ++i) {
        PyObject* address = PyLong_FromVoidPtr(places[i].address);
        if (!address || PyTuple_SetItem(addresses, i, address)) Py_CLEAR(addresses);
    }
    PyObject* handle = stream == Py_None ? PyLong_FromVoidPtr(places[0].stream) : Py_NewRef(stream);
    return Py_BuildValue("NNON", PyBytes_FromStringAndSize(key.bytes, key.length), addresses, arrays, handle);
}

static PyMethodDef methods[] = {{"identify", (PyCFunction)(void (*)(void))identify, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine._identity", .m_methods = methods};

PyMODINIT_FUNC PyInit__identity(void) { return PyModuleDef_Init(&definition); }
