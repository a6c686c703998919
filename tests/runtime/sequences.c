/* Calls the model of test_sequence_ports.py: `longer` is `items` and then any `extra`, and
 * `echo` is `extra`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { ITEMS, EXTRA, LONGER = 0, ECHO };

static int16_t numbers[] = {1, 2, 3, 4, 5, 6, 7, 8};
static onnxcc_context *context;
static onnxcc_value inputs[2] = {ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT};
static onnxcc_value outputs[2] = {ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT};
static int live;

static void *allocate(void *state, size_t output, size_t bytes) {
  (void)state, (void)output, live++;
  return malloc(bytes);
}

static void release(void *state, void *data) {
  (void)state, live--;
  free(data);
}

static onnxcc_value tensor(int rank, int64_t rows, int64_t columns, int16_t *data) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.type = ONNXCC_INT16, value.rank = rank, value.data = data;
  value.shape[0] = rows, value.shape[1] = columns;
  return value;
}

static onnxcc_status run(void) { return onnxcc_run(context, inputs, 2, outputs, 2); }

static int holds(const onnxcc_value *got, const onnxcc_value *wanted, size_t count) {
  return got->kind == ONNXCC_TENSOR && got->type == ONNXCC_INT16 && got->rank == wanted->rank &&
         !memcmp(got->shape, wanted->shape, (size_t)got->rank * sizeof(int64_t)) &&
         (!count || !memcmp(got->data, wanted->data, count * sizeof(int16_t)));
}

static int is_refused(const char *cause) {
  return run() != ONNXCC_OK && strstr(onnxcc_last_error(context), cause) && live == 0;
}

int main(void) {
  const onnxcc_port *port = onnxcc_input(ITEMS);
  EXPECT(port->kind == ONNXCC_SEQUENCE && port->type == ONNXCC_INT16 && port->rank == -1);
  EXPECT(!port->optional && onnxcc_input(EXTRA)->optional && !onnxcc_input(EXTRA)->has_default);
  EXPECT(onnxcc_output(LONGER)->kind == ONNXCC_SEQUENCE && onnxcc_output(ECHO)->optional);
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.allocate = allocate, options.release = release;
  EXPECT(onnxcc_context_create(&options, &context) == ONNXCC_OK);

  onnxcc_value items[] = {tensor(2, 2, 3, numbers), tensor(1, 0, 0, NULL),
                          tensor(0, 0, 0, numbers + 7)};
  inputs[ITEMS].kind = ONNXCC_SEQUENCE, inputs[ITEMS].items = items, inputs[ITEMS].item_count = 3;
  inputs[EXTRA] = tensor(1, 2, 0, numbers + 4);
  EXPECT(run() == ONNXCC_OK);
  const onnxcc_value *got = outputs[LONGER].items;
  EXPECT(outputs[LONGER].kind == ONNXCC_SEQUENCE && outputs[LONGER].item_count == 4);
  EXPECT(holds(got, items, 6) && holds(got + 1, items + 1, 0) && holds(got + 2, items + 2, 1));
  EXPECT(holds(got + 3, &inputs[EXTRA], 2) && holds(&outputs[ECHO], &inputs[EXTRA], 2));
  onnxcc_value_free(&outputs[LONGER]), onnxcc_value_free(&outputs[ECHO]);
  EXPECT(live == 0 && !outputs[LONGER].items);

  inputs[EXTRA].kind = ONNXCC_NONE, inputs[ITEMS].items = NULL, inputs[ITEMS].item_count = 0;
  EXPECT(run() == ONNXCC_OK && outputs[ECHO].kind == ONNXCC_NONE);
  EXPECT(outputs[LONGER].kind == ONNXCC_SEQUENCE && outputs[LONGER].item_count == 0);
  onnxcc_value_free(&outputs[LONGER]);
  EXPECT(live == 0);

  inputs[ITEMS].item_count = 3;
  EXPECT(is_refused("input 'items' has no items"));
  inputs[ITEMS].items = items, items[1].shape[0] = 1;
  EXPECT(is_refused("item 1 of input 'items' has no data"));
  items[1] = tensor(2, 1 << 20, 1 << 20, numbers);
  EXPECT(is_refused("input 'items' has more than 2147483647 elements"));
  items[1].shape[1] = -1;
  EXPECT(is_refused("axis 1 of item 1 of input 'items' has size -1"));
  items[1].rank = ONNXCC_MAX_RANK + 1;
  EXPECT(is_refused("item 1 of input 'items' has rank 17"));
  items[1].type = ONNXCC_FLOAT32;
  EXPECT(is_refused("item 1 of input 'items' must be int16, but is float32"));
  items[1].struct_size = 0;
  EXPECT(is_refused("item 1 of input 'items' has a wrong struct_size"));
  inputs[ITEMS] = items[0];
  EXPECT(is_refused("input 'items' must be a sequence"));
  onnxcc_context_free(context);
  return puts("passed") < 0;
}
