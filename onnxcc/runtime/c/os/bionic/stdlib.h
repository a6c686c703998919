/* The part of Bionic's stdlib.h that the runtime uses. */
#pragma once

#include <stddef.h>

void *malloc(size_t bytes);
void *calloc(size_t count, size_t size);
int posix_memalign(void **data, size_t alignment, size_t bytes);
void free(void *data);
