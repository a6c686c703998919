/* The part of Bionic's signal.h that the runtime uses. A set is the kernel's: 8 bytes, not 128. */
#pragma once

typedef struct { unsigned long bits; } sigset_t;

#define SIG_SETMASK 2

int sigfillset(sigset_t *set);
int pthread_sigmask(int how, const sigset_t *set, sigset_t *before);
