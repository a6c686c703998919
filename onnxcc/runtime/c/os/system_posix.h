/* The types of system.h on Linux, Android, macOS and iOS. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

typedef pthread_t system_thread;
typedef pthread_mutex_t system_mutex;
#define SYSTEM_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER

typedef struct {
  system_mutex mutex;
  pthread_cond_t variable;
  bool is_signalled;
} system_condition;
#define SYSTEM_CONDITION_INIT {SYSTEM_MUTEX_INIT, PTHREAD_COND_INITIALIZER, false}

typedef pthread_once_t system_once;
#define SYSTEM_ONCE_INIT PTHREAD_ONCE_INIT

#define SYSTEM_CUDA_DRIVER "libcuda.so.1"
