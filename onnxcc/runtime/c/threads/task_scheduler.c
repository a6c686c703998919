/* The task scheduler: runs a task-graph segment on the pool. A thread follows a chain of dependent
 * tasks, since handing one over costs more than a small kernel. An idle thread helps with another's
 * kernel. No task is bound to a thread, so the caller can run them all if the pool is busy. */
#include <string.h>

#include "tasks.h"

static bool is_callers(const struct runner *runner) { return runner == runner->segment->runners; }

static _Atomic int64_t *ready_at(const struct segment *segment, int64_t place) {
  return (_Atomic int64_t *)segment->ready.data + place;
}

/* In the child of a fork the other threads are gone, perhaps while holding a lock. */
static bool has_forked(const struct segment *segment) {
  return segment->process != system_process();
}

static void wake_runners(struct segment *segment, int most) {
  if (!atomic_load(&segment->sleepers) || has_forked(segment))
    return;
  for (int i = 0; i < segment->runner_count && most > 0; i++)
    if (atomic_exchange(&segment->runners[i].is_asleep, false))
      system_wake(&segment->runners[i].condition), most--;
}

/* Failures */

/* Keeps the failure of the lowest-numbered task, so that the error does not depend on timing. */
static void report_failure(struct runner *runner, int64_t task) {
  struct segment *segment = runner->segment;
  onnxcc_status status = (onnxcc_status)atomic_exchange(&runner->context.status, ONNXCC_OK);
  task = status == ONNXCC_CANCELLED ? NO_TASK : task;
  system_lock(&segment->failing);
  if (task < atomic_load(&segment->failed_task)) {
    segment->status = status;
    memcpy(segment->error, runner->context.error, sizeof segment->error);
    atomic_store(&segment->failed_task, task);
  }
  system_unlock(&segment->failing);
  if (task != NO_TASK)
    return;
  for (int i = 0; i < segment->runner_count; i++)
    atomic_store(&segment->runners[i].context.status, ONNXCC_CANCELLED);
  wake_runners(segment, segment->runner_count);
}

static void attempt(struct runner *runner, int64_t task) {
  if (task > atomic_load(&runner->segment->failed_task))
    return;
  run_task(runner, task_at(runner->segment, task));
  if (has_failed(&runner->context))
    report_failure(runner, task);
}

/* Tasks */

static void put_ready(struct segment *segment, int64_t task) {
  atomic_store(ready_at(segment, atomic_fetch_add(&segment->ready_end, 1)), task + 1);
  wake_runners(segment, 1);
}

static int64_t take_ready(struct segment *segment) {
  int64_t place = atomic_load(&segment->ready_first);
  while (place < atomic_load(&segment->ready_end)) {
    int64_t task = atomic_load(ready_at(segment, place)) - 1;
    if (task == NO_TASK || atomic_compare_exchange_weak(&segment->ready_first, &place, place + 1))
      return task;
  }
  return NO_TASK;
}

/* Marks `task` done. Returns the first successor that became ready, and queues the others. */
static int64_t release_successors(struct segment *segment, int64_t task) {
  const struct successor *successors = (const struct successor *)segment->successors.slot.data;
  int64_t next = NO_TASK;
  for (int64_t i = task_at(segment, task)->last_successor; i != NO_TASK;
       i = successors[i].previous) {
    if (atomic_fetch_sub(&task_at(segment, successors[i].task)->waiting, 1) != 1)
      continue;
    if (next != NO_TASK)
      put_ready(segment, next);
    next = successors[i].task;
  }
  return next;
}

static void run_chain(struct runner *runner, int64_t task) {
  struct segment *segment = runner->segment;
  int64_t count = 0;
  for (; task != NO_TASK; task = release_successors(segment, task), count++)
    attempt(runner, task);
  if (atomic_fetch_sub(&segment->unfinished, count) == count)
    wake_runners(segment, segment->runner_count);
}

/* Sharing a kernel. Member 0 of a job polls for signals, so it is always the calling thread. */

static int own_member(const struct runner *runner) { return is_callers(runner) ? 0 : 1; }

static void run_with_idle_runners(onnxcc_pool *pool, onnxcc_task *job, void *state,
                                  int32_t members) {
  struct runner *runner = (struct runner *)pool;
  struct watch *own_watch = runner->context.watch;
  runner->context.watch = runner->segment->context->watch;
  runner->job = job, runner->job_state = state;
  atomic_store(&runner->wants_caller, !is_callers(runner));
  atomic_store(&runner->open_slots, members - 1 - own_member(runner));
  wake_runners(runner->segment, members - 1);
  job(state, own_member(runner));
  atomic_store(&runner->wants_caller, false);
  atomic_store(&runner->open_slots, 0);
  for (unsigned spins = 1; atomic_load(&runner->helpers); spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (has_forked(runner->segment))
      break;
    system_yield();
  }
  runner->context.watch = own_watch;
}

static bool has_slot(struct runner *owner, const struct runner *helper) {
  return is_callers(helper) ? atomic_load(&owner->wants_caller)
                            : atomic_load(&owner->open_slots) > 0;
}

static void help(struct runner *owner, const struct runner *helper) {
  atomic_fetch_add(&owner->helpers, 1);
  if (is_callers(helper)) {
    if (atomic_exchange(&owner->wants_caller, false))
      owner->job(owner->job_state, 0);
  } else {
    int slot = atomic_load(&owner->open_slots);
    if (slot > 0 && atomic_compare_exchange_strong(&owner->open_slots, &slot, slot - 1))
      owner->job(owner->job_state, own_member(owner) + slot);
  }
  atomic_fetch_sub(&owner->helpers, 1);
}

static struct runner *runner_with_slot(const struct runner *helper) {
  struct segment *segment = helper->segment;
  for (int i = 0; i < segment->runner_count; i++)
    if (has_slot(&segment->runners[i], helper))
      return &segment->runners[i];
  return NULL;
}

/* The scheduling loop */

static bool is_over(struct segment *segment) {
  return !atomic_load(&segment->unfinished) || atomic_load(&segment->failed_task) == NO_TASK;
}

static bool should_wake(struct runner *runner) {
  struct segment *segment = runner->segment;
  return atomic_load(&segment->ready_first) < atomic_load(&segment->ready_end) ||
         runner_with_slot(runner) || is_over(segment);
}

/* Spins and then sleeps until there is work or the segment is over. Sleeping frees the CPU for a
 * long call into Python. Returns false in the child of a fork. */
static bool await_work(struct runner *runner) {
  int64_t deadline = 0;
  for (unsigned spins = 1; !should_wake(runner); spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    system_yield();
    if (has_forked(runner->segment))
      return false;
    if (deadline == 0)
      deadline = system_clock() + SPIN_NANOSECONDS;
    if (system_clock() < deadline)
      continue;
    atomic_fetch_add(&runner->segment->sleepers, 1);
    atomic_store(&runner->is_asleep, true);
    if (!should_wake(runner))
      system_sleep(&runner->condition);
    atomic_store(&runner->is_asleep, false);
    atomic_fetch_sub(&runner->segment->sleepers, 1);
    deadline = 0;
  }
  return true;
}

static void schedule_tasks(void *state, int32_t member) {
  struct segment *segment = state;
  struct runner *runner = &segment->runners[member];
  while (!is_over(segment)) {
    int64_t task = take_ready(segment);
    struct runner *owner = task == NO_TASK ? runner_with_slot(runner) : NULL;
    if (task != NO_TASK) {
      run_chain(runner, task);
    } else if (owner) {
      help(owner, runner);
    } else if (!await_work(runner)) {
      fail(&runner->context, ONNXCC_CANCELLED, "a run cannot go on in the child of a fork");
      report_failure(runner, NO_TASK);
    }
  }
}

static void prepare_runner(struct runner *runner) {
  const onnxcc_context *caller = runner->segment->context;
  onnxcc_context *own = &runner->context;
  bool is_alone = runner->segment->runner_count == 1;
  runner->pool = (onnxcc_pool){sizeof runner->pool, caller->options.threads, run_with_idle_runners};
  atomic_store_explicit(&own->pool, is_alone ? caller->pool : &runner->pool, memory_order_relaxed);
  atomic_store_explicit(&own->status, ONNXCC_OK, memory_order_relaxed);
  own->options.threads = caller->options.threads;
  own->run = caller->run;
  own->watch = is_callers(runner) ? caller->watch : NULL;
  own->python.call = is_callers(runner) ? caller->python.call : caller->python.call_from_pool;
}

static void run_branches(struct segment *segment) {
  int64_t count = segment->end - segment->first, roots = 0;
  memset(segment->ready.data, 0, (size_t)count * sizeof(int64_t));
  for (int64_t task = segment->first; task < segment->end; task++)
    if (!atomic_load_explicit(&task_at(segment, task)->waiting, memory_order_relaxed))
      atomic_init(ready_at(segment, roots++), task + 1);
  atomic_init(&segment->ready_first, 0);
  atomic_init(&segment->ready_end, roots);
  atomic_init(&segment->unfinished, count);
  segment->process = system_process();
  onnxcc_pool *pool = atomic_load(&segment->context->pool);
  pool->run(pool, schedule_tasks, segment, segment->runner_count);
}

static void run_pending(struct segment *segment) {
  onnxcc_context *context = segment->context;
  bool is_cancelled = atomic_load(&context->status) == ONNXCC_CANCELLED;
  segment->runner_count =
      segment->has_branches ? (int)least(segment->demand, context->options.threads) : 1;
  segment->failed_task = is_cancelled ? NO_TASK : segment->end;
  segment->status = ONNXCC_OK;
  for (int i = 0; i < segment->runner_count; i++)
    prepare_runner(&segment->runners[i]);
  if (segment->runner_count > 1)
    run_branches(segment);
  else
    for (int64_t task = segment->first; task < segment->end; task++)
      attempt(segment->runners, task);
  for (int i = 0; i < segment->runner_count; i++)
    context->workspace_bytes[ONNXCC_CPU] +=
        atomic_exchange(&segment->runners[i].context.workspace_bytes[ONNXCC_CPU], 0);
  if (segment->status != ONNXCC_OK) {
    atomic_store(&context->status, ONNXCC_OK); /* a task precedes any failure of the host program */
    fail(context, segment->status, "%s", segment->error);
  }
  segment->first = segment->end;
  segment->demand = 0;
  segment->has_branches = false;
}
