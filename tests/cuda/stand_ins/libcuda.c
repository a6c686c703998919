/* A strict stand-in for NVIDIA's driver. It is compiled against the real cuda.h, which gives each
 * function its true symbol and signature.
 *
 * A kernel runs as its namesake in the simulated library that STAND_IN_TWIN names. A stream's work
 * runs as late as it may, so that a missing wait gives a wrong result. GPUs 0 and 1 are sm_90, and
 * GPU 2 is sm_75. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/launcher.h"

enum { DEVICES = 3, DEFAULT_SHARED = 48 << 10, MOST_SHARED = 227 << 10, MOST_PARAMETERS = 64 };

struct CUctx_st { bool is_retained; };
struct CUmod_st { CUcontext context; char *ptx; };
struct CUfunc_st { CUcontext context; int64_t kernel, parameter_count, most_shared; };
struct CUevent_st { CUcontext context; CUstream stream; long position; };

struct work {
  enum { UPLOAD, DOWNLOAD, COPY, LAUNCH, AWAIT } kind;
  void *destination;
  const void *source;
  int64_t bytes;
  struct launch launch;
  int64_t parameters[MOST_PARAMETERS];
  struct CUevent_st awaited;
};

struct CUgraph_st { struct work *work; long count; };
struct CUgraphExec_st { struct CUgraph_st graph; };

struct CUstream_st {
  CUcontext context;
  struct CUgraph_st queued;
  long done;
  CUstream older;
};

static struct CUctx_st contexts[DEVICES];
static struct CUstream_st default_streams[DEVICES];
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
static const struct launcher *simulator;
static const struct device_code *twin;
static void *twin_module, *twin_queue;
static CUresult sticky_error;
static CUstream newest_stream;

/* What the tests ask */

static struct tally { const char *name; long count; } tallies[64];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static long *tally(const char *name) {
  struct tally *each = tallies;
  while (each->name && strcmp(each->name, name))
    each++;
  each->name = each->name ? each->name : strdup(name);
  return &each->count;
}

/* How often a function was called, by its symbol, or any other tally, such as "refusals". */
long stand_in_count(const char *name) { return *tally(name); }

long stand_in_parameter_count(CUfunction function) { return function->parameter_count; }

int stand_in_context_depth(void) { return depth; }

static void unlock(const int *held) {
  (void)held;
  pthread_mutex_unlock(&lock);
}

#define CURRENT (depth ? stack[depth - 1] : NULL)
#define REQUIRE(condition, error) \
  if (!(condition))               \
  return ++*tally("refusals"), CUDA_ERROR_##error
#define BEGIN                                                                    \
  __attribute__((cleanup(unlock))) const int held = pthread_mutex_lock(&lock); \
  ++*tally(__func__)
#define INITIALIZED \
  BEGIN;            \
  REQUIRE(simulator, NOT_INITIALIZED)
#define IN_CONTEXT \
  INITIALIZED;     \
  REQUIRE(CURRENT, INVALID_CONTEXT)
#define ON(stream)                                              \
  IN_CONTEXT;                                                   \
  if (!stream || stream == CU_STREAM_LEGACY)                    \
    stream = &default_streams[CURRENT - contexts];              \
  REQUIRE(stream->context == CURRENT, INVALID_HANDLE)
#define NEW(pointer, ...) \
  (*(pointer) = malloc(sizeof **(pointer)), **(pointer) = (__typeof__(**(pointer))){__VA_ARGS__})

/* Devices and contexts */

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
          : error == CUDA_ERROR_INVALID_PTX   ? "CUDA_ERROR_INVALID_PTX"
          : error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                              : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuInit(unsigned flags) {
  BEGIN;
  REQUIRE(flags == 0, INVALID_VALUE);
  REQUIRE(getenv("STAND_IN_TWIN"), NO_DEVICE);
  if (simulator)
    return CUDA_SUCCESS;
  void *library = dlopen(getenv("STAND_IN_TWIN"), RTLD_NOW | RTLD_LOCAL);
  const struct device_code *(*code)(void) = dlsym(library, "onnxcc_simulated_code");
  twin = code(), simulator = twin->simulator;
  for (int device = 0; device < DEVICES; device++)
    default_streams[device].context = &contexts[device];
  if (simulator->load(twin, 0, &twin_module) || simulator->open_queue(twin_module, &twin_queue))
    abort();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  INITIALIZED;
  return *count = DEVICES, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  INITIALIZED;
  REQUIRE(0 <= ordinal && ordinal < DEVICES, INVALID_DEVICE);
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  INITIALIZED;
  int capability = device == 2 ? 75 : 90;
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? capability / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? capability % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? MOST_SHARED
                                                                                : -1;
  REQUIRE(*value >= 0, INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  INITIALIZED;
  (*context = &contexts[device])->is_retained = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  INITIALIZED;
  REQUIRE(context && context->is_retained && depth < 8, INVALID_CONTEXT);
  return stack[depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  IN_CONTEXT;
  return *context = stack[--depth], CUDA_SUCCESS;
}

/* Modules */

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
  IN_CONTEXT;
  const char *complaint = getenv("STAND_IN_JIT_ERROR");
  char *log = NULL;
  size_t room = 0;
  for (unsigned i = 0; i < count; i++) {
    log = options[i] == CU_JIT_ERROR_LOG_BUFFER ? values[i] : log;
    room = options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES ? (size_t)values[i] : room;
  }
  if (complaint && log)
    snprintf(log, room, "%s", complaint);
  REQUIRE(!complaint && strstr(image, "\n.target sm_"), INVALID_PTX);
  return NEW(module, CURRENT, strdup(image)), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  REQUIRE(module->context == CURRENT, INVALID_HANDLE);
  return module->context = NULL, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  char heading[256];
  snprintf(heading, sizeof heading, ".visible .entry %s(", name);
  const char *text = strstr(module->ptx, heading);
  int64_t kernel = 0, count = 0;
  while (kernel < twin->kernel_count && strcmp(twin->kernel_names[kernel] ?: "", name))
    kernel++;
  REQUIRE(text && kernel < twin->kernel_count, NOT_FOUND);
  for (; *text != ')'; text++)
    count += !strncmp(text, ".param ", 7);
  REQUIRE(count <= MOST_PARAMETERS, NOT_SUPPORTED);
  return NEW(function, module->context, kernel, count, DEFAULT_SHARED), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  REQUIRE(value <= MOST_SHARED, INVALID_VALUE);
  return function->most_shared = value, CUDA_SUCCESS;
}

/* Memory */

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  IN_CONTEXT;
  const char *limit = getenv("STAND_IN_LARGEST_ALLOCATION");
  REQUIRE(bytes, INVALID_VALUE);
  REQUIRE(!limit || bytes <= strtoull(limit, NULL, 10), OUT_OF_MEMORY);
  REQUIRE(!simulator->allocate(twin_module, (int64_t)bytes, (void **)address), OUT_OF_MEMORY);
  return ++*tally("allocations"), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  simulator->free(twin_module, (void *)address);
  return --*tally("allocations"), CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **address, size_t bytes) {
  IN_CONTEXT;
  return *address = malloc(bytes), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  IN_CONTEXT;
  return free(address), CUDA_SUCCESS;
}

/* Streams */

static CUresult add(CUgraph list, struct work work) {
  list->work = realloc(list->work, (size_t)(list->count + 1) * sizeof work);
  list->work[list->count++] = work;
  return sticky_error;
}

static CUresult append(CUstream stream, struct work work) { return add(&stream->queued, work); }

static void run_until(CUstream stream, long position) {
  while (stream->done < position && !sticky_error) {
    struct work *work = &stream->queued.work[stream->done++];
    const char *problem = NULL;
    work->launch.parameters = work->parameters;
    if (work->kind == AWAIT)
      run_until(work->awaited.stream, work->awaited.position);
    else if (work->kind == LAUNCH)
      problem = simulator->launch(twin_queue, &work->launch);
    else
      problem = (work->kind == UPLOAD ? simulator->upload
                 : work->kind == DOWNLOAD
                     ? simulator->download
                     : simulator->copy)(twin_queue, work->destination, work->source, work->bytes);
    if (problem)
      fprintf(stderr, "%s\n", problem), sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
  }
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
  NEW(stream, .context = CURRENT, .older = newest_stream);
  return newest_stream = *stream, CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  INITIALIZED;
  return *context = stream->context, CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  IN_CONTEXT;
  run_until(&default_streams[CURRENT - contexts], default_streams[CURRENT - contexts].queued.count);
  for (CUstream each = newest_stream; each; each = each->older)
    if (each->context == CURRENT)
      run_until(each, each->queued.count);
  return sticky_error;
}

CUresult cuStreamDestroy(CUstream stream) {
  ON(stream);
  run_until(stream, stream->queued.count);
  return stream->context = NULL, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ON(stream);
  run_until(stream, stream->queued.count);
  return sticky_error;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING, NOT_SUPPORTED);
  return NEW(event, CURRENT, &default_streams[0], 0), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  IN_CONTEXT;
  return event->context = NULL, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ON(stream);
  REQUIRE(event->context == CURRENT, INVALID_HANDLE);
  return event->stream = stream, event->position = stream->queued.count, CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  ON(stream);
  REQUIRE(flags == 0, INVALID_VALUE);
  return append(stream, (struct work){AWAIT, .awaited = *event});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t bytes,
                           CUstream stream) {
  ON(stream);
  *tally("uploaded bytes") += (long)bytes;
  return append(stream,
                (struct work){UPLOAD, (void *)destination, source, .bytes = (int64_t)bytes});
}

CUresult cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t bytes, CUstream stream) {
  ON(stream);
  return append(stream,
                (struct work){DOWNLOAD, destination, (void *)source, .bytes = (int64_t)bytes});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes,
                           CUstream stream) {
  ON(stream);
  return append(stream,
                (struct work){COPY, (void *)destination, (void *)source, .bytes = (int64_t)bytes});
}

static CUresult add_launch(CUgraph list, CUfunction function, unsigned blocks, unsigned blocks_y,
                           unsigned blocks_z, unsigned threads, unsigned threads_y,
                           unsigned threads_z, unsigned shared, void **parameters, void **extra) {
  REQUIRE(function->context == CURRENT, INVALID_HANDLE);
  REQUIRE(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1, NOT_SUPPORTED);
  REQUIRE(blocks && blocks <= INT32_MAX && threads && threads <= 1024, INVALID_VALUE);
  REQUIRE(shared <= function->most_shared && parameters && !extra, INVALID_VALUE);
  struct work work = {
      LAUNCH, .launch = {function->kernel, blocks, threads, shared, function->parameter_count, 0}};
  for (int64_t i = 0; i < function->parameter_count; i++)
    memcpy(&work.parameters[i], parameters[i], sizeof *work.parameters);
  return add(list, work);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void **parameters, void **extra) {
  ON(stream);
  *tally("launches with the opt-in") += function->most_shared == MOST_SHARED;
  return add_launch(&stream->queued, function, blocks, blocks_y, blocks_z, threads, threads_y,
                    threads_z, shared, parameters, extra);
}

/* Graphs. There is no stream capture. A node's handle is its position, and must follow the last. */

#define NEXT_NODE(node, graph, after, after_count)                                 \
  REQUIRE(after_count == (graph->count > 0), NOT_SUPPORTED);                       \
  REQUIRE(!after_count || *after == (CUgraphNode)graph->count, NOT_SUPPORTED);     \
  *node = (CUgraphNode)(graph->count + 1)

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == 0 && !getenv("STAND_IN_NO_GRAPHS"), NOT_SUPPORTED);
  return NEW(graph, NULL, 0), CUDA_SUCCESS;
}

#undef cuGraphAddKernelNode /* the runtime calls the first version, which every driver has */
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t after_count, const CUDA_KERNEL_NODE_PARAMS_v1 *it) {
  IN_CONTEXT;
  NEXT_NODE(node, graph, after, after_count);
  return add_launch(graph, it->func, it->gridDimX, it->gridDimY, it->gridDimZ, it->blockDimX,
                    it->blockDimY, it->blockDimZ, it->sharedMemBytes, it->kernelParams, it->extra);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t after_count, const CUDA_MEMCPY3D *it, CUcontext context) {
  IN_CONTEXT;
  NEXT_NODE(node, graph, after, after_count);
  REQUIRE(context == CURRENT && it->Height == 1 && it->Depth == 1, INVALID_VALUE);
  REQUIRE(it->srcMemoryType == CU_MEMORYTYPE_DEVICE, NOT_SUPPORTED);
  REQUIRE(it->dstMemoryType == CU_MEMORYTYPE_DEVICE, NOT_SUPPORTED);
  return add(graph, (struct work){COPY, (void *)it->dstDevice, (void *)it->srcDevice,
                                  .bytes = (int64_t)it->WidthInBytes});
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  IN_CONTEXT;
  REQUIRE(graph && flags == 0, INVALID_VALUE);
  return NEW(executable, *graph), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  INITIALIZED;
  return free(graph), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ON(stream);
  REQUIRE(executable->graph.work, INVALID_HANDLE);
  for (long i = 0; i < executable->graph.count; i++)
    append(stream, executable->graph.work[i]);
  return sticky_error;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  INITIALIZED;
  free(executable->graph.work);
  return executable->graph.work = NULL, CUDA_SUCCESS;
}
