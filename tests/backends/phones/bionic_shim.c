/* Gives glibc the names and symbol versions of Bionic. Here are the functions whose ABI differs; the
 * test forwards the rest. As on Android 11, heap pointers on Arm have a tag in their top byte. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define BIONIC(type, name) \
  __asm__(".symver bionic_" #name ", " #name "@LIBC"); \
  __attribute__((visibility("default"))) type bionic_##name

#ifdef __aarch64__
#define TAG (UINT64_C(0xb4) << 56)
__attribute__((constructor)) static void allow_tags(void) { prctl(PR_SET_TAGGED_ADDR_CTRL, 1, 0, 0, 0); }
#else
#define TAG 0
#endif

static void *tagged(void *data) { return data ? (void *)((uintptr_t)data | TAG) : NULL; }

BIONIC(void *, malloc)(size_t bytes) { return tagged(malloc(bytes)); }

BIONIC(void *, calloc)(size_t count, size_t size) { return tagged(calloc(count, size)); }

BIONIC(int, posix_memalign)(void **data, size_t alignment, size_t bytes) {
  int error = posix_memalign(data, alignment, bytes);
  if (!error)
    *data = tagged(*data);
  return error;
}

BIONIC(void, free)(void *data) {
  if (data != tagged(data))
    abort(); /* the tag was lost */
  free((void *)((uintptr_t)data & ~TAG));
}

BIONIC(int, sigfillset)(uint64_t *set) { return *set = UINT64_MAX, 0; }

BIONIC(int, pthread_sigmask)(int how, const uint64_t *set, uint64_t *before) {
  sigset_t wide = {0}, wide_before;
  memcpy(&wide, set, sizeof *set);
  int error = pthread_sigmask(how, &wide, &wide_before);
  if (before)
    memcpy(before, &wide_before, sizeof *before);
  return error;
}

BIONIC(long, sysconf)(int name) { return name == 0x61 ? sysconf(_SC_NPROCESSORS_ONLN) : -1; }
