/* Implements services.h, and the steps that a context takes on its GPU before and after a run. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

#define MOST_SCRATCH_BYTES (INT64_C(256) << 20)
#define LARGEST_OUTGROWN_BYTES (INT64_C(4) << 20)
#define MOST_BLOCKS INT32_MAX

static void open_device(onnxcc_context *context, const struct launcher *launcher) {
  const struct device_code *code = onnxcc_model.device;
  if (!reaches_device(context))
    return;
  struct device *device = context->device = calloc(1, sizeof *device);
  if (!device ||
      !(device->inputs = calloc(onnxcc_input_count() * PARTS + 1, sizeof *device->inputs)) ||
      !(device->outputs = calloc(onnxcc_output_count() + 1, sizeof *device->outputs))) {
    out_of_memory(context, sizeof *device);
    return;
  }
  launcher = code->simulator ? code->simulator : launcher ? launcher : driver_launcher();
  device->launcher = launcher;
  void *queue;
  if (!(device->shared = acquire_device(context, launcher)) ||
      !succeeded(context, launcher->open_queue(device->shared->module, &queue)))
    return;
  device->queue = queue;
  const struct device_failure clear = {0};
  if ((device->mailbox = allocate_on_device(context, sizeof *device->mailbox)))
    onnxcc_rt_upload(context, &device->mailbox->failure, &clear, sizeof clear);
  wait_for_device(context);
}

static void free_device_slot(onnxcc_context *context, struct slot *slot) {
  if (slot->is_on_device) {
    forget_graphs_that_copy(context->device, slot);
    context->device->launcher->free(context->device->shared->module, slot->data);
    context->workspace_bytes[ONNXCC_CUDA] -= slot->capacity;
    *slot = (struct slot){0};
  }
}

static void free_device_workspace(onnxcc_context *context) {
  struct device *device = context->device;
  forget_recordings(device);
  for (int64_t i = 0; i < onnxcc_model.slot_count; i++)
    free_device_slot(context, &context->slots[i]);
  for (size_t i = 0; i < onnxcc_input_count() * PARTS; i++) {
    free_device_slot(context, &device->inputs[i].slot);
    device->inputs[i].holds_default = false;
  }
  for (size_t i = 0; i < onnxcc_output_count(); i++) {
    free_device_slot(context, &device->outputs[i].on_device);
    free_slot(context, &device->outputs[i].on_host);
  }
  free_device_slot(context, &device->scratch);
}

static void release_on_device(onnxcc_context *context) {
  free_device_workspace(context);
  trim_spares(context->device->shared, 0);
}

static void close_device(onnxcc_context *context) {
  struct device *device = context->device;
  if (are_devices_inherited())
    return;
  if (device->queue) {
    free_device_workspace(context);
    if (device->mailbox)
      device->launcher->free(device->shared->module, device->mailbox);
    device->launcher->close_queue(device->queue);
  }
  if (device->shared)
    release_device(device->shared);
  free_tensor_maps(device);
  free(device->recorded.words);
  free(device->inputs);
  free(device->outputs);
  free(device);
}

static void follow_stream(onnxcc_context *context, void *stream) {
  succeeded(context, context->device->launcher->follow(context->device->queue, stream));
}

static void drain_device(onnxcc_context *context) {
  succeeded(context, context->device->launcher->wait(context->device->queue));
}

static void finish_on_device(onnxcc_context *context) {
  for (size_t i = 0; i < onnxcc_output_count(); i++) {
    struct staged_output *output = &context->device->outputs[i];
    void *data = value_at(context->outputs, i)->data;
    onnxcc_rt_upload(context, data, output->on_host.data, output->bytes_up);
    onnxcc_rt_download(context, data, output->on_device.data, output->bytes_down);
    onnxcc_rt_device_copy(context, data, output->on_device.data, output->bytes_deferred);
    output->bytes_up = output->bytes_down = output->bytes_deferred = 0;
  }
  wait_for_device(context);
}

/* Memory */

/* A small slot is freed at the next wait, so that growing does not cut a step's graph in two. */
static void outgrow(onnxcc_context *context, struct slot *slot) {
  struct device *device = context->device;
  device->outgrown[device->outgrown_count++] = *slot;
  if (slot->capacity > LARGEST_OUTGROWN_BYTES || device->outgrown_count == MOST_OUTGROWN)
    wait_for_device(context);
  *slot = (struct slot){0};
}

static void *grow_on_device(onnxcc_context *context, struct slot *slot, int64_t bytes,
                            int64_t kept) {
  if (has_failed(context))
    return NULL;
  if (bytes < 0 || bytes > MAX_BYTES)
    return out_of_memory(context, bytes);
  if (slot->data && bytes <= slot->capacity)
    return slot->data;
  /* Grow by at least a quarter, since the driver allocates slowly. */
  int64_t roomy = slot->capacity + slot->capacity / 4;
  bytes = bytes > roomy ? bytes : roomy;
  char *data = kept ? allocate_on_device(context, bytes) : NULL;
  if (kept && !data)
    return NULL;
  if (slot->data) {
    record_copy(context, data, slot->data, kept);
    outgrow(context, slot);
  }
  if (data || (data = allocate_on_device(context, bytes))) {
    *slot = (struct slot){data, bytes, .is_on_device = true};
    context->workspace_bytes[ONNXCC_CUDA] += bytes;
  }
  return has_failed(context) ? NULL : data;
}

const void *onnxcc_rt_device_weights(onnxcc_context *context) {
  return context->device->shared->weights;
}

void *onnxcc_rt_device_reserve(onnxcc_context *context, int64_t slot, int64_t bytes) {
  return grow_on_device(context, &context->slots[slot], bytes, 0);
}

void *onnxcc_rt_device_extend(onnxcc_context *context, int64_t slot, int64_t kept, int64_t bytes) {
  struct slot *extended = &context->slots[slot];
  char *data = grow_on_device(context, extended, extended_size(extended, kept, bytes), kept);
  return data ? data + kept : NULL;
}

/* Work */

int64_t onnxcc_rt_device_isa_variants(onnxcc_context *context) {
  return INT64_C(1) << context->device->shared->image->number;
}

void onnxcc_rt_device_copy(onnxcc_context *context, void *destination, const void *source,
                           int64_t bytes) {
  if (!has_failed(context))
    record_copy(context, destination, source, bytes);
}

/* Uploads ahead of the recorded commands, so none of them may use `destination`. */
static void upload_at_once(onnxcc_context *context, void *destination, const void *host,
                           int64_t bytes) {
  struct device *device = context->device;
  if (has_failed(context) || bytes <= 0)
    return;
  device->is_busy = true;
  succeeded(context, device->launcher->upload(device->queue, destination, host, bytes));
}

void onnxcc_rt_upload(onnxcc_context *context, void *destination, const void *host, int64_t bytes) {
  if (bytes > 0)
    submit(context);
  upload_at_once(context, destination, host, bytes);
}

void onnxcc_rt_download(onnxcc_context *context, void *host, const void *source, int64_t bytes) {
  if (!has_failed(context) && bytes > 0)
    receive(context, host, source, bytes);
}

int64_t onnxcc_rt_device_read(onnxcc_context *context, const void *source, int64_t bytes) {
  int64_t value = 0;
  if (!must_stop(context))
    onnxcc_rt_download(context, &value, source, bytes);
  return has_failed(context) ? 0 : value;
}

int64_t onnxcc_rt_device_processors(onnxcc_context *context) {
  return has_failed(context) ? 1 : context->device->shared->processors;
}

void onnxcc_rt_device_launch(onnxcc_context *context, int64_t items, int64_t shared_bytes,
                             int64_t scratch_bytes, int64_t kernel, int64_t threads, int64_t count,
                             int64_t map_count, const int64_t *arguments) {
  struct device *device = context->device;
  bool is_hopeless = device->trial.is_candidate_running && device->trial.fault[0];
  if (must_stop(context) || items <= 0 || is_hopeless)
    return;
  int64_t blocks = items < MOST_BLOCKS ? items : MOST_BLOCKS;
  void *scratch = NULL;
  if (scratch_bytes) {
    int64_t affordable = MOST_SCRATCH_BYTES / scratch_bytes;
    blocks = affordable < 1 ? 1 : affordable < blocks ? affordable : blocks;
    if (!(scratch = grow_on_device(context, &device->scratch, scratch_bytes * blocks, 0)))
      return;
  }
  const int64_t first[] = {(intptr_t)&device->mailbox->failure, (intptr_t)scratch, 0, items};
  struct launch head = {kernel, blocks, threads, shared_bytes, sizeof first / sizeof *first,
                        first, .map_count = map_count};
  record_launch(context, &head, arguments, count);
}

/* Inputs */

static bool is_aligned(const void *data) { return (uintptr_t)data % DEVICE_ALIGNMENT == 0; }

const void *onnxcc_rt_device_input(onnxcc_context *context, int64_t index, int64_t bytes) {
  if (has_failed(context))
    return NULL;
  struct input *input = &context->inputs[index];
  if (input->on_device && is_aligned(input->on_device))
    return input->on_device;
  struct input_copy *copy = &context->device->inputs[index];
  bool is_default = index % PARTS == ELEMENTS && input->data &&
                    input->data == onnxcc_model.inputs[index / PARTS]->default_data;
  void *data = grow_on_device(context, &copy->slot, bytes, 0);
  if (input->on_device)
    onnxcc_rt_device_copy(context, data, input->on_device, bytes);
  else if (!(is_default && copy->holds_default))
    upload_at_once(context, data, input->data, bytes);
  copy->holds_default = is_default && !has_failed(context);
  return input->on_device = data;
}

static void fetch_input(onnxcc_context *context, struct input *input) {
  void *host = grow(context, &input->copy, input->unfetched_bytes, 0);
  onnxcc_rt_download(context, host, input->on_device, input->unfetched_bytes);
  input->data = host;
  input->unfetched_bytes = 0;
}

/* Outputs */

static bool is_wanted_on_device(const onnxcc_context *context, int64_t index) {
  return value_at(context->outputs, (size_t)index)->device == ONNXCC_CUDA;
}

/* The memory of an output that the caller wants on the device. The first call allocates it. */
static void *callers_memory(onnxcc_context *context, int64_t index, int64_t bytes,
                            const int64_t *shape) {
  onnxcc_value *value = value_at(context->outputs, (size_t)index);
  if (has_failed(context))
    return NULL;
  if (value->data)
    return value->data;
  if (context->options.allocate || output_buffer(context, (size_t)index) || bytes < 0 ||
      bytes > MAX_BYTES)
    return allocate_output(context, index, bytes, shape);
  struct device_buffer *buffer = acquire_buffer(context, bytes);
  return buffer ? hand_over(context, index, shape, buffer->data, recycle_buffer, buffer) : NULL;
}

static void *stage_output(onnxcc_context *context, int64_t index, int64_t bytes,
                          const int64_t *shape) {
  struct staged_output *output = &context->device->outputs[index];
  callers_memory(context, index, bytes, shape);
  output->bytes_up = bytes;
  return grow(context, &output->on_host, bytes, 0);
}

void *onnxcc_rt_device_output(onnxcc_context *context, int64_t index, int64_t bytes,
                              const int64_t *shape) {
  if (is_wanted_on_device(context, index)) {
    void *data = callers_memory(context, index, bytes, shape);
    if (is_aligned(data) && !is_deferred(context, (size_t)index))
      return data;
  }
  return grow_on_device(context, &context->device->outputs[index].on_device, bytes, 0);
}

void onnxcc_rt_device_deliver(onnxcc_context *context, int64_t index, const void *source,
                              int64_t bytes, const int64_t *shape) {
  struct staged_output *output = &context->device->outputs[index];
  void *destination;
  if (is_wanted_on_device(context, index)) {
    destination = callers_memory(context, index, bytes, shape);
    if (is_deferred(context, (size_t)index)) {
      destination = grow_on_device(context, &output->on_device, bytes, 0);
      output->bytes_deferred = bytes;
    }
  } else {
    destination = grow_on_device(context, &output->on_device, bytes, 0);
    allocate_output(context, index, bytes, shape);
    output->bytes_down = bytes;
  }
  onnxcc_rt_device_copy(context, destination, source, bytes);
}
