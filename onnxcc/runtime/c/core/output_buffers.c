/* Output buffers that the caller supplies. An output is computed directly in its buffer, unless
 * that overlaps an input or another buffer: then it goes to a staging copy in the workspace, and is
 * copied when the run ends. An output that may alias an input in place needs no staging copy. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "context.h"

static const onnxcc_value *output_buffer(const onnxcc_context *context, size_t index) {
  const onnxcc_value *buffer = context->run.targets ? value_at(context->run.targets, index) : NULL;
  return buffer && buffer->kind != ONNXCC_NONE ? buffer : NULL;
}

/* An empty tensor counts as one byte, since generated code compares addresses to find aliasing. */
static struct extent extent_of(const onnxcc_value *value) {
  if (!value || value->kind != ONNXCC_TENSOR)
    return (struct extent){0};
  uint64_t bytes = (uint64_t)size_in_bytes(value);
  return (struct extent){(uintptr_t)value->data, bytes ? bytes : 1, value->device};
}

/* A decoder has a hundred ports or more, and each of its steps compares all pairs of them. */
static inline __attribute__((always_inline)) bool overlap(struct extent a, struct extent b) {
  return (a.start < b.start + b.bytes) & (b.start < a.start + a.bytes) & (a.device == b.device);
}

static bool is_same_tensor(const onnxcc_value *tensor, const onnxcc_value *other) {
  return tensor->data == other->data && tensor->rank == other->rank &&
         memcmp(tensor->shape, other->shape, (size_t)tensor->rank * sizeof *tensor->shape) == 0;
}

static onnxcc_status accept_output_buffers(onnxcc_context *context, const onnxcc_value *inputs) {
  size_t count = onnxcc_output_count();
  if (check_values(context, "output buffer", context->run.targets, count, (int64_t)count))
    return ONNXCC_INVALID_ARGUMENT;
  for (size_t i = 0; i < count; i++) {
    const onnxcc_port *port = onnxcc_output(i);
    const onnxcc_value *buffer = output_buffer(context, i);
    if (buffer && (port->kind != ONNXCC_TENSOR || port->optional))
      return fail(context, ONNXCC_INVALID_INPUT,
                  "output '%s' is a sequence or an optional, so it takes no buffer", port->name);
    if (buffer && port->type == ONNXCC_STRING)
      return fail(context, ONNXCC_INVALID_INPUT, "output '%s' holds strings, so it takes no buffer",
                  port->name);
    if (buffer && check_tensor(context, port, "the buffer for output", buffer))
      return ONNXCC_INVALID_INPUT;
  }
  size_t input_count = onnxcc_input_count(), all = input_count + count;
  struct extent *extents = context->extents;
  for (size_t i = 0; i < all; i++)
    extents[i] =
        extent_of(i < input_count ? value_at(inputs, i) : output_buffer(context, i - input_count));
  for (size_t i = 0; i < count; i++) {
    const onnxcc_value *buffer = output_buffer(context, i);
    if (!buffer)
      continue;
    struct extent own = extents[input_count + i];
    int64_t aliased = onnxcc_model.outputs[i]->aliased_input;
    bool is_in_place = aliased >= 0 && overlap(own, extents[aliased]) &&
                       is_same_tensor(buffer, value_at(inputs, (size_t)aliased));
    int overlaps = 0; /* counting the buffer itself */
    for (size_t other = 0; other < all; other++)
      overlaps += overlap(own, extents[other]);
    /* An empty buffer may have no address. */
    context->staging[i].is_used = size_in_bytes(buffer) == 0 || overlaps > 1 + is_in_place;
    value_at(context->outputs, i)->device = buffer->device;
  }
  return ONNXCC_OK;
}

static bool is_deferred(const onnxcc_context *context, size_t index) {
  return output_buffer(context, index) && context->staging[index].is_used;
}

enum { SHAPE_TEXT_LENGTH = 22 * ONNXCC_MAX_RANK + 1 };

static const char *shape_text(char text[SHAPE_TEXT_LENGTH], const int64_t *shape, int64_t rank) {
  text[0] = '\0';
  for (int axis = 0, length = 0; axis < rank; axis++)
    length += snprintf(text + length, SHAPE_TEXT_LENGTH - (size_t)length,
                       "%s%" PRId64, axis ? ", " : "", shape[axis]);
  return text;
}

static void *claim_output_buffer(onnxcc_context *context, size_t index, const int64_t *shape) {
  const onnxcc_value *buffer = output_buffer(context, index);
  int64_t rank = take_rank(onnxcc_output(index), &shape);
  if (rank != buffer->rank || memcmp(buffer->shape, shape, (size_t)rank * sizeof *shape) != 0) {
    char given[SHAPE_TEXT_LENGTH], needed[SHAPE_TEXT_LENGTH];
    fail(context, ONNXCC_INVALID_INPUT, "output '%s' has shape [%s], but its buffer has [%s]",
         onnxcc_output(index)->name, shape_text(needed, shape, rank),
         shape_text(given, buffer->shape, buffer->rank));
    return NULL;
  }
  if (buffer->device == ONNXCC_CPU && is_deferred(context, index))
    return grow(context, &context->staging[index].slot, size_in_bytes(buffer), 0);
  return buffer->data;
}

static void copy_staged_outputs(onnxcc_context *context) {
  for (size_t i = 0; i < onnxcc_output_count() && !has_failed(context); i++) {
    const onnxcc_value *buffer = output_buffer(context, i);
    if (is_deferred(context, i) && buffer->device == ONNXCC_CPU) {
      onnxcc_value *output = value_at(context->outputs, i);
      onnxcc_rt_copy(context, buffer->data, output->data, size_in_bytes(buffer));
      output->data = buffer->data;
    }
  }
}
