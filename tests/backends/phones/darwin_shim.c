/* The functions of libSystem whose ABI differs from glibc's on Arm. The test forwards the rest. */
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>

/* Answers as iOS would for the CPU that qemu emulates. */
int darwin_sysctlbyname(const char *name, int32_t *value) {
  if (strcmp(name, "hw.optional.arm.FEAT_DotProd") == 0)
    *value = getauxval(AT_HWCAP) >> 20 & 1;
  else if (strcmp(name, "hw.optional.arm.FEAT_I8MM") == 0)
    *value = getauxval(AT_HWCAP2) >> 13 & 1;
  else if (strcmp(name, "hw.perflevel0.physicalcpu") == 0)
    *value = 2;
  else if (strcmp(name, "hw.physicalcpu") == 0)
    *value = 6;
  else
    return -1;
  return 0;
}

int darwin_clock_gettime(int clock, struct timespec *now) {
  return clock_gettime(clock == 0 ? CLOCK_REALTIME : CLOCK_MONOTONIC, now);
}

void darwin_memset_pattern16(char *to, const char *pattern, size_t bytes) {
  for (size_t i = 0; i < bytes; i++)
    to[i] = pattern[i % 16];
}

/* Apple passes all variadic arguments on the stack, and its va_list is a pointer to them. */
int darwin_vsnprintf(char *text, size_t capacity, const char *format, void *stack) {
  va_list arguments = {.__stack = stack};
  return vsnprintf(text, capacity, format, arguments);
}

int darwin_snprintf(char *text, size_t capacity, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = darwin_vsnprintf(text, capacity, format, arguments.__stack);
  va_end(arguments);
  return length;
}

/* With the small stack that iOS gives a thread. */
int darwin_pthread_create(pthread_t *thread, void *unused, void *(*function)(void *), void *state) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 512 << 10);
  return pthread_create(thread, &attributes, function, state);
}

struct mutex {
  long signature;
  pthread_mutex_t own;
};

int darwin_pthread_mutex_lock(struct mutex *mutex) { return pthread_mutex_lock(&mutex->own); }

int darwin_pthread_mutex_unlock(struct mutex *mutex) { return pthread_mutex_unlock(&mutex->own); }

/* glibc's condition does not fit in Apple's, but a wait is allowed to end for no reason. */
int darwin_pthread_cond_wait(void *condition, struct mutex *mutex) {
  darwin_pthread_mutex_unlock(mutex);
  sched_yield();
  return darwin_pthread_mutex_lock(mutex);
}

int darwin_pthread_cond_signal(void) { return 0; }

int darwin_pthread_sigmask(void) { return 0; }

/* Every function is bound before the program starts. */
void darwin_dyld_stub_binder(void) { __builtin_trap(); }
