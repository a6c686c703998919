/* The functions of libc that the library wraps when it is preloaded into a program. */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "exports.h"

#define EXPORTED __attribute__((visibility("default")))

/* Whether it is libonnxruntime.so, with any version, or with the hash that auditwheel adds. */
static bool names_onnxruntime(const char *path) {
  static const char STEM[] = "libonnxruntime";
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  if (strncmp(name, STEM, strlen(STEM)))
    return false;
  const char *rest = name + strlen(STEM);
  if (*rest == '-')
    rest += 1 + strspn(rest + 1, "0123456789abcdef");
  return strncmp(rest, ".so", 3) == 0;
}

/* The loader prefers this library's symbols to those of any other copy of ONNX Runtime, but a
 * program may open a copy and look into that very one. The call at the end must compile to a jump:
 * the loader finds its caller by the return address, and searches that caller's RUNPATH. */
EXPORTED void *dlopen(const char *path, int flags) {
  __typeof__(dlopen) *next = (__typeof__(next))dlsym(RTLD_NEXT, "dlopen");
  return next(path && names_onnxruntime(path) && own_path() ? own_path() : path, flags);
}

#define NOTING(name)                                                      \
  EXPORTED FILE *name(const char *path, const char *mode) {               \
    if (path && *mode == 'r')                                             \
      note_opened_file(path);                                             \
    return ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(path, mode);     \
  }

NOTING(fopen)
NOTING(fopen64)

/* Node, Java and Rust read files through these. Allocators and signal handlers do too, so the call
 * goes on to openat, which needs no dlsym. On Linux a variadic `mode` is passed as any other. */
#define NOTING_DESCRIPTOR(name)                                                 \
  int noting_##name(const char *path, int flags, mode_t mode) __asm__(#name);   \
  EXPORTED int noting_##name(const char *path, int flags, mode_t mode) {        \
    if (path && (flags & O_ACCMODE) == O_RDONLY)                                \
      note_opened_file(path);                                                   \
    return openat(AT_FDCWD, path, flags, mode);                                 \
  }

NOTING_DESCRIPTOR(open)
NOTING_DESCRIPTOR(open64)

/* The address sanitiser would refuse to start after another preloaded library. */
EXPORTED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
