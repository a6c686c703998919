/* A context, and the functions that the runtime's files share. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "model.h"
#include "pool.h"

enum { MAX_ERROR_LENGTH = 1024, CACHE_LINE = 64 };

/* The size of a value in version 1 of the API. Later versions only add to its end. */
#define FIRST_VALUE_SIZE (offsetof(onnxcc_value, release_state) + sizeof(void *))

/* Memory that only grows. */
struct slot {
  char *data;
  int64_t capacity;
};

struct input {
  const void *data;
  const int64_t *shape;
};

struct onnxcc_context {
  onnxcc_options options;
  onnxcc_status creation; /* a context that failed to be created only reports why */
  atomic_flag is_running;
  atomic_int status;
  char error[MAX_ERROR_LENGTH];
  struct pool *pool;
  struct slot scratch;
  struct slot *slots;
  struct input *inputs;
  onnxcc_value *outputs;
};

/* errors.c. Only a run's first failure is kept. Both return the status of the run. */
__attribute__((format(printf, 3, 4))) static onnxcc_status
fail(onnxcc_context *context, onnxcc_status status, const char *format, ...);
static onnxcc_status fail_with_values(onnxcc_context *context, onnxcc_status status,
                                      const char *message, const int64_t *values);

static inline bool has_failed(const onnxcc_context *context) {
  return atomic_load_explicit(&context->status, memory_order_relaxed) != ONNXCC_OK;
}

/* cpu.c */
static const char *missing_cpu_feature(const char *const *features);
static int available_cpus(void);

/* values.c */
static onnxcc_value *value_at(const onnxcc_value *values, size_t index);
static onnxcc_status check_values(onnxcc_context *context, const char *role,
                                  const onnxcc_value *values, size_t count, int64_t wanted);
static onnxcc_status accept_input(onnxcc_context *context, size_t index, const onnxcc_value *value);
