/* The functions and objects of Python and NumPy that the binding uses. The caller supplies them, so
 * the library does not link to Python. runtime/interpreter.py fills the table. */
#pragma once

#include "../core/context.h"

typedef struct object object;

struct interpreter {
  void (*Py_IncRef)(object *);
  void (*Py_DecRef)(object *);
  object *(*PyObject_Type)(object *);
  int (*PyObject_RichCompareBool)(object *, object *, int);
  object *(*PyObject_CallFunction)(object *, const char *, ...);
  intptr_t (*PyDict_Size)(object *);
  object *(*PyDict_GetItem)(object *, object *);
  object *(*PyList_New)(intptr_t);
  int (*PyList_SetItem)(object *, intptr_t, object *);
  object *(*PyLong_FromLong)(long);
  object *(*PyArray_NewFromDescr)(object *type, object *dtype, int rank, const int64_t *shape,
                                  const int64_t *strides, void *data, int flags, object *like);
  int (*PyArray_SetBaseObject)(object *, object *);
  object *dict, *ndarray, *none;
  size_t header_size;
  long long (*PyLong_AsLongLong)(object *);
  void (*PyErr_Clear)(void);
  object *(*PyObject_GetAttrString)(object *, const char *);
  const char *(*PyUnicode_AsUTF8AndSize)(object *, intptr_t *);
  object *(*PyUnicode_DecodeUTF8)(const char *, intptr_t, const char *errors);
  object *(*PyBytes_FromStringAndSize)(const char *, intptr_t);
  char *(*PyBytes_AsString)(object *);
  intptr_t (*PyBytes_Size)(object *);
  object *str, *bytes;
};

/* An object's header ends with its type. */
static inline object *type_of(const struct interpreter *python, object *value) {
  return ((object **)((char *)value + python->header_size))[-1];
}

static inline object *new_reference(const struct interpreter *python, object *value) {
  python->Py_IncRef(value);
  return value;
}

/* strings.c, where core/no_strings.c has stubs for a library without strings. */

/* A `bytes` that starts with an `onnxcc_string` for each element, and holds their text. An element
 * is an object, or else `width` code points padded with zeros. Gives None if one is neither `bytes`
 * nor a `str` that UTF-8 can spell, and NULL with an exception set. */
static object *pack_strings(const struct interpreter *python, const void *elements, int64_t width,
                            int64_t count);
/* Fills an array of objects with `str`. False with an exception set. */
static bool unpack_strings(const struct interpreter *python, const onnxcc_string *strings,
                           int64_t count, object **elements);
static onnxcc_function strings_binding(const char *name);
