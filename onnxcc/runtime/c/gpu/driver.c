/* The launcher on the CUDA driver, which is loaded when the first context is created. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"
#include "driver.h"

enum { STAGING_BYTES = 1 << 20 };

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct {
  DRIVER_FUNCTIONS(DECLARE)
  NEWER_DRIVER_FUNCTIONS(DECLARE) /* NULL if the driver lacks them */
} cuda;

struct driver_module {
  void *context, *code;
  int most_shared_bytes;
  void *kernels[];
};

struct driver_queue {
  const struct driver_module *module;
  void *stream, *event;
  char *staging; /* pinned, so that an upload neither waits nor needs its source afterwards */
  int64_t staged_bytes;
};

static _Thread_local char driver_problem[MAX_ERROR_LENGTH];

static const char *last_problem(void) { return driver_problem; }

__attribute__((format(printf, 1, 2))) static const char *describe(const char *format, ...) {
  char text[sizeof driver_problem]; /* an argument may be the last problem */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return strcpy(driver_problem, text);
}

static const char *problem_of(const char *function, int error) {
  if (!error)
    return NULL;
  const char *name, *text;
  if (cuda.cuGetErrorName(error, &name) || cuda.cuGetErrorString(error, &text))
    return describe("%s gave error %d", function, error);
  return describe("%s gave %s (%s)", function, name, text);
}

#define CALL(name, ...) problem_of(#name, cuda.name(__VA_ARGS__))

/* Calls the driver and stores any error in `problem`. Does nothing if `problem` is already set. */
#define THEN(...) (problem = problem ? problem : CALL(__VA_ARGS__))

/* Calls the driver in the context of a module or a graph. */
#define WITHIN(owner, ...) (enter((owner)->context) ? last_problem() : leave(CALL(__VA_ARGS__)))

/* The caller's own context is current again after each of the launcher's functions. */
static const char *enter(void *context) { return CALL(cuCtxPushCurrent_v2, context); }

static const char *leave(const char *problem) {
  void *context;
  cuda.cuCtxPopCurrent_v2(&context);
  return problem;
}

/* Modules */

static char missing_driver[MAX_ERROR_LENGTH];

static void find_driver(void) {
  const char *problem;
  void *library = system_open_library(SYSTEM_CUDA_DRIVER, &problem);
  if (!library) {
    snprintf(missing_driver, sizeof missing_driver, "NVIDIA's driver is missing: %s", problem);
    return;
  }
#define FIND(name, ...)                                               \
  if (!(*(void **)&cuda.name = system_find_function(library, #name))) \
    strcpy(missing_driver, "NVIDIA's driver is too old: it lacks " #name);
  DRIVER_FUNCTIONS(FIND)
#define TRY(name, ...) *(void **)&cuda.name = system_find_function(library, #name);
  NEWER_DRIVER_FUNCTIONS(TRY)
}

static const char *require_driver(void) {
  static system_once once = SYSTEM_ONCE_INIT;
  system_call_once(&once, find_driver);
  return missing_driver[0] ? missing_driver : NULL;
}

static const char *find_device(int64_t device_id, int *device) {
  if (require_driver())
    return missing_driver;
  int count = 0;
  const char *problem = CALL(cuInit, 0);
  if (THEN(cuDeviceGetCount, &count))
    return describe("NVIDIA's driver finds no GPU: %s", problem);
  if (device_id >= count)
    return describe("there is no GPU %" PRId64 ": the driver finds %d", device_id, count);
  return THEN(cuDeviceGet, device, (int)device_id);
}

static const char *describe_device(int64_t device_id, int64_t *capability, int64_t *processors) {
  int device = 0, major = 0, minor = 0, count = 0;
  const char *problem = find_device(device_id, &device);
  THEN(cuDeviceGetAttribute, &major, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  THEN(cuDeviceGetAttribute, &minor, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  THEN(cuDeviceGetAttribute, &count, DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  *capability = 10 * major + minor, *processors = count;
  return problem;
}

static const char *load_kernels(const struct device_code *code, struct driver_module *module) {
  char log[MAX_ERROR_LENGTH] = "";
  int options[] = {JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, (void *)(sizeof log - 1)};
  const char *problem = CALL(cuModuleLoadDataEx, &module->code, code->ptx, 2, options, values);
  if (problem)
    return describe("the driver refuses its PTX: %s%s%s", problem, log[0] ? ": " : "", log);
  for (int64_t i = 0; i < code->kernel_count; i++) {
    if (!code->kernel_names[i])
      continue;
    THEN(cuModuleGetFunction, &module->kernels[i], module->code, code->kernel_names[i]);
    /* A launch may otherwise ask for 48 KB at most. */
    THEN(cuFuncSetAttribute, module->kernels[i], FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         module->most_shared_bytes);
  }
  if (problem)
    cuda.cuModuleUnload(module->code);
  return problem;
}

/* Loads the module in the primary context, which CUDA's runtime and its users share. Like them,
 * this retains the context for the life of the process, since starting it again is slow. */
static const char *driver_load(const struct device_code *code, int64_t device_id, void **result) {
  int device = 0;
  const char *problem = find_device(device_id, &device);
  if (problem)
    return problem;
  struct driver_module *module =
      calloc(1, sizeof *module + (size_t)code->kernel_count * sizeof *module->kernels);
  if (!module)
    return "the host is out of memory";
  THEN(cuDeviceGetAttribute, &module->most_shared_bytes,
       DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
  THEN(cuDevicePrimaryCtxRetain, &module->context, device);
  if (problem || (problem = enter(module->context)) ||
      (problem = leave(load_kernels(code, module))))
    free(module);
  else
    *result = module;
  return problem;
}

static void driver_unload(void *handle) {
  struct driver_module *module = handle;
  (void)WITHIN(module, cuModuleUnload, module->code);
  free(module);
}

static const char *driver_allocate(void *handle, int64_t bytes, void **result) {
  struct driver_module *module = handle;
  device_address address = 0;
  const char *problem = WITHIN(module, cuMemAlloc_v2, &address, (size_t)bytes);
  *result = (void *)(uintptr_t)address;
  return problem;
}

static void driver_free(void *handle, void *address) {
  struct driver_module *module = handle;
  (void)WITHIN(module, cuMemFree_v2, (uintptr_t)address);
}

/* Queues */

static void driver_close_queue(void *handle) {
  struct driver_queue *queue = handle;
  if (!enter(queue->module->context)) {
    if (queue->stream)
      cuda.cuStreamDestroy_v2(queue->stream);
    if (queue->event)
      cuda.cuEventDestroy_v2(queue->event);
    if (queue->staging)
      cuda.cuMemFreeHost(queue->staging);
    leave(NULL);
  }
  free(queue);
}

/* The stream is non-blocking, so that it does not serialise with the default stream. */
static const char *driver_open_queue(void *handle, void **result) {
  struct driver_module *module = handle;
  struct driver_queue *queue = calloc(1, sizeof *queue);
  if (!queue)
    return "the host is out of memory";
  queue->module = module;
  const char *problem = WITHIN(module, cuStreamCreate, &queue->stream, STREAM_NON_BLOCKING);
  problem = problem ? problem : WITHIN(module, cuEventCreate, &queue->event, EVENT_DISABLE_TIMING);
  if (problem)
    driver_close_queue(queue);
  else
    *result = queue;
  return problem;
}

static const char *driver_wait(void *handle) {
  struct driver_queue *queue = handle;
  queue->staged_bytes = 0;
  return WITHIN(queue->module, cuStreamSynchronize, queue->stream);
}

static const char *driver_upload(void *handle, void *destination, const void *source,
                                 int64_t bytes) {
  struct driver_queue *queue = handle;
  bool is_staged = bytes <= STAGING_BYTES - queue->staged_bytes;
  if (is_staged) {
    if (!queue->staging &&
        WITHIN(queue->module, cuMemAllocHost_v2, (void **)&queue->staging, STAGING_BYTES))
      return last_problem();
    source = memcpy(queue->staging + queue->staged_bytes, source, (size_t)bytes);
    queue->staged_bytes += (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  }
  const char *problem = WITHIN(queue->module, cuMemcpyHtoDAsync_v2, (uintptr_t)destination, source,
                               (size_t)bytes, queue->stream);
  return problem || is_staged ? problem : driver_wait(queue);
}

static const char *driver_download(void *handle, void *destination, const void *source,
                                   int64_t bytes) {
  struct driver_queue *queue = handle;
  const char *problem = WITHIN(queue->module, cuMemcpyDtoHAsync_v2, destination, (uintptr_t)source,
                               (size_t)bytes, queue->stream);
  return problem ? problem : driver_wait(queue);
}

static const char *driver_copy(void *handle, void *destination, const void *source, int64_t bytes) {
  struct driver_queue *queue = handle;
  return WITHIN(queue->module, cuMemcpyDtoDAsync_v2, (uintptr_t)destination, (uintptr_t)source,
                (size_t)bytes, queue->stream);
}

/* The driver takes the address of each parameter, and knows their sizes. */
static void **point_at_parameters(const struct launch *launch, void **addresses) {
  int64_t scalars = launch->parameter_count - launch->map_count * TENSOR_MAP_WORDS;
  for (int64_t i = 0, word = 0; word < launch->parameter_count; i++) {
    addresses[i] = (void *)&launch->parameters[word];
    word += i < scalars ? 1 : TENSOR_MAP_WORDS;
  }
  return addresses;
}

static const char *driver_launch(void *handle, const struct launch *launch) {
  struct driver_queue *queue = handle;
  const struct driver_module *module = queue->module;
  if (launch->shared_bytes > module->most_shared_bytes)
    return describe("a kernel needs %" PRId64 " bytes of shared memory, and the GPU has %d",
                    launch->shared_bytes, module->most_shared_bytes);
  void *parameters[launch->parameter_count];
  point_at_parameters(launch, parameters);
  void *kernel = module->kernels[launch->kernel];
  unsigned blocks = (unsigned)launch->blocks, threads = (unsigned)launch->threads;
  unsigned shared_bytes = (unsigned)launch->shared_bytes;
  if (!launch->is_dependent || !cuda.cuLaunchKernelEx)
    return WITHIN(module, cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, shared_bytes,
                  queue->stream, parameters, NULL);
  _Alignas(8) struct launch_attribute overlap = {
      LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
  const struct launch_config config = {blocks, 1, 1, threads, 1, 1, shared_bytes,
                                       queue->stream, &overlap, 1};
  return WITHIN(module, cuLaunchKernelEx, &config, kernel, parameters, NULL);
}

/* A copy moves only bits, so all elements count as unsigned integers. */
static int map_type(int64_t bytes) {
  return bytes == 1   ? TENSOR_MAP_DATA_TYPE_UINT8
         : bytes == 2 ? TENSOR_MAP_DATA_TYPE_UINT16
         : bytes == 4 ? TENSOR_MAP_DATA_TYPE_UINT32
                      : TENSOR_MAP_DATA_TYPE_UINT64;
}

static int map_swizzle(int64_t bytes) {
  return bytes == 0    ? TENSOR_MAP_SWIZZLE_NONE
         : bytes == 32 ? TENSOR_MAP_SWIZZLE_32B
         : bytes == 64 ? TENSOR_MAP_SWIZZLE_64B
                       : TENSOR_MAP_SWIZZLE_128B;
}

/* Encodes a tensor map in the context of a stream, for this launcher and for CuPy's. */
static const char *encode_cuda_map(void *stream, void *address, const struct tensor_view *view,
                                   int64_t words[TENSOR_MAP_WORDS]) {
  if (!cuda.cuTensorMapEncodeTiled)
    return "NVIDIA's driver is too old: it lacks cuTensorMapEncodeTiled";
  _Alignas(128) int64_t map[TENSOR_MAP_WORDS] = {0};
  uint32_t box[MOST_MAP_AXES], steps[MOST_MAP_AXES];
  for (int axis = 0; axis < MOST_MAP_AXES; axis++)
    box[axis] = (uint32_t)view->box[axis], steps[axis] = 1;
  void *context;
  const char *problem = CALL(cuStreamGetCtx, stream, &context);
  if (problem || (problem = enter(context)))
    return problem;
  THEN(cuTensorMapEncodeTiled, map, map_type(view->element_bytes), (uint32_t)view->rank, address,
       (const uint64_t *)view->sizes, (const uint64_t *)view->strides, box, steps,
       TENSOR_MAP_INTERLEAVE_NONE, map_swizzle(view->swizzle_bytes),
       TENSOR_MAP_L2_PROMOTION_L2_128B, TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  memcpy(words, map, sizeof map);
  return leave(problem);
}

static const char *driver_encode_map(void *handle, void *address, const struct tensor_view *view,
                                     int64_t words[TENSOR_MAP_WORDS]) {
  return encode_cuda_map(((struct driver_queue *)handle)->stream, address, view, words);
}

static const char *driver_follow(void *handle, void *stream) {
  struct driver_queue *queue = handle;
  const char *problem = WITHIN(queue->module, cuEventRecord, queue->event, stream);
  return problem ? problem
                 : WITHIN(queue->module, cuStreamWaitEvent, queue->stream, queue->event, 0);
}

static const char *driver_build_graph(void *handle, const struct command *commands, int64_t count,
                                      void **graph) {
  struct driver_queue *queue = handle;
  return build_cuda_graph(queue->stream, queue->module->kernels, commands, count, graph);
}

static const struct launcher *driver_launcher(void) {
  static const struct launcher DRIVER = {
      .load = driver_load,
      .unload = driver_unload,
      .allocate = driver_allocate,
      .free = driver_free,
      .open_queue = driver_open_queue,
      .close_queue = driver_close_queue,
      .upload = driver_upload,
      .download = driver_download,
      .copy = driver_copy,
      .launch = driver_launch,
      .wait = driver_wait,
      .follow = driver_follow,
      .build_graph = driver_build_graph,
      .replay = replay_cuda_graph,
      .free_graph = free_cuda_graph,
      .update_graph = update_cuda_graph,
      .encode_map = driver_encode_map,
  };
  return &DRIVER;
}
