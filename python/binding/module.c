// The module, its errors, and strings.
#include <string.h>

#include "binding.h"

PyTypeObject *engine_type, *context_type, *ndarray_type;
static PyObject *error_types;

bool succeeded(burnish_status status) {
  // An exception from a callback, such as KeyboardInterrupt, is the cause of whatever the library reports.
  if (status && !PyErr_Occurred()) {
    const char *message = burnish_status_message(status);
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "backslashreplace");
    if (text) PyErr_SetObject(PyTuple_GetItem(error_types, burnish_status_code(status)), text);
    Py_XDECREF(text);
  }
  burnish_status_free(status);
  return !PyErr_Occurred();
}

PyObject *none_or_raise(burnish_status status) { return succeeded(status) ? Py_NewRef(Py_None) : NULL; }

PyObject *json_or_raise(burnish_status status, char *json) {
  PyObject *text = succeeded(status) ? text_of(json) : NULL;
  burnish_free(json);
  return text;
}

void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyObject *text_of(const char *text) { return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape"); }

static bool hand_over(PyObject *keep, PyObject *item) {
  bool kept = item && PyList_Append(keep, item) == 0;
  Py_XDECREF(item);
  return kept;
}

static void free_scratch(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, NULL)); }

void *scratch(PyObject *keep, Py_ssize_t count, size_t size) {
  if (count < 0) return NULL;
  void *memory = PyMem_Calloc(count, size);
  if (!memory) return PyErr_NoMemory();
  PyObject *capsule = PyCapsule_New(memory, NULL, free_scratch);
  if (!capsule) PyMem_Free(memory);
  return hand_over(keep, capsule) ? memory : NULL;
}

const char *read_text(PyObject *keep, PyObject *text) {
  PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "surrogateescape");
  char *chars;
  return hand_over(keep, bytes) && PyBytes_AsStringAndSize(bytes, &chars, NULL) == 0 ? chars : NULL;
}

const char **read_texts(PyObject *keep, PyObject *tuple) {
  Py_ssize_t count = PyTuple_Size(tuple);
  const char **texts = scratch(keep, count, sizeof *texts);
  for (Py_ssize_t i = 0; texts && i < count; i++) {
    texts[i] = read_text(keep, PyTuple_GetItem(tuple, i));
    if (!texts[i]) return NULL;
  }
  return texts;
}

static PyObject *import_from(const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return value;
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
  return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

// {name: (number, bytes an element)}
static bool add_dtypes(PyObject *module) {
  PyObject *dtypes = PyDict_New();
  bool ok = PyModule_AddObjectRef(module, "dtypes", dtypes) == 0;
  for (int dtype = 0; ok && dtype < 64; dtype++) {
    if (!burnish_dtype_name(dtype)) continue;
    PyObject *row = Py_BuildValue("in", dtype, (Py_ssize_t)burnish_dtype_size(dtype));
    ok = row && PyDict_SetItemString(dtypes, burnish_dtype_name(dtype), row) == 0;
    Py_XDECREF(row);
  }
  Py_XDECREF(dtypes);
  return ok;
}

static bool fill(PyObject *module) {
  error_types = import_from("burnish.errors", "BY_CODE");
  if (error_types) ndarray_type = (PyTypeObject *)import_from("numpy", "ndarray");
  if (ndarray_type) engine_type = add_type(module, &engine_spec);
  if (engine_type) context_type = add_type(module, &context_spec);
  return context_type && add_type(module, &builder_spec) && add_dtypes(module) &&
         PyModule_AddStringConstant(module, "version", burnish_version()) == 0;
}

static PyMethodDef functions[] = {
    {"load", load_engine, METH_VARARGS},
    {"deserialize", deserialize_engine, METH_VARARGS},
    {"from_dlpack", from_dlpack, METH_O},
    {"to_dlpack", to_dlpack, METH_VARARGS},
    {0},
};

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "burnish._core", .m_size = -1,
                                   .m_methods = functions};
  PyObject *module = PyModule_Create(&definition);
  if (module && !fill(module)) Py_CLEAR(module);
  return module;
}
