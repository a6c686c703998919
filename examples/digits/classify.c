/* Classifies digits from C. Each line of standard input has a label and then 64 pixels.
 *
 *   onnxcc compile examples/digits/digits.onnx -o digits.so
 *   cc -I. examples/digits/classify.c ./digits.so -o classify
 *   ./classify < examples/digits/held_out.txt
 */
#include <stdio.h>

#include "digits.h"

enum { SIDE = 8, CLASSES = 10 };

static int read_digit(int *label, float *pixels) {
  int numbers = scanf("%d", label);
  for (int i = 0; i < SIDE * SIDE; i++)
    numbers += scanf("%f", &pixels[i]);
  return numbers == 1 + SIDE * SIDE;
}

int main(void) {
  float pixels[SIDE * SIDE];
  onnxcc_value image = ONNXCC_VALUE_INIT, output = ONNXCC_VALUE_INIT;
  image.type = ONNXCC_FLOAT32;
  image.rank = 3;
  image.shape[0] = 1;
  image.shape[1] = image.shape[2] = SIDE;
  image.data = pixels;

  onnxcc_context *context;
  onnxcc_status status = onnxcc_context_create(NULL, &context);
  for (int label; status == ONNXCC_OK && read_digit(&label, pixels);) {
    if ((status = onnxcc_run(context, &image, 1, &output, 1)) != ONNXCC_OK)
      break;
    const float *probabilities = output.data;
    int guess = 0;
    for (int digit = 1; digit < CLASSES; digit++)
      if (probabilities[digit] > probabilities[guess])
        guess = digit;
    printf("label %d, predicted %d with probability %.4f\n", label, guess, probabilities[guess]);
    onnxcc_value_free(&output);
  }
  if (status != ONNXCC_OK)
    fprintf(stderr, "error: %s\n", onnxcc_last_error(context));
  onnxcc_context_free(context);
  return status != ONNXCC_OK;
}
