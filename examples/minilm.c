/* Embeds two sentences of different lengths with one MiniLM library, and no Python.
 *
 *   python examples/minilm.py    # writes minilm.so and minilm.h
 *   cc -I. examples/minilm.c ./minilm.so -o minilm
 *   ./minilm
 */
#include <stdio.h>

#include "minilm.h"

enum { INPUTS = 3, MAX_TOKENS = 16, SHOWN = 6 };

/* Prints the start of the sentence's embedding, which is the mean of its tokens' states. */
static onnxcc_status embed(onnxcc_context *context, int64_t *ids, int length) {
  int64_t mask[MAX_TOKENS], token_types[MAX_TOKENS] = {0};
  for (int i = 0; i < length; i++)
    mask[i] = 1;

  int64_t *data[INPUTS] = {ids, mask, token_types}; /* in the order that minilm.h lists */
  onnxcc_value inputs[INPUTS], output = ONNXCC_VALUE_INIT;
  for (int i = 0; i < INPUTS; i++) {
    inputs[i] = (onnxcc_value)ONNXCC_VALUE_INIT;
    inputs[i].type = ONNXCC_INT64;
    inputs[i].rank = 2;
    inputs[i].shape[0] = 1;
    inputs[i].shape[1] = length;
    inputs[i].data = data[i];
  }
  onnxcc_status status = onnxcc_run(context, inputs, INPUTS, &output, 1);
  if (status != ONNXCC_OK)
    return status;

  const float *states = output.data;
  printf("%d tokens:", (int)output.shape[1]);
  for (int feature = 0; feature < SHOWN; feature++) {
    float sum = 0;
    for (int token = 0; token < length; token++)
      sum += states[token * output.shape[2] + feature];
    printf(" %.6f", sum / length);
  }
  printf("\n");
  onnxcc_value_free(&output);
  return ONNXCC_OK;
}

int main(void) {
  /* "Hello world" and "A cat is sleeping on the sofa." */
  int64_t hello[] = {101, 7592, 2088, 102};
  int64_t cat[] = {101, 1037, 4937, 2003, 5777, 2006, 1996, 10682, 1012, 102};

  onnxcc_context *context;
  int has_failed = onnxcc_context_create(NULL, &context) ||
                   embed(context, hello, sizeof hello / sizeof *hello) ||
                   embed(context, cat, sizeof cat / sizeof *cat);
  if (has_failed)
    fprintf(stderr, "error: %s\n", onnxcc_last_error(context));
  onnxcc_context_free(context);
  return has_failed;
}
