/* Values, and tensors of numbers. */

#define STRING ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING

/* By ONNX Runtime's number for an element type: ONNX's number, and the bits of an element. */
static const struct element {
  int onnx, bits;
} ELEMENTS[] = {
    [1] = {ONNXCC_FLOAT32, 32},
    [2] = {ONNXCC_UINT8, 8},
    [3] = {ONNXCC_INT8, 8},
    [4] = {ONNXCC_UINT16, 16},
    [5] = {ONNXCC_INT16, 16},
    [6] = {ONNXCC_INT32, 32},
    [7] = {ONNXCC_INT64, 64},
    [8] = {ONNXCC_STRING, 8 * sizeof(onnxcc_string)},
    [9] = {ONNXCC_BOOL, 8},
    [10] = {ONNXCC_FLOAT16, 16},
    [11] = {ONNXCC_FLOAT64, 64},
    [12] = {ONNXCC_UINT32, 32},
    [13] = {ONNXCC_UINT64, 64},
    [16] = {ONNXCC_BFLOAT16, 16},
    [17] = {ONNXCC_FLOAT8_E4M3FN, 8},
    [18] = {ONNXCC_FLOAT8_E4M3FNUZ, 8},
    [19] = {ONNXCC_FLOAT8_E5M2, 8},
    [20] = {ONNXCC_FLOAT8_E5M2FNUZ, 8},
    [21] = {ONNXCC_UINT4, 4},
    [22] = {ONNXCC_INT4, 4},
    [23] = {ONNXCC_FLOAT4_E2M1FN, 4},
    [24] = {ONNXCC_UINT2, 2},
    [25] = {ONNXCC_INT2, 2},
    [26] = {ONNXCC_FLOAT8_E8M0FNU, 8},
};

/* ONNX Runtime's number for one of ONNX's, or 0 if it has none. */
static ONNXTensorElementDataType element_type_of(int64_t onnx) {
  size_t type = LENGTH(ELEMENTS) - 1;
  while (type && (!ELEMENTS[type].bits || ELEMENTS[type].onnx != onnx))
    type--;
  return (ONNXTensorElementDataType)type;
}

/* Holders share one value, where ONNX Runtime gives each a handle of its own to the same data. */
struct OrtValue {
  atomic_size_t references;
  ONNXType kind; /* ONNX_TYPE_UNKNOWN for an optional that holds nothing */

  ONNXTensorElementDataType type;
  size_t rank, count;
  int64_t shape[ONNXCC_MAX_RANK];
  OrtMemoryInfo memory;
  void *data;
  void (*release)(void *state, void *data); /* NULL if the data is the caller's */
  void *release_state;

  OrtValue **items; /* of a sequence; of a map, its sorted keys and its values */
  size_t item_count;
};

static OrtValue *new_value(ONNXType kind) {
  OrtValue *value = NEW(OrtValue, 1);
  atomic_init(&value->references, 1);
  value->kind = kind;
  return value;
}

static OrtValue *retain(const OrtValue *value) {
  atomic_fetch_add(&((OrtValue *)value)->references, 1);
  return (OrtValue *)value;
}

static bool has_strings(const OrtValue *value) {
  return value->kind == ONNX_TYPE_TENSOR && value->type == STRING;
}

static void ReleaseValue(OrtValue *value) {
  if (!value || atomic_fetch_sub(&value->references, 1) > 1)
    return;
  for (size_t i = 0; has_strings(value) && value->data && i < value->count; i++)
    free((char *)((onnxcc_string *)value->data)[i].data);
  if (value->release && value->data)
    value->release(value->release_state, value->data);
  for (size_t i = 0; i < value->item_count; i++)
    ReleaseValue(value->items[i]);
  free(value->items);
  free(value);
}

static void release_variable(OrtValue **variable) { ReleaseValue(*variable); }

#define RELEASED CLEANUP(release_variable)

/* Elements of fewer than 8 bits are packed, the first into the low bits of a byte. */
static size_t byte_count(const OrtValue *tensor) {
  return (tensor->count * (size_t)ELEMENTS[tensor->type].bits + 7) / 8;
}

/* A tensor without data. */
static OrtStatus *new_tensor(const OrtMemoryInfo *memory, const int64_t *shape, size_t rank,
                             ONNXTensorElementDataType type, OrtValue **out) {
  TRY(require_usable(memory));
  if (type >= LENGTH(ELEMENTS) || !ELEMENTS[type].bits)
    return fail(ORT_NOT_IMPLEMENTED, "onnxcc has no tensors of the element type %d", (int)type);
  if (rank > ONNXCC_MAX_RANK)
    return refuse("a tensor has rank %zu, and the limit is %d", rank, ONNXCC_MAX_RANK);
  const size_t too_many = (size_t)1 << 55; /* so that counting their bits cannot overflow */
  size_t count = 1;
  for (size_t axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0)
      return refuse("axis %zu of a tensor has the negative size %" PRId64, axis, shape[axis]);
    if (__builtin_mul_overflow(count, (size_t)shape[axis], &count) || count > too_many)
      count = too_many;
  }
  if (count == too_many)
    return refuse("a tensor's shape has more elements than any memory holds");
  OrtValue *tensor = *out = new_value(ONNX_TYPE_TENSOR);
  tensor->memory = *memory, tensor->type = type, tensor->rank = rank, tensor->count = count;
  for (size_t axis = 0; axis < rank; axis++)
    tensor->shape[axis] = shape[axis];
  return NULL;
}

static void free_with_allocator(void *allocator, void *data) {
  ((OrtAllocator *)allocator)->Free(allocator, data);
}

static OrtStatus *CreateTensorAsOrtValue(OrtAllocator *allocator, const int64_t *shape, size_t rank,
                                         ONNXTensorElementDataType type, OrtValue **out) {
  REQUIRE(allocator);
  if (type == STRING)
    allocator = &host_allocator;
  RELEASED OrtValue *tensor = NULL;
  TRY(new_tensor(allocator->Info(allocator), shape, rank, type, &tensor));
  tensor->release = free_with_allocator, tensor->release_state = allocator;
  if (tensor->count)
    TRY(AllocatorAlloc(allocator, byte_count(tensor), &tensor->data));
  if (tensor->count && type == STRING)
    memset(tensor->data, 0, byte_count(tensor));
  *out = retain(tensor);
  return NULL;
}

static OrtStatus *CreateTensorWithDataAsOrtValue(const OrtMemoryInfo *memory, void *data,
                                                 size_t bytes, const int64_t *shape, size_t rank,
                                                 ONNXTensorElementDataType type, OrtValue **out) {
  if (type == STRING)
    return refuse("a tensor of strings cannot use the caller's memory: call FillStringTensor");
  RELEASED OrtValue *tensor = NULL;
  TRY(new_tensor(memory, shape, rank, type, &tensor));
  if (bytes < byte_count(tensor))
    return refuse("the tensor needs %zu bytes, but its buffer has %zu", byte_count(tensor), bytes);
  tensor->data = data;
  *out = retain(tensor);
  return NULL;
}

static OrtStatus *CreateTensorWithDataAndDeleterAsOrtValue(OrtAllocator *deleter, void *data,
                                                           size_t bytes, const int64_t *shape,
                                                           size_t rank,
                                                           ONNXTensorElementDataType type,
                                                           OrtValue **out) {
  REQUIRE(deleter);
  TRY(CreateTensorWithDataAsOrtValue(deleter->Info(deleter), data, bytes, shape, rank, type, out));
  (*out)->release = free_with_allocator, (*out)->release_state = deleter;
  return NULL;
}

GETTER(GetValueType, OrtValue, ONNXType, self->kind)
GETTER(HasValue, OrtValue, int, self->kind != ONNX_TYPE_UNKNOWN)
GETTER(IsTensor, OrtValue, int, self->kind == ONNX_TYPE_TENSOR)
GETTER(IsSparseTensor, OrtValue, int, false)

static OrtStatus *require_tensor(const OrtValue *value) {
  return value && value->kind == ONNX_TYPE_TENSOR ? NULL : refuse("the value is no tensor");
}

/* ONNX Runtime would expose its C++ strings, whose layout no caller in C can rely on. */
static OrtStatus *require_numbers(const OrtValue *value) {
  TRY(require_tensor(value));
  return has_strings(value) ? refuse("the tensor holds strings: call GetStringTensorElement")
                            : NULL;
}

static OrtStatus *require_on_host(const OrtValue *tensor) {
  bool is_on_host = !is_on_gpu(&tensor->memory);
  TRY(is_on_host ? NULL : refuse("the tensor lies on a GPU, but is needed in the CPU's memory"));
  return tensor->data || !tensor->count ? NULL : refuse("the tensor has no data");
}

static OrtStatus *GetTensorMutableData(OrtValue *value, void **out) {
  TRY(require_numbers(value));
  *out = value->data;
  return NULL;
}

static OrtStatus *GetTensorData(const OrtValue *value, const void **out) {
  return GetTensorMutableData((OrtValue *)value, (void **)out);
}

static OrtStatus *GetTensorSizeInBytes(const OrtValue *value, size_t *out) {
  TRY(require_numbers(value));
  *out = byte_count(value);
  return NULL;
}

static OrtStatus *GetTensorMemoryInfo(const OrtValue *value, const OrtMemoryInfo **out) {
  TRY(require_tensor(value));
  *out = &value->memory;
  return NULL;
}

static OrtStatus *GetTensorElementTypeAndShapeDataReference(const OrtValue *value,
                                                            ONNXTensorElementDataType *type,
                                                            const int64_t **shape, size_t *rank) {
  TRY(require_tensor(value));
  *type = value->type, *shape = value->rank ? value->shape : NULL, *rank = value->rank;
  return NULL;
}

static OrtStatus *TensorAt(OrtValue *value, const int64_t *position, size_t rank, void **out) {
  TRY(require_numbers(value));
  if (rank != value->rank)
    return refuse("the position has %zu indices, but the tensor has rank %zu", rank, value->rank);
  if (ELEMENTS[value->type].bits < 8)
    return refuse("an element of fewer than 8 bits has no address");
  int64_t offset = 0;
  for (size_t axis = 0; axis < rank; axis++) {
    if (position[axis] < 0 || position[axis] >= value->shape[axis])
      return refuse("the index %" PRId64 " is outside axis %zu, of size %" PRId64, position[axis],
                    axis, value->shape[axis]);
    offset = offset * value->shape[axis] + position[axis];
  }
  *out = (char *)value->data + offset * ELEMENTS[value->type].bits / 8;
  return NULL;
}

static bool have_same_shape(const OrtValue *a, const OrtValue *b) {
  return a->rank == b->rank && memcmp(a->shape, b->shape, a->rank * sizeof *a->shape) == 0;
}
