/* The fast path from Python: runs the model on a dict of NumPy arrays in one call, since each call
 * through ctypes costs more than a small model does. runtime/arrays.py fills the plan. */
#include <string.h>

#include "interpreter.h"

enum {
  C_CONTIGUOUS = 1,
  ALIGNED = 0x100,
  WRITEABLE = 0x400,
  EQUALS = 2,
  LARGEST_COPIED_OUTPUT = 1 << 14, /* up to here, copying is cheaper than wrapping */
};

/* What follows the header of an array, in every version of NumPy's ABI. */
struct array {
  void *data;
  int rank;
  const intptr_t *shape, *strides;
  object *base, *dtype;
  int flags;
};

/* What follows the header of a dtype, likewise. */
struct dtype {
  object *scalar_type;
  char kind, code, byte_order;
};

struct plan {
  const struct interpreter *python;
  onnxcc_context *context;
  onnxcc_value *inputs, *outputs;
  object *const *input_names, *const *input_dtypes, *const *output_dtypes;
  object **held; /* keeps the inputs alive, since another thread may drop them from the dict */
  object *owner; /* given an output's address, makes an object that frees the output in the end */
  const struct interrupts *interrupts;
  const onnxcc_run_options *options;
  onnxcc_value *targets;
  object *const *output_names;
  object **buffers; /* the caller's array for each output, or NULL */
};

static const struct array *fields_of(const struct interpreter *python, object *array) {
  return (const struct array *)((const char *)array + python->header_size);
}

static bool has_type(const struct interpreter *python, object *value, object *wanted) {
  return type_of(python, value) == wanted;
}

/* The code points in an element of a native, aligned array of kind "U", or else 0. */
static int64_t text_width(const struct interpreter *python, object *given) {
  const struct array *array = fields_of(python, given);
  const struct dtype *dtype = (const void *)((const char *)array->dtype + python->header_size);
  if (dtype->kind != 'U' || dtype->byte_order != '=' || !(array->flags & ALIGNED))
    return 0;
  object *bytes = python->PyObject_GetAttrString(given, "itemsize");
  int64_t width = bytes ? python->PyLong_AsLongLong(bytes) / 4 : 0;
  python->Py_DecRef(bytes);
  python->PyErr_Clear();
  return width;
}

/* Replaces a held array of texts by its packed strings. With a `width` of 0, it holds objects. */
static bool pack_input(const struct plan *plan, size_t index, int64_t width) {
  const struct interpreter *python = plan->python;
  onnxcc_value *value = &plan->inputs[index];
  object *packed = pack_strings(python, value->data, width, size_in_bytes(value) / HANDLE_BYTES);
  python->PyErr_Clear(); /* the general path meets the same error, and raises it */
  python->Py_DecRef(plan->held[index]);
  plan->held[index] = packed;
  return packed && packed != python->none && (value->data = python->PyBytes_AsString(packed));
}

static void describe_array(onnxcc_value *value, int32_t type, const struct array *array) {
  value->kind = ONNXCC_TENSOR;
  value->type = type;
  value->rank = array->rank;
  for (int axis = 0; axis < array->rank; axis++)
    value->shape[axis] = array->shape[axis];
  value->data = array->data;
}

/* Whether `given` is an array that the input can read in place, or one of plain strings. */
static bool describe_input(const struct plan *plan, size_t index, object *given) {
  const struct interpreter *python = plan->python;
  if (!has_type(python, given, python->ndarray))
    return false;
  const struct array *array = fields_of(python, given);
  int32_t type = (int32_t)onnxcc_model.inputs[index]->described->type;
  int64_t width = type == ONNXCC_STRING ? text_width(python, given) : 0;
  object *wanted = plan->input_dtypes[index];
  bool is_typed = width || python->PyObject_RichCompareBool(array->dtype, wanted, EQUALS) == 1;
  if (!is_typed || !(array->flags & C_CONTIGUOUS) || array->rank > ONNXCC_MAX_RANK)
    return false;
  describe_array(&plan->inputs[index], type, array);
  return type != ONNXCC_STRING || pack_input(plan, index, width);
}

static bool describe_inputs(const struct plan *plan, object *feeds) {
  const struct interpreter *python = plan->python;
  if (!has_type(python, feeds, python->dict))
    return false;
  intptr_t found = 0;
  for (int64_t i = 0; i < onnxcc_model.input_count; i++) {
    object *given = plan->held[i] = python->PyDict_GetItem(feeds, plan->input_names[i]);
    python->Py_IncRef(given);
    plan->inputs[i].kind = ONNXCC_NONE;
    if (given && !describe_input(plan, (size_t)i, given))
      return false;
    found += given != NULL;
  }
  return found == python->PyDict_Size(feeds);
}

/* Whether `given` is an array that the output can be written to. */
static bool describe_buffer(const struct plan *plan, size_t index, object *given) {
  const struct interpreter *python = plan->python;
  const onnxcc_port *port = onnxcc_model.outputs[index]->described;
  if (!has_type(python, given, python->ndarray) || port->optional || port->type == ONNXCC_STRING)
    return false;
  const struct array *array = fields_of(python, given);
  if (python->PyObject_RichCompareBool(array->dtype, plan->output_dtypes[index], EQUALS) != 1 ||
      (~array->flags & (C_CONTIGUOUS | WRITEABLE)) || array->rank != port->rank)
    return false;
  describe_array(&plan->targets[index], (int32_t)port->type, array);
  return true;
}

static bool describe_buffers(const struct plan *plan, object *buffers) {
  const struct interpreter *python = plan->python;
  if (!has_type(python, buffers, python->dict))
    return false;
  intptr_t found = 0;
  for (int64_t i = 0; i < onnxcc_model.output_count; i++) {
    object *given = plan->buffers[i] = python->PyDict_GetItem(buffers, plan->output_names[i]);
    python->Py_IncRef(given);
    plan->targets[i].kind = ONNXCC_NONE;
    if (given && !describe_buffer(plan, (size_t)i, given))
      return false;
    found += given != NULL;
  }
  return found == python->PyDict_Size(buffers);
}

/* A new reference, or NULL with an exception set. */
static object *take_output(const struct plan *plan, size_t index) {
  const struct interpreter *python = plan->python;
  onnxcc_value *value = &plan->outputs[index];
  if (plan->buffers[index] || value->kind == ONNXCC_NONE)
    return new_reference(python, plan->buffers[index] ? plan->buffers[index] : python->none);
  int64_t bytes = size_in_bytes(value);
  bool is_copied = bytes <= LARGEST_COPIED_OUTPUT || value->type == ONNXCC_STRING;
  python->Py_IncRef(plan->output_dtypes[index]);
  object *array = python->PyArray_NewFromDescr(
      python->ndarray, plan->output_dtypes[index], (int)value->rank, value->shape, NULL,
      is_copied ? NULL : value->data, is_copied ? 0 : WRITEABLE, NULL);
  if (!array)
    return NULL;
  if (value->type == ONNXCC_STRING) {
    if (unpack_strings(python, value->data, bytes / HANDLE_BYTES, fields_of(python, array)->data))
      return array;
    python->Py_DecRef(array);
    return NULL;
  }
  if (is_copied) {
    memcpy(fields_of(python, array)->data, value->data, (size_t)bytes);
    return array;
  }
  object *owner = python->PyObject_CallFunction(plan->owner, "L", (long long)(intptr_t)value);
  if (owner)
    value->data = NULL;
  if (owner && python->PyArray_SetBaseObject(array, owner) == 0)
    return array;
  python->Py_DecRef(array);
  return NULL;
}

static object *take_outputs(const struct plan *plan) {
  const struct interpreter *python = plan->python;
  object *list = python->PyList_New(onnxcc_model.output_count);
  for (int64_t i = 0; i < onnxcc_model.output_count; i++) {
    object *output = list ? take_output(plan, (size_t)i) : NULL;
    if (!output || python->PyList_SetItem(list, i, output) != 0) {
      python->Py_DecRef(list);
      list = NULL;
    }
    onnxcc_value_free(&plan->outputs[i]);
  }
  return list;
}

static void let_go(const struct interpreter *python, object **held, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    python->Py_DecRef(held[i]);
    held[i] = NULL;
  }
}

/* The list of outputs, or the status of a run that failed, or 0 if `feeds` is anything but a dict
 * of the model's inputs as contiguous arrays of the right types. `buffers` is NULL, or such a dict
 * of arrays for outputs. */
static object *run_into(const struct plan *plan, object *feeds, object *buffers) {
  const struct interpreter *python = plan->python;
  onnxcc_run_options options = *plan->options;
  options.targets = buffers ? plan->targets : NULL;
  int status = ONNXCC_OK;
  bool is_plain = describe_inputs(plan, feeds) && (!buffers || describe_buffers(plan, buffers));
  if (is_plain)
    status = run_for_python(plan->interrupts, plan->context, plan->inputs, plan->outputs, &options);
  let_go(python, plan->held, onnxcc_model.input_count);
  object *result = status == RAISED                  ? NULL
                   : is_plain && status == ONNXCC_OK ? take_outputs(plan)
                                                     : python->PyLong_FromLong(status);
  if (buffers)
    let_go(python, plan->buffers, onnxcc_model.output_count);
  return result;
}

static object *run_arrays(const struct plan *plan, object *feeds) {
  return run_into(plan, feeds, NULL);
}

onnxcc_function onnxcc_binding(const char *name) {
  if (!name)
    return NULL;
  if (strcmp(name, "interruptible-run-1") == 0)
    return (onnxcc_function)run_for_python;
  if (strcmp(name, "move-to-pool-1") == 0)
    return (onnxcc_function)move_to_pool;
  if (strcmp(name, "share-generator-1") == 0)
    return (onnxcc_function)share_generator;
  if (strcmp(name, "numpy-4") == 0)
    return (onnxcc_function)run_arrays;
  if (strcmp(name, "numpy-buffers-2") == 0)
    return (onnxcc_function)run_into;
  if (strings_binding(name))
    return strings_binding(name);
  return generation_binding(name) ? generation_binding(name) : device_binding(name);
}
