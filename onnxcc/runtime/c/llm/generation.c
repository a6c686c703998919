/* The generation loop. generate.h documents its functions. */
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

/* Enough rows for the GEMMs to reach their speed. The workspace grows in proportion. */
enum { PREFILL_CHUNK = 256 };

int64_t onnxcc_context_length(void) { return onnxcc_language.context_length; }

int64_t onnxcc_vocabulary_size(void) { return onnxcc_output(LOGITS_OUTPUT)->shape[0]; }

static int64_t *tokens_of(const struct generation *own) { return (int64_t *)own->tokens.data; }

/* Long rope turns every token by other angles once the text is long, which spoils the cache. */
static bool needs_long_angles(int64_t length) {
  return onnxcc_language.rope_switch && length > onnxcc_language.rope_switch;
}

size_t onnxcc_cached_prefix(const onnxcc_context *context, const int64_t *prompt, size_t length) {
  const struct generation *own = context && prompt ? context->generation : NULL;
  if (!own || own->has_long_angles != needs_long_angles((int64_t)length))
    return 0;
  size_t shared = 0;
  /* The last token is always run, for its logits. */
  while (shared + 1 < length && shared < (size_t)own->cached &&
         tokens_of(own)[shared] == prompt[shared])
    shared++;
  return shared;
}

static void release_generation(onnxcc_context *context) {
  struct generation *own = context->generation;
  if (!own)
    return;
  free_caches(context, own->caches);
  free_slot(context, &own->tokens);
  free_slot(context, &own->stop_ids);
  free_slot(context, &own->sampler_memory);
  free(own);
  context->generation = NULL;
}

static onnxcc_value vector_of(onnxcc_type type, void *data, int64_t length) {
  return (onnxcc_value){sizeof(onnxcc_value), ONNXCC_TENSOR, .type = type, .rank = 1,
                        .shape = {length}, .data = data};
}

static onnxcc_status set_up_generation(onnxcc_context *context) {
  size_t values = onnxcc_input_count() + 2 * onnxcc_output_count();
  struct generation *own = calloc(1, sizeof *own + values * sizeof(onnxcc_value));
  if (!(context->generation = own))
    return fail(context, ONNXCC_OUT_OF_MEMORY, "out of memory");
  int64_t vocabulary = onnxcc_vocabulary_size();
  if (!grow(context, &own->sampler_memory, sampler_bytes(vocabulary), 0)) {
    release_generation(context);
    return status_of(context);
  }
  own->sampler = sampler_in(own->sampler_memory.data, vocabulary);
  own->inputs = (onnxcc_value *)(own + 1);
  own->outputs = own->inputs + onnxcc_input_count();
  own->targets = own->outputs + onnxcc_output_count();
  for (size_t i = 0; i < onnxcc_output_count(); i++)
    own->outputs[i].struct_size = sizeof(onnxcc_value);
  own->inputs[POSITION_INPUT] = vector_of(ONNXCC_INT64, &own->cached, 1);
  own->targets[LOGITS_OUTPUT] = vector_of(ONNXCC_FLOAT32, own->sampler.logits, vocabulary);
  return ONNXCC_OK;
}

/* What is wrong with the options, or NULL. The comparisons refuse NaN too. */
static const char *fault_in(const onnxcc_generate_options *options) {
  if (options->struct_size < sizeof *options)
    return "the options have a wrong struct_size: start them from ONNXCC_GENERATE_OPTIONS_INIT";
  if (!(0 <= options->temperature && options->temperature <= DBL_MAX))
    return "temperature must be a finite number, 0 or more";
  if (!(0 <= options->top_p && options->top_p <= 1))
    return "top_p must be from 0 to 1";
  if (!(0 <= options->min_p && options->min_p <= 1))
    return "min_p must be from 0 to 1";
  if (!(0 < options->repetition_penalty && options->repetition_penalty <= DBL_MAX))
    return "repetition_penalty must be a finite number above 0";
  if (options->top_k < 0 || options->context_length < 0 || options->prefill_chunk < 0)
    return "top_k, context_length and prefill_chunk must not be negative";
  if (options->max_tokens < -1 || options->seed < -1 || options->stop_id_count < -1)
    return "max_tokens, seed and stop_id_count must not be below -1";
  if (options->stop_id_count > INT32_MAX || (options->stop_id_count > 0 && !options->stop_ids))
    return "stop_ids must hold stop_id_count ids";
  return NULL;
}

static onnxcc_generate_options with_defaults(onnxcc_generate_options options) {
  if (!options.context_length || options.context_length > onnxcc_language.context_length)
    options.context_length = onnxcc_language.context_length;
  if (!options.prefill_chunk)
    options.prefill_chunk = PREFILL_CHUNK;
  if (options.stop_id_count < 0) {
    options.stop_id_count = onnxcc_language.stop_id_count;
    options.stop_ids = onnxcc_language.stop_ids;
  }
  return options;
}

static onnxcc_status check_prompt(onnxcc_context *context, const int64_t *prompt, size_t length,
                                  int64_t limit) {
  if (!prompt || !length)
    return fail(context, ONNXCC_INVALID_INPUT, "the prompt is empty: it needs at least one token");
  if ((uint64_t)length > (uint64_t)limit)
    return fail(context, ONNXCC_INVALID_INPUT,
                "the prompt has %zu tokens, but the context holds %" PRId64, length, limit);
  int64_t vocabulary = onnxcc_vocabulary_size();
  for (size_t i = 0; i < length; i++)
    if (prompt[i] < 0 || prompt[i] >= vocabulary)
      return fail(context, ONNXCC_INVALID_INPUT,
                  "token %zu of the prompt is %" PRId64 ", not an id from 0 to %" PRId64, i,
                  prompt[i], vocabulary - 1);
  return ONNXCC_OK;
}

/* Writes ids after the first `kept` of a slot, which grows by doubling. */
static bool put_ids(onnxcc_context *context, struct slot *slot, int64_t kept, const int64_t *ids,
                    int64_t count) {
  int64_t start = kept * (int64_t)sizeof *ids, bytes = count * (int64_t)sizeof *ids;
  if (grow(context, slot, extended_size(slot, start, bytes), start))
    onnxcc_rt_copy(context, slot->data + start, ids, bytes);
  return !has_failed(context);
}

static void start_reply(onnxcc_context *context, const int64_t *prompt, size_t length,
                        const onnxcc_generate_options *given) {
  if (!context->generation && set_up_generation(context))
    return;
  struct generation *own = context->generation;
  own->has_started = false;
  if (fault_in(given)) {
    fail(context, ONNXCC_INVALID_ARGUMENT, "%s", fault_in(given));
    return;
  }
  own->options = with_defaults(*given);
  if (check_prompt(context, prompt, length, own->options.context_length))
    return;
  own->cached = (int64_t)onnxcc_cached_prefix(context, prompt, length);
  own->length = own->prompt_length = (int64_t)length;
  own->finish = ONNXCC_UNFINISHED;
  own->sampler.random = (uint64_t)given->seed;
  if (given->seed < 0)
    onnxcc_rt_random(context, &own->sampler.random, false);
  own->has_started =
      put_ids(context, &own->tokens, own->cached, prompt + own->cached, own->length - own->cached) &&
      put_ids(context, &own->stop_ids, 0, own->options.stop_ids, own->options.stop_id_count);
}

onnxcc_status onnxcc_generate_start(onnxcc_context *context, const int64_t *prompt, size_t length,
                                    const onnxcc_generate_options *options) {
  static const onnxcc_generate_options DEFAULTS = ONNXCC_GENERATE_OPTIONS_INIT;
  onnxcc_status refusal = begin_call(context);
  if (refusal)
    return refusal;
  start_reply(context, prompt, length, options ? options : &DEFAULTS);
  return end_call(context);
}

/* Runs the tokens that the caches lack, in chunks. That leaves the logits of the last one. */
static onnxcc_status catch_up(onnxcc_context *context) {
  struct generation *own = context->generation;
  if ((context->device && !reaches_device(context)) || reserve_caches(context, own->length))
    return status_of(context);
  context->run = (onnxcc_run_options){sizeof context->run, own->options.cancel, own->targets};
  bool is_long = needs_long_angles(own->length);
  own->cached = is_long == own->has_long_angles ? least(own->cached, own->length - 1) : 0;
  own->has_long_angles = is_long;
  while (own->cached < own->length && !has_failed(context)) {
    int64_t count = least(own->length - own->cached, own->options.prefill_chunk);
    if (is_long && !needs_long_angles(own->cached + count)) /* a step's end decides its angles */
      count = onnxcc_language.rope_switch + 1 - own->cached;
    own->inputs[TOKENS_INPUT] = vector_of(ONNXCC_INT64, tokens_of(own) + own->cached, count);
    run(context, own->inputs, onnxcc_input_count(), own->outputs, onnxcc_output_count());
    own->cached += has_failed(context) ? 0 : count;
  }
  return status_of(context);
}

static bool is_stop_id(const struct generation *own, int64_t token) {
  for (int64_t i = 0; i < own->options.stop_id_count; i++)
    if (((const int64_t *)own->stop_ids.data)[i] == token)
      return true;
  return false;
}

/* The next token, or -1 if the reply has ended or the context has failed. */
static int64_t next_token(onnxcc_context *context) {
  struct generation *own = context->generation;
  if (own->length - own->prompt_length == own->options.max_tokens)
    own->finish = ONNXCC_FINISH_LENGTH;
  else if (own->length == own->options.context_length)
    own->finish = ONNXCC_FINISH_CONTEXT;
  if (own->finish || catch_up(context))
    return -1;
  int64_t token = sample(&own->sampler, &own->options, tokens_of(own), own->length);
  if (token < 0)
    fail(context, ONNXCC_RUN_FAILED, "the model's logits after %" PRId64 " tokens %s", own->length,
         token == HAS_NAN ? "hold NaN: its weights may be damaged, or a value has overflowed"
                          : "are all minus infinity");
  else if (is_stop_id(own, token))
    own->finish = ONNXCC_FINISH_STOP;
  else if (put_ids(context, &own->tokens, own->length, &token, 1))
    return tokens_of(own)[own->length++];
  return -1;
}

static onnxcc_status next_watched(onnxcc_context *context, int64_t *token, onnxcc_finish *finish,
                                  struct watch *watch) {
  onnxcc_status refusal = begin_call(context);
  if (refusal)
    return refusal;
  context->watch = watch;
  if (!token || !finish)
    fail(context, ONNXCC_INVALID_ARGUMENT, "there is no place for the token or the finish");
  else if (!context->generation || !context->generation->has_started)
    fail(context, ONNXCC_INVALID_ARGUMENT, "no reply has begun: call onnxcc_generate_start");
  else
    *token = next_token(context), *finish = context->generation->finish;
  return end_call(context);
}

onnxcc_status onnxcc_generate_next(onnxcc_context *context, int64_t *token, onnxcc_finish *finish) {
  return next_watched(context, token, finish, NULL);
}

onnxcc_status onnxcc_generate(onnxcc_context *context, const int64_t *prompt, size_t length,
                              const onnxcc_generate_options *options,
                              onnxcc_token_callback *on_token, void *state, onnxcc_finish *finish) {
  onnxcc_finish reason = ONNXCC_UNFINISHED;
  onnxcc_status status = onnxcc_generate_start(context, prompt, length, options);
  for (int64_t token; !status;)
    if ((status = onnxcc_generate_next(context, &token, &reason)) || reason ||
        (on_token && on_token(state, token)))
      break;
  if (finish)
    *finish = reason;
  return status;
}

/* onnxcc_generate_next, as Python can interrupt it. See python/interrupts.c. */
static int next_for_python(const struct interrupts *python, onnxcc_context *context, int64_t *token,
                           onnxcc_finish *finish) {
  struct python_watch own = leave_python(python);
  return return_to_python(&own, next_watched(context, token, finish, &own.watch));
}

static onnxcc_function generation_binding(const char *name) {
  return strcmp(name, "interruptible-next-1") == 0 ? (onnxcc_function)next_for_python : NULL;
}
