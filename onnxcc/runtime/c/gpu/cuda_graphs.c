/* CUDA graphs, for the driver's launcher and for CuPy's. They are built node by node: if another
 * thread synchronised the device during a stream capture, both would fail. */
#include <stdlib.h>

#include "state.h"
#include "driver.h"

struct cuda_graph {
  void *context, *stream, *executable;
};

static const char *add_launch(void **node, void *graph, void *const *after, size_t after_count,
                              void *kernel, const struct launch *launch) {
  void *parameters[launch->parameter_count];
  for (int64_t i = 0; i < launch->parameter_count; i++)
    parameters[i] = (void *)&launch->parameters[i];
  const struct kernel_node description = {
      .func = kernel,
      .gridDimX = (unsigned)launch->blocks, 1, 1,
      .blockDimX = (unsigned)launch->threads, 1, 1,
      .sharedMemBytes = (unsigned)launch->shared_bytes,
      .kernelParams = parameters,
  };
  return CALL(cuGraphAddKernelNode, node, graph, after, after_count, &description);
}

static const char *add_copy(void **node, void *graph, void *const *after, size_t after_count,
                            void *context, const struct command *copy) {
  const struct copy_node description = {
      .srcMemoryType = MEMORYTYPE_DEVICE,
      .srcDevice = (uintptr_t)copy->source,
      .dstMemoryType = MEMORYTYPE_DEVICE,
      .dstDevice = (uintptr_t)copy->destination,
      .WidthInBytes = (size_t)copy->bytes,
      .Height = 1,
      .Depth = 1,
  };
  return CALL(cuGraphAddMemcpyNode, node, graph, after, after_count, &description, context);
}

/* Each node depends on the one before. */
static const char *instantiate(struct cuda_graph *built, void *const *kernels,
                               const struct command *commands, int64_t count) {
  void *graph = NULL, *node = NULL;
  const char *problem = CALL(cuGraphCreate, &graph, 0);
  for (const struct command *each = commands; each < commands + count && !problem; each++) {
    void *previous = node;
    void *const *after = previous ? &previous : NULL;
    problem = each->is_copy ? add_copy(&node, graph, after, !!after, built->context, each)
                            : add_launch(&node, graph, after, !!after,
                                         kernels[each->launch.kernel], &each->launch);
  }
  THEN(cuGraphInstantiateWithFlags, &built->executable, graph, 0);
  if (graph)
    cuda.cuGraphDestroy(graph);
  return problem;
}

static const char *build_cuda_graph(void *stream, void *const *kernels,
                                    const struct command *commands, int64_t count, void **graph) {
  struct cuda_graph *built = malloc(sizeof *built);
  if (!built)
    return "the host is out of memory";
  *built = (struct cuda_graph){.stream = stream};
  const char *problem = require_driver();
  if (THEN(cuStreamGetCtx, stream, &built->context) || (problem = enter(built->context)) ||
      (problem = leave(instantiate(built, kernels, commands, count))))
    free(built);
  else
    *graph = built;
  return problem;
}

static const char *replay_cuda_graph(void *queue, void *handle) {
  (void)queue;
  const struct cuda_graph *graph = handle;
  return WITHIN(graph, cuGraphLaunch, graph->executable, graph->stream);
}

static void free_cuda_graph(void *queue, void *handle) {
  (void)queue;
  struct cuda_graph *graph = handle;
  (void)WITHIN(graph, cuGraphExecDestroy, graph->executable);
  free(graph);
}
