/* Implements services.h, except launches, which threads/launches.c has. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "services.h"

#define MAX_BYTES (sizeof(size_t) < 8 ? (int64_t)UINT32_MAX : INT64_C(1) << 46)

static void *out_of_memory(onnxcc_context *context, int64_t bytes) {
  fail(context, ONNXCC_OUT_OF_MEMORY, "out of memory: cannot allocate %s%" PRId64 " bytes",
       bytes > MAX_BYTES ? "over " : "", bytes > MAX_BYTES ? MAX_BYTES : bytes);
  return NULL;
}

static void release(void *state, void *data) {
  (void)state;
  system_free(data);
}

static void free_slot(onnxcc_context *context, struct slot *slot) {
  system_free_workspace(slot->data, (size_t)slot->capacity);
  context->workspace_bytes[ONNXCC_CPU] -= slot->capacity;
  *slot = (struct slot){0};
}

static void *enlarge(onnxcc_context *context, struct slot *slot, int64_t bytes, int64_t kept) {
  if (slot->data && 0 <= bytes && bytes <= slot->capacity)
    return slot->data;
  char *data = 0 <= bytes && bytes <= MAX_BYTES ? system_allocate_workspace((size_t)bytes) : NULL;
  if (!data)
    return out_of_memory(context, bytes);
  if (kept)
    memcpy(data, slot->data, (size_t)kept);
  free_slot(context, slot);
  context->workspace_bytes[ONNXCC_CPU] += bytes;
  *slot = (struct slot){.data = data, .capacity = bytes};
  return data;
}

static void *grow(onnxcc_context *context, struct slot *slot, int64_t bytes, int64_t kept) {
  return has_failed(context) ? NULL : enlarge(context, slot, bytes, kept);
}

int64_t onnxcc_rt_threads(onnxcc_context *context) { return context->options.threads; }

int64_t onnxcc_rt_isa_variants(onnxcc_context *context) { return context->isa_variants; }

const void *onnxcc_rt_input(onnxcc_context *context, int64_t index) {
  struct input *input = &context->inputs[index];
  if (input->unfetched_bytes)
    fetch_input(context, input);
  return input->data;
}

int64_t onnxcc_rt_input_size(onnxcc_context *context, int64_t index, int64_t axis) {
  return context->inputs[index].shape[axis];
}

/* For a tensor whose rank varies, generated code passes the rank before the sizes. */
static int64_t take_rank(const onnxcc_port *port, const int64_t **shape) {
  return port->kind == ONNXCC_SEQUENCE ? 0 : port->rank >= 0 ? port->rank : *(*shape)++;
}

static void *hand_over(onnxcc_context *context, int64_t index, const int64_t *shape, void *data,
                       void (*release_data)(void *, void *), void *release_state) {
  const onnxcc_port *port = onnxcc_model.outputs[index]->described;
  onnxcc_value *value = value_at(context->outputs, (size_t)index);
  value->kind = ONNXCC_TENSOR;
  value->type = (int32_t)port->type;
  value->rank = take_rank(port, &shape);
  memcpy(value->shape, shape, (size_t)value->rank * sizeof *shape);
  value->release = release_data;
  value->release_state = release_state;
  return value->data = data;
}

/* Makes new memory the data of `output`. NULL after a failure, which leaves `output` as it was. */
static void *allocate_for_caller(onnxcc_context *context, onnxcc_value *output, size_t index,
                                 int64_t bytes) {
  if (bytes > MAX_BYTES)
    return out_of_memory(context, bytes);
  const onnxcc_options *options = &context->options;
  void *data = options->allocate
                   ? options->allocate(options->allocator_state, index, bytes ? (size_t)bytes : 1)
                   : system_allocate((size_t)bytes);
  if (!data)
    return out_of_memory(context, bytes);
  output->release = options->allocate ? options->release : release;
  output->release_state = options->allocator_state;
  return output->data = data;
}

static void *allocate_output(onnxcc_context *context, int64_t index, int64_t bytes,
                             const int64_t *shape) {
  if (has_failed(context))
    return NULL;
  if (bytes < 0 || bytes > MAX_BYTES)
    return out_of_memory(context, bytes);
  onnxcc_value *output = value_at(context->outputs, (size_t)index);
  if (output->data)
    return output->data;
  if (output_buffer(context, (size_t)index))
    return hand_over(context, index, shape, claim_output_buffer(context, (size_t)index, shape),
                     NULL, NULL);
  struct staging_copy *staging = &context->staging[index];
  staging->handle_count = (size_t)bytes / HANDLE_BYTES;
  void *data = onnxcc_output((size_t)index)->type == ONNXCC_STRING
                   ? grow(context, &staging->slot, bytes, 0)
                   : allocate_for_caller(context, output, (size_t)index, bytes);
  return data ? hand_over(context, index, shape, data, output->release, output->release_state)
              : NULL;
}

void *onnxcc_rt_output(onnxcc_context *context, int64_t index, int64_t bytes,
                       const int64_t *shape) {
  bool must_cross = value_at(context->outputs, (size_t)index)->device == ONNXCC_CUDA;
  return (must_cross ? stage_output : allocate_output)(context, index, bytes, shape);
}

void onnxcc_rt_output_rows(onnxcc_context *context, int64_t index, const int64_t *rows,
                           int64_t count) {
  if (has_failed(context))
    return;
  onnxcc_value *sequence = value_at(context->outputs, (size_t)index);
  char *items = calloc((size_t)count + 1, sequence->struct_size), *data = sequence->data;
  if (!items) {
    out_of_memory(context, count * sequence->struct_size);
    return;
  }
  for (int64_t i = 0; i < count; i++, rows += ROW_LENGTH) {
    onnxcc_value *item = (onnxcc_value *)(items + i * sequence->struct_size);
    *item = (onnxcc_value){sequence->struct_size, ONNXCC_TENSOR, .type = sequence->type,
                           .rank = rows[0], .data = data};
    memcpy(item->shape, rows + 1, (size_t)item->rank * sizeof *rows);
    data += element_count(item) * type_size(item->type);
  }
  sequence->kind = ONNXCC_SEQUENCE;
  sequence->items = (onnxcc_value *)items;
  sequence->item_count = (size_t)count;
}

void onnxcc_rt_output_present(onnxcc_context *context, int64_t index, const bool *flag) {
  /* Its memory is freed when the run ends, since later outputs may be copied from it. */
  if (!has_failed(context) && !*flag)
    value_at(context->outputs, (size_t)index)->kind = ONNXCC_NONE;
}

void *onnxcc_rt_reserve(onnxcc_context *context, int64_t slot, int64_t bytes) {
  return grow(context, &context->slots[slot], bytes, 0);
}

/* Doubling keeps the cost of copying in proportion to the final size. */
static int64_t extended_size(const struct slot *slot, int64_t kept, int64_t bytes) {
  if (bytes < 0 || bytes > MAX_BYTES || kept < 0 || kept > MAX_BYTES)
    return INT64_MAX;
  return kept + bytes <= slot->capacity ? kept + bytes : 2 * kept + bytes;
}

void *onnxcc_rt_extend(onnxcc_context *context, int64_t slot, int64_t kept, int64_t bytes) {
  struct slot *extended = &context->slots[slot];
  char *data = grow(context, extended, extended_size(extended, kept, bytes), kept);
  return data ? data + kept : NULL;
}

void onnxcc_rt_swap(onnxcc_context *context, int64_t slot, int64_t other) {
  struct slot first = context->slots[slot];
  context->slots[slot] = context->slots[other];
  context->slots[other] = first;
}

void onnxcc_rt_copy(onnxcc_context *context, void *destination, const void *source, int64_t bytes) {
  if (!has_failed(context) && bytes > 0 && destination != source)
    memcpy(destination, source, (size_t)bytes);
}

int64_t onnxcc_rt_differ(onnxcc_context *context, const void *first, const void *second) {
  return !has_failed(context) && first != second;
}

int64_t onnxcc_rt_read(onnxcc_context *context, const void *source, int64_t bytes) {
  int64_t value = 0;
  if (!must_stop(context))
    onnxcc_rt_copy(context, &value, source, bytes);
  return value;
}

void onnxcc_rt_random(onnxcc_context *context, uint64_t *key, int64_t repeatable) {
  if (has_failed(context))
    return;
  struct generator *generator = context->generator;
  *key = generator->drawn[repeatable]++;
  if (repeatable)
    return;
  /* The date differs between processes, even forked ones, and the address between contexts. */
  uint64_t seed = generator->is_seeded
                      ? ~generator->seed
                      : (uint64_t)system_date() ^ (uint64_t)(uintptr_t)context << 24;
  *key += seed * UINT64_C(0x9E3779B97F4A7C15);
}

void onnxcc_rt_check(onnxcc_context *context, int64_t condition, int64_t status,
                     const char *message, const int64_t *values) {
  if (!condition)
    fail_with_values(context, (onnxcc_status)status, message, values);
}

void onnxcc_rt_fail(onnxcc_context *context, const char *message, const int64_t *values) {
  fail_with_values(context, ONNXCC_RUN_FAILED, message, values);
}
