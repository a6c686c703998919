/* What the files of the generation loop share.
 *
 * The model is one step of a decoder. It takes some tokens, their position and the KV caches, and
 * gives the last token's logits and the caches with those tokens' rows written in place. */
#pragma once

#include "../core/services.h"
#include "generate.h"

/* What the compiler tells the loop. lowering/host/description.py writes it. */
struct language {
  int64_t context_length;
  int64_t stop_id_count;
  const int64_t *stop_ids;
  const void *text_files; /* for Python: a ZIP archive of the tokenizer's files, or NULL */
  int64_t text_file_bytes;
  int64_t rope_switch; /* with long rope, the most tokens that use the short angles; else 0 */
};

extern const struct language onnxcc_language;

enum { TOKENS_INPUT, POSITION_INPUT, FIRST_CACHE_INPUT };
enum { LOGITS_OUTPUT, FIRST_CACHE_OUTPUT };

/* Each array has a place for every token of the vocabulary, and then some padding. */
struct sampler {
  int64_t vocabulary;
  float *logits;
  float *weights; /* of the candidates: in proportion to their probabilities */
  int32_t *ids;   /* of the candidates */
  bool *is_penalised;
  uint64_t random;
};

/* One context's conversation. */
struct generation {
  onnxcc_generate_options options; /* of the current reply, with its defaults filled in */
  bool has_started;
  onnxcc_finish finish;
  struct slot tokens; /* the prompt, and the reply so far */
  int64_t length, prompt_length;
  int64_t cached;   /* how many of the tokens have their rows in the caches */
  int64_t capacity; /* how many rows the caches have */
  bool has_long_angles; /* whether those rows were computed for a text beyond `rope_switch` */
  struct slot stop_ids, sampler_memory;
  struct sampler sampler;
  struct slot *caches;
  onnxcc_value *inputs, *outputs, *targets;
};

/* caches.c */
static size_t cache_count(void);
/* Grows the caches to at least `rows`, and binds each to its input and its output. */
static onnxcc_status reserve_caches(onnxcc_context *context, int64_t rows);
static void free_caches(onnxcc_context *context, struct slot *caches);

/* sampler.c */
static int64_t sampler_bytes(int64_t vocabulary);
static struct sampler sampler_in(void *memory, int64_t vocabulary);
enum { HAS_NAN = -1, HAS_NO_CANDIDATE = -2 };
/* The token to follow `history`, or one of the above. It overwrites the logits. */
static int64_t sample(struct sampler *sampler, const onnxcc_generate_options *options,
                      const int64_t *history, int64_t length);
