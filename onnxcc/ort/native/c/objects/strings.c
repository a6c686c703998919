/* Tensors of strings. Their data is an array of `onnxcc_string`, as a model's library takes it, and
 * each string that is not empty has an allocation of its own. */

static OrtStatus *require_strings(const OrtValue *value) {
  return value && has_strings(value) ? NULL : refuse("the value is no tensor of strings");
}

static OrtStatus *string_at(const OrtValue *value, size_t index, onnxcc_string **out) {
  TRY(require_strings(value));
  if (index >= value->count)
    return refuse("there is no string %zu: the tensor has %zu", index, value->count);
  *out = (onnxcc_string *)value->data + index;
  return NULL;
}

/* Gives a string a new length. It starts with `text`, and goes on with zeros. */
static OrtStatus *resize_string(onnxcc_string *string, size_t length, onnxcc_string text) {
  char *data = length < SIZE_MAX ? calloc(length + 1, 1) : NULL;
  if (!data)
    return out_of_memory(length);
  if (text.length)
    memcpy(data, text.data, text.length < length ? text.length : length);
  free((char *)string->data);
  *string = (onnxcc_string){data, length};
  return NULL;
}

static OrtStatus *FillStringTensorElement(OrtValue *value, const char *text, size_t index) {
  REQUIRE(text);
  onnxcc_string *string = NULL;
  TRY(string_at(value, index, &string));
  return resize_string(string, strlen(text), (onnxcc_string){text, strlen(text)});
}

static OrtStatus *FillStringTensor(OrtValue *value, const char *const *texts, size_t count) {
  TRY(require_strings(value));
  if (count != value->count)
    return refuse("the tensor has %zu strings, but %zu were given", value->count, count);
  for (size_t i = 0; i < count; i++)
    TRY(FillStringTensorElement(value, texts[i], i));
  return NULL;
}

static OrtStatus *GetResizedStringTensorElementBuffer(OrtValue *value, size_t index, size_t length,
                                                      char **out) {
  onnxcc_string *string = NULL;
  TRY(string_at(value, index, &string));
  TRY(resize_string(string, length, *string));
  *out = (char *)string->data;
  return NULL;
}

static OrtStatus *GetStringTensorElementLength(const OrtValue *value, size_t index, size_t *out) {
  onnxcc_string *string = NULL;
  TRY(string_at(value, index, &string));
  *out = string->length;
  return NULL;
}

static OrtStatus *GetStringTensorElement(const OrtValue *value, size_t room, size_t index,
                                         void *buffer) {
  onnxcc_string *string = NULL;
  TRY(string_at(value, index, &string));
  if (room < string->length)
    return fail(ORT_FAIL, "the string has %zu bytes, but the buffer %zu", string->length, room);
  if (string->length)
    memcpy(buffer, string->data, string->length);
  return NULL;
}

static OrtStatus *GetStringTensorDataLength(const OrtValue *value, size_t *out) {
  TRY(require_strings(value));
  *out = 0;
  for (size_t i = 0; i < value->count; i++)
    *out += ((const onnxcc_string *)value->data)[i].length;
  return NULL;
}

static OrtStatus *GetStringTensorContent(const OrtValue *value, void *buffer, size_t room,
                                         size_t *offsets, size_t offset_count) {
  size_t length;
  TRY(GetStringTensorDataLength(value, &length));
  if (offset_count != value->count)
    return fail(ORT_FAIL, "the tensor has %zu strings, but there are %zu offsets", value->count,
                offset_count);
  if (room < length)
    return fail(ORT_FAIL, "the strings have %zu bytes, but the buffer %zu", length, room);
  const onnxcc_string *strings = value->data;
  for (size_t i = 0, offset = 0; i < value->count; offset += strings[i++].length) {
    offsets[i] = offset;
    if (strings[i].length)
      memcpy((char *)buffer + offset, strings[i].data, strings[i].length);
  }
  return NULL;
}
