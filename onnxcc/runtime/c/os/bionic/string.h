/* The part of Bionic's string.h that the runtime uses. */
#pragma once

#include <stddef.h>

int memcmp(const void *a, const void *b, size_t bytes);
void *memcpy(void *to, const void *source, size_t bytes);
void *memmove(void *to, const void *source, size_t bytes);
void *memset(void *to, int value, size_t bytes);
int strcmp(const char *a, const char *b);
size_t strlen(const char *text);
