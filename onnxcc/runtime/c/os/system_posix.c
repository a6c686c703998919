/* The part of system.h that Linux, Android, macOS and iOS share. */
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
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

enum { HUGE_PAGE = 2 << 20 };

/* A large block is often fresh from the system. In huge pages, its first writes take a small part
 * of the time that the faults of ordinary pages would. */
static size_t alignment_for(size_t bytes) { return bytes < 2 * HUGE_PAGE ? CACHE_LINE : HUGE_PAGE; }

/* Aligns by hand: before glibc 2.38, posix_memalign may never reuse a freed block, so a process
 * that keeps taking outputs would grow. The word before the data points to its block. */
static void *system_allocate(size_t bytes) {
  size_t alignment = alignment_for(bytes);
  char *block = bytes <= SIZE_MAX - alignment ? malloc(bytes + alignment) : NULL;
  if (!block)
    return NULL;
  void **data = (void **)(block + alignment - (uintptr_t)block % alignment);
  data[-1] = block;
#ifdef MADV_HUGEPAGE
  if (alignment == HUGE_PAGE)
    madvise(data, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
  return data;
}

static void system_free(void *data) {
  if (data)
    free(((void **)data)[-1]);
}

#ifdef WITH_GENERATION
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
