/* system.h on Windows. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "system.h"

enum { NANOSECONDS = 1000000000, LARGE_BLOCK = 1 << 20 };

static DWORD WINAPI enter_thread(void *thread) {
  const system_thread *own = thread;
  own->function(own->argument);
  return 0;
}

static bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
  *thread = (system_thread){NULL, function, argument};
  thread->handle = CreateThread(NULL, 0, enter_thread, thread, 0, NULL);
  return thread->handle;
}

static void system_join_thread(system_thread thread) {
  WaitForSingleObject(thread.handle, INFINITE);
  CloseHandle(thread.handle);
}

static void system_yield(void) { SwitchToThread(); }

static inline void system_lock(system_mutex *mutex) { AcquireSRWLockExclusive(mutex); }

static inline void system_unlock(system_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

static void system_sleep(system_condition *condition) {
  system_lock(&condition->mutex);
  while (!condition->is_signalled)
    SleepConditionVariableSRW(&condition->variable, &condition->mutex, INFINITE, 0);
  condition->is_signalled = false;
  system_unlock(&condition->mutex);
}

static void system_wake(system_condition *condition) {
  system_lock(&condition->mutex);
  condition->is_signalled = true;
  system_unlock(&condition->mutex);
  WakeConditionVariable(&condition->variable);
}

static int64_t system_process(void) { return GetCurrentProcessId(); }

/* A process that spans several groups of 64 processors has no mask. */
static int system_cpu_count(void) {
  DWORD_PTR allowed, present;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present))
    allowed = 0;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
  char *records = malloc(bytes);
  int cores = 0;
  if (records && GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &bytes))
    for (char *at = records; at < records + bytes;) {
      const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *core = (void *)at;
      cores += !allowed || (core->Processor.GroupMask[0].Mask & allowed);
      at += core->Size;
    }
  free(records);
  int most = allowed ? __builtin_popcountll(allowed) : cores;
  return cores > 0 && cores < most ? cores : most > 1 ? most : 1;
}

static int64_t system_clock(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  int64_t ticks = now.QuadPart, per_second = frequency.QuadPart;
  return ticks / per_second * NANOSECONDS + ticks % per_second * NANOSECONDS / per_second;
}

static int64_t system_rough_clock(void) { return (int64_t)GetTickCount64() * (NANOSECONDS / 1000); }

/* Windows counts tenths of a microsecond since 1601. */
static int64_t system_date(void) {
  const int64_t unix_epoch = INT64_C(116444736000000000);
  FILETIME now;
  GetSystemTimePreciseAsFileTime(&now);
  return (((int64_t)now.dwHighDateTime << 32 | now.dwLowDateTime) - unix_epoch) * 100;
}

static void *system_allocate(size_t bytes) { return _aligned_malloc(bytes ? bytes : 1, CACHE_LINE); }

static void system_free(void *data) { _aligned_free(data); }

static void *system_allocate_workspace(size_t bytes) {
  return bytes < LARGE_BLOCK ? system_allocate(bytes)
                             : VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static void system_free_workspace(void *data, size_t bytes) {
  if (bytes < LARGE_BLOCK)
    system_free(data);
  else
    VirtualFree(data, 0, MEM_RELEASE);
}

#ifdef WITH_GENERATION
static inline void *system_allocate_pages(size_t bytes) {
  return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static inline void system_free_pages(void *data, size_t bytes) {
  (void)bytes;
  VirtualFree(data, 0, MEM_RELEASE);
}
#endif

#ifdef WITH_DEVICE
static void system_call_once(system_once *once, void (*function)(void)) {
  BOOL is_first;
  if (InitOnceBeginInitialize(once, 0, &is_first, NULL) && is_first) {
    function();
    InitOnceComplete(once, 0, NULL);
  }
}

/* The usual search would also take a file of that name from the current folder. */
static void *system_open_library(const char *name, const char **problem) {
  HMODULE library = LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  static _Thread_local char text[MAX_PATH];
  if (!library)
    snprintf(text, sizeof text, "loading %s gave error %lu", name, GetLastError());
  *problem = library ? NULL : text;
  return library;
}

static void *system_find_function(void *library, const char *name) {
  return (void *)GetProcAddress(library, name);
}
#endif
