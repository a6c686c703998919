/* The types of values and of a model's ports. */

struct OrtTensorTypeAndShapeInfo {
  ONNXTensorElementDataType type;
  bool has_shape;
  size_t rank;
  int64_t shape[ONNXCC_MAX_RANK]; /* -1 for a size that varies */
  char *names[ONNXCC_MAX_RANK];   /* NULL for an axis without one */
};

/* The API's types for maps, sequences and optionals are all this struct under other names. */
struct OrtTypeInfo {
  ONNXType kind;
  OrtTensorTypeAndShapeInfo tensor; /* of a map, only the type of its keys */
  OrtTypeInfo *inner;               /* what a sequence, a map or an optional holds */
  char *denotation;
};

static void clear_names(OrtTensorTypeAndShapeInfo *info) {
  for (size_t axis = 0; axis < ONNXCC_MAX_RANK; axis++)
    set_text(&info->names[axis], NULL);
}

static void ReleaseTensorTypeAndShapeInfo(OrtTensorTypeAndShapeInfo *info) {
  if (info)
    clear_names(info);
  free(info);
}

static void ReleaseTypeInfo(OrtTypeInfo *type) {
  if (!type)
    return;
  clear_names(&type->tensor);
  ReleaseTypeInfo(type->inner);
  free(type->denotation);
  free(type);
}

static OrtTypeInfo *copy_type(const OrtTypeInfo *type) {
  OrtTypeInfo *copy = NEW(OrtTypeInfo, 1);
  *copy = (OrtTypeInfo){type->kind, type->tensor, type->inner ? copy_type(type->inner) : NULL,
                        copy_text(type->denotation)};
  for (size_t axis = 0; axis < ONNXCC_MAX_RANK; axis++)
    copy->tensor.names[axis] =
        type->tensor.names[axis] ? copy_text(type->tensor.names[axis]) : NULL;
  return copy;
}

static OrtStatus *CreateTensorTypeAndShapeInfo(OrtTensorTypeAndShapeInfo **out) {
  *out = NEW(OrtTensorTypeAndShapeInfo, 1);
  return NULL;
}

static OrtStatus *SetTensorElementType(OrtTensorTypeAndShapeInfo *info,
                                       ONNXTensorElementDataType type) {
  info->type = type;
  return NULL;
}

/* Axes that are added have a size that varies. */
static OrtStatus *extend_rank(OrtTensorTypeAndShapeInfo *info, size_t rank) {
  if (rank > ONNXCC_MAX_RANK)
    return refuse("a shape has rank %zu, and the limit is %d", rank, ONNXCC_MAX_RANK);
  while (info->rank < rank)
    info->shape[info->rank++] = -1;
  info->has_shape = true;
  return NULL;
}

static OrtStatus *SetDimensions(OrtTensorTypeAndShapeInfo *info, const int64_t *shape,
                                size_t rank) {
  TRY(extend_rank(info, rank));
  for (size_t axis = 0; axis < (info->rank = rank); axis++)
    info->shape[axis] = shape[axis];
  return NULL;
}

static OrtStatus *SetSymbolicDimensions(OrtTensorTypeAndShapeInfo *info, const char **names,
                                        size_t count) {
  TRY(extend_rank(info, count));
  for (size_t axis = 0; axis < ONNXCC_MAX_RANK; axis++)
    set_text(&info->names[axis], axis < count ? names[axis] : NULL);
  return NULL;
}

static int64_t elements_in(const OrtTensorTypeAndShapeInfo *info) {
  uint64_t count = 1;
  for (size_t axis = 0; axis < info->rank; axis++) {
    if (info->shape[axis] < 0)
      return -1;
    count *= (uint64_t)info->shape[axis];
  }
  return (int64_t)count;
}

GETTER(GetTensorElementType, OrtTensorTypeAndShapeInfo, ONNXTensorElementDataType, self->type)
GETTER(GetDimensionsCount, OrtTensorTypeAndShapeInfo, size_t, self->rank)
GETTER(GetTensorShapeElementCount, OrtTensorTypeAndShapeInfo, size_t, (size_t)elements_in(self))

static bool TensorTypeAndShape_HasShape(const OrtTensorTypeAndShapeInfo *info) {
  return info->has_shape;
}

static OrtStatus *GetDimensions(const OrtTensorTypeAndShapeInfo *info, int64_t *out, size_t room) {
  REQUIRE(info);
  for (size_t axis = 0; axis < info->rank && axis < room; axis++)
    out[axis] = info->shape[axis];
  return NULL;
}

static OrtStatus *GetSymbolicDimensions(const OrtTensorTypeAndShapeInfo *info, const char **out,
                                        size_t room) {
  REQUIRE(info);
  for (size_t axis = 0; axis < info->rank && axis < room; axis++)
    out[axis] = info->names[axis] ? info->names[axis] : "";
  return NULL;
}

static OrtStatus *GetTensorTypeAndShape(const OrtValue *value, OrtTensorTypeAndShapeInfo **out) {
  TRY(require_tensor(value));
  (*out = NEW(OrtTensorTypeAndShapeInfo, 1))->type = value->type;
  return SetDimensions(*out, value->shape, value->rank);
}

/* The items of a container differ in shape, so its type gives them none. */
static OrtTypeInfo *type_of(const OrtValue *value) {
  OrtTypeInfo *type = NEW(OrtTypeInfo, 1);
  type->kind = value->kind, type->tensor.type = value->type;
  if (value->kind == ONNX_TYPE_MAP) {
    type->tensor.type = value->items[MAP_KEYS]->type;
    type->inner = type_of(value->items[MAP_VALUES]);
  } else if (value->kind == ONNX_TYPE_SEQUENCE) {
    OrtValue absent = {.kind = value->type ? ONNX_TYPE_TENSOR : ONNX_TYPE_UNKNOWN,
                       .type = value->type};
    type->inner = type_of(value->item_count ? value->items[0] : &absent);
  }
  return type;
}

static OrtStatus *GetTypeInfo(const OrtValue *value, OrtTypeInfo **out) {
  REQUIRE(value);
  *out = value->kind == ONNX_TYPE_UNKNOWN ? NULL : type_of(value);
  bool is_tensor = value->kind == ONNX_TYPE_TENSOR;
  return is_tensor ? SetDimensions(&(*out)->tensor, value->shape, value->rank) : NULL;
}

#define IF_KIND(wanted, pointer) (self->kind == (wanted) ? (const void *)(pointer) : NULL)
#define INNER copy_type(((const OrtTypeInfo *)self)->inner)

GETTER(GetOnnxTypeFromTypeInfo, OrtTypeInfo, ONNXType, self->kind)
GETTER(CastTypeInfoToTensorInfo, OrtTypeInfo, const OrtTensorTypeAndShapeInfo *,
       IF_KIND(ONNX_TYPE_TENSOR, &self->tensor))
GETTER(CastTypeInfoToMapTypeInfo, OrtTypeInfo, const OrtMapTypeInfo *, IF_KIND(ONNX_TYPE_MAP, self))
GETTER(CastTypeInfoToSequenceTypeInfo, OrtTypeInfo, const OrtSequenceTypeInfo *,
       IF_KIND(ONNX_TYPE_SEQUENCE, self))
GETTER(CastTypeInfoToOptionalTypeInfo, OrtTypeInfo, const OrtOptionalTypeInfo *,
       IF_KIND(ONNX_TYPE_OPTIONAL, self))
GETTER(GetMapKeyType, OrtMapTypeInfo, ONNXTensorElementDataType,
       ((const OrtTypeInfo *)self)->tensor.type)
GETTER(GetMapValueType, OrtMapTypeInfo, OrtTypeInfo *, INNER)
GETTER(GetSequenceElementType, OrtSequenceTypeInfo, OrtTypeInfo *, INNER)
GETTER(GetOptionalContainedTypeInfo, OrtOptionalTypeInfo, OrtTypeInfo *, INNER)

static OrtStatus *GetDenotationFromTypeInfo(const OrtTypeInfo *type, const char **out,
                                            size_t *length) {
  REQUIRE(type);
  *length = strlen(*out = type->denotation ? type->denotation : "");
  return NULL;
}
