/* Prints how many cores the CPUs in the arguments have, by a folder like /sys/devices/system/cpu.
 * With BIG_LITTLE in the environment it counts as on Arm. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "os/clusters.c"
#include "os/topology.c"

int main(int argc, char **argv) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int i = 2; i < argc; i++)
    CPU_SET((size_t)atoi(argv[i]), &allowed);
  if (getenv("BIG_LITTLE"))
    keep_performance_cores(argv[1], &allowed, sizeof allowed);
  return printf("%d", count_cores(argv[1], &allowed, sizeof allowed)) < 0;
}
