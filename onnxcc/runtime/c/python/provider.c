/* Implements provider.h: calls from generated code into Python. */
#include <string.h>

#include "../core/context.h"

void onnxcc_rt_connect(onnxcc_context *context, python_call *call, python_call *call_from_pool) {
  context->python.call = call;
  context->python.call_from_pool = call_from_pool;
}

void onnxcc_rt_argument(onnxcc_context *context, onnxcc_value *arguments, int64_t index,
                        int64_t type, int64_t rank, const int64_t *shape, void *data) {
  (void)context;
  onnxcc_value *value = &arguments[index];
  *value = (onnxcc_value){sizeof *value, ONNXCC_TENSOR, .type = (int32_t)type, .rank = rank,
                          .data = data};
  memcpy(value->shape, shape, (size_t)rank * sizeof *shape);
}

void onnxcc_rt_call(onnxcc_context *context, const char *node, const char *function,
                    const char *attributes, const onnxcc_value *arguments, int64_t count) {
  struct python *python = &context->python;
  if (has_failed(context))
    return;
  python->node = node;
  if (!python->call) {
    fail(context, ONNXCC_RUN_FAILED, "%s: it needs Python", node);
    return;
  }
  struct request_to_python request = {node, function, attributes, arguments, count, NULL};
  python->call(&request);
  if (!(python->results = request.results))
    fail(context, ONNXCC_RUN_FAILED, "%s", node); /* Python adds the cause */
}

int64_t onnxcc_rt_result_size(onnxcc_context *context, int64_t index, int64_t axis) {
  return has_failed(context) ? 0 : context->python.results[index].shape[axis];
}

const void *onnxcc_rt_result(onnxcc_context *context, int64_t index, int64_t type, int64_t rank,
                             const int64_t *shape) {
  if (has_failed(context))
    return NULL;
  const onnxcc_value *value = &context->python.results[index];
  if (value->type == type && value->rank == rank &&
      memcmp(value->shape, shape, (size_t)rank * sizeof *shape) == 0)
    return value->data;
  fail(context, ONNXCC_RUN_FAILED, "%s: a result has the wrong type or shape", context->python.node);
  return NULL;
}
