// torch.py's `_label`, so that the fast path reads a PyTorch tensor without running Python.

#include <Python.h>

enum { ADOPT_THREAD_COUNT, IS_GRAD_ENABLED, FORWARD_AD, TENSOR, ARGUMENTS };

static PyObject *is_neg, *requires_grad, *current_level;

// Consumes a result, and says whether it is true. So is the NULL of a call that has raised.
static int may_be_true(PyObject* outcome) {
    Py_XDECREF(outcome);
    return outcome != Py_False;
}

static PyObject* label(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "expected %d arguments", ARGUMENTS);
    PyObject *tensor = arguments[TENSOR], *threads = PyObject_CallNoArgs(arguments[ADOPT_THREAD_COUNT]);
    if (!threads) return NULL;
    Py_DECREF(threads);
    PyObject* level = PyDict_GetItemWithError(arguments[FORWARD_AD], current_level);
    const int is_special = !level || PyLong_AsLong(level) != -1 || PyErr_Occurred() ||
                           may_be_true(PyObject_CallMethodObjArgs(tensor, is_neg, NULL)) ||
                           (may_be_true(PyObject_CallNoArgs(arguments[IS_GRAD_ENABLED])) &&
                            may_be_true(PyObject_GetAttr(tensor, requires_grad)));
    return PyErr_Occurred() ? NULL : is_special ? Py_NewRef(Py_None) : PyLong_FromLong(0);
}

static int intern_names(PyObject* module) {
    is_neg = PyUnicode_InternFromString("is_neg");
    requires_grad = PyUnicode_InternFromString("requires_grad");
    current_level = PyUnicode_InternFromString("_current_level");
    return is_neg && requires_grad && current_level ? 0 : -1;
}

static PyMethodDef methods[] = {{"label", (PyCFunction)(void (*)(void))label, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, intern_names}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convengine.arrays._torch_label",
                                 .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__torch_label(void) { return PyModuleDef_Init(&definition); }
