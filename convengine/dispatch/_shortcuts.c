// Runs the calls that PyTorch makes again without running Python. torch/shortcuts.py describes each function.

#include "call_key.h"

// The fields of a Host.
enum {
    SWITCHES,
    READERS,
    IS_GRAD_ENABLED,
    SET_GRAD_ENABLED,
    SET_FRAME_HOOK,
    RETRIED_ERRORS,
    CAPACITY,
};

static PyObject *requires_grad, *call_fast, *call_slowly;

static PyObject* field(PyObject* tuple, int index) { return PyTuple_GetItem(tuple, index); }

static PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
    PyObject* tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

// An expression is an argument's position, a constant in a tuple, or a list of a function and expressions.
// In place of the function, None gives the tuple of their values.
static PyObject* value_of(PyObject* expression, PyObject* arguments) {
    if (PyLong_CheckExact(expression)) return Py_XNewRef(field(arguments, PyLong_AsLong(expression)));
    if (PyTuple_CheckExact(expression)) return Py_XNewRef(field(expression, 0));
    PyObject* function = PyList_GetItem(expression, 0);
    const Py_ssize_t count = function ? PyList_Size(expression) - 1 : 0;
    PyObject* values = function ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; values && i < count; ++i) {
        PyObject* value = value_of(PyList_GetItem(expression, i + 1), arguments);
        if (!value || PyTuple_SetItem(values, i, value)) Py_CLEAR(values);
    }
    if (!values || function == Py_None) return values;
    PyObject* result = PyObject_Call(function, values, NULL);
    Py_DECREF(values);
    return result;
}

// (expression, *arguments)
static PyObject* evaluate(PyObject* module, PyObject* const* given, Py_ssize_t count) {
    if (count < 1) return PyErr_Format(PyExc_TypeError, "expected an expression");
    PyObject* arguments = tuple_of(given + 1, count - 1);
    PyObject* result = arguments ? value_of(given[0], arguments) : NULL;
    Py_XDECREF(arguments);
    return result;
}

// Gives a setting its earlier value again, and returns `result`, which may be the NULL of an exception.
static PyObject* restoring(PyObject* setter, PyObject* earlier, PyObject* result) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!succeeded(PyObject_CallFunctionObjArgs(setter, earlier, NULL))) Py_CLEAR(result);
    if (type) PyErr_Restore(type, value, traceback);
    return result;
}

// Calls a function in Python, which Dynamo would otherwise trace if a compiled function is further up.
static PyObject* call_untraced(PyObject* host, PyObject* function, PyObject* arguments) {
    PyObject* hook = PyObject_CallFunctionObjArgs(field(host, SET_FRAME_HOOK), Py_None, NULL);
    if (!hook) return NULL;
    PyObject* result = restoring(field(host, SET_FRAME_HOOK), hook, PyObject_Call(function, arguments, NULL));
    Py_DECREF(hook);
    return result;
}

// As `Dispatcher._call`. That handles a kernel's failure, when it meets it again.
static PyObject* call_engine(PyObject* host, PyObject* engine, PyObject* arguments) {
    PyObject* method = PyObject_GetAttr(engine, call_fast);
    PyObject* result = method ? PyObject_Call(method, arguments, NULL) : NULL;
    Py_XDECREF(method);
    if (result && result != Py_None) return result;
    Py_XDECREF(result);
    method = may_retry() ? PyObject_GetAttr(engine, call_slowly) : NULL;
    result = method ? call_untraced(host, method, arguments) : NULL;
    Py_XDECREF(method);
    return result;
}

// (host, engine, kind, options, first, second, bias)
static PyObject* run_pass(PyObject* module, PyObject* const* given, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "expected 7 arguments");
    PyObject *host = given[0], *set_grad_enabled = field(host, SET_GRAD_ENABLED);
    PyObject* arguments = Py_BuildValue("O(OOOOO)OO", given[2], given[4], given[5], given[6], Py_None,
                                        Py_None, Py_None, given[3]);
    if (!arguments) return NULL;
    PyObject* result = NULL;
    if (!is_true(PyObject_CallNoArgs(field(host, IS_GRAD_ENABLED)))) {
        result = PyErr_Occurred() ? NULL : call_engine(host, given[1], arguments);
    } else if (succeeded(PyObject_CallFunctionObjArgs(set_grad_enabled, Py_False, NULL))) {
        result = restoring(set_grad_enabled, Py_True, call_engine(host, given[1], arguments));
    }
    Py_DECREF(arguments);
    return result;
}

static bool put_argument(Key* key, PyObject* readers, PyObject* value);

// Appends the result of a call, and consumes it.
static bool put_result(Key* key, PyObject* readers, PyObject* result) {
    const bool ok = result && put_argument(key, readers, result);
    Py_XDECREF(result);
    return ok;
}

// The reader for a type is DLPack's capsule for a tensor, and otherwise a function that names a value.
static bool put_argument(Key* key, PyObject* readers, PyObject* value) {
    if (PyBool_Check(value)) return put(key, value == Py_True ? "T" : "F", 1);
    if (value == Py_None || PyLong_CheckExact(value) || PyUnicode_CheckExact(value))
        return put_value(key, value);
    const bool is_tuple = PyTuple_CheckExact(value);
    if (is_tuple || PyList_CheckExact(value)) {
        const Py_ssize_t count = is_tuple ? PyTuple_Size(value) : PyList_Size(value);
        bool ok = put_tagged(key, 't', count);
        for (Py_ssize_t i = 0; ok && i < count; ++i)
            ok = put_argument(key, readers, is_tuple ? field(value, i) : PyList_GetItem(value, i));
        return ok;
    }
    PyObject* reader = PyDict_GetItemWithError(readers, (PyObject*)Py_TYPE(value));
    if (!reader || !put_tagged(key, 'o', (intptr_t)reader)) return false;
    if (!PyCapsule_CheckExact(reader))
        return put_result(key, readers, PyObject_CallFunctionObjArgs(reader, value, NULL));
    Location unused;
    return read_exchanged(key, value, reader, &unused, false) &&
           put_result(key, readers, PyObject_GetAttr(value, requires_grad));
}

// The key of a call under the present switches, or NULL if it has none, perhaps with an exception set.
static PyObject* key_of(PyObject* host, PyObject* arguments) {
    PyObject *switches = field(host, SWITCHES), *readers = field(host, READERS);
    Key key;
    key.length = 0;
    bool ok = put_argument(&key, readers, arguments);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(switches); ++i)
        ok = put_result(&key, readers, PyObject_CallNoArgs(field(switches, i)));
    return ok ? PyBytes_FromStringAndSize(key.bytes, key.length) : NULL;
}

// Another thread may turn a switch meanwhile, so the key is made again.
static bool remember(PyObject* host, PyObject* table, PyObject* key, PyObject* plan, PyObject* arguments) {
    if (PyDict_Size(table) >= PyLong_AsLong(field(host, CAPACITY))) PyDict_Clear(table);
    PyObject* shortcut = call_untraced(host, plan, arguments);
    PyObject* again = shortcut ? key_of(host, arguments) : NULL;
    const bool is_same = again && PyObject_RichCompareBool(key, again, Py_EQ) == 1;
    const bool ok = shortcut && (is_same ? !PyDict_SetItem(table, key, shortcut) : may_retry());
    Py_XDECREF(again);
    Py_XDECREF(shortcut);
    return ok;
}

static PyObject* recall_positional(PyObject* const* given, PyObject* arguments) {
    PyObject *host = given[0], *table = given[1], *function = given[2], *plan = given[3];
    PyObject *key = key_of(host, arguments), *result = NULL;
    // Another thread may clear the table while the shortcut runs.
    PyObject* shortcut = Py_XNewRef(key ? PyDict_GetItemWithError(table, key) : NULL);
    bool needs_function = may_retry();
    if (shortcut && shortcut != Py_None) {
        result = value_of(shortcut, arguments);
        needs_function = !result && PyErr_ExceptionMatches(field(host, RETRIED_ERRORS));
        if (needs_function) PyErr_Clear();
    }
    if (needs_function) {
        result = PyObject_Call(function, arguments, NULL);
        if (result && key && shortcut != Py_None && !remember(host, table, key, plan, arguments))
            Py_CLEAR(result);
    }
    Py_XDECREF(shortcut);
    Py_XDECREF(key);
    return result;
}

static PyObject* call_with_names(PyObject* function, PyObject* arguments, PyObject* names,
                                 PyObject* const* values) {
    PyObject* named = PyDict_New();
    for (Py_ssize_t i = 0; named && i < PyTuple_Size(names); ++i)
        if (PyDict_SetItem(named, field(names, i), values[i])) Py_CLEAR(named);
    PyObject* result = named ? PyObject_Call(function, arguments, named) : NULL;
    Py_XDECREF(named);
    return result;
}

// (host, table, function, plan, *arguments). A call that names an argument has no shortcut.
static PyObject* recall(PyObject* module, PyObject* const* given, Py_ssize_t count, PyObject* names) {
    if (count < 4) return PyErr_Format(PyExc_TypeError, "expected at least 4 arguments");
    PyObject* arguments = tuple_of(given + 4, count - 4);
    if (!arguments) return NULL;
    PyObject* result = names && PyTuple_Size(names)
                           ? call_with_names(given[2], arguments, names, given + count)
                           : recall_positional(given, arguments);
    Py_DECREF(arguments);
    return result;
}

static int intern_names(PyObject* module) {
    requires_grad = PyUnicode_InternFromString("requires_grad");
    call_fast = PyUnicode_InternFromString("_call_fast");
    call_slowly = PyUnicode_InternFromString("_call");
    return requires_grad && call_fast && call_slowly ? 0 : -1;
}

static PyMethodDef methods[] = {
    {"evaluate", (PyCFunction)(void (*)(void))evaluate, METH_FASTCALL, NULL},
    {"recall", (PyCFunction)(void (*)(void))recall, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"run_pass", (PyCFunction)(void (*)(void))run_pass, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, intern_names}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.dispatch._shortcuts",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__shortcuts(void) { return PyModuleDef_Init(&definition); }
