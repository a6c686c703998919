/* Continues a prompt of token ids with a language model, with no Python.
 *
 *   onnxcc compile FOLDER -o model.so
 *   cc -I. examples/generate.c ./model.so -o generate
 *   ./generate 504 3575 282 4649 314
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int print_token(void *file, int64_t token) {
  fprintf(file, "%" PRId64 " ", token);
  return fflush(file); /* anything but 0 ends the reply */
}

int main(int argc, char **argv) {
  int64_t *prompt = calloc((size_t)argc, sizeof *prompt);
  for (int i = 1; prompt && i < argc; i++)
    prompt[i - 1] = strtoll(argv[i], NULL, 10);

  onnxcc_generate_options options = ONNXCC_GENERATE_OPTIONS_INIT;
  options.max_tokens = 20;
  onnxcc_context *context;
  onnxcc_finish finish;
  int failed =
      onnxcc_context_create(NULL, &context) ||
      onnxcc_generate(context, prompt, (size_t)argc - 1, &options, print_token, stdout, &finish);

  static const char *const REASONS[] = {"cut short", "a stop id", "max_tokens", "a full context"};
  if (failed)
    fprintf(stderr, "%s\n", onnxcc_last_error(context));
  else
    printf("(%s)\n", REASONS[finish]);
  onnxcc_context_free(context);
  free(prompt);
  return failed;
}
