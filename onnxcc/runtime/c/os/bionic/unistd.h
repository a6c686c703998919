/* The part of Bionic's unistd.h that the runtime uses. Its sysconf numbers are not glibc's. */
#pragma once

#define _SC_NPROCESSORS_ONLN 0x61

int getpid(void);
long sysconf(int name);
