/* A pool of threads that share the items of one kernel at a time. */
#pragma once

#include <stdbool.h>

#include "onnxcc.h"

enum { MAX_THREADS = 4096 };

typedef void kernel_entry(onnxcc_context *context, void *scratch, int64_t first, int64_t end,
                          const void *arguments);

struct job {
  kernel_entry *kernel;
  onnxcc_context *context;
  const void *arguments;
  int64_t items, grain;
  char *scratch;
  int64_t scratch_stride; /* from one thread's scratch memory to the next's */
  int members;            /* how many threads it has work for */
};

struct pool;

/* `threads` includes the caller. NULL if there is no memory; fewer start if the system refuses. */
static struct pool *pool_create(int threads);
static void pool_free(struct pool *pool);

/* Whether the pool's threads were left behind in the parent of a fork. */
static bool pool_is_orphaned(const struct pool *pool);

static void pool_run(struct pool *pool, const struct job *job);
