/* CUDA graphs, for the driver's launcher and for CuPy's. They are built node by node: if another
 * thread synchronised the device during a stream capture, both would fail. */
#include <stdlib.h>

#include "state.h"
#include "driver.h"

/* The graph outlives its instantiation, since its nodes name those of the executable. */
struct cuda_graph {
  void *context, *stream, *graph, *executable;
  void *const *kernels;
  void *nodes[];
};

static struct kernel_node kernel_node_of(const struct cuda_graph *built,
                                         const struct launch *launch, void **parameters) {
  return (struct kernel_node){
      .func = built->kernels[launch->kernel],
      .gridDimX = (unsigned)launch->blocks, 1, 1,
      .blockDimX = (unsigned)launch->threads, 1, 1,
      .sharedMemBytes = (unsigned)launch->shared_bytes,
      .kernelParams = point_at_parameters(launch, parameters),
  };
}

static struct copy_node copy_node_of(const struct command *copy) {
  return (struct copy_node){
      .srcMemoryType = MEMORYTYPE_DEVICE,
      .srcDevice = (uintptr_t)copy->source,
      .dstMemoryType = MEMORYTYPE_DEVICE,
      .dstDevice = (uintptr_t)copy->destination,
      .WidthInBytes = (size_t)copy->bytes,
      .Height = 1,
      .Depth = 1,
  };
}

/* Each node depends on the one before. A dependent launch does so through a programmatic edge. */
static const char *add_node(struct cuda_graph *built, int64_t position,
                            const struct command *command) {
  void **node = &built->nodes[position], **before = position ? node - 1 : NULL;
  if (command->is_copy) {
    const struct copy_node copy = copy_node_of(command);
    return CALL(cuGraphAddMemcpyNode, node, built->graph, before, !!before, &copy, built->context);
  }
  void *parameters[command->launch.parameter_count];
  const struct kernel_node launch = kernel_node_of(built, &command->launch, parameters);
  if (!command->launch.is_dependent || !cuda.cuGraphAddDependencies_v2)
    return CALL(cuGraphAddKernelNode, node, built->graph, before, !!before, &launch);
  const struct graph_edge edge = {.from_port = GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                  .type = GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  const char *problem = CALL(cuGraphAddKernelNode, node, built->graph, NULL, 0, &launch);
  return THEN(cuGraphAddDependencies_v2, built->graph, before, node, &edge, 1);
}

static const char *instantiate(struct cuda_graph *built, const struct command *commands,
                               int64_t count) {
  const char *problem = CALL(cuGraphCreate, &built->graph, 0);
  for (int64_t i = 0; i < count && !problem; i++)
    problem = add_node(built, i, &commands[i]);
  if (THEN(cuGraphInstantiateWithFlags, &built->executable, built->graph, 0) && built->graph)
    cuda.cuGraphDestroy(built->graph);
  return problem;
}

static const char *build_cuda_graph(void *stream, void *const *kernels,
                                    const struct command *commands, int64_t count, void **graph) {
  struct cuda_graph *built = malloc(sizeof *built + (size_t)count * sizeof *built->nodes);
  if (!built)
    return "the host is out of memory";
  *built = (struct cuda_graph){.stream = stream, .kernels = kernels};
  const char *problem = require_driver();
  if (THEN(cuStreamGetCtx, stream, &built->context) || (problem = enter(built->context)) ||
      (problem = leave(instantiate(built, commands, count))))
    free(built);
  else
    *graph = built;
  return problem;
}

static const char *update_cuda_graph(void *queue, void *handle, int64_t position,
                                     const struct command *command) {
  (void)queue;
  const struct cuda_graph *graph = handle;
  void *node = graph->nodes[position];
  if (command->is_copy) {
    const struct copy_node copy = copy_node_of(command);
    return WITHIN(graph, cuGraphExecMemcpyNodeSetParams, graph->executable, node, &copy,
                  graph->context);
  }
  void *parameters[command->launch.parameter_count];
  const struct kernel_node launch = kernel_node_of(graph, &command->launch, parameters);
  return WITHIN(graph, cuGraphExecKernelNodeSetParams, graph->executable, node, &launch);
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
  (void)WITHIN(graph, cuGraphDestroy, graph->graph);
  free(graph);
}
