/* The types of system.h on Windows. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOUSER
#define NOMINMAX
#include <stdbool.h>
#include <windows.h>

typedef struct {
  HANDLE handle;
  void *(*function)(void *);
  void *argument;
} system_thread;

typedef SRWLOCK system_mutex;
#define SYSTEM_MUTEX_INIT SRWLOCK_INIT

typedef struct {
  system_mutex mutex;
  CONDITION_VARIABLE variable;
  bool is_signalled;
} system_condition;
#define SYSTEM_CONDITION_INIT {SYSTEM_MUTEX_INIT, CONDITION_VARIABLE_INIT, false}

typedef INIT_ONCE system_once;
#define SYSTEM_ONCE_INIT INIT_ONCE_STATIC_INIT

#define SYSTEM_CUDA_DRIVER "nvcuda.dll"
