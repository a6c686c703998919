/* Checks the values that a caller passes against the model's ports. */
#include <inttypes.h>

#include "context.h"

#define MAX_AXIS_SIZE INT32_MAX

static const char *type_name(int64_t type) {
  static const char *const NAMES[] = {
      [ONNXCC_FLOAT32] = "float32",
      [ONNXCC_UINT8] = "uint8",
      [ONNXCC_INT8] = "int8",
      [ONNXCC_UINT16] = "uint16",
      [ONNXCC_INT16] = "int16",
      [ONNXCC_INT32] = "int32",
      [ONNXCC_INT64] = "int64",
      [ONNXCC_BOOL] = "bool",
      [ONNXCC_FLOAT16] = "float16",
      [ONNXCC_FLOAT64] = "float64",
      [ONNXCC_UINT32] = "uint32",
      [ONNXCC_UINT64] = "uint64",
      [ONNXCC_BFLOAT16] = "bfloat16",
      [ONNXCC_FLOAT8_E4M3FN] = "float8_e4m3fn",
      [ONNXCC_FLOAT8_E4M3FNUZ] = "float8_e4m3fnuz",
      [ONNXCC_FLOAT8_E5M2] = "float8_e5m2",
      [ONNXCC_FLOAT8_E5M2FNUZ] = "float8_e5m2fnuz",
      [ONNXCC_UINT4] = "uint4",
      [ONNXCC_INT4] = "int4",
      [ONNXCC_FLOAT4_E2M1FN] = "float4_e2m1fn",
      [ONNXCC_FLOAT8_E8M0FNU] = "float8_e8m0fnu",
      [ONNXCC_UINT2] = "uint2",
      [ONNXCC_INT2] = "int2",
      [ONNXCC_FLOAT6_E2M3FN] = "float6_e2m3fn",
      [ONNXCC_FLOAT6_E3M2FN] = "float6_e3m2fn",
  };
  bool is_known = type >= 0 && type < (int64_t)(sizeof NAMES / sizeof *NAMES) && NAMES[type];
  return is_known ? NAMES[type] : "an unknown type";
}

/* The caller's structs may be longer than ours, if it was built with a later header. */
static onnxcc_value *value_at(const onnxcc_value *values, size_t index) {
  return (onnxcc_value *)((const char *)values + index * values->struct_size);
}

static onnxcc_status check_values(onnxcc_context *context, const char *role,
                                  const onnxcc_value *values, size_t count, int64_t wanted) {
  if (count != (size_t)wanted || (count && !values))
    return fail(context, ONNXCC_INVALID_ARGUMENT, "the model has %" PRId64 " %ss, but got %zu",
                wanted, role, values ? count : 0);
  for (size_t i = 0; i < count; i++) {
    if (values->struct_size < FIRST_VALUE_SIZE || values->struct_size % sizeof(void *) != 0 ||
        value_at(values, i)->struct_size != values->struct_size)
      return fail(context, ONNXCC_INVALID_ARGUMENT,
                  "%s %zu has a wrong struct_size: start it from ONNXCC_VALUE_INIT", role, i);
  }
  return ONNXCC_OK;
}

static onnxcc_status check_tensor(onnxcc_context *context, const onnxcc_port *port,
                                  const onnxcc_value *value) {
  const onnxcc_status bad = ONNXCC_INVALID_INPUT;
  if (value->kind != ONNXCC_TENSOR || value->device != ONNXCC_CPU)
    return fail(context, bad, "input '%s' must be a tensor in the CPU's memory", port->name);
  if (value->type != port->type)
    return fail(context, bad, "input '%s' must be %s, but is %s", port->name,
                type_name(port->type), type_name(value->type));
  if (value->rank != port->rank)
    return fail(context, bad, "input '%s' must have rank %" PRId64 ", but has rank %" PRId64,
                port->name, port->rank, value->rank);
  bool is_empty = false;
  for (int axis = 0; axis < port->rank; axis++) {
    int64_t size = value->shape[axis], wanted = port->shape[axis];
    if (wanted >= 0 && size != wanted)
      return fail(context, bad, "axis %d of input '%s' must have size %" PRId64 ", but has %" PRId64,
                  axis, port->name, wanted, size);
    if (wanted < 0 && (size < 0 || size > MAX_AXIS_SIZE))
      return fail(context, bad, "axis %d of input '%s' has size %" PRId64 ", not one from 0 to %d",
                  axis, port->name, size, MAX_AXIS_SIZE);
    is_empty |= size == 0;
  }
  if (!value->data && !is_empty)
    return fail(context, bad, "input '%s' has no data", port->name);
  return ONNXCC_OK;
}

static onnxcc_status accept_input(onnxcc_context *context, size_t index,
                                  const onnxcc_value *value) {
  const struct port *port = onnxcc_model.inputs[index];
  if (value->kind != ONNXCC_NONE) {
    context->inputs[index] = (struct input){value->data, value->shape};
    return check_tensor(context, port->described, value);
  }
  if (!port->described->optional)
    return fail(context, ONNXCC_INVALID_INPUT, "input '%s' is missing", port->described->name);
  context->inputs[index] = (struct input){port->default_data, port->default_shape};
  return ONNXCC_OK;
}
