/* Each thread starts on its own stretch of a job's items, so that it meets the same data from one
 * kernel to the next, and then helps with the others'. The caller waits only for threads that have
 * joined the job, so one that is asleep or descheduled delays nobody. A job has only as many members
 * as it has work for, and the other threads sleep on. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "context.h"

enum {
  SPIN_NANOSECONDS = 300000, /* longer than the gap between kernels, or between runs in a loop */
  SPINS_PER_YIELD = 256,
  BITES_PER_STRETCH = 16,
  WAKES_EACH = 4,
};

/* `state` holds the number of the job, how many members it has, whether it is open to join, and how
 * many have joined. */
#define JOINED_MASK UINT64_C(0xffff)
#define OPEN (UINT64_C(1) << 16)
#define ONE_MEMBER (UINT64_C(1) << 17)
#define NEXT_JOB (UINT64_C(1) << 32)

struct worker {
  alignas(CACHE_LINE) _Atomic int64_t next;
  int64_t end;
  struct pool *pool;
  pthread_t thread;
  alignas(CACHE_LINE) atomic_bool is_asleep;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
};

struct pool {
  alignas(CACHE_LINE) _Atomic uint64_t state;
  struct job job;
  int64_t bite;
  alignas(CACHE_LINE) atomic_bool is_closing;
  pid_t process;
  int count;
  struct worker workers[]; /* the first is the caller */
};

static void relax(unsigned spins) {
  if (spins % SPINS_PER_YIELD == 0)
    sched_yield();
  else
    spin_hint();
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void wake(struct worker *worker) {
  if (!atomic_load(&worker->is_asleep))
    return;
  pthread_mutex_lock(&worker->mutex);
  pthread_cond_signal(&worker->wake);
  pthread_mutex_unlock(&worker->mutex);
}

static void work(struct pool *pool, int self) {
  const struct job *job = &pool->job;
  /* Waking takes a system call, so the members share that work too. */
  for (int i = self * WAKES_EACH + 1; i <= (self + 1) * WAKES_EACH && i < job->members; i++)
    wake(&pool->workers[i]);
  char *scratch = job->scratch + self * job->scratch_stride;
  for (int turn = 0; turn < job->members; turn++) {
    struct worker *owner = &pool->workers[(self + turn) % job->members];
    while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
      int64_t first = atomic_fetch_add_explicit(&owner->next, pool->bite, memory_order_relaxed);
      int64_t end = first + pool->bite < owner->end ? first + pool->bite : owner->end;
      if (first < end)
        job->kernel(job->context, scratch, first, end, job->arguments);
    }
  }
}

static bool is_member(const struct worker *worker, uint64_t state) {
  return (uint64_t)(worker - worker->pool->workers) < state % NEXT_JOB / ONE_MEMBER;
}

static bool has_news(const struct worker *worker, uint64_t last_job) {
  uint64_t state = atomic_load(&worker->pool->state);
  return (state / NEXT_JOB != last_job && is_member(worker, state)) ||
         atomic_load(&worker->pool->is_closing);
}

static void await_news(struct worker *worker, uint64_t last_job) {
  int64_t deadline = 0;
  for (unsigned spins = 1; !has_news(worker, last_job); spins++) {
    relax(spins);
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (deadline == 0)
      deadline = nanoseconds() + SPIN_NANOSECONDS;
    if (nanoseconds() < deadline)
      continue;
    pthread_mutex_lock(&worker->mutex);
    atomic_store(&worker->is_asleep, true);
    if (!has_news(worker, last_job))
      pthread_cond_wait(&worker->wake, &worker->mutex);
    atomic_store(&worker->is_asleep, false);
    pthread_mutex_unlock(&worker->mutex);
    deadline = 0;
  }
}

static bool join(struct worker *worker, uint64_t *state) {
  while ((*state & OPEN) && is_member(worker, *state))
    if (atomic_compare_exchange_weak(&worker->pool->state, state, *state + 1))
      return true;
  return false;
}

static void *serve(void *argument) {
  struct worker *worker = argument;
  struct pool *pool = worker->pool;
  for (uint64_t state = 0; !atomic_load(&pool->is_closing); await_news(worker, state / NEXT_JOB)) {
    state = atomic_load(&pool->state);
    if (join(worker, &state)) {
      work(pool, (int)(worker - pool->workers));
      atomic_fetch_sub(&pool->state, 1);
    }
  }
  return NULL;
}

static void pool_run(struct pool *pool, const struct job *job) {
  pool->job = *job;
  int members = pool->job.members = job->members < pool->count ? job->members : pool->count;
  int64_t share = job->items / members, extra = job->items % members, first = 0;
  pool->bite = share / BITES_PER_STRETCH > job->grain ? share / BITES_PER_STRETCH : job->grain;
  for (int i = 0; i < members; i++) {
    atomic_store_explicit(&pool->workers[i].next, first, memory_order_relaxed);
    pool->workers[i].end = first += share + (i < extra);
  }
  uint64_t number = atomic_load(&pool->state) / NEXT_JOB + 1;
  atomic_store(&pool->state, number * NEXT_JOB + (uint64_t)members * ONE_MEMBER + OPEN);
  work(pool, 0);
  atomic_fetch_and(&pool->state, ~OPEN);
  for (unsigned spins = 1; atomic_load(&pool->state) & JOINED_MASK; spins++)
    relax(spins);
}

static struct pool *pool_create(int threads) {
  size_t bytes = sizeof(struct pool) + (size_t)threads * sizeof(struct worker);
  struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
  if (!pool)
    return NULL;
  memset(pool, 0, bytes);
  pool->process = getpid();
  /* Signals are for the program's own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->count = 1; pool->count < threads; pool->count++) {
    struct worker *worker = &pool->workers[pool->count];
    worker->pool = pool;
    worker->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    worker->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    if (pthread_create(&worker->thread, NULL, serve, worker) != 0)
      break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

static bool pool_is_orphaned(const struct pool *pool) { return pool->process != getpid(); }

static void pool_free(struct pool *pool) {
  if (pool && !pool_is_orphaned(pool)) {
    atomic_store(&pool->is_closing, true);
    for (int i = 1; i < pool->count; i++)
      wake(&pool->workers[i]);
    for (int i = 1; i < pool->count; i++) {
      pthread_join(pool->workers[i].thread, NULL);
      pthread_cond_destroy(&pool->workers[i].wake);
      pthread_mutex_destroy(&pool->workers[i].mutex);
    }
  }
  free(pool);
}
