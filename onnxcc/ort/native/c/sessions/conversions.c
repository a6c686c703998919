/* Converts the values of a session's ports, between ONNX Runtime's form and a library's. */

/* A library takes maps as one vector of keys, and a row of values for each map. */
static OrtStatus *lend_maps(const struct port *port, const OrtValue *value, onnxcc_value *slots,
                            struct loans *loans) {
  bool is_single = port->type->kind == ONNX_TYPE_MAP;
  const OrtValue *const *maps = is_single ? &value : (const OrtValue *const *)value->items;
  size_t rows = is_single ? 1 : value->item_count;
  if (value->kind != port->type->kind || !rows || maps[0]->kind != ONNX_TYPE_MAP)
    return refuse("input '%s' must be %s", port->name,
                  is_single ? "a map" : "a sequence of at least one map");
  const OrtValue *keys = maps[0]->items[MAP_KEYS], *first = maps[0]->items[MAP_VALUES];
  TRY(lend_tensor(keys, &slots[MAP_KEYS], loans));
  TRY(lend_tensor(first, &slots[MAP_VALUES], loans));
  if (is_single)
    return NULL;
  onnxcc_value *matrix = &slots[MAP_VALUES];
  matrix->rank = 2, matrix->shape[0] = (int64_t)rows, matrix->shape[1] = (int64_t)keys->count;
  TRY(borrow(loans, rows * keys->count, element_bytes(first), &matrix->data));
  for (size_t row = 0; row < rows; row++) {
    if (!are_same_keys(keys, maps[row]->items[MAP_KEYS]))
      return refuse("the maps of input '%s' must have the same keys", port->name);
    if (keys->count)
      memcpy((char *)matrix->data + row * byte_count(first), maps[row]->items[MAP_VALUES]->data,
             byte_count(first));
  }
  return NULL;
}

/* Fills the port's slots. The library checks the types and the shapes. */
static OrtStatus *lend_input(const struct port *port, const OrtValue *value, onnxcc_value *slots,
                             struct loans *loans) {
  if (port->is_map)
    return lend_maps(port, value, slots, loans);
  if (value->kind == ONNX_TYPE_MAP)
    return refuse("input '%s' is given a map, but takes none", port->name);
  if (value->kind == ONNX_TYPE_SEQUENCE)
    return lend_sequence(value, slots, loans);
  return value->kind == ONNX_TYPE_TENSOR ? lend_tensor(value, slots, loans) : NULL;
}

static OrtStatus *copy_result(const onnxcc_value *result, OrtValue **out) {
  TRY(CreateTensorAsOrtValue(&host_allocator, result->shape, (size_t)result->rank,
                             element_type_of(result->type), out));
  if (!is_packed(*out) || !(*out)->count)
    return fill(*out, result->data);
  uint8_t *packed = memset((*out)->data, 0, byte_count(*out));
  for (size_t i = 0, bits = (size_t)ELEMENTS[(*out)->type].bits; i < (*out)->count; i++)
    packed[i * bits / 8] |= (((uint8_t *)result->data)[i] & ((1 << bits) - 1)) << i * bits % 8;
  return NULL;
}

/* Whether a tensor of this type is the same block of memory here and in a library. */
static bool is_plain(ONNXTensorElementDataType type) {
  return type != STRING && ELEMENTS[type].bits >= 8;
}

/* An output in the memory that its library allocated. */
struct owned_output {
  struct library *library;
  onnxcc_value value;
};

static void release_output(void *state, void *data) {
  (void)data;
  struct owned_output *output = state;
  output->library->value_free(&output->value);
  release_library(output->library);
  free(output);
}

/* Takes the data from `result`. */
static OrtStatus *take_over(const OrtSession *session, onnxcc_value *result, OrtValue **out) {
  int device_id = (int)session->context_options.device_id;
  OrtMemoryInfo memory = result->device == ONNXCC_CUDA ? gpu_memory(device_id) : HOST_MEMORY;
  TRY(new_tensor(&memory, result->shape, (size_t)result->rank, element_type_of(result->type), out));
  struct owned_output *output = NEW(struct owned_output, 1);
  *output = (struct owned_output){retain_library(session->library), *result};
  (*out)->data = result->data, (*out)->release = release_output, (*out)->release_state = output;
  result->data = NULL;
  return NULL;
}

static OrtStatus *maps_of(const struct port *port, const onnxcc_value *slots, OrtValue **out) {
  RELEASED OrtValue *keys = NULL, *values = NULL, *maps = NULL;
  TRY(copy_result(&slots[MAP_KEYS], &keys));
  TRY(copy_result(&slots[MAP_VALUES], &values));
  TRY(zip_rows(keys, values, values->rank > 1 ? (size_t)values->shape[0] : 1, true, &maps));
  *out = retain(port->type->kind == ONNX_TYPE_MAP && maps->item_count ? maps->items[0] : maps);
  return NULL;
}

/* The value in a port's slots. After a failure too, the caller releases `out`. */
static OrtStatus *output_of(const OrtSession *session, const struct port *port, onnxcc_value *slots,
                            OrtValue **out) {
  if (port->is_map)
    return maps_of(port, slots, out);
  if (slots->kind == ONNXCC_TENSOR)
    return slots->release && slots->data && is_plain(element_type_of(slots->type))
               ? take_over(session, slots, out)
               : copy_result(slots, out);
  *out = new_container(slots->kind == ONNXCC_SEQUENCE ? ONNX_TYPE_SEQUENCE : ONNX_TYPE_UNKNOWN,
                       slots->item_count);
  (*out)->type = element_type_of(slots->type);
  for (size_t i = 0; i < slots->item_count; i++)
    TRY(copy_result(&slots->items[i], &(*out)->items[i]));
  return NULL;
}

/* Puts a result into the value that the caller gave for it. */
static OrtStatus *deliver(const struct port *port, const OrtValue *result, OrtValue *given) {
  if (result->kind != given->kind)
    return refuse("the value for output '%s' is of another kind than the output", port->name);
  if (result->kind == ONNX_TYPE_TENSOR) {
    if (result->type != given->type || !have_same_shape(result, given))
      return refuse("the tensor for output '%s' has another type or shape than it", port->name);
    return copy_into(given, result);
  }
  while (given->item_count)
    ReleaseValue(given->items[--given->item_count]);
  for (size_t i = 0; i < result->item_count; i++)
    *APPEND(given->items, given->item_count) = retain(result->items[i]);
  return NULL;
}
