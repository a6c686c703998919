/* Stubs for a library that neither takes nor gives strings. */
#include "../python/interpreter.h"
#include "context.h"

static void begin_strings(onnxcc_context *context) { (void)context; }

static void end_strings(onnxcc_context *context) { (void)context; }

static void release_strings(onnxcc_context *context) { (void)context; }

static bool intern_strings(onnxcc_context *context, const char *port, const void *strings,
                           int64_t count, int64_t *handles) {
  (void)context, (void)port, (void)strings, (void)count, (void)handles;
  return false;
}

static object *pack_strings(const struct interpreter *python, const void *elements, int64_t width,
                            int64_t count) {
  (void)elements, (void)width, (void)count;
  return new_reference(python, python->none);
}

static bool unpack_strings(const struct interpreter *python, const onnxcc_string *strings,
                           int64_t count, object **elements) {
  (void)python, (void)strings, (void)count, (void)elements;
  return false;
}

static onnxcc_function strings_binding(const char *name) {
  (void)name;
  return NULL;
}
