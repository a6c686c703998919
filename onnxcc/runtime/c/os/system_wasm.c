/* system.h in WebAssembly, where there is no system. The module imports nothing, so it has one
 * thread and no clock. */
#include "system.h"

#include "wasm_libc.c"

static int64_t date;

/* Unseeded random numbers depend on the date. The embedder supplies any number for it. */
__attribute__((export_name("seed"))) void system_seed(int64_t number) { date = number; }

static bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
  (void)thread, (void)function, (void)argument;
  return false;
}

static void system_join_thread(system_thread thread) { (void)thread; }

static void system_yield(void) {}

static inline void system_lock(system_mutex *mutex) { (void)mutex; }

static inline void system_unlock(system_mutex *mutex) { (void)mutex; }

static void system_sleep(system_condition *condition) { (void)condition; }

static void system_wake(system_condition *condition) { (void)condition; }

static int64_t system_process(void) { return 1; }

static int system_cpu_count(void) { return 1; }

static int64_t system_clock(void) { return 0; }

static int64_t system_rough_clock(void) { return 0; }

static int64_t system_date(void) { return date; }

static void *system_allocate(size_t bytes) { return malloc(bytes); }

static void system_free(void *data) { free(data); }

static void *system_allocate_workspace(size_t bytes) { return malloc(bytes); }

static void system_free_workspace(void *data, size_t bytes) {
  (void)bytes;
  free(data);
}

#ifdef WITH_GENERATION
static inline void *system_allocate_pages(size_t bytes) { return malloc(bytes); }

static inline void system_free_pages(void *data, size_t bytes) {
  (void)bytes;
  free(data);
}
#endif
