/* The fork-join pool behind `onnxcc_pool_create`. A caller dispatches a slot of its job to each
 * idle worker, and runs member 0 itself. It then cancels the unclaimed slots, so it never waits for
 * a worker that is asleep, descheduled or lost in a fork. Several callers may run jobs at once.
 *
 * A slot costs its caller two cache misses, one worker after another. So workers that are awake
 * stay in a parallel region from one kernel to the next, where a single store starts them all. */
#include <stdalign.h>
#include <stdlib.h>

#include "../core/context.h"

enum {
  SPIN_NANOSECONDS = 300000, /* longer than the gap between kernels, or between runs in a loop */
  SPINS_PER_YIELD = 256,
  WAKES_EACH = 4,
};

/* A worker's `dispatch` is one of these or a slot's address, plus TAKEN once it claims that. */
enum { FREE = 0, SHUT_DOWN = 2, IN_REGION = 4, TAKEN = 1 };

/* The jobs of one caller at a time. Worker i is always member i + 1. */
struct region {
  /* The job's serial number times JOBS_APART, plus its members for as long as it is open. */
  alignas(CACHE_LINE) _Atomic uint64_t job;
  onnxcc_task *task;
  void *state;
  alignas(CACHE_LINE) atomic_bool has_caller;
};
enum { JOBS_APART = 2 * MAX_THREADS };

struct worker {
  alignas(CACHE_LINE) _Atomic uintptr_t dispatch;
  _Atomic uint64_t last_job; /* of the region */
  struct region *region;
  int member;
  atomic_bool is_asleep, is_started;
  bool has_thread;
  system_thread thread;
  system_condition condition;
};

/* A pool's workers in one process. */
struct worker_set {
  int64_t process;
  struct worker_set *inherited; /* the set of a fork's parent, whose threads do not exist here */
  atomic_int callers;
  atomic_bool nobody_came; /* to the last job, which hints at a fork */
  struct region region;
  struct worker workers[];
};

struct own_pool {
  onnxcc_pool api;
  struct worker_set *_Atomic set;
};

struct job {
  onnxcc_task *task;
  void *state;
  struct job_slot *slots;
  atomic_int unwoken; /* the slots before this one may have a sleeping worker */
};

struct job_slot {
  struct job *job;
  struct worker *worker;
};

static void wake(struct worker *worker) {
  if (atomic_exchange(&worker->is_asleep, false))
    system_wake(&worker->condition);
}

/* Waking takes a system call, so each thread wakes only a few workers, and those wake the rest. */
static void wake_some(struct job *job) {
  for (int woken = 0; woken < WAKES_EACH && atomic_load(&job->unwoken) > 0;) {
    int slot = atomic_fetch_sub(&job->unwoken, 1) - 1;
    if (slot >= 0 && atomic_load(&job->slots[slot].worker->is_asleep))
      wake(job->slots[slot].worker), woken++;
  }
}

/* The region's job, if it is open to the worker and new to it, or else 0. */
static uint64_t job_for(const struct worker *worker) {
  uint64_t job = atomic_load(&worker->region->job);
  bool is_new = job != atomic_load_explicit(&worker->last_job, memory_order_relaxed);
  return is_new && (int)(job % JOBS_APART) > worker->member ? job : 0;
}

/* The worker shows that it is inside before it looks again, so the caller cannot overlook it. */
static void join_region(struct worker *worker) {
  if (!atomic_compare_exchange_strong(&worker->dispatch, &(uintptr_t){FREE}, IN_REGION))
    return;
  uint64_t job = job_for(worker);
  if (job) {
    atomic_store_explicit(&worker->last_job, job, memory_order_relaxed);
    worker->region->task(worker->region->state, worker->member);
  }
  /* Nobody waits for a worker that came too late, so it may have been shut down meanwhile. */
  atomic_compare_exchange_strong(&worker->dispatch, &(uintptr_t){IN_REGION}, FREE);
}

static uintptr_t await_dispatch(struct worker *worker) {
  uintptr_t dispatch;
  int64_t deadline = 0;
  for (unsigned spins = 1; (dispatch = atomic_load(&worker->dispatch)) == FREE; spins++) {
    if (job_for(worker)) {
      join_region(worker);
      spins = 0, deadline = 0;
      continue;
    }
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    system_yield();
    if (deadline == 0)
      deadline = system_clock() + SPIN_NANOSECONDS;
    if (system_clock() < deadline)
      continue;
    atomic_store(&worker->is_asleep, true);
    if (atomic_load(&worker->dispatch) == FREE && !job_for(worker))
      system_sleep(&worker->condition);
    atomic_store(&worker->is_asleep, false);
    deadline = 0;
  }
  return dispatch;
}

static void *worker_loop(void *argument) {
  struct worker *worker = argument;
  for (uintptr_t dispatch; (dispatch = await_dispatch(worker)) != SHUT_DOWN;) {
    if (!atomic_compare_exchange_strong(&worker->dispatch, &dispatch, dispatch + TAKEN))
      continue;
    const struct job_slot *slot = (const struct job_slot *)dispatch;
    wake_some(slot->job);
    slot->job->task(slot->job->state, (int32_t)(slot - slot->job->slots) + 1);
    atomic_store(&worker->dispatch, FREE);
  }
  return NULL;
}

static bool is_local(const struct worker_set *set) { return set->process == system_process(); }

/* The pool's workers, created on first use and again after a fork. NULL if out of memory. */
static struct worker_set *workers_of(struct own_pool *pool) {
  struct worker_set *known = atomic_load(&pool->set);
  if (known &&
      (!atomic_load_explicit(&known->nobody_came, memory_order_relaxed) || is_local(known)))
    return known;
  int count = pool->api.threads - 1;
  struct worker_set *set = system_allocate(sizeof *set + (size_t)count * sizeof *set->workers);
  if (!set)
    return NULL;
  *set = (struct worker_set){.process = system_process(), .inherited = known};
  for (int i = 0; i < count; i++)
    set->workers[i] = (struct worker){
        .region = &set->region, .member = i + 1, .condition = SYSTEM_CONDITION_INIT};
  if (atomic_compare_exchange_strong(&pool->set, &known, set))
    return set;
  system_free(set);
  return known;
}

/* Dispatches up to `wanted` slots to idle workers among the first `count`. Returns how many. */
static int dispatch_slots(struct worker_set *set, int count, struct job *job, int wanted) {
  int dispatched = 0;
  bool are_all_awake = true;
  for (int i = 0; i < count && dispatched < wanted; i++) {
    struct worker *worker = &set->workers[i];
    uintptr_t dispatch = FREE;
    job->slots[dispatched] = (struct job_slot){job, worker};
    if (!atomic_compare_exchange_strong(&worker->dispatch, &dispatch,
                                        (uintptr_t)&job->slots[dispatched]))
      continue;
    dispatched++;
    are_all_awake &= atomic_load(&worker->is_started) && !atomic_load(&worker->is_asleep);
  }
  if (are_all_awake || !is_local(set)) /* a fork may have left a condition locked */
    return dispatched;
  atomic_store(&job->unwoken, dispatched);
  wake_some(job);
  for (int i = 0; i < dispatched; i++) {
    struct worker *worker = job->slots[i].worker;
    if (!atomic_load(&worker->is_started) && !atomic_exchange(&worker->is_started, true))
      worker->has_thread = system_start_thread(&worker->thread, worker_loop, worker);
  }
  return dispatched;
}

/* Waits while a worker is `busy`. Returns false if the task itself has forked. */
static bool await_worker(const struct worker_set *set, struct worker *worker, uintptr_t busy) {
  for (unsigned spins = 1; atomic_load(&worker->dispatch) == busy; spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (!is_local(set))
      return false;
    system_yield();
  }
  return true;
}

/* Like `run_in_region`, it returns whether any worker took part. */
static bool run_in_slots(struct worker_set *set, int count, onnxcc_task *task, void *state,
                         int members) {
  struct job_slot slots[members - 1];
  struct job job = {.task = task, .state = state, .slots = slots};
  int dispatched = dispatch_slots(set, count, &job, members - 1);
  task(state, 0);
  bool somebody_came = false;
  for (struct job_slot *slot = slots; slot < slots + dispatched; slot++)
    if (!atomic_compare_exchange_strong(&slot->worker->dispatch, &(uintptr_t){(uintptr_t)slot},
                                        FREE))
      somebody_came |= await_worker(set, slot->worker, (uintptr_t)slot + TAKEN);
  return somebody_came;
}

static bool take_region(struct worker_set *set, int members) {
  for (struct worker *worker = set->workers; worker < set->workers + members - 1; worker++)
    if (!atomic_load(&worker->is_started) || atomic_load(&worker->is_asleep))
      return false;
  return !atomic_exchange(&set->region.has_caller, true);
}

static bool run_in_region(struct worker_set *set, onnxcc_task *task, void *state, int members) {
  struct region *region = &set->region;
  struct worker *end = set->workers + members - 1;
  uint64_t closed = atomic_load_explicit(&region->job, memory_order_relaxed) + JOBS_APART;
  uint64_t open = closed + (uint64_t)members;
  region->task = task, region->state = state;
  atomic_store(&region->job, open);
  for (struct worker *worker = set->workers; worker < end; worker++)
    if (atomic_load(&worker->is_asleep)) /* since `take_region` looked */
      wake(worker);
  task(state, 0);
  atomic_store(&region->job, closed);
  bool somebody_came = false;
  for (struct worker *worker = set->workers; worker < end; worker++)
    somebody_came |= await_worker(set, worker, IN_REGION) &&
                     atomic_load_explicit(&worker->last_job, memory_order_relaxed) == open;
  atomic_store_explicit(&region->has_caller, false, memory_order_release);
  return somebody_came;
}

static void run_on_pool(onnxcc_pool *pool, onnxcc_task *task, void *state, int32_t members) {
  members = members < pool->threads ? members : pool->threads;
  struct worker_set *set = members > 1 ? workers_of((struct own_pool *)pool) : NULL;
  if (!set) {
    task(state, 0);
    return;
  }
  /* Each caller takes up one of the pool's cores. */
  int callers = atomic_fetch_add(&set->callers, 1) + 1;
  bool somebody_came = callers == 1 && take_region(set, members)
                           ? run_in_region(set, task, state, members)
                           : run_in_slots(set, pool->threads - callers, task, state, members);
  atomic_store_explicit(&set->nobody_came, !somebody_came, memory_order_relaxed);
  atomic_fetch_sub(&set->callers, 1);
}

static int default_threads(void) {
  int cpus = system_cpu_count();
  return cpus < MAX_THREADS ? cpus : MAX_THREADS;
}

onnxcc_pool *onnxcc_pool_create(int32_t threads) {
  struct own_pool *pool = 0 <= threads && threads <= MAX_THREADS ? calloc(1, sizeof *pool) : NULL;
  if (!pool)
    return NULL;
  pool->api = (onnxcc_pool){sizeof pool->api, threads ? threads : default_threads(), run_on_pool};
  return &pool->api;
}

static void shut_down(struct worker *workers, int count) {
  for (int i = 0; i < count; i++) {
    atomic_store(&workers[i].dispatch, SHUT_DOWN);
    wake(&workers[i]);
  }
  for (int i = 0; i < count; i++)
    if (workers[i].has_thread)
      system_join_thread(workers[i].thread);
}

void onnxcc_pool_free(onnxcc_pool *pool) {
  if (!pool)
    return;
  struct worker_set *set = atomic_load(&((struct own_pool *)pool)->set);
  if (set && is_local(set))
    shut_down(set->workers, pool->threads - 1);
  for (struct worker_set *inherited; set; set = inherited) {
    inherited = set->inherited;
    system_free(set);
  }
  free(pool);
}
