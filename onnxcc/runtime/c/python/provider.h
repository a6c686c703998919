/* How generated code calls the `python` provider. This is outside the C API: only a library that
 * InferenceSession compiled exports `onnxcc_python`, which points to `onnxcc_rt_connect`.
 * The strings of a call's arguments and results are handles, which strings.c converts. */
#pragma once

#include "../onnxcc.h"

struct request_to_python {
  const char *node, *function, *attributes;
  const onnxcc_value *arguments;
  int64_t count;
  const onnxcc_value *results; /* live until the thread's next call */
};

/* The callback returns nothing, because a signal's exception can end a ctypes callback early and
 * leave its result undefined. A call has failed unless it sets `results`. */
typedef void python_call(struct request_to_python *request);

struct python {
  python_call *call;           /* for the thread that began the run */
  python_call *call_from_pool; /* for pool threads in a parallel run, several at once */
  const onnxcc_value *results;
  const char *node;
};

void onnxcc_rt_connect(onnxcc_context *context, python_call *call, python_call *call_from_pool);

/* The steps of a call, in order. Once a run has failed, they do nothing and return zero.
 * `arguments` is the caller's memory, with room for all of them. */
void onnxcc_rt_argument(onnxcc_context *context, onnxcc_value *arguments, int64_t index,
                        int64_t type, int64_t rank, const int64_t *shape, void *data);
void onnxcc_rt_call(onnxcc_context *context, const char *node, const char *function,
                    const char *attributes, const onnxcc_value *arguments, int64_t count);
int64_t onnxcc_rt_result_size(onnxcc_context *context, int64_t index, int64_t axis);

/* The data of a result. Fails the run unless the result has this type and shape. */
const void *onnxcc_rt_result(onnxcc_context *context, int64_t index, int64_t type, int64_t rank,
                             const int64_t *shape);
