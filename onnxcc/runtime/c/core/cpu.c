/* What the processor offers. This file, like the whole runtime, is built for the baseline of its
 * architecture. Features are named as LLVM names them. */
#include <string.h>

#include "context.h"

#if defined(__aarch64__)
#if defined(__APPLE__)
#include <TargetConditionals.h>
#include <sys/sysctl.h>

static bool is_reported(const char *key) {
  int present = 0;
  sysctlbyname(key, &present, &(size_t){sizeof present}, NULL, 0);
  return present;
}

/* Every Mac has the dot products, though macOS 11 has no key for them. Older iPhones lack them. */
static bool has_feature(const char *name) {
  return strcmp(name, "neon") == 0 ||
         (strcmp(name, "dotprod") == 0 &&
          (TARGET_OS_OSX || is_reported("hw.optional.arm.FEAT_DotProd"))) ||
         (strcmp(name, "i8mm") == 0 && is_reported("hw.optional.arm.FEAT_I8MM"));
}

#else
#include <sys/auxv.h>

static bool has_feature(const char *name) {
  /* Older headers lack most of these. */
  enum { HWCAP = 16, HWCAP2 = 26, ASIMD = 1 << 1, ASIMD_DOT = 1 << 20, I8MM = 1 << 13 };
  return (strcmp(name, "neon") == 0 && (getauxval(HWCAP) & ASIMD)) ||
         (strcmp(name, "dotprod") == 0 && (getauxval(HWCAP) & ASIMD_DOT)) ||
         (strcmp(name, "i8mm") == 0 && (getauxval(HWCAP2) & I8MM));
}
#endif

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

enum { EAX, EBX, ECX, EDX, OSXSAVE_BIT = 27 };

/* The register state that the operating system must save, as bits of XCR0. */
enum { NO_STATE = 0, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static const struct feature {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, NO_STATE},         {"ssse3", 1, 0, ECX, 9, NO_STATE},
    {"sse4.1", 1, 0, ECX, 19, NO_STATE},      {"sse4.2", 1, 0, ECX, 20, NO_STATE},
    {"avx", 1, 0, ECX, 28, YMM_STATE},        {"fma", 1, 0, ECX, 12, YMM_STATE},
    {"f16c", 1, 0, ECX, 29, YMM_STATE},       {"avx2", 7, 0, EBX, 5, YMM_STATE},
    {"bmi", 7, 0, EBX, 3, NO_STATE},          {"bmi2", 7, 0, EBX, 8, NO_STATE},
    {"avx512f", 7, 0, EBX, 16, ZMM_STATE},    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},
    {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},   {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},
    {"avx512vnni", 7, 0, ECX, 11, ZMM_STATE}, {"avxvnni", 7, 1, EAX, 4, YMM_STATE},
};

/* The answers of CPUID, which is slow in a virtual machine, by leaf, subleaf and register. */
struct cpuid {
  unsigned words[8][2][4], saved_state;
};

static void read_leaf(struct cpuid *cpu, unsigned leaf, unsigned subleaf) {
  unsigned *words = cpu->words[leaf][subleaf];
  __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
}

static bool has_feature(const char *name, const struct cpuid *cpu) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
    const struct feature *feature = &FEATURES[i];
    if (strcmp(feature->name, name) == 0)
      return (cpu->words[feature->leaf][feature->subleaf][feature->word] >> feature->bit & 1) &&
             (cpu->saved_state & feature->state) == feature->state;
  }
  return false;
}

static const char *missing_cpu_feature(const char *const *features) {
  struct cpuid cpu = {0};
  unsigned unused;
  read_leaf(&cpu, 1, 0);
  read_leaf(&cpu, 7, 0);
  if (cpu.words[7][0][EAX] >= 1) /* the last subleaf that it has */
    read_leaf(&cpu, 7, 1);
  if (cpu.words[1][0][ECX] >> OSXSAVE_BIT & 1)
    __asm__ volatile("xgetbv" : "=a"(cpu.saved_state), "=d"(unused) : "c"(0));
  while (*features && has_feature(*features, &cpu))
    features++;
  return *features;
}

static void spin_hint(void) { __builtin_ia32_pause(); }
#endif
