/* Generation, which only the library of a language model has.
 *
 * A context keeps a KV cache with the tokens of its last prompt and reply. A new prompt reuses the
 * part that it starts with, so a conversation passes its whole history each time. The cache grows
 * with the text, and is part of the context's workspace.
 */
#ifndef ONNXCC_GENERATE_H
#define ONNXCC_GENERATE_H

/* Why a reply ended. */
typedef enum onnxcc_finish {
  ONNXCC_UNFINISHED = 0,    /* it goes on, or the callback or a failure cut it short */
  ONNXCC_FINISH_STOP = 1,   /* the model chose a stop id, which is no part of the reply */
  ONNXCC_FINISH_LENGTH = 2, /* it has `max_tokens` tokens */
  ONNXCC_FINISH_CONTEXT = 3 /* the prompt and the reply fill the context */
} onnxcc_finish;

/* The sampler applies the repetition penalty, the temperature, top-k, top-p and min-p in that order.
 * ONNXCC_GENERATE_OPTIONS_INIT turns each of them off. */
typedef struct onnxcc_generate_options {
  uint32_t struct_size;
  int64_t max_tokens;        /* -1 for no limit */
  double temperature;        /* 0 takes the likeliest token */
  int64_t top_k;             /* keep this many of the likeliest tokens; 0 for all */
  double top_p;              /* keep the likeliest tokens that add up to this probability */
  double min_p;              /* keep the tokens with this share of the likeliest one's probability */
  double repetition_penalty; /* above 1, makes the tokens of the prompt and the reply less likely */
  int64_t seed;              /* -1 for a new one each time */
  int64_t context_length;    /* a lower limit than the model's, or 0 */
  int64_t prefill_chunk;     /* the most tokens of the prompt in one step; 0 for the default */
  int64_t stop_id_count;     /* -1 for the model's own stop ids */
  const int64_t *stop_ids;
  const volatile int32_t *cancel; /* as in onnxcc_run_options; must outlive the reply */
} onnxcc_generate_options;

#define ONNXCC_GENERATE_OPTIONS_INIT \
  {sizeof(onnxcc_generate_options), -1, 0, 0, 1, 0, 1, -1, 0, 0, -1, 0, 0}

/* Gets each token of a reply, on the calling thread. It returns 0 to go on. */
typedef int onnxcc_token_callback(void *state, int64_t token);

#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The most tokens of a prompt and its reply together. */
ONNXCC_API int64_t onnxcc_context_length(void);

/* Token ids lie from 0 to one below this. */
ONNXCC_API int64_t onnxcc_vocabulary_size(void);

/* Continues `prompt`, and gives each new token to `on_token`. `options` and `finish` may be NULL. */
ONNXCC_API onnxcc_status onnxcc_generate(onnxcc_context *context, const int64_t *prompt,
                                         size_t length, const onnxcc_generate_options *options,
                                         onnxcc_token_callback *on_token, void *state,
                                         onnxcc_finish *finish);

/* Begins a reply that onnxcc_generate_next computes. It copies the prompt and the stop ids. */
ONNXCC_API onnxcc_status onnxcc_generate_start(onnxcc_context *context, const int64_t *prompt,
                                               size_t length,
                                               const onnxcc_generate_options *options);

/* Gives the next `token`, or else -1 and the reason in `finish`. The first call reads the prompt.
 * After ONNXCC_CANCELLED, another call goes on where that one stopped. */
ONNXCC_API onnxcc_status onnxcc_generate_next(onnxcc_context *context, int64_t *token,
                                              onnxcc_finish *finish);

/* How many tokens at the start of `prompt` an idle context would take from its cache. */
ONNXCC_API size_t onnxcc_cached_prefix(const onnxcc_context *context, const int64_t *prompt,
                                       size_t length);

#ifdef __cplusplus
}
#endif
