/* Runs a model where Python cannot. It reads each input's type, rank, shape, size in bytes and data,
 * then each output's element size, and writes each output's rank, shape and data. Numbers are int64. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void receive(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes)
    abort();
}

static int64_t receive_number(void) {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}

int main(void) {
  size_t input_count = onnxcc_input_count(), output_count = onnxcc_output_count();
  onnxcc_value inputs[input_count], outputs[output_count];
  for (onnxcc_value *input = inputs; input < inputs + input_count; input++) {
    *input = (onnxcc_value)ONNXCC_VALUE_INIT;
    input->type = (int32_t)receive_number();
    input->rank = receive_number();
    receive(input->shape, input->rank * sizeof(int64_t));
    size_t bytes = receive_number();
    receive(input->data = malloc(bytes), bytes);
  }
  for (size_t i = 0; i < output_count; i++)
    outputs[i] = (onnxcc_value)ONNXCC_VALUE_INIT;

  onnxcc_context *context;
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.threads = 3;
  onnxcc_status status = onnxcc_context_create(&options, &context);
  if (status == ONNXCC_OK)
    status = onnxcc_run(context, inputs, input_count, outputs, output_count);
  fputs(onnxcc_last_error(context), stderr);

  for (onnxcc_value *output = outputs; !status && output < outputs + output_count; output++) {
    size_t bytes = receive_number();
    for (int axis = 0; axis < output->rank; axis++)
      bytes *= output->shape[axis];
    fwrite(&output->rank, sizeof(int64_t), 1, stdout);
    fwrite(output->shape, sizeof(int64_t), output->rank, stdout);
    fwrite(output->data, 1, bytes, stdout);
  }
  onnxcc_context_free(context);
  return status;
}
