/* Checks the values that a caller passes against the model's ports, and takes the inputs in. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "services.h"

#define MAX_AXIS_SIZE INT32_MAX

static const struct {
  const char *name;
  int64_t size;
} TYPES[] = {
    [ONNXCC_FLOAT32] = {"float32", 4},
    [ONNXCC_UINT8] = {"uint8", 1},
    [ONNXCC_INT8] = {"int8", 1},
    [ONNXCC_UINT16] = {"uint16", 2},
    [ONNXCC_INT16] = {"int16", 2},
    [ONNXCC_INT32] = {"int32", 4},
    [ONNXCC_INT64] = {"int64", 8},
    [ONNXCC_STRING] = {"string", HANDLE_BYTES},
    [ONNXCC_BOOL] = {"bool", 1},
    [ONNXCC_FLOAT16] = {"float16", 2},
    [ONNXCC_FLOAT64] = {"float64", 8},
    [ONNXCC_UINT32] = {"uint32", 4},
    [ONNXCC_UINT64] = {"uint64", 8},
    [ONNXCC_BFLOAT16] = {"bfloat16", 2},
    [ONNXCC_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [ONNXCC_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [ONNXCC_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [ONNXCC_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [ONNXCC_UINT4] = {"uint4", 1},
    [ONNXCC_INT4] = {"int4", 1},
    [ONNXCC_FLOAT4_E2M1FN] = {"float4_e2m1fn", 1},
    [ONNXCC_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [ONNXCC_UINT2] = {"uint2", 1},
    [ONNXCC_INT2] = {"int2", 1},
    [ONNXCC_FLOAT6_E2M3FN] = {"float6_e2m3fn", 1},
    [ONNXCC_FLOAT6_E3M2FN] = {"float6_e3m2fn", 1},
};

static const char *type_name(int64_t type) {
  bool is_known = type >= 0 && type < (int64_t)(sizeof TYPES / sizeof *TYPES) && TYPES[type].name;
  return is_known ? TYPES[type].name : "an unknown type";
}

static int64_t type_size(int64_t type) { return TYPES[type].size; }

/* The number of elements, saturated at MAX_AXIS_SIZE + 1. */
static int64_t element_count(const onnxcc_value *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) {
    count *= tensor->shape[axis];
    count = count > MAX_AXIS_SIZE ? MAX_AXIS_SIZE + INT64_C(1) : count;
  }
  return count;
}

/* The caller's structs may be longer than ours, if it was built with a later header. */
static onnxcc_value *value_at(const onnxcc_value *values, size_t index) {
  return (onnxcc_value *)((const char *)values + index * values->struct_size);
}

static bool has_valid_size(const onnxcc_value *values, size_t index) {
  return values->struct_size >= FIRST_VALUE_SIZE && values->struct_size % sizeof(void *) == 0 &&
         value_at(values, index)->struct_size == values->struct_size;
}

static onnxcc_status check_values(onnxcc_context *context, const char *role,
                                  const onnxcc_value *values, size_t count, int64_t wanted) {
  if (count != (size_t)wanted || (count && !values))
    return fail(context, ONNXCC_INVALID_ARGUMENT, "the model has %" PRId64 " %ss, but got %zu",
                wanted, role, values ? count : 0);
  for (size_t i = 0; i < count; i++) {
    if (!has_valid_size(values, i))
      return fail(context, ONNXCC_INVALID_ARGUMENT,
                  "%s %zu has a wrong struct_size: start it from ONNXCC_VALUE_INIT", role, i);
  }
  return ONNXCC_OK;
}

static bool may_lie_on_device(const onnxcc_context *context, const onnxcc_port *port) {
  return context->device && port->kind == ONNXCC_TENSOR && port->type != ONNXCC_STRING;
}

/* `role` comes before the port's name in a message. */
static onnxcc_status check_tensor(onnxcc_context *context, const onnxcc_port *port,
                                  const char *role, const onnxcc_value *value) {
  const onnxcc_status bad = ONNXCC_INVALID_INPUT;
  const char *name = port->name;
  bool takes_gpu = may_lie_on_device(context, port);
  if (value->kind != ONNXCC_TENSOR ||
      (value->device != ONNXCC_CPU && !(takes_gpu && value->device == ONNXCC_CUDA)))
    return fail(context, bad, "%s '%s' must be a tensor in the CPU's%s memory", role, name,
                takes_gpu ? " or the GPU's" : "");
  if (value->type != port->type)
    return fail(context, bad, "%s '%s' must be %s, but is %s", role, name, type_name(port->type),
                type_name(value->type));
  if (port->rank >= 0 && value->rank != port->rank)
    return fail(context, bad, "%s '%s' must have rank %" PRId64 ", but has rank %" PRId64, role,
                name, port->rank, value->rank);
  if (value->rank < 0 || value->rank > ONNXCC_MAX_RANK)
    return fail(context, bad, "%s '%s' has rank %" PRId64 ", not one from 0 to %d", role, name,
                value->rank, ONNXCC_MAX_RANK);
  bool is_empty = false;
  for (int axis = 0; axis < value->rank; axis++) {
    int64_t size = value->shape[axis], wanted = port->rank < 0 ? -1 : port->shape[axis];
    if (wanted >= 0 && size != wanted)
      return fail(context, bad, "axis %d of %s '%s' must have size %" PRId64 ", but has %" PRId64,
                  axis, role, name, wanted, size);
    if (wanted < 0 && (size < 0 || size > MAX_AXIS_SIZE))
      return fail(context, bad, "axis %d of %s '%s' has size %" PRId64 ", not one from 0 to %d",
                  axis, role, name, size, MAX_AXIS_SIZE);
    is_empty |= size == 0;
  }
  if (!value->data && !is_empty)
    return fail(context, bad, "%s '%s' has no data", role, name);
  return ONNXCC_OK;
}

static onnxcc_status check_sequence(onnxcc_context *context, const onnxcc_port *port,
                                    const onnxcc_value *value, int64_t *elements) {
  const onnxcc_status bad = ONNXCC_INVALID_INPUT;
  if (value->kind != ONNXCC_SEQUENCE)
    return fail(context, bad, "input '%s' must be a sequence", port->name);
  if (value->item_count && !value->items)
    return fail(context, bad, "input '%s' has no items", port->name);
  for (size_t i = 0; i < value->item_count; i++) {
    char role[48];
    snprintf(role, sizeof role, "item %zu of input", i);
    if (!has_valid_size(value->items, i))
      return fail(context, ONNXCC_INVALID_ARGUMENT,
                  "%s '%s' has a wrong struct_size: start it from ONNXCC_VALUE_INIT", role,
                  port->name);
    if (check_tensor(context, port, role, value_at(value->items, i)))
      return bad;
    if ((*elements += element_count(value_at(value->items, i))) > MAX_AXIS_SIZE)
      return fail(context, bad, "input '%s' has more than %d elements", port->name, MAX_AXIS_SIZE);
  }
  return ONNXCC_OK;
}

static void take_sequence(onnxcc_context *context, const onnxcc_port *port,
                          const onnxcc_value *value, struct input *parts) {
  int64_t elements = 0, count = (int64_t)value->item_count, size = type_size(port->type);
  if (check_sequence(context, port, value, &elements))
    return;
  char *data = grow(context, &parts[ELEMENTS].copy, elements * size, 0);
  int64_t *row = grow(context, &parts[ROWS].copy, count * ROW_LENGTH * (int64_t)sizeof *row, 0);
  if (!data || !row)
    return;
  parts[ELEMENTS].data = data, parts[ELEMENTS].shape[0] = elements;
  parts[ROWS].data = row, parts[ROWS].shape[0] = count;
  for (size_t i = 0; i < value->item_count; i++) {
    const onnxcc_value *item = value_at(value->items, i);
    *row++ = item->rank;
    for (int axis = 0; axis < ONNXCC_MAX_RANK; axis++)
      *row++ = axis < item->rank ? item->shape[axis] : 1;
    int64_t length = element_count(item);
    if (port->type != ONNXCC_STRING)
      onnxcc_rt_copy(context, data, item->data, length * size);
    else if (!intern_strings(context, port->name, item->data, length, (int64_t *)data))
      return;
    data += length * size;
  }
}

static void take_tensor(struct input *part, const void *data, const int64_t *shape, int64_t rank) {
  part->data = data;
  memcpy(part->shape, shape, (size_t)rank * sizeof *shape);
}

static int64_t byte_count(const onnxcc_port *port, const int64_t *shape) {
  int64_t bytes = type_size(port->type);
  for (int axis = 0; axis < port->rank; axis++)
    bytes = shape[axis] > 0 && bytes > INT64_MAX / shape[axis] ? INT64_MAX : bytes * shape[axis];
  return bytes;
}

static int64_t size_in_bytes(const onnxcc_value *tensor) {
  return byte_count(&(onnxcc_port){.type = tensor->type, .rank = tensor->rank}, tensor->shape);
}

static void take_strings(onnxcc_context *context, const onnxcc_port *port,
                         const onnxcc_value *value, struct input *part) {
  int64_t bytes = size_in_bytes(value), *handles = grow(context, &part->copy, bytes, 0);
  if (handles)
    intern_strings(context, port->name, value->data, bytes / HANDLE_BYTES, handles);
  part->data = handles;
}

/* Gives an empty optional a zeroed value, since generated code may pass the value on unchecked. */
static void take_placeholder(onnxcc_context *context, const onnxcc_port *port,
                             struct input *parts) {
  if (port->kind == ONNXCC_SEQUENCE) {
    take_sequence(context, port, &(onnxcc_value){.kind = ONNXCC_SEQUENCE}, parts);
    return;
  }
  for (int axis = 0; axis < port->rank; axis++)
    parts->shape[axis] = port->shape[axis] < 0 ? 0 : port->shape[axis];
  int64_t bytes = byte_count(port, parts->shape);
  if ((parts->data = grow(context, &parts->copy, bytes, 0)))
    memset(parts->copy.data, 0, (size_t)bytes);
}

/* Whether the value has axes, all of size 1, where the port has none. ONNX Runtime takes that, and
 * programs rely on it. */
static bool wraps_scalar(const onnxcc_port *port, const onnxcc_value *value) {
  bool wraps = port->kind == ONNXCC_TENSOR && port->rank == 0 && value->kind == ONNXCC_TENSOR &&
               value->rank > 0 && value->rank <= ONNXCC_MAX_RANK;
  for (int axis = 0; wraps && axis < value->rank; axis++)
    wraps = value->shape[axis] == 1;
  return wraps;
}

static onnxcc_status accept_input(onnxcc_context *context, size_t index,
                                  const onnxcc_value *value) {
  static const bool FLAGS[] = {false, true};
  const struct port *known = onnxcc_model.inputs[index];
  const onnxcc_port *port = known->described;
  struct input *parts = &context->inputs[index * PARTS];
  for (int part = 0; part < PARTS; part++)
    parts[part].on_device = NULL, parts[part].unfetched_bytes = 0;
  onnxcc_value scalar;
  if (wraps_scalar(port, value)) {
    scalar = (onnxcc_value){sizeof scalar, ONNXCC_TENSOR, .type = value->type,
                            .device = value->device, .data = value->data};
    value = &scalar;
  }
  parts[PRESENT].data = &FLAGS[value->kind != ONNXCC_NONE];
  if (value->kind == ONNXCC_NONE) {
    if (port->has_default)
      take_tensor(parts, known->default_data, known->default_shape, port->rank);
    else if (port->optional)
      take_placeholder(context, port, parts);
    else
      fail(context, ONNXCC_INVALID_INPUT, "input '%s' is missing", port->name);
  } else if (port->kind == ONNXCC_SEQUENCE) {
    take_sequence(context, port, value, parts);
  } else if (check_tensor(context, port, "input", value) == ONNXCC_OK) {
    take_tensor(parts, value->data, value->shape, value->rank);
    if (port->type == ONNXCC_STRING)
      take_strings(context, port, value, parts);
    if (value->device == ONNXCC_CUDA && (parts->unfetched_bytes = byte_count(port, value->shape)))
      parts->on_device = value->data, parts->data = NULL;
  }
  return status_of(context);
}
