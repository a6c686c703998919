/* Prints the released layer's output for three rows, first with the default bias and then with one
 * of its own. The test supplies model.h, which is the released header or today's. */
#include <stdio.h>

#include "model.h"

enum { ROWS = 3, INPUTS = 8, OUTPUTS = 4 };

int main(void) {
  float x[ROWS * INPUTS], bias[OUTPUTS] = {1, 2, 3, 4};
  for (int i = 0; i < ROWS * INPUTS; i++)
    x[i] = (float)(i % 5 - 2);
  onnxcc_value inputs[2] = {ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT}, y = ONNXCC_VALUE_INIT;
  inputs[0].type = inputs[1].type = ONNXCC_FLOAT32;
  inputs[0].rank = 2, inputs[0].shape[0] = ROWS, inputs[0].shape[1] = INPUTS, inputs[0].data = x;
  inputs[1].rank = 1, inputs[1].shape[0] = OUTPUTS, inputs[1].data = bias;

  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  onnxcc_run_options run = ONNXCC_RUN_OPTIONS_INIT;
  onnxcc_context *context;
  onnxcc_status status = onnxcc_context_create(&options, &context);
  for (int has_bias = 0; status == ONNXCC_OK && has_bias < 2; has_bias++) {
    inputs[1].kind = has_bias ? ONNXCC_TENSOR : ONNXCC_NONE;
    status = onnxcc_run_with(context, inputs, 2, &y, 1, &run);
    for (int i = 0; status == ONNXCC_OK && i < y.shape[0] * y.shape[1]; i++)
      printf("%.9g\n", ((const float *)y.data)[i]);
    onnxcc_value_free(&y);
  }
  if (status != ONNXCC_OK)
    fprintf(stderr, "error: %s\n", onnxcc_last_error(context));
  onnxcc_context_free(context);
  return status != ONNXCC_OK;
}
