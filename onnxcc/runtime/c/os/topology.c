/* Counts physical cores on Linux. Two threads of one core share its vector units. */
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>

/* Whether a CPU before `cpu` in `allowed` is on the same core. The list reads "0-1" or "0,8". */
static bool has_earlier_sibling(const char *folder, int cpu, const cpu_set_t *allowed,
                                size_t size) {
  char path[256];
  snprintf(path, sizeof path, "%s/cpu%d/topology/thread_siblings_list", folder, cpu);
  FILE *file = fopen(path, "re");
  bool is_found = false;
  for (int first, last; file && fscanf(file, "%d", &first) == 1;) {
    if (fgetc(file) != '-' || fscanf(file, "%d,", &last) != 1)
      last = first;
    for (int each = first; each <= last && each < cpu; each++)
      is_found |= CPU_ISSET_S((size_t)each, size, allowed);
  }
  if (file)
    fclose(file);
  return is_found;
}

/* A CPU that `folder` does not describe counts as a core. */
static int count_cores(const char *folder, const cpu_set_t *allowed, size_t size) {
  int cores = 0;
  for (int cpu = 0, left = CPU_COUNT_S(size, allowed); left > 0; cpu++)
    if (CPU_ISSET_S((size_t)cpu, size, allowed))
      cores += !has_earlier_sibling(folder, cpu, allowed, size), left--;
  return cores;
}
