/* Runs a segment's tasks on the pool. A thread stays on a chain of tasks, since handing one over costs
 * more than a small kernel. Without a task it helps with another thread's kernel. No task is bound
 * to a thread, so the caller's can run them all if the pool is busy. */
#include <string.h>

#include "tasks.h"

static bool is_callers(const struct lane *lane) { return lane == lane->segment->lanes; }

static _Atomic int64_t *ready_at(const struct segment *segment, int64_t place) {
  return (_Atomic int64_t *)segment->ready.data + place;
}

/* In the child of a fork the other lanes are gone, perhaps with a lock in their hands. */
static bool has_forked(const struct segment *segment) { return segment->process != system_process(); }

static void wake_lanes(struct segment *segment, int most) {
  if (!atomic_load(&segment->sleepers) || has_forked(segment))
    return;
  for (int i = 0; i < segment->lane_count && most > 0; i++)
    if (atomic_exchange(&segment->lanes[i].is_asleep, false))
      system_wake(&segment->lanes[i].bell), most--;
}

/* Failures */

/* Of those that fail, the first task's counts, so the threads' timing does not choose the error. */
static void report_failure(struct lane *lane, int64_t task) {
  struct segment *segment = lane->segment;
  onnxcc_status status = (onnxcc_status)atomic_exchange(&lane->context.status, ONNXCC_OK);
  task = status == ONNXCC_CANCELLED ? NO_TASK : task;
  system_lock(&segment->failing);
  if (task < atomic_load(&segment->failed_task)) {
    segment->status = status;
    memcpy(segment->error, lane->context.error, sizeof segment->error);
    atomic_store(&segment->failed_task, task);
  }
  system_unlock(&segment->failing);
  if (task != NO_TASK)
    return;
  for (int i = 0; i < segment->lane_count; i++)
    atomic_store(&segment->lanes[i].context.status, ONNXCC_CANCELLED);
  wake_lanes(segment, segment->lane_count);
}

static void attempt(struct lane *lane, int64_t task) {
  if (task > atomic_load(&lane->segment->failed_task))
    return;
  run_task(lane, task_at(lane->segment, task));
  if (has_failed(&lane->context))
    report_failure(lane, task);
}

/* Tasks */

static void put_ready(struct segment *segment, int64_t task) {
  atomic_store(ready_at(segment, atomic_fetch_add(&segment->ready_end, 1)), task + 1);
  wake_lanes(segment, 1);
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

/* Of the tasks that waited only for this one, gives the first and leaves the rest to others. */
static int64_t release_followers(struct segment *segment, int64_t task) {
  const struct follower *followers = (const struct follower *)segment->followers.slot.data;
  int64_t next = NO_TASK;
  for (int64_t i = task_at(segment, task)->last_follower; i != NO_TASK; i = followers[i].previous) {
    if (atomic_fetch_sub(&task_at(segment, followers[i].task)->waiting, 1) != 1)
      continue;
    if (next != NO_TASK)
      put_ready(segment, next);
    next = followers[i].task;
  }
  return next;
}

static void run_chain(struct lane *lane, int64_t task) {
  struct segment *segment = lane->segment;
  int64_t count = 0;
  for (; task != NO_TASK; task = release_followers(segment, task), count++)
    attempt(lane, task);
  if (atomic_fetch_sub(&segment->unfinished, count) == count)
    wake_lanes(segment, segment->lane_count);
}

/* Sharing a kernel. Member 0 of a job looks out for signals, so it is always the caller's thread. */

static int own_member(const struct lane *lane) { return is_callers(lane) ? 0 : 1; }

static void run_with_idle_lanes(onnxcc_pool *pool, onnxcc_task *job, void *state, int32_t members) {
  struct lane *lane = (struct lane *)pool;
  struct watch *own_watch = lane->context.watch;
  lane->context.watch = lane->segment->context->watch;
  lane->job = job, lane->job_state = state;
  atomic_store(&lane->wants_caller, !is_callers(lane));
  atomic_store(&lane->open_seats, members - 1 - own_member(lane));
  wake_lanes(lane->segment, members - 1);
  job(state, own_member(lane));
  atomic_store(&lane->wants_caller, false);
  atomic_store(&lane->open_seats, 0);
  for (unsigned spins = 1; atomic_load(&lane->helpers); spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (has_forked(lane->segment))
      break;
    system_yield();
  }
  lane->context.watch = own_watch;
}

static bool has_seat(struct lane *owner, const struct lane *helper) {
  return is_callers(helper) ? atomic_load(&owner->wants_caller) : atomic_load(&owner->open_seats) > 0;
}

static void help(struct lane *owner, const struct lane *helper) {
  atomic_fetch_add(&owner->helpers, 1);
  if (is_callers(helper)) {
    if (atomic_exchange(&owner->wants_caller, false))
      owner->job(owner->job_state, 0);
  } else {
    int seat = atomic_load(&owner->open_seats);
    if (seat > 0 && atomic_compare_exchange_strong(&owner->open_seats, &seat, seat - 1))
      owner->job(owner->job_state, own_member(owner) + seat);
  }
  atomic_fetch_sub(&owner->helpers, 1);
}

static struct lane *lane_with_seat(const struct lane *helper) {
  struct segment *segment = helper->segment;
  for (int i = 0; i < segment->lane_count; i++)
    if (has_seat(&segment->lanes[i], helper))
      return &segment->lanes[i];
  return NULL;
}

/* A lane's life */

static bool is_over(struct segment *segment) {
  return !atomic_load(&segment->unfinished) || atomic_load(&segment->failed_task) == NO_TASK;
}

static bool has_news(struct lane *lane) {
  struct segment *segment = lane->segment;
  return atomic_load(&segment->ready_first) < atomic_load(&segment->ready_end) || lane_with_seat(lane) ||
         is_over(segment);
}

/* It sleeps in the end, since a call may take long and want the CPUs. False after a fork. */
static bool await_news(struct lane *lane) {
  int64_t deadline = 0;
  for (unsigned spins = 1; !has_news(lane); spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    system_yield();
    if (has_forked(lane->segment))
      return false;
    if (deadline == 0)
      deadline = system_clock() + SPIN_NANOSECONDS;
    if (system_clock() < deadline)
      continue;
    atomic_fetch_add(&lane->segment->sleepers, 1);
    atomic_store(&lane->is_asleep, true);
    if (!has_news(lane))
      system_sleep(&lane->bell);
    atomic_store(&lane->is_asleep, false);
    atomic_fetch_sub(&lane->segment->sleepers, 1);
    deadline = 0;
  }
  return true;
}

static void work_in_lane(void *state, int32_t member) {
  struct segment *segment = state;
  struct lane *lane = &segment->lanes[member];
  while (!is_over(segment)) {
    int64_t task = take_ready(segment);
    struct lane *owner = task == NO_TASK ? lane_with_seat(lane) : NULL;
    if (task != NO_TASK) {
      run_chain(lane, task);
    } else if (owner) {
      help(owner, lane);
    } else if (!await_news(lane)) {
      fail(&lane->context, ONNXCC_CANCELLED, "a run cannot go on in the child of a fork");
      report_failure(lane, NO_TASK);
    }
  }
}

static void prepare_lane(struct lane *lane) {
  const onnxcc_context *caller = lane->segment->context;
  onnxcc_context *own = &lane->context;
  bool is_alone = lane->segment->lane_count == 1;
  lane->pool = (onnxcc_pool){sizeof lane->pool, caller->options.threads, run_with_idle_lanes};
  atomic_store_explicit(&own->pool, is_alone ? caller->pool : &lane->pool, memory_order_relaxed);
  atomic_store_explicit(&own->status, ONNXCC_OK, memory_order_relaxed);
  own->options.threads = caller->options.threads;
  own->run = caller->run;
  own->watch = is_callers(lane) ? caller->watch : NULL;
  own->python.call = is_callers(lane) ? caller->python.call : caller->python.call_from_pool;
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
  pool->run(pool, work_in_lane, segment, segment->lane_count);
}

static void run_pending(struct segment *segment) {
  onnxcc_context *context = segment->context;
  bool is_cancelled = atomic_load(&context->status) == ONNXCC_CANCELLED;
  segment->lane_count = segment->has_branches ? (int)least(segment->demand, context->options.threads) : 1;
  segment->failed_task = is_cancelled ? NO_TASK : segment->end;
  segment->status = ONNXCC_OK;
  for (int i = 0; i < segment->lane_count; i++)
    prepare_lane(&segment->lanes[i]);
  if (segment->lane_count > 1)
    run_branches(segment);
  else
    for (int64_t task = segment->first; task < segment->end; task++)
      attempt(segment->lanes, task);
  for (int i = 0; i < segment->lane_count; i++)
    context->workspace_bytes[ONNXCC_CPU] +=
        atomic_exchange(&segment->lanes[i].context.workspace_bytes[ONNXCC_CPU], 0);
  if (segment->status != ONNXCC_OK) {
    atomic_store(&context->status, ONNXCC_OK); /* whatever the host met, it met later */
    fail(context, segment->status, "%s", segment->error);
  }
  segment->first = segment->end;
  segment->demand = 0;
  segment->has_branches = false;
}
