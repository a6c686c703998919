/* Records the launches and calls of a task-graph segment as tasks, with their dependences. */
#include <string.h>

#include "tasks.h"

enum { ARGUMENT_BYTES = 8 };

static int64_t in_lines(int64_t bytes) {
  return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* Extends the list by `bytes`, and returns the new room. NULL after a failure. */
static void *append(onnxcc_context *context, struct list *list, int64_t bytes) {
  int64_t capacity = extended_size(&list->slot, list->bytes, bytes);
  char *data = grow(context, &list->slot, capacity, list->bytes);
  if (!data)
    return NULL;
  list->bytes += bytes;
  return data + list->bytes - bytes;
}

static struct segment *new_segment(onnxcc_context *context) {
  size_t threads = (size_t)context->options.threads;
  size_t ranges = threads * sizeof(struct range);
  size_t head = sizeof(struct segment) + threads * sizeof(struct runner);
  struct segment *segment = system_allocate(head + threads * ranges);
  if (!segment)
    return out_of_memory(context, (int64_t)(head + threads * ranges));
  *segment = (struct segment){.context = context, .failing = SYSTEM_MUTEX_INIT};
  for (size_t i = 0; i < threads; i++) {
    struct runner *runner = &segment->runners[i];
    *runner = (struct runner){.segment = segment, .condition = SYSTEM_CONDITION_INIT};
    runner->context.ranges = (struct range *)((char *)segment + head + i * ranges);
  }
  return segment;
}

static void release_segment(onnxcc_context *context) {
  struct segment *segment = context->segment;
  if (!segment)
    return;
  for (int i = 0; i < context->options.threads; i++) {
    free_slot(context, &segment->runners[i].context.scratch);
    free_slot(context, &segment->runners[i].results.slot);
  }
  free_slot(context, &segment->tasks.slot);
  free_slot(context, &segment->successors.slot);
  free_slot(context, &segment->arguments.slot);
  free_slot(context, &segment->retired.slot);
  free_slot(context, &segment->ready);
  system_free(segment);
  context->segment = NULL;
}

/* The segment to record in. NULL after a failure. */
static struct segment *open_segment(onnxcc_context *context) {
  if (has_failed(context) || (!context->segment && !(context->segment = new_segment(context))))
    return NULL;
  struct segment *segment = context->segment;
  if (segment->has_run) {
    segment->tasks.bytes = segment->successors.bytes = segment->arguments.bytes = 0;
    segment->first = segment->end = 0;
    segment->has_run = false;
    for (int i = 0; i < context->options.threads; i++)
      segment->runners[i].results.bytes = 0;
  }
  return segment;
}

/* Adds a task for the caller to fill in. NULL after a failure, which spares earlier tasks. */
static struct task *add_task(onnxcc_context *context, const void *arguments, int64_t bytes,
                             const int64_t *awaited, int64_t awaited_count) {
  struct segment *segment = open_segment(context);
  if (!segment)
    return NULL;
  int64_t number = segment->end, start = segment->arguments.bytes;
  struct task *task = append(context, &segment->tasks, sizeof *task);
  void *kept = append(context, &segment->arguments, bytes);
  struct successor *successor =
      append(context, &segment->successors, awaited_count * (int64_t)sizeof *successor);
  int64_t ready_bytes =
      segment->tasks.slot.capacity / (int64_t)sizeof *task * (int64_t)sizeof(int64_t);
  if (!grow(context, &segment->ready, ready_bytes, 0))
    return NULL;
  memcpy(kept, arguments, (size_t)bytes);
  int64_t waiting = 0;
  bool continues_chain = number == segment->first;
  for (int64_t i = 0; i < awaited_count; i++, successor++) {
    if (awaited[i] < segment->first)
      continue;
    struct task *earlier = task_at(segment, awaited[i]);
    *successor = (struct successor){number, earlier->last_successor};
    earlier->last_successor = successor - (struct successor *)segment->successors.slot.data;
    continues_chain |= awaited[i] == number - 1;
    waiting++;
  }
  atomic_init(&task->waiting, waiting);
  task->last_successor = NO_TASK;
  task->arguments = start;
  segment->has_branches |= !continues_chain;
  segment->demand++;
  segment->end++;
  return task;
}

void onnxcc_rt_record_launch(onnxcc_context *context, int64_t items, int64_t grain,
                             int64_t scratch_bytes, kernel_entry *kernel, const void *arguments,
                             int64_t count, const int64_t *awaited, int64_t awaited_count) {
  if (observer && context->segment) /* a profile times each launch alone */
    run_pending(context->segment);
  struct task *task = add_task(context, arguments, count * ARGUMENT_BYTES, awaited, awaited_count);
  if (!task)
    return;
  task->kernel = kernel;
  task->items = items, task->grain = grain, task->scratch_bytes = scratch_bytes;
  if (items / 2 >= grain)
    context->segment->demand += least(items / (grain > 0 ? grain : 1), MAX_THREADS);
  if (observer)
    run_pending(context->segment);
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
    run_pending(context->segment);
}

void *onnxcc_rt_reserve_in_segment(onnxcc_context *context, int64_t slot, int64_t bytes) {
  struct slot *wanted = &context->slots[slot];
  struct segment *segment = context->segment;
  if (segment && segment->first < segment->end && wanted->data && bytes > wanted->capacity) {
    struct slot *retired = append(context, &segment->retired, sizeof *retired);
    if (!retired)
      return NULL;
    *retired = *wanted;
    *wanted = (struct slot){0};
  }
  return grow(context, wanted, bytes, 0);
}

/* Copies a call's results, which last only until the thread's next call. The values come first, and
 * then the elements of each. */
static void keep_results(struct runner *runner, struct task *task) {
  onnxcc_context *context = &runner->context;
  task->runner = runner;
  task->results = runner->results.bytes;
  const onnxcc_value *results = context->python.results;
  int64_t bytes = task->result_count * (int64_t)sizeof *results;
  void *kept = append(context, &runner->results, in_lines(bytes));
  if (kept)
    memcpy(kept, results, (size_t)bytes);
  for (int64_t i = 0; kept && i < task->result_count; i++) {
    bytes = size_in_bytes(&results[i]);
    kept = append(context, &runner->results, in_lines(bytes));
    onnxcc_rt_copy(context, kept, results[i].data, bytes);
  }
}

void onnxcc_rt_collect(onnxcc_context *context, int64_t number) {
  if (has_failed(context))
    return;
  const struct task *task = task_at(context->segment, number);
  char *place = task->runner->results.slot.data + task->results;
  onnxcc_value *results = (onnxcc_value *)place;
  place += in_lines(task->result_count * (int64_t)sizeof *results);
  for (int64_t i = 0; i < task->result_count; i++) {
    results[i].data = place;
    place += in_lines(size_in_bytes(&results[i]));
  }
  context->python.results = results;
  context->python.node = task->node;
}

static void run_task(struct runner *runner, struct task *task) {
  onnxcc_context *context = &runner->context;
  const void *arguments = runner->segment->arguments.slot.data + task->arguments;
  if (task->kernel) {
    onnxcc_rt_launch(context, task->items, task->grain, task->scratch_bytes, task->kernel,
                     arguments);
  } else if (!must_stop(context)) {
    onnxcc_rt_call(context, task->node, task->function, task->attributes, arguments, task->count);
    keep_results(runner, task);
  }
}

void onnxcc_rt_run_segment(onnxcc_context *context) {
  struct segment *segment = context->segment;
  if (!segment)
    return;
  if (context->device)
    submit(context);
  run_pending(segment);
  segment->has_run = true;
  for (struct list *list = &segment->retired; list->bytes;
       list->bytes -= (int64_t)sizeof(struct slot))
    free_slot(context, (struct slot *)(list->slot.data + list->bytes) - 1);
}
