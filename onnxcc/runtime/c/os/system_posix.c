/* The part of system.h that Linux and macOS share. */
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "system.h"

static bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool has_started = pthread_create(thread, NULL, function, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return has_started;
}

static void system_join_thread(system_thread thread) { pthread_join(thread, NULL); }

static void system_yield(void) { sched_yield(); }

static inline void system_lock(system_mutex *mutex) { pthread_mutex_lock(mutex); }

static inline void system_unlock(system_mutex *mutex) { pthread_mutex_unlock(mutex); }

static void system_sleep(system_condition *condition) {
  system_lock(&condition->mutex);
  while (!condition->is_signalled)
    pthread_cond_wait(&condition->variable, &condition->mutex);
  condition->is_signalled = false;
  system_unlock(&condition->mutex);
}

static void system_wake(system_condition *condition) {
  system_lock(&condition->mutex);
  condition->is_signalled = true;
  system_unlock(&condition->mutex);
  pthread_cond_signal(&condition->variable);
}

static int64_t system_process(void) { return getpid(); }

static int64_t read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int64_t system_date(void) { return read_clock(CLOCK_REALTIME); }

/* Aligns by hand: before glibc 2.38, posix_memalign may never reuse a freed block, so a process
 * that keeps taking outputs would grow. The byte before the data holds its offset in the block. */
static void *system_allocate(size_t bytes) {
  unsigned char *block = bytes <= SIZE_MAX - CACHE_LINE ? malloc(bytes + CACHE_LINE) : NULL;
  if (!block)
    return NULL;
  unsigned char offset = (unsigned char)(CACHE_LINE - (uintptr_t)block % CACHE_LINE);
  block[offset - 1] = offset;
  return block + offset;
}

static void system_free(void *data) {
  unsigned char *start = data;
  if (start)
    free(start - start[-1]);
}

#ifdef WITH_GENERATION
#include <sys/mman.h>

static inline void *system_allocate_pages(size_t bytes) {
  void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED)
    return NULL;
#ifdef MADV_NOHUGEPAGE
  madvise(data, bytes, MADV_NOHUGEPAGE); /* or one write would bring in 2 MB */
#endif
  return data;
}

static inline void system_free_pages(void *data, size_t bytes) { munmap(data, bytes); }
#endif

#ifdef WITH_DEVICE
#include <dlfcn.h>

static void system_call_once(system_once *once, void (*function)(void)) {
  pthread_once(once, function);
}

static void *system_open_library(const char *name, const char **problem) {
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  *problem = library ? NULL : dlerror();
  return library;
}

static void *system_find_function(void *library, const char *name) { return dlsym(library, name); }
#endif
