/* Prints how many of 64 CPUs the files in a folder like /proc/self leave to a process. */
#define _GNU_SOURCE
#include "os/cgroups.c"

int main(int argc, char **argv) { return argc != 2 || printf("%d", within_cpu_quota(argv[1], 64)) < 0; }
