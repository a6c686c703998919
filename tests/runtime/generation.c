/* The generation loop from C, on the checksum model of toy_decoders.py. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { VOCABULARY = 37, CONTEXT = 2000, THREADS = 3 };

struct text {
  int64_t ids[CONTEXT];
  size_t length, limit;
  int32_t cancel;
};

static int64_t expected(const struct text *text) {
  int64_t sum = (int64_t)text->length;
  for (size_t i = 0; i < text->length; i++)
    sum += 3 * text->ids[i];
  return sum % VOCABULARY;
}

static int append(void *state, int64_t token) {
  struct text *text = state;
  REQUIRE(0 <= token && token < VOCABULARY);
  text->ids[text->length++] = token;
  return text->length == text->limit;
}

static int append_greedy(void *state, int64_t token) {
  REQUIRE(token == expected(state));
  return append(state, token);
}

static int cancel(void *state, int64_t token) {
  ((struct text *)state)->cancel = 1;
  return append_greedy(state, token);
}

static onnxcc_finish extend(onnxcc_context *context, struct text *text,
                            const onnxcc_generate_options *options, onnxcc_token_callback *on_token) {
  onnxcc_finish finish;
  REQUIRE(!onnxcc_generate(context, text->ids, text->length, options, on_token, text, &finish));
  return finish;
}

static void check_endings(onnxcc_context *context) {
  struct text text = {{1}, 1, 0, 0};
  onnxcc_generate_options options = ONNXCC_GENERATE_OPTIONS_INIT;
  REQUIRE(extend(context, &text, NULL, append_greedy) == ONNXCC_FINISH_STOP);
  options.stop_id_count = 0;
  text.limit = 500;
  REQUIRE(extend(context, &text, &options, append_greedy) == ONNXCC_UNFINISHED);
  REQUIRE(text.length == 500 && onnxcc_cached_prefix(context, text.ids, 500) == 499);

  options.cancel = &text.cancel;
  REQUIRE(onnxcc_generate(context, text.ids, 500, &options, cancel, &text, NULL) == ONNXCC_CANCELLED);
  int64_t token;
  onnxcc_finish finish;
  text.cancel = 0;
  REQUIRE(!onnxcc_generate_next(context, &token, &finish) && token == expected(&text) && !finish);

  REQUIRE(!onnxcc_workspace_release(context) && !onnxcc_workspace_size(context, ONNXCC_CPU));
  REQUIRE(onnxcc_generate_next(context, &token, &finish) == ONNXCC_INVALID_ARGUMENT);
  options.max_tokens = 3;
  REQUIRE(extend(context, &text, &options, append_greedy) == ONNXCC_FINISH_LENGTH);
  options.max_tokens = -1;
  REQUIRE(extend(context, &text, &options, append_greedy) == ONNXCC_FINISH_CONTEXT);
  REQUIRE(text.length == CONTEXT);
}

static void check_sampling(onnxcc_context *context) {
  onnxcc_generate_options options = ONNXCC_GENERATE_OPTIONS_INIT;
  options.max_tokens = 5, options.stop_id_count = 0, options.repetition_penalty = 1.3;
  for (options.top_k = 0; options.top_k <= VOCABULARY + 1; options.top_k++)
    for (int share = 0; share <= 4; share++) {
      struct text text = {{2, 2}, 2, 0, 0};
      options.temperature = 0.3 + share, options.top_p = share / 4., options.min_p = share % 2 * .5;
      REQUIRE(extend(context, &text, &options, append) == ONNXCC_FINISH_LENGTH && text.length == 7);
    }
}

static void check_refusals(onnxcc_context *context) {
  int64_t ids[] = {1, VOCABULARY}, token;
  onnxcc_finish finish;
  onnxcc_generate_options options = ONNXCC_GENERATE_OPTIONS_INIT;
  REQUIRE(onnxcc_generate_start(NULL, ids, 1, NULL) == ONNXCC_INVALID_ARGUMENT);
  REQUIRE(onnxcc_generate_start(context, NULL, 1, NULL) == ONNXCC_INVALID_INPUT);
  REQUIRE(onnxcc_generate_start(context, ids, SIZE_MAX, NULL) == ONNXCC_INVALID_INPUT);
  REQUIRE(onnxcc_generate_start(context, ids, 2, NULL) == ONNXCC_INVALID_INPUT);
  REQUIRE(strstr(onnxcc_last_error(context), "token 1 of the prompt is 37"));
  REQUIRE(onnxcc_generate_next(context, &token, &finish) == ONNXCC_INVALID_ARGUMENT);
  options.stop_id_count = 1;
  REQUIRE(onnxcc_generate_start(context, ids, 1, &options) == ONNXCC_INVALID_ARGUMENT);
  options.stop_id_count = 0, options.struct_size = 4;
  REQUIRE(onnxcc_generate_start(context, ids, 1, &options) == ONNXCC_INVALID_ARGUMENT);
  REQUIRE(!onnxcc_generate_start(context, ids, 1, NULL));
  REQUIRE(onnxcc_generate_next(context, NULL, NULL) == ONNXCC_INVALID_ARGUMENT);
}

static void *converse(void *options) {
  onnxcc_context *context;
  REQUIRE(!onnxcc_context_create(options, &context));
  check_refusals(context);
  check_endings(context);
  check_sampling(context);
  onnxcc_context_free(context);
  return NULL;
}

int main(void) {
  REQUIRE(onnxcc_context_length() == CONTEXT && onnxcc_vocabulary_size() == VOCABULARY);
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.pool = onnxcc_pool_create(2);
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++)
    REQUIRE(!pthread_create(&threads[i], NULL, converse, &options));
  for (int i = 0; i < THREADS; i++)
    pthread_join(threads[i], NULL);
  onnxcc_pool_free(options.pool);
  puts("passed");
  return 0;
}
