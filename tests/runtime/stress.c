/* Many threads use the C API at once, on the model of test_sanitizers.py, for a sanitiser to watch.
 * An argument names a fault to commit instead, which shows that the sanitiser sees the runtime. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

#define EXPECT(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { X, ROWS, STEPS, INPUTS };
enum { TOTAL, PICKED, HISTORY, ITEMS, OUTPUTS };
enum { WIDTH = 4, CALLERS = 6, TURNS = 12, LARGE = 50000 /* rows, for threads to share */ };

struct caller {
  int number;
  onnxcc_pool *pool;
  onnxcc_context *context;
  onnxcc_value inputs[INPUTS], outputs[OUTPUTS];
  int64_t n, row, steps;
  float *x;
  int32_t cancel;
};

static onnxcc_value tensor(onnxcc_type type, int rank, int64_t length, void *data) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.type = type, value.rank = rank, value.data = data;
  value.shape[0] = length, value.shape[1] = WIDTH;
  return value;
}

static void prepare(struct caller *caller, int64_t n, int64_t row, int64_t steps) {
  caller->n = n, caller->row = row, caller->steps = steps;
  free(caller->x);
  EXPECT(caller->x = malloc((size_t)n * WIDTH * sizeof(float)));
  for (int64_t i = 0; i < n * WIDTH; i++)
    caller->x[i] = (float)(i % 101);
  caller->inputs[X] = tensor(ONNXCC_FLOAT32, 2, n, caller->x);
  caller->inputs[ROWS] = tensor(ONNXCC_INT64, 1, 1, &caller->row);
  caller->inputs[STEPS] = tensor(ONNXCC_INT64, 0, 0, &caller->steps);
  for (int i = 0; i < OUTPUTS; i++)
    caller->outputs[i] = tensor(0, 0, 0, NULL);
}

static onnxcc_status run(struct caller *caller, const onnxcc_value *buffers) {
  onnxcc_run_options options = ONNXCC_RUN_OPTIONS_INIT;
  options.cancel = &caller->cancel, options.targets = buffers;
  return onnxcc_run_with(caller->context, caller->inputs, INPUTS, caller->outputs, OUTPUTS,
                         &options);
}

static void succeeds(struct caller *caller, const onnxcc_value *buffers) {
  EXPECT(run(caller, buffers) == ONNXCC_OK);
  onnxcc_value *outputs = caller->outputs;
  const float *total = buffers ? buffers[TOTAL].data : outputs[TOTAL].data;
  for (int64_t i = 0; i < caller->n * WIDTH; i++)
    EXPECT(total[i] == (float)(2 * (i % 101) + caller->steps));
  EXPECT(*(float *)outputs[PICKED].data == (float)(caller->row * WIDTH % 101));
  EXPECT(outputs[HISTORY].shape[0] == caller->steps && outputs[ITEMS].item_count == 2);
  EXPECT(outputs[ITEMS].items[0].shape[0] == caller->n);
  for (int i = 0; i < OUTPUTS; i++)
    onnxcc_value_free(&outputs[i]);
}

static void *cancel_soon(void *argument) {
  struct caller *caller = argument;
  for (int i = 0; i < 10; i++, usleep(200))
    (void)onnxcc_workspace_size(caller->context, ONNXCC_CPU);
  __atomic_store_n(&caller->cancel, 1, __ATOMIC_RELAXED);
  return NULL;
}

static void is_cancelled(struct caller *caller, int64_t n) {
  pthread_t thread;
  prepare(caller, n, 0, INT64_MAX);
  EXPECT(pthread_create(&thread, NULL, cancel_soon, caller) == 0);
  EXPECT(run(caller, NULL) == ONNXCC_CANCELLED);
  pthread_join(thread, NULL);
  caller->cancel = 0;
}

static void *allocate_at_times(void *state, size_t output, size_t bytes) {
  const struct caller *caller = state;
  return caller->steps == 7 && output == HISTORY ? NULL : malloc(bytes);
}

static void release(void *state, void *data) {
  (void)state;
  free(data);
}

static void open_context(struct caller *caller) {
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.pool = caller->pool, options.threads = caller->pool ? 0 : 3;
  options.allocate = allocate_at_times, options.release = release, options.allocator_state = caller;
  onnxcc_context_free(caller->context);
  EXPECT(onnxcc_context_create(&options, &caller->context) == ONNXCC_OK);
}

static void *call(void *argument) {
  struct caller *caller = argument;
  for (int turn = 0; turn < TURNS; turn++) {
    int64_t n = turn % 2 ? LARGE + 37 * turn + caller->number : 1 + turn;
    if (turn % 5 == 0)
      open_context(caller);
    prepare(caller, n, n - 1, turn % 4), succeeds(caller, NULL);
    prepare(caller, n, n, 1);
    EXPECT(run(caller, NULL) == ONNXCC_RUN_FAILED);
    EXPECT(strstr(onnxcc_last_error(caller->context), "Gather"));
    prepare(caller, n, 0, 7);
    EXPECT(run(caller, NULL) == ONNXCC_OUT_OF_MEMORY);
    caller->inputs[X].rank = 3;
    EXPECT(run(caller, NULL) == ONNXCC_INVALID_INPUT);
    is_cancelled(caller, n);
    if (turn % 3 == 0)
      EXPECT(onnxcc_workspace_release(caller->context) == ONNXCC_OK);
    prepare(caller, n, 0, 2);
    onnxcc_value buffers[OUTPUTS];
    for (int i = 0; i < OUTPUTS; i++)
      buffers[i] = caller->inputs[X], buffers[i].kind = i == TOTAL ? ONNXCC_TENSOR : ONNXCC_NONE;
    succeeds(caller, buffers);
  }
  onnxcc_context_free(caller->context);
  free(caller->x);
  return NULL;
}

static void *spoil_shape(void *argument) {
  struct caller *caller = argument;
  caller->inputs[X].rank = 2;
  return NULL;
}

static void commit(const char *fault) {
  static struct caller caller;
  pthread_t thread;
  open_context(&caller);
  prepare(&caller, 3, 0, 1);
  if (strcmp(fault, "address") == 0)
    onnxcc_context_free(caller.context);
  else
    pthread_create(&thread, NULL, spoil_shape, &caller), usleep(50000);
  run(&caller, NULL);
}

int main(int argc, char **argv) {
  if (argc > 1)
    return commit(argv[1]), 0;
  onnxcc_pool *shared = onnxcc_pool_create(CALLERS + 2);
  static struct caller callers[CALLERS];
  pthread_t threads[CALLERS];
  for (int i = 0; i < CALLERS; i++) {
    callers[i] = (struct caller){.number = i, .pool = i % 3 ? shared : NULL};
    EXPECT(pthread_create(&threads[i], NULL, call, &callers[i]) == 0);
  }
  for (int i = 0; i < CALLERS; i++)
    pthread_join(threads[i], NULL);
  onnxcc_pool_free(shared);
  memset(callers, 0, sizeof callers); /* so that whatever is still allocated counts as a leak */
  return puts("passed") < 0;
}
