/* What the simulator's files share. backends/llvm/simulated.py writes the kernels that call it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "../gpu/launcher.h"

/* The limits that every GPU from sm_80 on allows. */
enum {
  WARP = 32,
  MOST_THREADS = 1024,
  MOST_BLOCKS = INT32_MAX,
  MOST_SHARED_BYTES = 99 * 1024,
  MOST_PARAMETER_BYTES = 4096,
};

enum {
  POISON = 0xff, /* NaN in every usual float, and -1 as an index */
  LINE = 16,     /* the widest access, in bytes */
  MESSAGE_BYTES = 512,
};

/* A `cp.async` that has not landed. */
struct copy {
  int64_t offset, bytes, group;
  uint8_t data[LINE];
};

struct block;
struct thread;

/* What happens once all threads of a warp have arrived. */
typedef void warp_step(struct block *block, struct thread *warp);

/* Where a thread has stopped. */
struct stop {
  const char *name;
  int32_t site;    /* which of the kernel's calls */
  warp_step *step; /* NULL if it waits for the whole block, or has left */
};

struct fragments {
  uint32_t left[4], right[2];
  float sums[4];
};

struct thread {
  char *stack;      /* NULL unless it is under way */
  void *resumption; /* its stack pointer while another thread runs */
  struct stop stop;
  union {
    struct {
      uint32_t value, source;
    } shuffle;
    const uint8_t *row;
    struct fragments product;
  } operands;
  union {
    uint32_t words[4];
    float sums[4];
  } results;
  struct copy *copies;
  int64_t copy_count, copy_capacity, groups;
};

/* Who touched a byte of shared memory, and when: a block's `clock` plus a thread's number. */
typedef uint64_t stamp;

/* The bytes of a line that any thread may read with no further check, until the next barrier. */
struct readable {
  stamp since;
  uint32_t bytes;
};

struct shared_memory {
  int64_t size;
  uint8_t data[MOST_SHARED_BYTES];
  struct {
    stamp write, read;
  } uses[MOST_SHARED_BYTES];
  struct readable readable[MOST_SHARED_BYTES / LINE];
};

/* The one block that a queue runs at a time. */
struct block {
  const struct device_code *code;
  const struct launch *launch;
  int64_t number;
  int32_t running; /* the number of a thread */
  bool has_ended;
  const char *error;

  /* The clock advances by `MOST_THREADS` at each barrier. The rest time the latest barriers. */
  stamp clock, block_met, warp_met[MOST_THREADS / WARP];

  void *scheduler; /* its stack pointer while a thread runs */
  char *stacks, *free_stacks[MOST_THREADS];
  int32_t stack_count, free_stack_count;

  struct thread threads[MOST_THREADS];
  struct shared_memory shared;
};

static inline struct thread *running_thread(struct block *block) {
  return &block->threads[block->running];
}

#define FORMATS(position) __attribute__((format(printf, position, position + 1)))

/* Formats an error message, which stays valid until the host thread's next one. */
FORMATS(1) static const char *complain(const char *format, ...);

/* Both act on the running thread. The first ends the launch with an error. */
FORMATS(2) static _Noreturn void fault(struct block *block, const char *format, ...);
static void stop_at(struct block *block, struct stop stop);

static bool is_on_own_stack(const struct block *block, uintptr_t address, int64_t bytes);
static void land_copies(struct block *block, int64_t groups);
