/* Gives an `OrtValue` the form of onnxcc's C API, and puts values of that form into messages. */

/* The memory that such values need besides the data that they point to. */
struct loans {
  void **blocks;
  size_t count;
};

static void clear_loans(struct loans *loans) {
  for (size_t i = 0; i < loans->count; i++)
    free(loans->blocks[i]);
  free(loans->blocks);
}

#define LOANS CLEANUP(clear_loans) struct loans

/* Points the pointer at `out` to zeroed memory that lives as long as `loans`. */
static OrtStatus *borrow(struct loans *loans, size_t count, size_t size, void *out) {
  void *block = *APPEND(loans->blocks, loans->count) = calloc(count ? count : 1, size);
  memcpy(out, &block, sizeof block);
  return block ? NULL : out_of_memory(count * size);
}

/* onnxcc gives a byte of its own to an element of fewer than 8 bits. */
static bool is_packed(const OrtValue *tensor) { return ELEMENTS[tensor->type].bits < 8; }

static OrtStatus *lend_tensor(const OrtValue *tensor, onnxcc_value *out, struct loans *loans) {
  *out = (onnxcc_value){sizeof *out, ONNXCC_TENSOR,
                        is_on_gpu(&tensor->memory) ? ONNXCC_CUDA : ONNXCC_CPU,
                        ELEMENTS[tensor->type].onnx, (int64_t)tensor->rank, .data = tensor->data};
  memcpy(out->shape, tensor->shape, sizeof out->shape);
  if (!is_packed(tensor))
    return NULL;
  TRY(require_on_host(tensor));
  TRY(borrow(loans, tensor->count, 1, &out->data));
  const uint8_t *packed = tensor->data;
  for (size_t i = 0, bits = (size_t)ELEMENTS[tensor->type].bits; i < tensor->count; i++)
    ((uint8_t *)out->data)[i] = packed[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
  return NULL;
}

static OrtStatus *lend_sequence(const OrtValue *sequence, onnxcc_value *out, struct loans *loans) {
  onnxcc_value *items;
  TRY(borrow(loans, sequence->item_count, sizeof *items, &items));
  *out = (onnxcc_value){sizeof *out, ONNXCC_SEQUENCE, .items = items,
                        .item_count = sequence->item_count};
  for (size_t i = 0; i < sequence->item_count; i++) {
    TRY(require_tensor(sequence->items[i]));
    TRY(require_on_host(sequence->items[i]));
    TRY(lend_tensor(sequence->items[i], &items[i], loans));
  }
  return NULL;
}

static size_t count_of(const onnxcc_value *tensor) {
  size_t count = 1;
  for (int64_t axis = 0; axis < tensor->rank; axis++)
    count *= (size_t)tensor->shape[axis];
  return count;
}

static size_t unpacked_size(int64_t onnx_type) {
  return ((size_t)ELEMENTS[element_type_of(onnx_type)].bits + 7) / 8;
}

static void put_value(struct message *message, const onnxcc_value *value) {
  put_number(message, value->kind);
  if (value->kind == ONNXCC_SEQUENCE)
    put_number(message, (int64_t)value->item_count);
  for (size_t i = 0; i < value->item_count; i++)
    put_value(message, &value->items[i]);
  if (value->kind != ONNXCC_TENSOR)
    return;
  put_number(message, value->type);
  put_number(message, value->rank);
  put_raw(message, value->shape, (size_t)value->rank * sizeof *value->shape);
  const onnxcc_string *strings = value->data;
  size_t count = count_of(value);
  for (size_t i = 0; value->type == ONNXCC_STRING && i < count; i++)
    put_bytes(message, strings[i].data, strings[i].length);
  if (value->type != ONNXCC_STRING)
    put_bytes(message, value->data, count * unpacked_size(value->type));
}

/* The value's data stays in the message. */
static OrtStatus *take_value(struct message *message, onnxcc_value *value, struct loans *loans) {
  *value = (onnxcc_value){sizeof *value, .kind = (int32_t)take_number(message)};
  if (value->kind == ONNXCC_SEQUENCE) {
    value->item_count = take_count(message, SIZE_MAX);
    TRY(borrow(loans, value->item_count, sizeof *value, &value->items));
    for (size_t i = 0; i < value->item_count; i++)
      TRY(take_value(message, (onnxcc_value *)&value->items[i], loans));
  } else if (value->kind == ONNXCC_TENSOR) {
    value->type = (int32_t)take_number(message);
    value->rank = (int64_t)take_count(message, ONNXCC_MAX_RANK);
    for (int64_t axis = 0; axis < value->rank; axis++)
      value->shape[axis] = take_number(message);
    size_t count = count_of(value);
    if (value->type == ONNXCC_STRING)
      TRY(borrow(loans, count, sizeof(onnxcc_string), &value->data));
    else
      value->data = (void *)take_bytes(message).data;
    for (size_t i = 0; value->type == ONNXCC_STRING && i < count; i++)
      ((onnxcc_string *)value->data)[i] = take_bytes(message);
  }
  return message->is_broken ? fail(ORT_FAIL, "onnxcc's process gave a broken answer") : NULL;
}
