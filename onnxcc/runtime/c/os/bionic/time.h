/* The part of Bionic's time.h that the runtime uses. */
#pragma once

typedef int clockid_t;
struct timespec { long tv_sec, tv_nsec; };

#define CLOCK_REALTIME 0
#define CLOCK_MONOTONIC 1
#define CLOCK_MONOTONIC_COARSE 6

int clock_gettime(clockid_t clock, struct timespec *now);
