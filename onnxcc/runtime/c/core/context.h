/* A context, and the functions that the runtime's files share. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "model.h"
#include "../python/provider.h"
#include "../os/system.h"

enum { HANDLE_BYTES = sizeof(int64_t) }; /* of a string in generated code */

enum { MAX_ERROR_LENGTH = 1024, MAX_THREADS = 4096 };

/* The size of a value in version 1 of the API. Later versions only add to its end. */
#define FIRST_VALUE_SIZE (offsetof(onnxcc_value, item_count) + sizeof(size_t))

/* A block of the workspace. It only grows, until the workspace is released. */
struct slot {
  char *data;
  int64_t capacity;
  bool is_on_device;
};

/* Generated code sees a value as up to three tensors. ELEMENTS is the data, concatenated for a
 * sequence. ROWS has a row for each item of a sequence: its rank, then its sizes padded with ones.
 * PRESENT says whether an optional holds a value. */
enum { ELEMENTS, ROWS, PRESENT, PARTS };
enum { ROW_LENGTH = 1 + ONNXCC_MAX_RANK };

/* One part of an input. */
struct input {
  const void *data;
  int64_t shape[ONNXCC_MAX_RANK];
  struct slot copy; /* holds the data where the caller's cannot be used in place */
  const void *on_device;   /* the caller's device memory, or this run's copy */
  int64_t unfetched_bytes; /* its size until it is downloaded to the host, then 0 */
};

/* Holds an output that cannot be computed directly in the caller's memory. */
struct staging_copy {
  struct slot slot;
  bool is_used;
  size_t handle_count; /* for an output of strings, which is computed as their handles */
};

/* The interned strings. See strings.c. */
struct string_table {
  struct slot bytes, strings, buckets;
  int64_t byte_count, count;
  uint32_t bucket_count;
  uint64_t seed;
};

/* The addresses that a caller's tensor covers. Any other value covers none. */
struct extent {
  uint64_t start, bytes;
  int32_t device;
};

/* One thread's range of a kernel's work items. */
struct range {
  alignas(CACHE_LINE) _Atomic int64_t next;
  int64_t end;
};

/* A hook that the calling thread polls to learn whether the run must stop. */
struct watch {
  bool (*wants_stop)(struct watch *watch);
  int64_t due;
};

/* The state of the random operators. Several contexts may share one. */
struct generator {
  _Atomic uint64_t is_seeded, seed; /* for the nodes without a seed of their own */
  _Atomic uint64_t drawn[2];        /* the keys drawn by unseeded nodes, and by seeded ones */
};

struct onnxcc_context {
  onnxcc_options options;
  onnxcc_status creation; /* a context that failed to be created only reports why */
  atomic_bool is_running;
  atomic_int status;
  char error[MAX_ERROR_LENGTH];
  int isa_variants; /* bit i: this processor has all of the model's cpu_features[i] */
  struct generator *generator, own_generator;
  bool follows_stream; /* onnxcc_follow_stream was called since the last run */
  onnxcc_run_options run;
  struct watch *watch;
  onnxcc_pool *_Atomic pool;
  onnxcc_pool *own_pool; /* unless the options named one */
  struct range *ranges; /* one for each thread */
  _Atomic int64_t workspace_bytes[ONNXCC_CUDA + 1];
  struct slot scratch;
  struct slot *slots;
  struct input *inputs; /* PARTS for each port */
  onnxcc_value *outputs;
  struct staging_copy *staging; /* one for each output */
  struct extent *extents;       /* of each input, and then of each output's buffer */
  struct string_table strings;
  struct python python;
  struct segment *segment;     /* NULL until a parallel build records a task */
  struct device *device; /* NULL without work for a GPU */
  struct generation *generation; /* NULL until a language model starts a reply */
};

/* errors.c. Only a run's first failure is kept. Both return the status of the run. */
__attribute__((format(printf, 3, 4))) static onnxcc_status
fail(onnxcc_context *context, onnxcc_status status, const char *format, ...);
static onnxcc_status fail_with_values(onnxcc_context *context, onnxcc_status status,
                                      const char *message, const int64_t *values);

static inline bool has_failed(const onnxcc_context *context) {
  return atomic_load_explicit(&context->status, memory_order_relaxed) != ONNXCC_OK;
}

static inline onnxcc_status status_of(const onnxcc_context *context) {
  return (onnxcc_status)atomic_load(&context->status);
}

/* cpu.c */
static const char *missing_cpu_feature(const char *const *features);
static void spin_hint(void);

/* services.c. Grows a slot to `bytes`, preserving the first `kept`. NULL after a failure. */
static void *grow(onnxcc_context *context, struct slot *slot, int64_t bytes, int64_t kept);
/* As `grow`, even in a run that has failed. */
static void *enlarge(onnxcc_context *context, struct slot *slot, int64_t bytes, int64_t kept);
static void free_slot(onnxcc_context *context, struct slot *slot);
static int64_t take_rank(const onnxcc_port *port, const int64_t **shape);

/* strings.c, where no_strings.c has stubs for a library without strings. The table is usable from
 * `begin_strings` until `end_strings`, which turns the outputs' handles into strings. */
static void begin_strings(onnxcc_context *context);
static void end_strings(onnxcc_context *context);
static void release_strings(onnxcc_context *context);
/* Gives each `onnxcc_string` of the input `port` its handle. False after a failure. */
static bool intern_strings(onnxcc_context *context, const char *port, const void *strings,
                           int64_t count, int64_t *handles);

/* threads/launches.c. Whether the run has failed or was cancelled. For the calling thread only. */
static bool must_stop(onnxcc_context *context);

/* threads/tasks.c */
static void release_segment(onnxcc_context *context);

/* threads/pool.c */
static int default_threads(void);

/* output_buffers.c. The caller's buffer for an output, or NULL if it gave none. */
static const onnxcc_value *output_buffer(const onnxcc_context *context, size_t index);
static onnxcc_status accept_output_buffers(onnxcc_context *context, const onnxcc_value *inputs);
/* Whether the caller's buffer may be written only when the run ends. */
static bool is_deferred(const onnxcc_context *context, size_t index);
/* Where to compute an output. Fails the run unless the caller's buffer has this shape. */
static void *claim_output_buffer(onnxcc_context *context, size_t index, const int64_t *shape);
static void copy_staged_outputs(onnxcc_context *context);

/* gpu/, where no_device.c has stubs for CPU-only libraries. A NULL `launcher` means the driver. */
static void open_device(onnxcc_context *context, const struct launcher *launcher);
static void close_device(onnxcc_context *context);
/* Whether the GPU is usable. It is not in the child of a fork, which fails the context. */
static bool reaches_device(onnxcc_context *context);
static void release_on_device(onnxcc_context *context);
static void follow_stream(onnxcc_context *context, void *stream);
static void drain_device(onnxcc_context *context);
static void submit(onnxcc_context *context);
static void wait_for_device(onnxcc_context *context);
static void finish_on_device(onnxcc_context *context);
static void fetch_input(onnxcc_context *context, struct input *input);
/* Where the host computes an output that is wanted on the device. */
static void *stage_output(onnxcc_context *context, int64_t index, int64_t bytes,
                          const int64_t *shape);
static onnxcc_function device_binding(const char *name);

/* llm/, where no_generation.c has stubs for other models. */
static void release_generation(onnxcc_context *context);
static onnxcc_function generation_binding(const char *name);

/* values.c */
static int64_t type_size(int64_t type);
static bool may_lie_on_device(const onnxcc_context *context, const onnxcc_port *port);
static int64_t element_count(const onnxcc_value *tensor);
static int64_t size_in_bytes(const onnxcc_value *tensor);
static onnxcc_value *value_at(const onnxcc_value *values, size_t index);
static onnxcc_status check_values(onnxcc_context *context, const char *role,
                                  const onnxcc_value *values, size_t count, int64_t wanted);
static onnxcc_status accept_input(onnxcc_context *context, size_t index, const onnxcc_value *value);
