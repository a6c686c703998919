/* The services that generated code may call. After a failure, they do nothing and return zero. */
#pragma once

#include "context.h"

typedef void kernel_entry(onnxcc_context *context, void *scratch, int64_t first, int64_t end,
                          const void *arguments);

int64_t onnxcc_rt_threads(onnxcc_context *context);
int64_t onnxcc_rt_isa_variants(onnxcc_context *context);

/* `index` counts the parts of all inputs. */
const void *onnxcc_rt_input(onnxcc_context *context, int64_t index);
int64_t onnxcc_rt_input_size(onnxcc_context *context, int64_t index, int64_t axis);

/* The memory of an output. The first call of a run allocates it for the caller. */
void *onnxcc_rt_output(onnxcc_context *context, int64_t index, int64_t bytes, const int64_t *shape);

/* Cuts an output that holds the elements of a sequence into its items. */
void onnxcc_rt_output_rows(onnxcc_context *context, int64_t index, const int64_t *rows,
                           int64_t count);

/* Makes an optional output empty, unless the flag is set. */
void onnxcc_rt_output_present(onnxcc_context *context, int64_t index, const bool *flag);

/* A slot's memory, of at least `bytes`. Its contents are lost if it has to grow. */
void *onnxcc_rt_reserve(onnxcc_context *context, int64_t slot, int64_t bytes);

/* Grows a slot, preserving its first `kept` bytes. Returns room for `bytes` more after them. */
void *onnxcc_rt_extend(onnxcc_context *context, int64_t slot, int64_t kept, int64_t bytes);

void onnxcc_rt_swap(onnxcc_context *context, int64_t slot, int64_t other);
void onnxcc_rt_copy(onnxcc_context *context, void *destination, const void *source, int64_t bytes);

/* Whether two addresses on one device differ. */
int64_t onnxcc_rt_differ(onnxcc_context *context, const void *first, const void *second);

/* Reads a flag or an integer that a kernel has computed. Returns 0 once the run is cancelled, which
 * ends any loop. */
int64_t onnxcc_rt_read(onnxcc_context *context, const void *source, int64_t bytes);

/* Writes a new key for random numbers. A fresh context repeats the keys that are `repeatable`. */
void onnxcc_rt_random(onnxcc_context *context, uint64_t *key, int64_t repeatable);

/* In a message, "{}" stands for the next of `values` and "{{" for a brace. */
void onnxcc_rt_check(onnxcc_context *context, int64_t condition, int64_t status,
                     const char *message, const int64_t *values);
void onnxcc_rt_fail(onnxcc_context *context, const char *message, const int64_t *values);

void onnxcc_rt_launch(onnxcc_context *context, int64_t items, int64_t grain, int64_t scratch_bytes,
                      kernel_entry *kernel, const void *arguments);
