/* Passes strings through the C API, to the model STRINGS of test_strings.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define TEXT(literal) ((onnxcc_string){literal, sizeof literal - 1})

enum { X, ITEMS, MAYBE, FILLER, INPUTS };
enum { CODE, CHOSEN, LONGER, SAME, OUTPUTS };

static onnxcc_value inputs[INPUTS], outputs[OUTPUTS];
static size_t blocks, refused_output = OUTPUTS;

static void *allocate(void *state, size_t output, size_t bytes) {
  (void)state;
  return output == refused_output ? NULL : (blocks++, malloc(bytes));
}

static void release(void *state, void *data) {
  (void)state;
  blocks--, free(data);
}

static onnxcc_value vector(void *strings, int64_t count) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.type = ONNXCC_STRING, value.rank = 1, value.shape[0] = count, value.data = strings;
  return value;
}

static int holds(const onnxcc_value *tensor, size_t index, onnxcc_string wanted) {
  onnxcc_string got = ((const onnxcc_string *)tensor->data)[index];
  return tensor->type == ONNXCC_STRING && got.length == wanted.length && !got.data[got.length] &&
         (!got.length || memcmp(got.data, wanted.data, got.length) == 0);
}

static void start(void *strings, int64_t count) {
  for (int i = 0; i < OUTPUTS; i++) {
    onnxcc_value_free(&outputs[i]);
    outputs[i] = (onnxcc_value)ONNXCC_VALUE_INIT;
  }
  REQUIRE(blocks == 0);
  for (int i = 0; i < INPUTS; i++)
    inputs[i] = vector(strings, count);
  inputs[ITEMS].kind = ONNXCC_SEQUENCE;
  inputs[MAYBE].kind = inputs[FILLER].kind = ONNXCC_NONE;
}

static onnxcc_status run(onnxcc_context *context) {
  return onnxcc_run(context, inputs, INPUTS, outputs, OUTPUTS);
}

static void any_bytes_pass(onnxcc_context *context) {
  onnxcc_string x[] = {{"cats", 3},    {NULL, 0},        TEXT("cat\0"), TEXT("\xff\xc0"),
                       TEXT("größer"), TEXT("a rather long string"),    TEXT("\xff\xc0")};
  char *unaligned = malloc(sizeof x + 1);
  start(memcpy(unaligned + 1, x, sizeof x), 7);
  onnxcc_value items[] = {vector(x + 2, 3), vector(NULL, 0)};
  inputs[ITEMS].items = items, inputs[ITEMS].item_count = 2;
  REQUIRE(run(context) == ONNXCC_OK);
  free(unaligned);
  REQUIRE(memcmp(outputs[CODE].data, (int64_t[]){1, 3, -1, -1, 2, -1, -1}, 7 * 8) == 0);
  for (size_t i = 0; i < 7; i++)
    REQUIRE(holds(&outputs[CHOSEN], i, x[i].length ? x[i] : TEXT("none")));
  const onnxcc_value *longer = outputs[LONGER].items;
  REQUIRE(outputs[LONGER].item_count == 3 && longer[1].shape[0] == 0 && longer[2].shape[0] == 7);
  REQUIRE(holds(&longer[0], 0, x[2]) && holds(&longer[0], 2, x[4]) && holds(&longer[2], 5, x[5]));
  REQUIRE(outputs[SAME].kind == ONNXCC_NONE);

  start(x, 2);
  inputs[MAYBE] = vector(x + 3, 2), inputs[FILLER] = vector(x + 5, 1);
  REQUIRE(run(context) == ONNXCC_OK);
  REQUIRE(holds(&outputs[CHOSEN], 1, x[5]) && holds(&outputs[SAME], 1, x[4]));

  start(NULL, 0);
  REQUIRE(run(context) == ONNXCC_OK && outputs[CHOSEN].shape[0] == 0);
}

static void runs_leave_no_strings_behind(onnxcc_context *context) {
  enum { COUNT = 50000 };
  static char texts[COUNT][24];
  static onnxcc_string x[COUNT];
  size_t workspace = 0;
  for (int round = 0; round < 4; round++) {
    for (int i = 0; i < COUNT; i++)
      x[i] = (onnxcc_string){texts[i], (size_t)sprintf(texts[i], "%d%0*d", round, i % 16, i)};
    x[COUNT - 1] = TEXT("größer");
    start(x, COUNT);
    REQUIRE(run(context) == ONNXCC_OK);
    for (size_t i = 0; i < COUNT; i++) {
      REQUIRE(holds(&outputs[CHOSEN], i, x[i]));
      REQUIRE(((int64_t *)outputs[CODE].data)[i] == (i == COUNT - 1 ? 2 : -1));
    }
    REQUIRE(round == 0 || onnxcc_workspace_size(context, ONNXCC_CPU) == workspace);
    workspace = onnxcc_workspace_size(context, ONNXCC_CPU);
  }
  REQUIRE(onnxcc_workspace_release(context) == ONNXCC_OK);
  REQUIRE(onnxcc_workspace_size(context, ONNXCC_CPU) == 0);
}

static void mistakes_are_named(onnxcc_context *context) {
  onnxcc_string x[] = {TEXT("new"), {NULL, 2}}, room[1];
  start(x, 2);
  REQUIRE(run(context) == ONNXCC_INVALID_INPUT);
  REQUIRE(!strcmp(onnxcc_last_error(context), "string 1 of input 'x' has length 2, and no data"));

  start(x, 1);
  onnxcc_value buffers[OUTPUTS] = {inputs[MAYBE], vector(room, 1), inputs[MAYBE], inputs[MAYBE]};
  onnxcc_run_options options = ONNXCC_RUN_OPTIONS_INIT;
  options.targets = buffers;
  REQUIRE(onnxcc_run_with(context, inputs, INPUTS, outputs, OUTPUTS, &options) ==
          ONNXCC_INVALID_INPUT);
  REQUIRE(strstr(onnxcc_last_error(context), "'chosen' holds strings, so it takes no buffer"));

  refused_output = LONGER;
  REQUIRE(run(context) == ONNXCC_OUT_OF_MEMORY && blocks == 0);
  refused_output = OUTPUTS;
}

int main(void) {
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.allocate = allocate, options.release = release;
  onnxcc_context *context;
  REQUIRE(onnxcc_context_create(&options, &context) == ONNXCC_OK);
  REQUIRE(onnxcc_input(X)->type == ONNXCC_STRING && onnxcc_input(FILLER)->has_default);
  runs_leave_no_strings_behind(context);
  mistakes_are_named(context);
  any_bytes_pass(context);
  onnxcc_context_free(context);
  start(NULL, 0);
  puts("passed");
  return 0;
}
