/* The services for a host program that uses a GPU, beside core/services.h. Addresses are the
 * device's unless they are called `host`. After a failure, these do nothing and return zero. */
#pragma once

#include "../core/context.h"
#include "launcher.h"

/* The bit of the image that is loaded, by its number. */
int64_t onnxcc_rt_device_isa_variants(onnxcc_context *context);

/* The device's copy of `device_code.weights`. All contexts on one device share it. */
const void *onnxcc_rt_device_weights(onnxcc_context *context);

/* An input's part on the device: the caller's memory if that can be used in place, or a copy. */
const void *onnxcc_rt_device_input(onnxcc_context *context, int64_t index, int64_t bytes);

/* Where to compute an output: memory for the caller if the output is wanted on the device, or else
 * the context's workspace. It stays valid for the whole run. */
void *onnxcc_rt_device_output(onnxcc_context *context, int64_t index, int64_t bytes,
                              const int64_t *shape);

/* Hands an output over, on the device or on the host as the caller asked. Unless `source` is what
 * `onnxcc_rt_device_output` gave for it, it is copied. */
void onnxcc_rt_device_deliver(onnxcc_context *context, int64_t index, const void *source,
                              int64_t bytes, const int64_t *shape);

/* The device's versions of the services in core/services.h. A slot is on either the host or the
 * device, and `onnxcc_rt_swap` serves both kinds. */
void *onnxcc_rt_device_reserve(onnxcc_context *context, int64_t slot, int64_t bytes);
void *onnxcc_rt_device_extend(onnxcc_context *context, int64_t slot, int64_t kept, int64_t bytes);
void onnxcc_rt_device_copy(onnxcc_context *context, void *destination, const void *source,
                           int64_t bytes);
int64_t onnxcc_rt_device_read(onnxcc_context *context, const void *source, int64_t bytes);

void onnxcc_rt_upload(onnxcc_context *context, void *destination, const void *host, int64_t bytes);
void onnxcc_rt_download(onnxcc_context *context, void *host, const void *source, int64_t bytes);

/* How many multiprocessors the GPU has. */
int64_t onnxcc_rt_device_processors(onnxcc_context *context);

/* See `LaunchGridOp`. The kernel is passed four parameters before the `count` arguments, of which
 * the last `map_count` are what `onnxcc_rt_device_tensor_map` gave. */
void onnxcc_rt_device_launch(onnxcc_context *context, int64_t items, int64_t shared_bytes,
                             int64_t scratch_bytes, int64_t kernel, int64_t threads, int64_t count,
                             int64_t map_count, const int64_t *arguments);

/* A tensor map in the host's memory, valid until the next call with the same `site`. */
const int64_t *onnxcc_rt_device_tensor_map(onnxcc_context *context, int64_t site, void *address,
                                           const struct tensor_view *view);

/* The steps of a trial, in order: see trials.c. `admit` says whether an unproven kernel that
 * `applies` to these sizes may run, or is on trial. Then the host program calls `watch` for each
 * output, launches the kernel, calls `set_aside`, launches the plain kernel, and calls `judge`. */
int64_t onnxcc_rt_device_admit(onnxcc_context *context, int64_t number, int64_t applies);
void onnxcc_rt_device_watch(onnxcc_context *context, void *address, int64_t bytes, int64_t type);
void onnxcc_rt_device_set_aside(onnxcc_context *context);
void onnxcc_rt_device_judge(onnxcc_context *context, const char *kernel);
