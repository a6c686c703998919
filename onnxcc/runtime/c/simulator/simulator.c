/* A GPU simulated on the host, as one translation unit so that its parts can be static.
 *
 * A queue does its work at once, on the caller's thread, so a launch reports its own faults. */
#define _GNU_SOURCE
#define EXPORTED __attribute__((visibility("default")))

#include "../core/model.h"
/* Each of these files uses those above it. */
#include "memory.c"
#include "ordering.c"
#include "accesses.c"
#include "barriers.c"
#include "tensor_copies.c"
#include "products.c"
#include "warps.c"
#include "warpgroups.c"
#include "threads.c"

/* A graph's commands, followed by the parameters of all its launches. */
struct graph {
  int64_t count;
  struct command commands[];
};

static const char NO_MEMORY[] = "the simulator is out of memory";

static const char *complain(const char *format, ...) {
  static _Thread_local char message[MESSAGE_BYTES];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return message;
}

static const char *load(const struct device_code *code, int64_t device_id, void **module) {
  if (device_id < 0) return complain("there is no simulated GPU %" PRId64, device_id);
  if (code->kernel_count && !code->simulated_kernels)
    return "the library was not compiled for the simulator";
  *module = (void *)code;
  return NULL;
}

static void unload(void *module) { (void)module; }

/* A queue is the state of the block that it runs. */
static const char *open_queue(void *module, void **queue) {
  return (*queue = create_block(module)) ? NULL : NO_MEMORY;
}

static void close_queue(void *queue) { destroy_block(queue); }

static const char *wait_for_queue(void *queue) {
  (void)queue;
  return NULL;
}

static const char *follow(void *queue, void *stream) {
  (void)queue, (void)stream;
  return NULL;
}

/* Copies */

static const char *require_sides(const char *access, const void *device, const void *host,
                                 int64_t bytes) {
  if (region_of((uintptr_t)host) < REGIONS)
    return complain("%s with %p for the host's memory, which is the device's", access, host);
  if (find_global((uintptr_t)device, bytes)) return NULL;
  return explain_global(access, (uintptr_t)device, bytes);
}

static const char *upload(void *queue, void *destination, const void *source, int64_t bytes) {
  (void)queue;
  const char *error = NULL;
  if (!bytes || (error = require_sides("upload", destination, source, bytes))) return error;
  memcpy(find_global((uintptr_t)destination, bytes), source, bytes);
  return NULL;
}

static const char *download(void *queue, void *destination, const void *source, int64_t bytes) {
  (void)queue;
  const char *error = NULL;
  if (!bytes || (error = require_sides("download", source, destination, bytes))) return error;
  memcpy(destination, find_global((uintptr_t)source, bytes), bytes);
  return NULL;
}

static const char *copy(void *queue, void *destination, const void *source, int64_t bytes) {
  (void)queue;
  if (!bytes) return NULL;
  uintptr_t to = (uintptr_t)destination, from = (uintptr_t)source;
  if (!find_global(to, bytes)) return explain_global("copy", to, bytes);
  if (!find_global(from, bytes)) return explain_global("copy", from, bytes);
  if (to != from && to < from + bytes && from < to + bytes)
    return "a copy's destination overlaps its source";
  memmove(find_global(to, bytes), find_global(from, bytes), bytes);
  return NULL;
}

/* Launches and graphs */

static const char *require_limits(const struct device_code *code, const struct launch *launch) {
  if (launch->kernel < 0 || launch->kernel >= code->kernel_count)
    return complain("there is no kernel %" PRId64, launch->kernel);
  const struct limit {
    const char *name;
    int64_t value, least, most;
  } limits[] = {
      {"blocks", launch->blocks, 1, MOST_BLOCKS},
      {"threads in a block", launch->threads, 1, MOST_THREADS},
      {"bytes of shared memory", launch->shared_bytes, 0, code->shared_bytes},
      {"bytes of parameters", launch->parameter_count * 8, 0, MOST_PARAMETER_BYTES},
  };
  for (const struct limit *each = limits; each < limits + sizeof limits / sizeof *limits; each++)
    if (each->value < each->least || each->value > each->most)
      return complain("simulated kernel %s: launched with %" PRId64 " %s, but a GPU takes %" PRId64
                      " to %" PRId64,
                      code->kernel_names[launch->kernel], each->value, each->name, each->least,
                      each->most);
  return NULL;
}

static const char *launch(void *queue, const struct launch *grid) {
  struct block *block = queue;
  const char *error = require_limits(block->code, grid);
  return error ? error : run_grid(block, grid);
}

static const char *build_graph(void *queue, const struct command *commands, int64_t count,
                               void **built) {
  (void)queue;
  size_t bytes = sizeof(struct graph) + count * sizeof *commands;
  for (int64_t i = 0; i < count; i++) bytes += commands[i].launch.parameter_count * sizeof(int64_t);
  struct graph *graph = *built = malloc(bytes);
  if (!graph) return NO_MEMORY;
  graph->count = count;
  int64_t *parameters = (int64_t *)(graph->commands + count);
  for (int64_t i = 0; i < count; i++) {
    graph->commands[i] = commands[i];
    graph->commands[i].launch.parameters = parameters;
    for (int64_t j = 0; j < commands[i].launch.parameter_count; j++)
      *parameters++ = commands[i].launch.parameters[j];
  }
  return NULL;
}

static const char *replay(void *queue, void *built) {
  const struct graph *graph = built;
  const char *error = NULL;
  for (int64_t i = 0; i < graph->count && !error; i++) {
    const struct command *next = &graph->commands[i];
    error = next->is_copy ? copy(queue, next->destination, next->source, next->bytes)
                          : launch(queue, &next->launch);
  }
  return error;
}

static const char *update_graph(void *queue, void *built, int64_t position,
                                const struct command *command) {
  (void)queue;
  struct command *node = &((struct graph *)built)->commands[position];
  int64_t *parameters = (int64_t *)node->launch.parameters;
  *node = *command;
  node->launch.parameters = parameters;
  for (int64_t i = 0; i < command->launch.parameter_count; i++)
    parameters[i] = command->launch.parameters[i];
  return NULL;
}

static void free_graph(void *queue, void *graph) {
  (void)queue;
  free(graph);
}

EXPORTED const struct launcher onnxcc_simulator = {
    .load = load,
    .unload = unload,
    .allocate = allocate,
    .free = release,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .upload = upload,
    .download = download,
    .copy = copy,
    .launch = launch,
    .wait = wait_for_queue,
    .follow = follow,
    .build_graph = build_graph,
    .replay = replay,
    .free_graph = free_graph,
    .update_graph = update_graph,
    .encode_map = encode_map,
};

/* What to pass to `load`. One library's simulator can run another's kernels, in its own memory. */
EXPORTED const struct device_code *onnxcc_simulated_code(void) { return onnxcc_model.device; }
