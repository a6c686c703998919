/* Everything that the runtime asks of the operating system. A port adds a branch to system.c, and
 * one here that defines system_thread, system_mutex, system_condition and their initialisers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__linux__) || defined(__APPLE__)
#include "system_posix.h"
#elif defined(__wasm__)
typedef char system_thread, system_mutex, system_condition;
#define SYSTEM_MUTEX_INIT 0
#define SYSTEM_CONDITION_INIT 0
#elif defined(_WIN32)
#include "system_windows.h"
#endif

enum { CACHE_LINE = 64 };

/* The new thread receives no signals, which are for the program's own threads. */
static bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument);
static void system_join_thread(system_thread thread);
static void system_yield(void);
static inline void system_lock(system_mutex *mutex);
static inline void system_unlock(system_mutex *mutex);

/* One thread sleeps on a condition. A wake that comes early ends the next sleep. */
static void system_sleep(system_condition *condition);
static void system_wake(system_condition *condition);

/* The process's id: not zero, and different in the child of a fork. It takes a system call. */
static int64_t system_process(void);

/* How many physical cores the process can keep busy, given its affinity mask and its quota. On Arm,
 * efficiency cores do not count. */
static int system_cpu_count(void);

/* Times in nanoseconds. The rough clock may lag by some milliseconds, and costs less to read. */
static int64_t system_clock(void);
static int64_t system_rough_clock(void);
static int64_t system_date(void);

/* Returns memory that is aligned to a cache line, or NULL. */
static void *system_allocate(size_t bytes);
static void system_free(void *data);

/* Aligned memory that every run streams through. Freeing a large block returns its pages. */
static void *system_allocate_workspace(size_t bytes);
static void system_free_workspace(void *data, size_t bytes);

#ifdef WITH_GENERATION
/* Memory of which only the pages that are written take any room, where the system allows that. */
static inline void *system_allocate_pages(size_t bytes);
static inline void system_free_pages(void *data, size_t bytes);
#endif

#ifdef WITH_DEVICE
static void system_call_once(system_once *once, void (*function)(void));

/* Loads a shared library for good. Returns NULL on failure, with the reason in `problem`. */
static void *system_open_library(const char *name, const char **problem);
static void *system_find_function(void *library, const char *name);
#endif
