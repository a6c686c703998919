/* Prints how many cores the CPUs in the arguments have, by a folder like /sys/devices/system/cpu. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "os/topology.c"

int main(int argc, char **argv) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int i = 2; i < argc; i++)
    CPU_SET((size_t)atoi(argv[i]), &allowed);
  return printf("%d", count_cores(argv[1], &allowed, sizeof allowed)) < 0;
}
