/* The threads behind `onnxcc_pool_create`. Any number of callers may have a job at once: each offers
 * its seats to the workers that are free, and works itself. In the end it withdraws the offers that
 * were not taken, so a worker that is asleep, descheduled or lost in a fork delays nobody. */
#include <stdalign.h>
#include <stdlib.h>

#include "../core/context.h"

enum {
  SPIN_NANOSECONDS = 300000, /* longer than the gap between kernels, or between runs in a loop */
  SPINS_PER_YIELD = 256,
  WAKES_EACH = 4,
};

/* A worker's `offer` is one of the first two, or a seat's address, to which it adds TAKEN. */
enum { FREE = 0, DISMISSED = 2, TAKEN = 1 };

struct worker {
  alignas(CACHE_LINE) _Atomic uintptr_t offer;
  atomic_bool is_asleep, is_hired;
  bool has_thread;
  system_thread thread;
  system_bell bell;
};

/* A pool's workers in one process. */
struct crew {
  int64_t process;
  struct crew *inherited; /* that of the parent of a fork, whose threads are not here */
  atomic_int callers;
  atomic_bool was_absent; /* from the last job, as it would be after a fork */
  struct worker workers[];
};

struct own_pool {
  onnxcc_pool shown;
  struct crew *_Atomic crew;
};

struct job {
  onnxcc_task *task;
  void *state;
  struct seat *seats;
  atomic_int unroused; /* the seats before this one may have a worker that sleeps */
};

struct seat {
  struct job *job;
  struct worker *worker;
};

static void rouse(struct worker *worker) {
  if (atomic_exchange(&worker->is_asleep, false))
    system_wake(&worker->bell);
}

/* Waking takes a system call, so those who are woken share that work. */
static void rouse_some(struct job *job) {
  for (int woken = 0; woken < WAKES_EACH && atomic_load(&job->unroused) > 0;) {
    int seat = atomic_fetch_sub(&job->unroused, 1) - 1;
    if (seat >= 0 && atomic_load(&job->seats[seat].worker->is_asleep))
      rouse(job->seats[seat].worker), woken++;
  }
}

static uintptr_t await_offer(struct worker *worker) {
  uintptr_t offer;
  int64_t deadline = 0;
  for (unsigned spins = 1; (offer = atomic_load(&worker->offer)) == FREE; spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    system_yield();
    if (deadline == 0)
      deadline = system_clock() + SPIN_NANOSECONDS;
    if (system_clock() < deadline)
      continue;
    atomic_store(&worker->is_asleep, true);
    if (atomic_load(&worker->offer) == FREE)
      system_sleep(&worker->bell);
    atomic_store(&worker->is_asleep, false);
    deadline = 0;
  }
  return offer;
}

static void *serve(void *argument) {
  struct worker *worker = argument;
  for (uintptr_t offer; (offer = await_offer(worker)) != DISMISSED;) {
    if (!atomic_compare_exchange_strong(&worker->offer, &offer, offer + TAKEN))
      continue;
    const struct seat *seat = (const struct seat *)offer;
    rouse_some(seat->job);
    seat->job->task(seat->job->state, (int32_t)(seat - seat->job->seats) + 1);
    atomic_store(&worker->offer, FREE);
  }
  return NULL;
}

static bool is_present(const struct crew *crew) { return crew->process == system_process(); }

/* NULL if there is no memory. */
static struct crew *crew_of(struct own_pool *pool) {
  struct crew *known = atomic_load(&pool->crew);
  if (known && (!atomic_load_explicit(&known->was_absent, memory_order_relaxed) || is_present(known)))
    return known;
  int count = pool->shown.threads - 1;
  struct crew *crew = system_allocate(sizeof *crew + (size_t)count * sizeof *crew->workers);
  if (!crew)
    return NULL;
  *crew = (struct crew){.process = system_process(), .inherited = known};
  for (int i = 0; i < count; i++)
    crew->workers[i] = (struct worker){.bell = SYSTEM_BELL_INIT};
  if (atomic_compare_exchange_strong(&pool->crew, &known, crew))
    return crew;
  system_free(crew);
  return known;
}

/* Offers up to `wanted` seats to the first `workers`, and gives their number. */
static int offer_seats(struct crew *crew, int workers, struct job *job, int wanted) {
  int offered = 0;
  bool are_all_awake = true;
  for (int i = 0; i < workers && offered < wanted; i++) {
    struct worker *worker = &crew->workers[i];
    uintptr_t offer = FREE;
    job->seats[offered] = (struct seat){job, worker};
    if (!atomic_compare_exchange_strong(&worker->offer, &offer, (uintptr_t)&job->seats[offered]))
      continue;
    offered++;
    are_all_awake &= atomic_load(&worker->is_hired) && !atomic_load(&worker->is_asleep);
  }
  if (are_all_awake || !is_present(crew)) /* a fork may have caught a bell locked */
    return offered;
  atomic_store(&job->unroused, offered);
  rouse_some(job);
  for (int i = 0; i < offered; i++) {
    struct worker *worker = job->seats[i].worker;
    if (!atomic_load(&worker->is_hired) && !atomic_exchange(&worker->is_hired, true))
      worker->has_thread = system_start_thread(&worker->thread, serve, worker);
  }
  return offered;
}

/* Withdraws the offer, or else waits for its worker. Tells whether that came. */
static bool clear_seat(const struct crew *crew, const struct seat *seat) {
  uintptr_t offer = (uintptr_t)seat;
  if (atomic_compare_exchange_strong(&seat->worker->offer, &offer, FREE))
    return false;
  for (unsigned spins = 1; atomic_load(&seat->worker->offer) == (uintptr_t)seat + TAKEN; spins++) {
    spin_hint();
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (!is_present(crew)) /* the task itself has forked */
      return false;
    system_yield();
  }
  return true;
}

static void run_on_pool(onnxcc_pool *pool, onnxcc_task *task, void *state, int32_t members) {
  struct crew *crew = members > 1 ? crew_of((struct own_pool *)pool) : NULL;
  if (!crew) {
    task(state, 0);
    return;
  }
  struct seat seats[members - 1];
  struct job job = {.task = task, .state = state, .seats = seats};
  /* Each caller takes up one of the pool's CPUs. */
  int workers = pool->threads - (atomic_fetch_add(&crew->callers, 1) + 1);
  int offered = offer_seats(crew, workers, &job, members - 1);
  task(state, 0);
  bool was_absent = true;
  for (int i = 0; i < offered; i++)
    was_absent &= !clear_seat(crew, &seats[i]);
  atomic_store_explicit(&crew->was_absent, was_absent, memory_order_relaxed);
  atomic_fetch_sub(&crew->callers, 1);
}

static int default_threads(void) {
  int cpus = system_cpu_count();
  return cpus < MAX_THREADS ? cpus : MAX_THREADS;
}

onnxcc_pool *onnxcc_pool_create(int32_t threads) {
  struct own_pool *pool = 0 <= threads && threads <= MAX_THREADS ? calloc(1, sizeof *pool) : NULL;
  if (!pool)
    return NULL;
  pool->shown = (onnxcc_pool){sizeof pool->shown, threads ? threads : default_threads(), run_on_pool};
  return &pool->shown;
}

static void dismiss(struct worker *workers, int count) {
  for (int i = 0; i < count; i++) {
    atomic_store(&workers[i].offer, DISMISSED);
    rouse(&workers[i]);
  }
  for (int i = 0; i < count; i++)
    if (workers[i].has_thread)
      system_join_thread(workers[i].thread);
}

void onnxcc_pool_free(onnxcc_pool *pool) {
  if (!pool)
    return;
  struct crew *crew = atomic_load(&((struct own_pool *)pool)->crew);
  if (crew && is_present(crew))
    dismiss(crew->workers, pool->threads - 1);
  for (struct crew *inherited; crew; crew = inherited) {
    inherited = crew->inherited;
    system_free(crew);
  }
  free(pool);
}
