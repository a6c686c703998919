/* A strict stand-in for NVIDIA's driver. It is compiled against the real cuda.h, which gives each
 * function its true symbol and signature.
 *
 * A kernel runs as its namesake in the simulated library that STAND_IN_TWIN names. A stream's work
 * runs as late as it may, so that a missing wait gives a wrong result. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/launcher.h"

enum { DEVICES = 6, DEFAULT_SHARED = 48 << 10, MOST_WORDS = 128 };
static const int CAPABILITIES[DEVICES] = {90, 90, 75, 86, 120, 90};

struct CUctx_st { bool is_retained; };
struct CUmod_st { CUcontext context; char *ptx; const struct device_code *twin; void *queue; };
struct CUfunc_st {
  CUmodule module;
  int64_t kernel, parameter_count, map_count, most_shared;
  bool awaits_dependencies;
};
struct CUevent_st { CUcontext context; CUstream stream; long position; };

struct work {
  enum { UPLOAD, DOWNLOAD, COPY, LAUNCH, AWAIT } kind;
  void *destination;
  const void *source;
  int64_t bytes;
  struct launch launch;
  int64_t parameters[MOST_WORDS];
  CUfunction function;
  bool is_loose; /* a graph's node that still lacks its edge from the one before */
  struct CUevent_st awaited;
};

struct CUgraph_st { struct work *work; long count; };
struct CUgraphExec_st { struct CUgraph_st graph; CUgraph source; };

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

static struct tally { const char *name; long count; } tallies[128];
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

long stand_in_map_count(CUfunction function) { return function->map_count; }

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

static int most_shared(long device) { return (CAPABILITIES[device] == 90 ? 227 : 99) << 10; }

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
  int capability = CAPABILITIES[device];
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? capability / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? capability % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? 4
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
               ? most_shared(device)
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
  const char *target = strstr(image, "\n.target sm_"), *refused = getenv("STAND_IN_REFUSED_IMAGE");
  REQUIRE(!complaint && target, INVALID_PTX);
  char name[16], loads[64];
  sscanf(target, " .target %15s", name);
  REQUIRE(!refused || strcmp(refused, name), INVALID_PTX);
  int needed = atoi(name + 3), capability = CAPABILITIES[CURRENT - contexts];
  REQUIRE(strchr(name, 'a') ? capability == needed : capability >= needed, INVALID_PTX);
  const struct device_code *code = twin;
  while (strcmp(code->name, name))
    code = code->older;
  void *loaded, *queue;
  if (simulator->load(code, 0, &loaded) || simulator->open_queue(loaded, &queue))
    abort();
  snprintf(loads, sizeof loads, "loads of %s on GPU %d", name, (int)(CURRENT - contexts));
  ++*tally(loads);
  return NEW(module, CURRENT, strdup(image), code, queue), CUDA_SUCCESS;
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
  const struct device_code *code = module->twin;
  int64_t kernel = 0, count = 0, maps = 0;
  while (kernel < code->kernel_count && strcmp(code->kernel_names[kernel] ?: "", name))
    kernel++;
  REQUIRE(text && kernel < code->kernel_count, NOT_FOUND);
  for (; *text != ')'; text++) {
    count += !strncmp(text, ".param ", 7);
    maps += !strncmp(text, ".param .align 64 .b8 ", 21);
  }
  REQUIRE(count + maps * (TENSOR_MAP_WORDS - 1) <= MOST_WORDS, NOT_SUPPORTED);
  const char *wait = strstr(text, "griddepcontrol.wait"), *next = strstr(text, ".entry ");
  bool awaits = wait && (!next || wait < next);
  return NEW(function, module, kernel, count, maps, DEFAULT_SHARED, awaits), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  REQUIRE(value <= most_shared(CURRENT - contexts), INVALID_VALUE);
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
      problem = simulator->launch(work->function->module->queue, &work->launch);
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

/* Tensor maps */

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  IN_CONTEXT;
  REQUIRE((uintptr_t)map % 64 == 0 && !getenv("STAND_IN_NO_MAPS"), INVALID_VALUE);
  REQUIRE(rank <= MOST_MAP_AXES && promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, INVALID_VALUE);
  REQUIRE(!interleave && !fill && type <= CU_TENSOR_MAP_DATA_TYPE_UINT32, NOT_SUPPORTED);
  struct tensor_view view = {1 << type, rank, swizzle ? 16 << swizzle : 0};
  for (cuuint32_t axis = 0; axis < rank; axis++) {
    REQUIRE(steps[axis] == 1, NOT_SUPPORTED);
    view.sizes[axis] = (int64_t)sizes[axis], view.box[axis] = box[axis];
    view.strides[axis] = axis + 1 < rank ? (int64_t)strides[axis] : 0;
  }
  REQUIRE(!simulator->encode_map(twin_queue, address, &view, (int64_t *)map), INVALID_VALUE);
  return CUDA_SUCCESS;
}

/* Launches */

#define TRY(call) \
  for (CUresult error = (call); error;) return error

static CUresult describe_launch(struct work *work, const CUDA_KERNEL_NODE_PARAMS_v1 *it) {
  CUfunction function = it->func;
  REQUIRE(function->module->context == CURRENT, INVALID_HANDLE);
  REQUIRE(it->gridDimY == 1 && it->gridDimZ == 1, NOT_SUPPORTED);
  REQUIRE(it->blockDimY == 1 && it->blockDimZ == 1, NOT_SUPPORTED);
  REQUIRE(it->gridDimX && it->gridDimX <= INT32_MAX, INVALID_VALUE);
  REQUIRE(it->blockDimX && it->blockDimX <= 1024, INVALID_VALUE);
  REQUIRE(it->sharedMemBytes <= function->most_shared, INVALID_VALUE);
  REQUIRE(it->kernelParams && !it->extra, INVALID_VALUE);
  *work = (struct work){LAUNCH, .function = function};
  int64_t words = 0;
  for (int64_t i = 0; i < function->parameter_count; i++) {
    size_t size = i < function->parameter_count - function->map_count ? 1 : TENSOR_MAP_WORDS;
    memcpy(&work->parameters[words], it->kernelParams[i], size * sizeof *work->parameters);
    words += (int64_t)size;
  }
  work->launch = (struct launch){function->kernel, it->gridDimX, it->blockDimX, it->sharedMemBytes,
                                 words, .map_count = function->map_count};
  return CUDA_SUCCESS;
}

/* Only a kernel that waits for the kernel before it may start early. */
static CUresult make_dependent(struct work *work, const struct work *before) {
  REQUIRE(work->kind == LAUNCH && before->kind == LAUNCH, INVALID_VALUE);
  REQUIRE(work->function->awaits_dependencies, NOT_SUPPORTED);
  work->launch.is_dependent = true;
  return CUDA_SUCCESS;
}

static void count_launch(CUfunction function) {
  ++*tally("launches");
  *tally("launches with the opt-in") += function->most_shared == most_shared(CURRENT - contexts);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void **parameters, void **extra) {
  ON(stream);
  count_launch(function);
  struct work work;
  TRY(describe_launch(&work, &(CUDA_KERNEL_NODE_PARAMS_v1){function, blocks, blocks_y, blocks_z,
                                                           threads, threads_y, threads_z, shared,
                                                           parameters, extra}));
  return append(stream, work);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *it, CUfunction function, void **parameters,
                          void **extra) {
  CUstream stream = it->hStream;
  ON(stream);
  count_launch(function);
  REQUIRE(it->numAttrs == 1 && stream->queued.count, NOT_SUPPORTED);
  REQUIRE(it->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, NOT_SUPPORTED);
  REQUIRE(it->attrs->value.programmaticStreamSerializationAllowed == 1, NOT_SUPPORTED);
  struct work work;
  TRY(describe_launch(&work, &(CUDA_KERNEL_NODE_PARAMS_v1){
                                 function, it->gridDimX, it->gridDimY, it->gridDimZ, it->blockDimX,
                                 it->blockDimY, it->blockDimZ, it->sharedMemBytes, parameters,
                                 extra}));
  TRY(make_dependent(&work, &stream->queued.work[stream->queued.count - 1]));
  return append(stream, work);
}

/* Graphs. There is no stream capture. A node's handle is its position from 1, and each node must
 * have an edge from the one before by the time that the graph is instantiated. */

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                         size_t after_count, struct work work) {
  REQUIRE(after_count <= (graph->count > 0), NOT_SUPPORTED);
  REQUIRE(!after_count || *after == (CUgraphNode)graph->count, NOT_SUPPORTED);
  work.is_loose = graph->count && !after_count;
  *node = (CUgraphNode)(graph->count + 1);
  return add(graph, work);
}

static struct work *work_at(CUgraph graph, CUgraphNode node) {
  return graph->work + (long)node - 1;
}

static CUresult describe_copy(struct work *work, const CUDA_MEMCPY3D *it, CUcontext context) {
  REQUIRE(context == CURRENT && it->WidthInBytes, INVALID_VALUE);
  REQUIRE(it->Height == 1 && it->Depth == 1, INVALID_VALUE);
  REQUIRE(it->srcMemoryType == CU_MEMORYTYPE_DEVICE, NOT_SUPPORTED);
  REQUIRE(it->dstMemoryType == CU_MEMORYTYPE_DEVICE, NOT_SUPPORTED);
  *work = (struct work){COPY, (void *)it->dstDevice, (void *)it->srcDevice,
                        .bytes = (int64_t)it->WidthInBytes};
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == 0 && !getenv("STAND_IN_NO_GRAPHS"), NOT_SUPPORTED);
  return NEW(graph, NULL, 0), CUDA_SUCCESS;
}

#undef cuGraphAddKernelNode /* the runtime calls the first version, which every driver has */
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t after_count, const CUDA_KERNEL_NODE_PARAMS_v1 *it) {
  IN_CONTEXT;
  struct work work;
  TRY(describe_launch(&work, it));
  return add_node(node, graph, after, after_count, work);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t after_count, const CUDA_MEMCPY3D *it, CUcontext context) {
  IN_CONTEXT;
  struct work work;
  TRY(describe_copy(&work, it, context));
  return add_node(node, graph, after, after_count, work);
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
  IN_CONTEXT;
  const CUgraphEdgeData programmatic = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                        .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  REQUIRE(count == 1 && !memcmp(edge, &programmatic, sizeof *edge), NOT_SUPPORTED);
  struct work *work = work_at(graph, *to);
  REQUIRE(work->is_loose && work_at(graph, *from) == work - 1, INVALID_VALUE);
  work->is_loose = false;
  return make_dependent(work, work - 1);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  IN_CONTEXT;
  REQUIRE(graph && flags == 0, INVALID_VALUE);
  NEW(executable, .source = graph);
  for (long i = 0; i < graph->count; i++) {
    REQUIRE(!graph->work[i].is_loose, NOT_SUPPORTED);
    add(&(*executable)->graph, graph->work[i]);
  }
  return CUDA_SUCCESS;
}

/* The node must still be in the graph that was instantiated. Its edge stays as it is. */
static CUresult update_node(CUgraphExec executable, CUgraphNode node, struct work work) {
  REQUIRE((long)node <= executable->source->count && !getenv("STAND_IN_NO_UPDATES"), INVALID_VALUE);
  struct work *old = work_at(&executable->graph, node);
  REQUIRE(old->kind == work.kind && old->function == work.function, INVALID_VALUE);
  work.launch.is_dependent = old->launch.is_dependent;
  ++*tally("updates");
  return *old = work, CUDA_SUCCESS;
}

#undef cuGraphExecKernelNodeSetParams
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS_v1 *it) {
  IN_CONTEXT;
  struct work work;
  TRY(describe_launch(&work, it));
  return update_node(executable, node, work);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMCPY3D *it, CUcontext context) {
  IN_CONTEXT;
  struct work work;
  TRY(describe_copy(&work, it, context));
  return update_node(executable, node, work);
}

static CUresult empty(CUgraph graph) {
  free(graph->work);
  return *graph = (struct CUgraph_st){0}, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  INITIALIZED;
  return empty(graph);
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
  return empty(&executable->graph);
}
