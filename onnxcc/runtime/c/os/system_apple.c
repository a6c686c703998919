/* system.h on macOS and iOS. */
#include <sys/sysctl.h>

#include "system_posix.c"

/* Only the fastest cores count, since a kernel waits for its slowest thread. */
static int system_cpu_count(void) {
  const char *names[] = {"hw.perflevel0.physicalcpu", "hw.physicalcpu"};
  for (int i = 0; i < 2; i++) {
    int32_t cores = 0;
    if (sysctlbyname(names[i], &cores, &(size_t){sizeof cores}, NULL, 0) == 0 && cores)
      return cores;
  }
  long cpus = sysconf(_SC_NPROCESSORS_ONLN);
  return cpus > 1 ? (int)cpus : 1;
}

static int64_t system_clock(void) { return read_clock(CLOCK_UPTIME_RAW); }

static int64_t system_rough_clock(void) { return read_clock(CLOCK_UPTIME_RAW_APPROX); }

static void *system_allocate_workspace(size_t bytes) { return system_allocate(bytes); }

static void system_free_workspace(void *data, size_t bytes) {
  (void)bytes;
  system_free(data);
}
