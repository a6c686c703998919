/* Sequences and maps. As in ONNX Runtime, a map is sorted by its keys, and taking a tensor out of
 * either makes a copy. */

enum { MAP_KEYS, MAP_VALUES, MAP_PARTS };

static size_t element_bytes(const OrtValue *tensor) {
  return (size_t)ELEMENTS[tensor->type].bits / 8;
}

/* Fills a tensor on the host from elements that are laid out as its own are. */
static OrtStatus *fill(OrtValue *tensor, const void *elements) {
  const onnxcc_string *strings = elements;
  for (size_t i = 0; has_strings(tensor) && i < tensor->count; i++)
    TRY(resize_string((onnxcc_string *)tensor->data + i, strings[i].length, strings[i]));
  if (!has_strings(tensor) && tensor->count)
    memmove(tensor->data, elements, byte_count(tensor));
  return NULL;
}

static OrtStatus *copy_into(OrtValue *destination, const OrtValue *source) {
  TRY(require_on_host(source));
  TRY(require_on_host(destination));
  if (source->type != destination->type || !have_same_shape(source, destination))
    return refuse("the tensor to fill has another type or shape than the one to copy into it");
  return fill(destination, source->data);
}

static OrtStatus *copy_tensor(const OrtValue *tensor, OrtAllocator *allocator, OrtValue **out) {
  RELEASED OrtValue *copy = NULL;
  TRY(CreateTensorAsOrtValue(allocator, tensor->shape, tensor->rank, tensor->type, &copy));
  TRY(copy_into(copy, tensor));
  *out = retain(copy);
  return NULL;
}

static OrtValue *new_container(ONNXType kind, size_t count) {
  OrtValue *container = new_value(kind);
  container->items = NEW(OrtValue *, count), container->item_count = count;
  return container;
}

static int compare_keys(const OrtValue *keys, size_t index, const OrtValue *others, size_t other) {
  if (!has_strings(keys)) {
    int64_t a = ((int64_t *)keys->data)[index], b = ((int64_t *)others->data)[other];
    return (a > b) - (a < b);
  }
  onnxcc_string a = ((onnxcc_string *)keys->data)[index];
  onnxcc_string b = ((onnxcc_string *)others->data)[other];
  size_t common = a.length < b.length ? a.length : b.length;
  int order = common ? memcmp(a.data, b.data, common) : 0;
  return order ? order : (a.length > b.length) - (a.length < b.length);
}

static bool are_same_keys(const OrtValue *keys, const OrtValue *others) {
  bool are_same = keys->count == others->count;
  for (size_t i = 0; are_same && i < keys->count; i++)
    are_same = compare_keys(keys, i, others, i) == 0;
  return are_same;
}

static int compare_positions(const void *first, const void *second, void *keys) {
  size_t a = *(const size_t *)first, b = *(const size_t *)second;
  int order = compare_keys(keys, a, keys, b);
  return order ? order : (a > b) - (a < b);
}

/* The positions of the keys in ascending order. Of equal keys, the first or the last one stays. */
static size_t *sorted_positions(const OrtValue *keys, bool keeps_last, size_t *count) {
  size_t *positions = NEW(size_t, keys->count);
  for (size_t i = 0; i < keys->count; i++)
    positions[i] = i;
  qsort_r(positions, keys->count, sizeof *positions, compare_positions, (void *)keys);
  *count = 0;
  for (size_t i = 0; i < keys->count; i++) {
    if (!*count || compare_keys(keys, positions[*count - 1], keys, positions[i]))
      positions[(*count)++] = positions[i];
    else if (keeps_last)
      positions[*count - 1] = positions[i];
  }
  return positions;
}

/* A vector of the elements at `positions`, which count from the element `start`. */
static OrtStatus *gather(const OrtValue *tensor, size_t start, const size_t *positions,
                         size_t count, OrtValue **out) {
  size_t size = element_bytes(tensor);
  FREED char *elements = NEW(char, count * size);
  for (size_t i = 0; i < count; i++)
    memcpy(elements + i * size, (char *)tensor->data + (start + positions[i]) * size, size);
  TRY(CreateTensorAsOrtValue(&host_allocator, &(int64_t){(int64_t)count}, 1, tensor->type, out));
  return fill(*out, elements);
}

/* A sequence with a map for each row of `values`. The maps share their keys. */
static OrtStatus *zip_rows(const OrtValue *keys, const OrtValue *values, size_t rows,
                           bool keeps_last, OrtValue **out) {
  size_t count;
  FREED size_t *positions = sorted_positions(keys, keeps_last, &count);
  RELEASED OrtValue *sorted = NULL, *maps = new_container(ONNX_TYPE_SEQUENCE, rows);
  TRY(gather(keys, 0, positions, count, &sorted));
  for (size_t row = 0; row < rows; row++) {
    OrtValue *map = maps->items[row] = new_container(ONNX_TYPE_MAP, MAP_PARTS);
    map->items[MAP_KEYS] = retain(sorted);
    TRY(gather(values, row * keys->count, positions, count, &map->items[MAP_VALUES]));
  }
  *out = retain(maps);
  return NULL;
}

static OrtStatus *new_map(const OrtValue *keys, const OrtValue *values, OrtValue **out) {
  TRY(require_tensor(keys));
  TRY(require_tensor(values));
  TRY(require_on_host(keys));
  TRY(require_on_host(values));
  if (!has_strings(keys) && keys->type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)
    return refuse("the keys of a map are strings or int64");
  if (keys->rank > 1 || values->rank > 1 || keys->count != values->count || !element_bytes(values))
    return refuse("a map takes a vector of keys, and one of as many values");
  RELEASED OrtValue *maps = NULL;
  TRY(zip_rows(keys, values, 1, false, &maps));
  *out = retain(maps->items[0]);
  return NULL;
}

static bool have_same_type(const OrtValue *a, const OrtValue *b) {
  if (a->kind != ONNX_TYPE_MAP || b->kind != ONNX_TYPE_MAP)
    return a->kind == b->kind && a->type == b->type;
  return have_same_type(a->items[MAP_KEYS], b->items[MAP_KEYS]) &&
         have_same_type(a->items[MAP_VALUES], b->items[MAP_VALUES]);
}

static OrtStatus *new_sequence(const OrtValue *const *items, size_t count, OrtValue **out) {
  for (size_t i = 0; i < count; i++) {
    if (!items[i] || (items[i]->kind != ONNX_TYPE_TENSOR && items[i]->kind != ONNX_TYPE_MAP))
      return refuse("item %zu of the sequence is neither a tensor nor a map", i);
    if (!have_same_type(items[0], items[i]))
      return refuse("item %zu of the sequence has another type than the first", i);
  }
  *out = new_container(ONNX_TYPE_SEQUENCE, count);
  for (size_t i = 0; i < count; i++)
    (*out)->items[i] = retain(items[i]);
  return NULL;
}

static OrtStatus *CreateValue(const OrtValue *const *parts, size_t count, ONNXType kind,
                              OrtValue **out) {
  if (kind == ONNX_TYPE_SEQUENCE)
    return new_sequence(parts, count, out);
  if (kind != ONNX_TYPE_MAP || count != MAP_PARTS)
    return refuse("CreateValue makes a sequence, or a map of two tensors");
  return new_map(parts[MAP_KEYS], parts[MAP_VALUES], out);
}

static OrtStatus *GetValueCount(const OrtValue *value, size_t *out) {
  if (!value || (value->kind != ONNX_TYPE_SEQUENCE && value->kind != ONNX_TYPE_MAP))
    return refuse("the value is neither a sequence nor a map");
  *out = value->item_count;
  return NULL;
}

static OrtStatus *GetValue(const OrtValue *value, int index, OrtAllocator *allocator,
                           OrtValue **out) {
  size_t count = 0;
  TRY(GetValueCount(value, &count));
  if (index < 0 || (size_t)index >= count)
    return refuse("there is no item %d: the value has %zu", index, count);
  if (value->items[index]->kind == ONNX_TYPE_TENSOR)
    return copy_tensor(value->items[index], allocator, out);
  *out = retain(value->items[index]); /* nothing can change a map */
  return NULL;
}
