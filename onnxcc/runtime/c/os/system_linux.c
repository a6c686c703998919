/* system.h on Linux and Android. */
#include "system_posix.c"
#include "topology.c"

#ifdef __aarch64__
#include "clusters.c"
#endif

/* Android confines an app by its affinity mask, and logs each attempt to read a control group. */
#ifndef __ANDROID__
#include "cgroups.c"
#endif

static int count_allowed_cores(void) {
  const char *folder = "/sys/devices/system/cpu";
  cpu_set_t allowed[8]; /* one is too small a mask for a machine with over 1024 CPUs */
  if (sched_getaffinity(0, sizeof allowed, allowed) != 0)
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __aarch64__
  keep_performance_cores(folder, allowed, sizeof allowed);
#endif
  return count_cores(folder, allowed, sizeof allowed);
}

static int system_cpu_count(void) {
  int cores = count_allowed_cores();
#ifndef __ANDROID__
  if (cores > 1)
    cores = within_cpu_quota("/proc/self", cores);
#endif
  return cores > 1 ? cores : 1;
}

static int64_t system_clock(void) { return read_clock(CLOCK_MONOTONIC); }

static int64_t system_rough_clock(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

/* A buffer's size in whole huge pages, which avoid most TLB misses. Zero for a small buffer. */
static size_t in_huge_pages(size_t bytes) {
  return bytes < HUGE_PAGE / 2 ? 0 : (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
}

static void *system_allocate_workspace(size_t bytes) {
  size_t rounded = in_huge_pages(bytes);
  if (!rounded)
    return system_allocate(bytes);
  void *data;
  if (posix_memalign(&data, HUGE_PAGE, rounded) != 0)
    return NULL;
  madvise(data, rounded, MADV_HUGEPAGE);
  return data;
}

static void system_free_workspace(void *data, size_t bytes) {
  if (!in_huge_pages(bytes)) {
    system_free(data);
    return;
  }
  madvise(data, in_huge_pages(bytes), MADV_DONTNEED); /* the C library might keep them */
  free(data);
}
