/* The part of Bionic's sched.h that the runtime uses. */
#pragma once

#include <stddef.h>

typedef struct { unsigned long bits[16]; } cpu_set_t;

#define CPU_WORD(cpu, set) ((unsigned long *)(set))[(cpu) / 64]
#define CPU_ISSET_S(cpu, size, set) ((cpu) < 8 * (size) && (CPU_WORD(cpu, set) >> (cpu) % 64 & 1))
#define CPU_CLR_S(cpu, size, set) \
  ((void)((cpu) < 8 * (size) && (CPU_WORD(cpu, set) &= ~(1UL << (cpu) % 64))))
#define CPU_COUNT_S __sched_cpucount

int __sched_cpucount(size_t size, const cpu_set_t *set);
int sched_getaffinity(int process, size_t size, cpu_set_t *set);
int sched_yield(void);
