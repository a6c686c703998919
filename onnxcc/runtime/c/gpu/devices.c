/* What a library's contexts share on one GPU: the code, the weights and cached output memory. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

enum { OLDEST_CAPABILITY = 80 };
enum { SIMULATED_PROCESSORS = 3 }; /* so few that a persistent block takes several small tiles */

/* A launcher written in Python may collect garbage in any of its functions, and so free a context
 * or an output. Hence none is called under `devices_lock`, and freeing never takes
 * `loading_lock`. */
static system_mutex devices_lock = SYSTEM_MUTEX_INIT;
static system_mutex loading_lock = SYSTEM_MUTEX_INIT;
static struct shared_device *shared_devices;

/* Whether this is the child of a fork. It has neither the driver's state nor the threads that may
 * hold these locks, so it must not use or free anything on a device. */
static bool are_devices_inherited(void) {
  static _Atomic int64_t first_user;
  int64_t process = system_process(), known = 0;
  return !atomic_compare_exchange_strong(&first_user, &known, process) && known != process;
}

static bool reaches_device(onnxcc_context *context) {
  return !are_devices_inherited() ||
         !fail(context, ONNXCC_DEVICE_UNAVAILABLE,
               "a GPU cannot be used after a fork: start the process anew, as `spawn` does");
}

static void free_buffers(struct device_buffer *buffer) {
  for (struct device_buffer *next; buffer; buffer = next) {
    next = buffer->next;
    buffer->shared->launcher->free(buffer->shared->module, buffer->data);
    free(buffer);
  }
}

static void unload_device(struct shared_device *shared) {
  free_buffers(shared->spares);
  if (shared->weights)
    shared->launcher->free(shared->module, shared->weights);
  shared->launcher->unload(shared->module);
  free(shared);
}

static void upload_weights(onnxcc_context *context, struct shared_device *shared) {
  const struct device_code *code = onnxcc_model.device;
  const struct launcher *launcher = shared->launcher;
  void *queue;
  if (!(shared->weights = allocate_on_device(context, code->weight_bytes)) || !code->weight_bytes ||
      !succeeded(context, launcher->open_queue(shared->module, &queue)))
    return;
  if (succeeded(context,
                launcher->upload(queue, shared->weights, code->weights, code->weight_bytes)))
    succeeded(context, launcher->wait(queue));
  launcher->close_queue(queue);
}

/* One write keeps the lines of several threads apart. A DLL for Windows has no fprintf. */
static void log_line(const char *format, ...) {
  char line[MAX_ERROR_LENGTH] = "onnxcc: ";
  size_t start = strlen(line);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line + start, sizeof line - start - 1, format, arguments);
  va_end(arguments);
  fputs(strcat(line, "\n"), stderr);
}

static bool runs_on(const struct device_code *image, int64_t capability) {
  return image->is_exact ? capability == image->capability : capability >= image->capability;
}

/* Loads the newest image that the GPU runs. A driver that is too old for its PTX gets the next. */
static bool load_image(onnxcc_context *context, struct shared_device *shared) {
  const struct device_code *newest = onnxcc_model.device;
  int64_t capability = newest->capability;
  shared->processors = SIMULATED_PROCESSORS;
  const char *problem =
      newest->simulator ? NULL : describe_device(shared->id, &capability, &shared->processors);
  char names[128] = "";
  for (const struct device_code *each = problem ? NULL : newest; each; each = each->older) {
    size_t length = strlen(names);
    snprintf(names + length, sizeof names - length, "%s%s", length ? ", " : "", each->name);
    if (!runs_on(each, capability))
      continue;
    if (problem)
      log_line("GPU %" PRId64 " takes the image %s in place of %s: %s", shared->id, each->name,
               shared->image->name, problem);
    shared->image = each;
    if (!(problem = shared->launcher->load(each, shared->id, &shared->module)))
      return true;
  }
  if (problem)
    fail(context, ONNXCC_DEVICE_UNAVAILABLE, "the model was compiled for a GPU, but %s", problem);
  else if (capability < OLDEST_CAPABILITY)
    fail(context, ONNXCC_DEVICE_UNAVAILABLE,
         "the model was compiled for a GPU, but GPU %" PRId64 " is sm_%" PRId64
         ", and sm_80 or later is needed",
         shared->id, capability);
  else
    fail(context, ONNXCC_DEVICE_UNAVAILABLE,
         "the model was compiled for %s, but GPU %" PRId64 " is sm_%" PRId64
         ": add sm_80 to the provider's option `images`",
         names, shared->id, capability);
  return false;
}

static struct shared_device *load_device(onnxcc_context *context, const struct launcher *launcher) {
  size_t kernel_count = (size_t)onnxcc_model.device->kernel_count;
  struct shared_device *shared = calloc(1, sizeof *shared + kernel_count * sizeof(_Atomic int));
  if (!shared)
    return out_of_memory(context, sizeof *shared);
  *shared =
      (struct shared_device){.launcher = launcher, .id = context->options.device_id, .users = 1};
  if (!load_image(context, shared)) {
    free(shared);
    return NULL;
  }
  context->device->shared = shared;
  upload_weights(context, shared);
  if (has_failed(context)) {
    unload_device(shared);
    return NULL;
  }
  system_lock(&devices_lock);
  shared->next = shared_devices;
  shared_devices = shared;
  system_unlock(&devices_lock);
  return shared;
}

static struct shared_device *acquire_device(onnxcc_context *context,
                                            const struct launcher *launcher) {
  system_lock(&loading_lock);
  system_lock(&devices_lock);
  struct shared_device *shared = shared_devices;
  while (shared && (shared->launcher != launcher || shared->id != context->options.device_id))
    shared = shared->next;
  if (shared)
    shared->users++;
  system_unlock(&devices_lock);
  shared = shared ? shared : load_device(context, launcher);
  system_unlock(&loading_lock);
  return shared;
}

static void release_device(struct shared_device *shared) {
  system_lock(&devices_lock);
  bool is_last = --shared->users == 0;
  if (is_last) {
    struct shared_device **link = &shared_devices;
    while (*link != shared)
      link = &(*link)->next;
    *link = shared->next;
  }
  system_unlock(&devices_lock);
  if (is_last)
    unload_device(shared);
}

/* Frees all but the `kept` latest spares, and tells whether there were any. */
static bool trim_spares(struct shared_device *shared, int64_t kept) {
  system_lock(&devices_lock);
  struct device_buffer **link = &shared->spares;
  for (; *link && kept > 0; kept--)
    link = &(*link)->next;
  struct device_buffer *surplus = *link;
  *link = NULL;
  system_unlock(&devices_lock);
  bool has_surplus = surplus;
  free_buffers(surplus);
  return has_surplus;
}

static void *allocate_on_device(onnxcc_context *context, int64_t bytes) {
  struct shared_device *shared = context->device->shared;
  if (bytes < 0 || bytes > MAX_BYTES)
    return out_of_memory(context, bytes);
  void *data;
  const char *problem;
  while ((problem = shared->launcher->allocate(shared->module, bytes ? bytes : 1, &data)))
    if (!trim_spares(shared, 0)) {
      fail(context, ONNXCC_OUT_OF_MEMORY,
           "out of memory: cannot allocate %" PRId64 " bytes on the GPU: %s", bytes, problem);
      return NULL;
    }
  return data;
}

/* Rounds up to three significant bits, so that an output that grows a little finds a spare. */
static int64_t size_class(int64_t bytes) {
  int64_t step = 1;
  while (step * 8 <= bytes)
    step *= 2;
  return (bytes + step - 1) / step * step;
}

/* A caching allocator. Reuse avoids the driver's slow allocator, and repeats the addresses that a
 * recorded graph holds, so that the graph can be replayed. */
static struct device_buffer *acquire_buffer(onnxcc_context *context, int64_t bytes) {
  struct shared_device *shared = context->device->shared;
  bytes = size_class(bytes);
  system_lock(&devices_lock);
  struct device_buffer **best = NULL; /* the lowest address, whatever the order of freeing */
  for (struct device_buffer **link = &shared->spares; *link; link = &(*link)->next)
    if ((*link)->bytes == bytes && (!best || (uintptr_t)(*link)->data < (uintptr_t)(*best)->data))
      best = link;
  struct device_buffer *buffer = best ? *best : NULL;
  if (buffer)
    *best = buffer->next;
  shared->users++;
  system_unlock(&devices_lock);
  if (buffer)
    return buffer;
  if (!(buffer = malloc(sizeof *buffer)))
    out_of_memory(context, sizeof *buffer);
  else if ((*buffer =
                (struct device_buffer){shared, allocate_on_device(context, bytes), bytes, NULL})
               .data)
    return buffer;
  free(buffer);
  release_device(shared);
  return NULL;
}

static void recycle_buffer(void *state, void *data) {
  (void)data;
  if (are_devices_inherited())
    return;
  struct device_buffer *buffer = state;
  struct shared_device *shared = buffer->shared;
  system_lock(&devices_lock);
  buffer->next = shared->spares;
  shared->spares = buffer;
  system_unlock(&devices_lock);
  trim_spares(shared, 2 * onnxcc_model.output_count);
  release_device(shared);
}
