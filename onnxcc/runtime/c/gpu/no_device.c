/* Stubs for a library without work for a GPU. Its contexts have no `device`, so only
 * `device_binding` is ever called. */
#include "../core/context.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"

static void open_device(onnxcc_context *context, const struct launcher *launcher) {}
static void close_device(onnxcc_context *context) {}
static bool reaches_device(onnxcc_context *context) { return false; }
static void release_on_device(onnxcc_context *context) {}
static void follow_stream(onnxcc_context *context, void *stream) {}
static void drain_device(onnxcc_context *context) {}
static void submit(onnxcc_context *context) {}
static void wait_for_device(onnxcc_context *context) {}
static void finish_on_device(onnxcc_context *context) {}
static void fetch_input(onnxcc_context *context, struct input *input) {}
static void *stage_output(onnxcc_context *context, int64_t index, int64_t bytes,
                          const int64_t *shape) {
  return NULL;
}
static onnxcc_function device_binding(const char *name) { return NULL; }

#pragma GCC diagnostic pop
