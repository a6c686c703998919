/* What the simulator's files share. backends/llvm/simulated.py writes the kernels that call it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "../gpu/launcher.h"

/* The limits of a GPU. Only shared memory differs, and this is the most that any target has. */
enum {
  WARP = 32,
  WARPGROUP = 4 * WARP,
  MOST_THREADS = 1024,
  MOST_BLOCKS = INT32_MAX,
  MOST_SHARED_BYTES = 227 * 1024,
  MOST_WARPGROUPS = MOST_THREADS / WARPGROUP,
  NAMED_BARRIERS = 16,
  MOST_PARAMETER_BYTES = 4096,
};

enum {
  POISON = 0xff, /* NaN in every usual float, and -1 as an index */
  LINE = 16,     /* the widest access, in bytes */
  MESSAGE_BYTES = 512,
  MBARRIER_BYTES = 8,
  WINDOW_START = 1024, /* the 32-bit address of a block's shared memory, after the system's part */
};

/* The sizes of the simulator's own tables. */
enum {
  MOST_MBARRIERS = 128,
  MOST_BOXES = 64, /* in one phase of one mbarrier */
  MOST_REGISTER_SETS = 256,
  KEPT_FENCES = 16,
  KEPT_COMMITS = 16,
};

/* The agents that touch shared memory: threads, each warpgroup's tensor cores, and the copies that
 * signal each mbarrier. */
enum {
  TENSOR_CORES = MOST_THREADS,
  COPY_ENGINES = TENSOR_CORES + MOST_WARPGROUPS,
  AGENTS = COPY_ENGINES + MOST_MBARRIERS,
  TICK = 2048,
};

/* When something happened, and who did it: a block's `clock` plus an agent's number. */
typedef uint64_t stamp;
#define NEVER UINT64_MAX

/* A vector clock: each agent's work before its time here is known to be done. The clock never goes
 * back, so what an earlier block has left in one does no harm. */
struct horizon {
  stamp of[AGENTS];
};

/* What a named barrier and an mbarrier share. A phase's end publishes the work of its arrivals. */
struct phases {
  int64_t completed;
  struct horizon arrived, published;
};

struct named_barrier {
  int32_t arrivals, threads;
  struct phases phases;
};

struct mbarrier {
  int64_t offset, expected_bytes, copied_bytes;
  int32_t count, pending, box_count;
  stamp initialised, fenced;
  stamp observed; /* when a wait first saw the end of the last phase */
  struct box {
    int64_t offset, bytes;
  } boxes[MOST_BOXES]; /* the tensor copies in flight */
  struct phases phases;
};

struct warpgroup {
  int32_t gathered_warps; /* how many wait at its next instruction */
  bool lacks_leader;
  int32_t extra_registers;
  uint32_t commit_count;
  stamp started, fenced, commits[KEPT_COMMITS]; /* its latest wgmma, fence and commits */
  /* Every wgmma before these times has been waited for: at all, and before a block's barrier. */
  stamp complete, known_complete;
  struct {
    stamp touched, multiplied;
  } registers[MOST_REGISTER_SETS];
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

/* Where a thread has stopped. Unless a field says otherwise, it waits for the whole block. */
struct stop {
  const char *name;
  int32_t site; /* which of the kernel's calls, or else one of the two below */
  bool spans_warpgroup;
  warp_step *step;
  const struct phases *phases;
};
enum { ENDED = -1, WAITING = -2 };

struct fragments {
  uint32_t left[4], right[2];
};

struct wgmma {
  uint32_t *sums;
  uint64_t lhs, rhs;
  int32_t accumulates;
};

struct thread {
  char *stack;      /* NULL unless it is under way */
  void *resumption; /* its stack pointer while another thread runs */
  struct stop stop;
  bool is_early; /* earlier kernels may still be running */
  int64_t awaited_phase;
  union {
    struct {
      uint32_t value, source;
    } shuffle;
    const uint8_t *row;
    struct fragments product;
    struct wgmma wgmma;
  } operands;
  uint32_t results[4];
  struct copy *copies;
  int64_t copy_count, copy_capacity, groups;
};

struct warp {
  bool is_woken, awaits_phase; /* all of its threads may go on; some wait for a phase */
};

/* A thread's latest `fence.proxy.async`. */
struct fences {
  uint32_t count;
  stamp times[KEPT_FENCES];
};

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
  stamp multiplied[MOST_SHARED_BYTES / LINE][MOST_WARPGROUPS]; /* the last wgmma to read a line */
};

/* The one block that a queue runs at a time. */
struct block {
  const struct device_code *code;
  const struct launch *launch;
  int64_t number;
  int32_t running; /* the number of a thread */
  bool has_ended;
  const char *error;

  /* The clock advances by `TICK`. The rest time the block's start and its latest barriers. */
  stamp clock, began, block_met, warp_met[MOST_THREADS / WARP];
  bool uses_horizons, has_multiplied; /* until these are set, the checks are simpler */

  void *scheduler; /* its stack pointer while a thread runs */
  char *stacks, *free_stacks[MOST_THREADS];
  int32_t stack_count, free_stack_count;

  struct thread threads[MOST_THREADS];
  struct warp warps[MOST_THREADS / WARP];
  struct shared_memory shared;
  struct fences fences[MOST_THREADS];
  struct warpgroup warpgroups[MOST_WARPGROUPS];
  struct horizon horizons[MOST_THREADS];
  struct named_barrier named_barriers[NAMED_BARRIERS];
  int32_t mbarrier_count;
  struct mbarrier mbarriers[MOST_MBARRIERS];
};

static inline struct thread *running_thread(struct block *block) {
  return &block->threads[block->running];
}

/* The runtime is optimised for size, which would keep these hot functions out of line. */
#define INLINE static inline __attribute__((always_inline))

#define FORMATS(position) __attribute__((format(printf, position, position + 1)))

/* Formats an error message, which stays valid until the host thread's next one. */
FORMATS(1) static const char *complain(const char *format, ...);

/* Both act on the running thread. The first ends the launch with an error. */
FORMATS(2) static _Noreturn void fault(struct block *block, const char *format, ...);
INLINE void stop_at(struct block *block, struct stop stop);

/* A fault unless the image has an instruction of sm_90, or with `is_exact` one of sm_90a alone. */
static void require_hopper(struct block *block, const char *instruction, bool is_exact);

static bool is_on_own_stack(const struct block *block, uintptr_t address, int64_t bytes);
