/* Each thread starts on its own stretch of a job's items, so that it meets the same data from one
 * kernel to the next, and then helps with the others'. The caller waits only for threads that have
 * joined the job, so one that is asleep or descheduled delays nobody. */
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
};

/* `state` holds the number of the job, whether it is open to join, and how many have joined. */
#define JOINED_MASK UINT64_C(0xffff)
#define OPEN (UINT64_C(1) << 16)
#define NEXT_JOB (UINT64_C(1) << 17)

struct worker {
  alignas(CACHE_LINE) _Atomic int64_t next;
  int64_t end;
  struct pool *pool;
  pthread_t thread;
};

struct pool {
  alignas(CACHE_LINE) _Atomic uint64_t state;
  struct job job;
  int64_t bite;
  alignas(CACHE_LINE) atomic_int sleepers;
  atomic_bool is_closing;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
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

static void work(struct pool *pool, int self) {
  const struct job *job = &pool->job;
  char *scratch = job->scratch + self * job->scratch_stride;
  for (int turn = 0; turn < pool->count; turn++) {
    struct worker *owner = &pool->workers[(self + turn) % pool->count];
    while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
      int64_t first = atomic_fetch_add_explicit(&owner->next, pool->bite, memory_order_relaxed);
      int64_t end = first + pool->bite < owner->end ? first + pool->bite : owner->end;
      if (first < end)
        job->kernel(job->context, scratch, first, end, job->arguments);
    }
  }
}

static bool has_news(struct pool *pool, uint64_t last_job) {
  return atomic_load(&pool->state) / NEXT_JOB != last_job || atomic_load(&pool->is_closing);
}

static void await_news(struct pool *pool, uint64_t last_job) {
  int64_t deadline = 0;
  for (unsigned spins = 1; !has_news(pool, last_job); spins++) {
    relax(spins);
    if (spins % SPINS_PER_YIELD != 0)
      continue;
    if (deadline == 0)
      deadline = nanoseconds() + SPIN_NANOSECONDS;
    if (nanoseconds() < deadline)
      continue;
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    while (!has_news(pool, last_job))
      pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void *serve(void *argument) {
  struct worker *worker = argument;
  struct pool *pool = worker->pool;
  uint64_t last_job = 0;
  for (await_news(pool, last_job); !atomic_load(&pool->is_closing); await_news(pool, last_job)) {
    uint64_t state = atomic_load(&pool->state);
    while ((state & OPEN) && !atomic_compare_exchange_weak(&pool->state, &state, state + 1)) {
    }
    if (state & OPEN) {
      work(pool, (int)(worker - pool->workers));
      atomic_fetch_sub(&pool->state, 1);
    }
    last_job = state / NEXT_JOB;
  }
  return NULL;
}

static void wake_all(struct pool *pool) {
  pthread_mutex_lock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->mutex);
}

static void pool_run(struct pool *pool, const struct job *job) {
  pool->job = *job;
  int64_t share = job->items / pool->count, extra = job->items % pool->count, first = 0;
  pool->bite = share / BITES_PER_STRETCH > job->grain ? share / BITES_PER_STRETCH : job->grain;
  for (int i = 0; i < pool->count; i++) {
    atomic_store_explicit(&pool->workers[i].next, first, memory_order_relaxed);
    pool->workers[i].end = first += share + (i < extra);
  }
  atomic_fetch_add(&pool->state, NEXT_JOB + OPEN);
  if (atomic_load(&pool->sleepers) > 0)
    wake_all(pool);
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
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  pool->process = getpid();
  /* Signals are for the program's own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->count = 1; pool->count < threads; pool->count++) {
    struct worker *worker = &pool->workers[pool->count];
    worker->pool = pool;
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
    wake_all(pool);
    for (int i = 1; i < pool->count; i++)
      pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
  }
  free(pool);
}
