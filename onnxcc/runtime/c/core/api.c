/* The functions that a library exports. onnxcc.h documents them. */
#include <stdlib.h>
#include <string.h>

#include "context.h"

int32_t onnxcc_api_version(void) { return ONNXCC_API_VERSION; }

onnxcc_device onnxcc_library_device(void) { return onnxcc_model.device ? ONNXCC_CUDA : ONNXCC_CPU; }

int32_t onnxcc_is_simulated(void) { return onnxcc_model.device && onnxcc_model.device->simulator; }

size_t onnxcc_input_count(void) { return (size_t)onnxcc_model.input_count; }

size_t onnxcc_output_count(void) { return (size_t)onnxcc_model.output_count; }

const onnxcc_port *onnxcc_input(size_t index) {
  return index < onnxcc_input_count() ? onnxcc_model.inputs[index]->described : NULL;
}

const onnxcc_port *onnxcc_output(size_t index) {
  return index < onnxcc_output_count() ? onnxcc_model.outputs[index]->described : NULL;
}

static onnxcc_status set_up_threads(onnxcc_context *context) {
  onnxcc_options *own = &context->options;
  const onnxcc_pool *pool = own->pool;
  if (pool && (pool->struct_size < sizeof *pool || pool->threads < 1 || !pool->run))
    return fail(context, ONNXCC_INVALID_ARGUMENT,
                "the pool needs its struct_size, at least one thread and a function to run");
  if (pool && (own->threads == 0 || own->threads > pool->threads))
    own->threads = pool->threads < MAX_THREADS ? pool->threads : MAX_THREADS;
  if (own->threads == 0)
    own->threads = default_threads();
  if (!pool)
    own->pool = context->own_pool = onnxcc_pool_create(own->threads);
  context->pool = own->pool;
  context->ranges = system_allocate((size_t)own->threads * sizeof *context->ranges);
  return own->pool && context->ranges ? ONNXCC_OK
                                         : fail(context, ONNXCC_OUT_OF_MEMORY, "out of memory");
}

static onnxcc_status set_up(onnxcc_context *context, const onnxcc_options *options,
                            const struct launcher *launcher) {
  onnxcc_options *own = &context->options;
  if (options && options->struct_size < offsetof(onnxcc_options, allocate))
    return fail(context, ONNXCC_INVALID_ARGUMENT,
                "the options have a wrong struct_size: start them from ONNXCC_OPTIONS_INIT");
  if (options)
    memcpy(own, options, options->struct_size < sizeof *own ? options->struct_size : sizeof *own);
  if (own->threads < 0 || own->threads > MAX_THREADS)
    return fail(context, ONNXCC_INVALID_ARGUMENT, "the thread count %d is not between 0 and %d",
                own->threads, MAX_THREADS);
  if (own->device_id < 0)
    return fail(context, ONNXCC_INVALID_ARGUMENT, "the device_id is negative");
  if (set_up_threads(context))
    return status_of(context);
  const char *missing = missing_cpu_feature(onnxcc_model.cpu_features[0]);
  if (missing)
    return fail(context, ONNXCC_UNSUPPORTED_CPU,
                "the model was compiled for a CPU with %s instructions, which this one lacks: "
                "compile it on this machine, or for a portable target",
                missing);
  for (int variant = 1; onnxcc_model.cpu_features[variant]; variant++)
    if (!missing_cpu_feature(onnxcc_model.cpu_features[variant]))
      context->isa_variants |= 1 << variant;
  context->slots = calloc((size_t)onnxcc_model.slot_count + 1, sizeof *context->slots);
  context->inputs = calloc(onnxcc_input_count() * PARTS + 1, sizeof *context->inputs);
  context->staging = calloc(onnxcc_output_count() + 1, sizeof *context->staging);
  context->extents =
      calloc(onnxcc_input_count() + onnxcc_output_count() + 1, sizeof *context->extents);
  if (!context->slots || !context->inputs || !context->staging || !context->extents)
    return fail(context, ONNXCC_OUT_OF_MEMORY, "out of memory");
  if (onnxcc_model.device)
    open_device(context, launcher);
  return status_of(context);
}

static onnxcc_status create_context(const onnxcc_options *options, const struct launcher *launcher,
                                    onnxcc_context **context) {
  if (!context)
    return ONNXCC_INVALID_ARGUMENT;
  if (!(*context = calloc(1, sizeof **context)))
    return ONNXCC_OUT_OF_MEMORY;
  (*context)->generator = &(*context)->own_generator;
  return (*context)->creation = set_up(*context, options, launcher);
}

onnxcc_status onnxcc_context_create(const onnxcc_options *options, onnxcc_context **context) {
  return create_context(options, NULL, context);
}

static void release_on_host(onnxcc_context *context) {
  for (int64_t i = 0; context->slots && i < onnxcc_model.slot_count; i++)
    if (!context->slots[i].is_on_device)
      free_slot(context, &context->slots[i]);
  for (size_t i = 0; context->inputs && i < onnxcc_input_count() * PARTS; i++)
    free_slot(context, &context->inputs[i].copy);
  for (size_t i = 0; context->staging && i < onnxcc_output_count(); i++)
    free_slot(context, &context->staging[i].slot);
  free_slot(context, &context->scratch);
  release_strings(context);
  release_segment(context);
}

void onnxcc_context_free(onnxcc_context *context) {
  if (!context)
    return;
  onnxcc_pool_free(context->own_pool);
  release_generation(context);
  if (context->device)
    close_device(context);
  release_on_host(context);
  system_free(context->ranges);
  free(context->slots);
  free(context->inputs);
  free(context->staging);
  free(context->extents);
  free(context);
}

static void compute(onnxcc_context *context, const onnxcc_value *inputs) {
  bool shares_device_memory = false, shares_host_memory = false;
  for (size_t i = 0; i < onnxcc_input_count(); i++) {
    if (has_failed(context) || accept_input(context, i, value_at(inputs, i)))
      return;
    shares_device_memory |= context->inputs[i * PARTS].on_device != NULL;
    shares_host_memory |= context->inputs[i * PARTS].on_device == NULL;
  }
  if (context->run.targets && accept_output_buffers(context, inputs))
    return;
  for (size_t i = 0; i < onnxcc_output_count(); i++)
    shares_device_memory |= value_at(context->outputs, i)->device == ONNXCC_CUDA;
  if (shares_device_memory)
    follow_stream(context, context->options.stream);
  /* Inputs in host memory are read at once, so the caller's stream must finish writing them. */
  if (shares_host_memory && context->follows_stream)
    drain_device(context);
  context->follows_stream = false;
  onnxcc_model.main(context, onnxcc_model.weights);
  if (context->device)
    finish_on_device(context);
  if (context->run.targets)
    copy_staged_outputs(context);
}

static void run(onnxcc_context *context, const onnxcc_value *inputs, size_t input_count,
                onnxcc_value *outputs, size_t output_count) {
  if (check_values(context, "output", outputs, output_count, onnxcc_model.output_count))
    return;
  for (size_t i = 0; i < output_count; i++) {
    onnxcc_value empty = {.struct_size = outputs->struct_size};
    if (value_at(outputs, i)->device == ONNXCC_CUDA && may_lie_on_device(context, onnxcc_output(i)))
      empty.device = ONNXCC_CUDA;
    memcpy(value_at(outputs, i), &empty, FIRST_VALUE_SIZE);
  }
  if (must_stop(context) || (context->device && !reaches_device(context)) ||
      check_values(context, "input", inputs, input_count, onnxcc_model.input_count))
    return;
  context->outputs = outputs;
  begin_strings(context);
  compute(context, inputs);
  end_strings(context);
  for (size_t i = 0; i < output_count; i++)
    if (has_failed(context) || value_at(outputs, i)->kind == ONNXCC_NONE)
      onnxcc_value_free(value_at(outputs, i));
}

static onnxcc_status begin_call(onnxcc_context *context) {
  if (!context)
    return ONNXCC_INVALID_ARGUMENT;
  if (context->creation != ONNXCC_OK)
    return context->creation;
  if (atomic_exchange(&context->is_running, true))
    return ONNXCC_INVALID_ARGUMENT; /* the message belongs to the run that is under way */
  atomic_store(&context->status, ONNXCC_OK);
  context->error[0] = '\0';
  return ONNXCC_OK;
}

static onnxcc_status end_call(onnxcc_context *context) {
  onnxcc_status status = status_of(context);
  atomic_store(&context->is_running, false);
  return status;
}

static onnxcc_status run_watched(onnxcc_context *context, const onnxcc_value *inputs,
                                 size_t input_count, onnxcc_value *outputs, size_t output_count,
                                 const onnxcc_run_options *options, struct watch *watch) {
  onnxcc_status refusal = begin_call(context);
  if (refusal)
    return refusal;
  bool has_options = options && options->struct_size >= sizeof *options;
  if (options && !has_options)
    fail(context, ONNXCC_INVALID_ARGUMENT,
         "the options have a wrong struct_size: start them from ONNXCC_RUN_OPTIONS_INIT");
  context->run = has_options ? *options : (onnxcc_run_options)ONNXCC_RUN_OPTIONS_INIT;
  context->watch = watch;
  run(context, inputs, input_count, outputs, output_count);
  return end_call(context);
}

onnxcc_status onnxcc_run_with(onnxcc_context *context, const onnxcc_value *inputs,
                              size_t input_count, onnxcc_value *outputs, size_t output_count,
                              const onnxcc_run_options *options) {
  return run_watched(context, inputs, input_count, outputs, output_count, options, NULL);
}

onnxcc_status onnxcc_run(onnxcc_context *context, const onnxcc_value *inputs, size_t input_count,
                         onnxcc_value *outputs, size_t output_count) {
  return run_watched(context, inputs, input_count, outputs, output_count, NULL, NULL);
}

size_t onnxcc_workspace_size(const onnxcc_context *context, onnxcc_device device) {
  bool is_known = context && (device == ONNXCC_CPU || device == ONNXCC_CUDA);
  return is_known ? (size_t)context->workspace_bytes[device] : 0;
}

onnxcc_status onnxcc_workspace_release(onnxcc_context *context) {
  onnxcc_status refusal = begin_call(context);
  if (refusal)
    return refusal;
  release_generation(context);
  if (context->device && reaches_device(context))
    release_on_device(context);
  release_on_host(context);
  return end_call(context);
}

onnxcc_status onnxcc_follow_stream(onnxcc_context *context, void *stream) {
  onnxcc_status refusal = begin_call(context);
  if (refusal)
    return refusal;
  if (context->device && reaches_device(context)) {
    follow_stream(context, stream);
    context->follows_stream = true;
  }
  return end_call(context);
}

/* Swaps a context's pool for one as large, from any thread. Returns whether a run may still be
 * using the old pool. Private to the Python binding. */
static bool move_to_pool(onnxcc_context *context, onnxcc_pool *pool) {
  atomic_store(&context->pool, pool);
  return atomic_load(&context->is_running);
}

/* Makes the context draw random numbers from `generator`, which must outlive it. Private to the
 * Python binding. */
static void share_generator(onnxcc_context *context, struct generator *generator) {
  context->generator = generator;
}

void onnxcc_value_free(onnxcc_value *value) {
  if (!value || !value->data)
    return;
  if (value->release)
    value->release(value->release_state, value->data);
  free((void *)value->items);
  value->kind = ONNXCC_NONE;
  value->data = NULL;
  value->items = NULL;
  value->item_count = 0;
}

const char *onnxcc_last_error(const onnxcc_context *context) {
  return context ? context->error : "there is no context";
}
