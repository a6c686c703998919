/* What the processor offers. This file, like the whole runtime, is built for the baseline of its
 * architecture. Features are named as LLVM names them. */
#include <string.h>

#include "context.h"

#if defined(__aarch64__) && defined(__APPLE__)
/* Every Mac has each feature that the compiler uses. */
static const char *missing_cpu_feature(const char *const *features) { return NULL; }

static void spin_hint(void) { __asm__ volatile("yield"); }

#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool has_feature(const char *name) {
  unsigned long present = getauxval(AT_HWCAP);
  enum { ASIMD = 1 << 1, ASIMD_DOT = 1 << 20 }; /* older headers lack the second */
  return (strcmp(name, "neon") == 0 && (present & ASIMD)) ||
         (strcmp(name, "dotprod") == 0 && (present & ASIMD_DOT));
}

static const char *missing_cpu_feature(const char *const *features) {
  while (*features && has_feature(*features))
    features++;
  return *features;
}

static void spin_hint(void) { __asm__ volatile("yield"); }

#elif defined(__wasm__)

/* An engine refuses to load a module with instructions that it lacks. */
static const char *missing_cpu_feature(const char *const *features) {
  (void)features;
  return NULL;
}

static void spin_hint(void) {}

#else
#include <cpuid.h>

enum { EBX = 1, ECX = 2, OSXSAVE_BIT = 27 };

/* The register state that the operating system must save, as bits of XCR0. */
enum { NO_STATE = 0, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static const struct feature {
  const char *name;
  unsigned leaf, word, bit, state;
} FEATURES[] = {
    {"sse3", 1, ECX, 0, NO_STATE},       {"ssse3", 1, ECX, 9, NO_STATE},
    {"sse4.1", 1, ECX, 19, NO_STATE},    {"sse4.2", 1, ECX, 20, NO_STATE},
    {"avx", 1, ECX, 28, YMM_STATE},      {"fma", 1, ECX, 12, YMM_STATE},
    {"f16c", 1, ECX, 29, YMM_STATE},     {"avx2", 7, EBX, 5, YMM_STATE},
    {"bmi", 7, EBX, 3, NO_STATE},        {"bmi2", 7, EBX, 8, NO_STATE},
    {"avx512f", 7, EBX, 16, ZMM_STATE},  {"avx512dq", 7, EBX, 17, ZMM_STATE},
    {"avx512bw", 7, EBX, 30, ZMM_STATE}, {"avx512vl", 7, EBX, 31, ZMM_STATE},
    {"avx512vnni", 7, ECX, 11, ZMM_STATE},
};

static bool has_feature(const char *name, unsigned (*leaves)[4], unsigned saved_state) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
    const struct feature *feature = &FEATURES[i];
    if (strcmp(feature->name, name) == 0)
      return (leaves[feature->leaf][feature->word] >> feature->bit & 1) &&
             (saved_state & feature->state) == feature->state;
  }
  return false;
}

static const char *missing_cpu_feature(const char *const *features) {
  unsigned leaves[8][4] = {{0}}, saved_state = 0, unused;
  __get_cpuid(1, &leaves[1][0], &leaves[1][1], &leaves[1][2], &leaves[1][3]);
  __get_cpuid_count(7, 0, &leaves[7][0], &leaves[7][1], &leaves[7][2], &leaves[7][3]);
  if (leaves[1][ECX] >> OSXSAVE_BIT & 1)
    __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(unused) : "c"(0));
  while (*features && has_feature(*features, leaves, saved_state))
    features++;
  return *features;
}

static void spin_hint(void) { __builtin_ia32_pause(); }
#endif
