/* Outputs that go into the caller's memory. One is computed there, unless that memory overlaps an
 * input or another target: then it is computed in the workspace, and copied when the run ends.
 * An elementwise update of an input needs no such detour. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "context.h"

static const onnxcc_value *target_of(const onnxcc_context *context, size_t index) {
  const onnxcc_value *target = context->run.targets ? value_at(context->run.targets, index) : NULL;
  return target && target->kind != ONNXCC_NONE ? target : NULL;
}

static bool overlap(const onnxcc_value *tensor, const onnxcc_value *other) {
  if (!other || other->kind != ONNXCC_TENSOR || other->device != tensor->device)
    return false;
  uintptr_t first = (uintptr_t)tensor->data, second = (uintptr_t)other->data;
  return first <= second ? second - first < (uint64_t)size_in_bytes(tensor)
                         : first - second < (uint64_t)size_in_bytes(other);
}

static onnxcc_status accept_targets(onnxcc_context *context, const onnxcc_value *inputs) {
  size_t count = onnxcc_output_count();
  if (check_values(context, "target", context->run.targets, count, (int64_t)count))
    return ONNXCC_INVALID_ARGUMENT;
  for (size_t i = 0; i < count; i++) {
    const onnxcc_port *port = onnxcc_output(i);
    const onnxcc_value *target = target_of(context, i);
    if (target && (port->kind != ONNXCC_TENSOR || port->optional))
      return fail(context, ONNXCC_INVALID_INPUT,
                  "output '%s' is a sequence or an optional, so it takes no buffer", port->name);
    if (target && check_tensor(context, port, "the buffer for output", target))
      return ONNXCC_INVALID_INPUT;
  }
  for (size_t i = 0; i < count; i++) {
    const onnxcc_value *target = target_of(context, i);
    if (!target)
      continue;
    bool is_deferred = size_in_bytes(target) == 0; /* it may have no address */
    for (size_t other = 0; other < onnxcc_input_count(); other++) {
      const onnxcc_value *input = value_at(inputs, other);
      bool is_update = (int64_t)other == onnxcc_model.outputs[i]->overwrites;
      is_deferred |= overlap(target, input) && !(is_update && target->data == input->data);
    }
    for (size_t other = 0; other < count; other++)
      is_deferred |= other != i && overlap(target, target_of(context, other));
    context->detours[i].is_taken = is_deferred;
    value_at(context->outputs, i)->device = target->device;
  }
  return ONNXCC_OK;
}

static bool is_deferred(const onnxcc_context *context, size_t index) {
  return target_of(context, index) && context->detours[index].is_taken;
}

enum { SHAPE_TEXT_LENGTH = 22 * ONNXCC_MAX_RANK + 1 };

static const char *shape_text(char text[SHAPE_TEXT_LENGTH], const int64_t *shape, int64_t rank) {
  text[0] = '\0';
  for (int axis = 0, length = 0; axis < rank; axis++)
    length += snprintf(text + length, SHAPE_TEXT_LENGTH - (size_t)length,
                       "%s%" PRId64, axis ? ", " : "", shape[axis]);
  return text;
}

static void *claim_target(onnxcc_context *context, size_t index, const int64_t *shape) {
  const onnxcc_value *target = target_of(context, index);
  int64_t rank = take_rank(onnxcc_output(index), &shape);
  if (rank != target->rank || memcmp(target->shape, shape, (size_t)rank * sizeof *shape) != 0) {
    char given[SHAPE_TEXT_LENGTH], needed[SHAPE_TEXT_LENGTH];
    fail(context, ONNXCC_INVALID_INPUT, "output '%s' has shape [%s], but its buffer has [%s]",
         onnxcc_output(index)->name, shape_text(needed, shape, rank),
         shape_text(given, target->shape, target->rank));
    return NULL;
  }
  if (target->device == ONNXCC_CPU && is_deferred(context, index))
    return grow(context, &context->detours[index].slot, size_in_bytes(target), 0);
  return target->data;
}

static void fill_targets(onnxcc_context *context) {
  for (size_t i = 0; i < onnxcc_output_count() && !has_failed(context); i++) {
    const onnxcc_value *target = target_of(context, i);
    if (is_deferred(context, i) && target->device == ONNXCC_CPU) {
      onnxcc_value *output = value_at(context->outputs, i);
      onnxcc_rt_copy(context, target->data, output->data, size_in_bytes(target));
      output->data = target->data;
    }
  }
}
