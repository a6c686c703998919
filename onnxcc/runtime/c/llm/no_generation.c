/* Stubs for a library that is no language model. */
#include "../core/context.h"

static void release_generation(onnxcc_context *context) { (void)context; }

static onnxcc_function generation_binding(const char *name) {
  (void)name;
  return NULL;
}
