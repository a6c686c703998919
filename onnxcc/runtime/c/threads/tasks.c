/* Records the launches and calls of a wave as tasks, with those that each one waits for. */
#include <string.h>

#include "tasks.h"

enum { ARGUMENT_BYTES = 8 };

static int64_t in_lines(int64_t bytes) {
  return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* Room for `bytes` more at the end. NULL after a failure. */
static void *append(onnxcc_context *context, struct list *list, int64_t bytes) {
  int64_t capacity = extended_size(&list->slot, list->bytes, bytes);
  char *data = grow(context, &list->slot, capacity, list->bytes);
  if (!data)
    return NULL;
  list->bytes += bytes;
  return data + list->bytes - bytes;
}

static struct wave *new_wave(onnxcc_context *context) {
  size_t threads = (size_t)context->options.threads;
  size_t stretches = threads * sizeof(struct stretch);
  size_t head = sizeof(struct wave) + threads * sizeof(struct lane);
  struct wave *wave = system_allocate(head + threads * stretches);
  if (!wave)
    return out_of_memory(context, (int64_t)(head + threads * stretches));
  *wave = (struct wave){.context = context, .failing = SYSTEM_MUTEX_INIT};
  for (size_t i = 0; i < threads; i++) {
    struct lane *lane = &wave->lanes[i];
    *lane = (struct lane){.wave = wave, .bell = SYSTEM_BELL_INIT};
    lane->context.stretches = (struct stretch *)((char *)wave + head + i * stretches);
  }
  return wave;
}

static void release_wave(onnxcc_context *context) {
  struct wave *wave = context->wave;
  if (!wave)
    return;
  for (int i = 0; i < context->options.threads; i++) {
    free_slot(context, &wave->lanes[i].context.scratch);
    free_slot(context, &wave->lanes[i].results.slot);
  }
  free_slot(context, &wave->tasks.slot);
  free_slot(context, &wave->followers.slot);
  free_slot(context, &wave->arguments.slot);
  free_slot(context, &wave->retired.slot);
  free_slot(context, &wave->ready);
  system_free(wave);
  context->wave = NULL;
}

/* The wave to record in. NULL after a failure. */
static struct wave *open_wave(onnxcc_context *context) {
  if (has_failed(context) || (!context->wave && !(context->wave = new_wave(context))))
    return NULL;
  struct wave *wave = context->wave;
  if (wave->has_run) {
    wave->tasks.bytes = wave->followers.bytes = wave->arguments.bytes = 0;
    wave->first = wave->end = 0;
    wave->has_run = false;
    for (int i = 0; i < context->options.threads; i++)
      wave->lanes[i].results.bytes = 0;
  }
  return wave;
}

/* A task that has no work yet. NULL after a failure, which leaves the earlier tasks fit to run. */
static struct task *add_task(onnxcc_context *context, const void *arguments, int64_t bytes,
                             const int64_t *awaited, int64_t awaited_count) {
  struct wave *wave = open_wave(context);
  if (!wave)
    return NULL;
  int64_t number = wave->end, start = wave->arguments.bytes;
  struct task *task = append(context, &wave->tasks, sizeof *task);
  void *kept = append(context, &wave->arguments, bytes);
  struct follower *follower =
      append(context, &wave->followers, awaited_count * (int64_t)sizeof *follower);
  int64_t ready_bytes = wave->tasks.slot.capacity / (int64_t)sizeof *task * (int64_t)sizeof(int64_t);
  if (!grow(context, &wave->ready, ready_bytes, 0))
    return NULL;
  memcpy(kept, arguments, (size_t)bytes);
  int64_t waiting = 0;
  bool continues_chain = number == wave->first;
  for (int64_t i = 0; i < awaited_count; i++, follower++) {
    if (awaited[i] < wave->first)
      continue;
    struct task *earlier = task_at(wave, awaited[i]);
    *follower = (struct follower){number, earlier->last_follower};
    earlier->last_follower = follower - (struct follower *)wave->followers.slot.data;
    continues_chain |= awaited[i] == number - 1;
    waiting++;
  }
  atomic_init(&task->waiting, waiting);
  task->last_follower = NO_TASK;
  task->arguments = start;
  wave->has_branches |= !continues_chain;
  wave->demand++;
  wave->end++;
  return task;
}

void onnxcc_rt_record_launch(onnxcc_context *context, int64_t items, int64_t grain,
                             int64_t scratch_bytes, kernel_entry *kernel, const void *arguments,
                             int64_t count, const int64_t *awaited, int64_t awaited_count) {
  if (observer && context->wave) /* a profile times each launch alone */
    run_pending(context->wave);
  struct task *task = add_task(context, arguments, count * ARGUMENT_BYTES, awaited, awaited_count);
  if (!task)
    return;
  task->kernel = kernel;
  task->items = items, task->grain = grain, task->scratch_bytes = scratch_bytes;
  if (items / 2 >= grain)
    context->wave->demand += least(items / (grain > 0 ? grain : 1), MAX_THREADS);
  if (observer)
    run_pending(context->wave);
}

void onnxcc_rt_record_call(onnxcc_context *context, const char *node, const char *function,
                           const char *attributes, const onnxcc_value *arguments, int64_t count,
                           int64_t result_count, const int64_t *awaited, int64_t awaited_count) {
  struct task *task =
      add_task(context, arguments, count * (int64_t)sizeof(onnxcc_value), awaited, awaited_count);
  if (!task)
    return;
  task->kernel = NULL;
  task->node = node, task->function = function, task->attributes = attributes;
  task->count = count, task->result_count = result_count;
  if (observer)
    run_pending(context->wave);
}

void *onnxcc_rt_reserve_in_wave(onnxcc_context *context, int64_t slot, int64_t bytes) {
  struct slot *wanted = &context->slots[slot];
  struct wave *wave = context->wave;
  if (wave && wave->first < wave->end && wanted->data && bytes > wanted->capacity) {
    struct slot *retired = append(context, &wave->retired, sizeof *retired);
    if (!retired)
      return NULL;
    *retired = *wanted;
    *wanted = (struct slot){0};
  }
  return grow(context, wanted, bytes, 0);
}

/* A call's results last only until the thread's next, so the lane keeps a copy: first the values,
 * and then the elements of each. */
static void keep_results(struct lane *lane, struct task *task) {
  onnxcc_context *context = &lane->context;
  task->lane = lane;
  task->results = lane->results.bytes;
  const onnxcc_value *results = context->python.results;
  int64_t bytes = task->result_count * (int64_t)sizeof *results;
  void *kept = append(context, &lane->results, in_lines(bytes));
  if (kept)
    memcpy(kept, results, (size_t)bytes);
  for (int64_t i = 0; kept && i < task->result_count; i++) {
    bytes = size_in_bytes(&results[i]);
    kept = append(context, &lane->results, in_lines(bytes));
    onnxcc_rt_copy(context, kept, results[i].data, bytes);
  }
}

void onnxcc_rt_collect(onnxcc_context *context, int64_t number) {
  if (has_failed(context))
    return;
  const struct task *task = task_at(context->wave, number);
  char *place = task->lane->results.slot.data + task->results;
  onnxcc_value *results = (onnxcc_value *)place;
  place += in_lines(task->result_count * (int64_t)sizeof *results);
  for (int64_t i = 0; i < task->result_count; i++) {
    results[i].data = place;
    place += in_lines(size_in_bytes(&results[i]));
  }
  context->python.results = results;
  context->python.node = task->node;
}

static void run_task(struct lane *lane, struct task *task) {
  onnxcc_context *context = &lane->context;
  const void *arguments = lane->wave->arguments.slot.data + task->arguments;
  if (task->kernel) {
    onnxcc_rt_launch(context, task->items, task->grain, task->scratch_bytes, task->kernel, arguments);
  } else if (!must_stop(context)) {
    onnxcc_rt_call(context, task->node, task->function, task->attributes, arguments, task->count);
    keep_results(lane, task);
  }
}

void onnxcc_rt_run_wave(onnxcc_context *context) {
  struct wave *wave = context->wave;
  if (!wave)
    return;
  if (context->device)
    submit(context);
  run_pending(wave);
  wave->has_run = true;
  for (struct list *list = &wave->retired; list->bytes; list->bytes -= (int64_t)sizeof(struct slot))
    free_slot(context, (struct slot *)(list->slot.data + list->bytes) - 1);
}
