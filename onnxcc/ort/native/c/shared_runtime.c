/* The parts of the models' runtime that this library has too. With a thread pool of its own, all
 * sessions share their threads, and any model's library can be unloaded. */
#define _GNU_SOURCE
#pragma GCC diagnostic ignored "-Wunused-function" /* context.h declares the whole runtime */

#include "core/cpu.c"
#include "os/system.c"
#include "threads/pool.c"

#include "exports.h"

void *allocate_aligned(size_t bytes) { return system_allocate(bytes); }

void free_aligned(void *data) { system_free(data); }

int core_count(void) { return default_threads(); }
