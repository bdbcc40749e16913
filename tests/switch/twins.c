// A compiled extension in which `add` has the twin `f_add`, and `alone` has none. Each says which it is.
#include <Python.h>

static PyObject* sum(PyObject* args, const char* label) {
  long a, b;
  return PyArg_ParseTuple(args, "ll", &a, &b) ? Py_BuildValue("sl", label, a + b) : NULL;
}

static PyObject* add(PyObject* module, PyObject* args) { return sum(args, "plain"); }
static PyObject* f_add(PyObject* module, PyObject* args) { return sum(args, "twin"); }

static PyMethodDef methods[] = {
    {"add", add, METH_VARARGS}, {"f_add", f_add, METH_VARARGS}, {"alone", add, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "paddlenlp_ops", NULL, 0, methods};

PyMODINIT_FUNC PyInit_paddlenlp_ops(void) { return PyModuleDef_Init(&definition); }
