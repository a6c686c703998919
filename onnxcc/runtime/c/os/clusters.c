/* Finds the performance cores of a big.LITTLE processor. A kernel waits for its slowest thread. */
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>

/* A file that gives each CPU's speed. The slowest cluster is one of efficiency cores if it has less
 * than `percent` of the fastest one's speed: some processors have big cores alone, at two clocks. */
struct measure {
  const char *file;
  int percent;
};

/* The scheduler's estimate comes first, since a clock rate hides that little cores are narrower. */
static const struct measure MEASURES[] = {{"cpu_capacity", 67}, {"cpufreq/cpuinfo_max_freq", 94}};

/* Zero if it is unknown, as when the CPU is offline or an app may not read the file. */
static long speed_of(const char *folder, size_t cpu, const struct measure *measure) {
  char path[256];
  snprintf(path, sizeof path, "%s/cpu%zu/%s", folder, cpu, measure->file);
  FILE *file = fopen(path, "re");
  if (!file)
    return 0;
  int speed;
  bool is_read = fscanf(file, "%d", &speed) == 1 && speed > 0;
  fclose(file);
  return is_read ? speed : 0;
}

struct speeds {
  long slowest, fastest, fastest_allowed;
};

/* Over all CPUs, so that a mask which already leaves out the little ones loses no more. */
static struct speeds find_speeds(const char *folder, const struct measure *measure,
                                 const cpu_set_t *allowed, size_t size) {
  struct speeds found = {0};
  int left = CPU_COUNT_S(size, allowed);
  for (size_t cpu = 0;; cpu++) {
    long speed = speed_of(folder, cpu, measure);
    if (!speed && !left)
      return found;
    bool is_allowed = CPU_ISSET_S(cpu, size, allowed);
    left -= is_allowed;
    if (speed && (!found.slowest || speed < found.slowest))
      found.slowest = speed;
    if (speed > found.fastest)
      found.fastest = speed;
    if (is_allowed && speed > found.fastest_allowed)
      found.fastest_allowed = speed;
  }
}

/* Takes the efficiency cores out of `allowed`, unless it has no others, as in the background on
 * Android. `folder` is like /sys/devices/system/cpu. */
static void keep_performance_cores(const char *folder, cpu_set_t *allowed, size_t size) {
  for (const struct measure *measure = MEASURES; measure < MEASURES + 2; measure++) {
    struct speeds speeds = find_speeds(folder, measure, allowed, size);
    if (speeds.slowest == speeds.fastest)
      continue; /* a kernel that knows no capacities gives every CPU the same */
    long little = speeds.slowest + speeds.slowest / 20; /* a cluster's cores may differ slightly */
    if (100 * speeds.slowest >= measure->percent * speeds.fastest || speeds.fastest_allowed <= little)
      return;
    for (size_t cpu = 0; cpu < 8 * size; cpu++) {
      long speed = CPU_ISSET_S(cpu, size, allowed) ? speed_of(folder, cpu, measure) : 0;
      if (speed && speed <= little)
        CPU_CLR_S(cpu, size, allowed);
    }
    return;
  }
}
