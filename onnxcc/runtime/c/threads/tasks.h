/* What the host program of a parallel build calls, beside core/services.h. It records a segment of tasks,
 * numbered from 0, and then has them run. Each waits for the earlier ones that `awaited` numbers. */
#pragma once

#include "../core/services.h"

/* As `onnxcc_rt_launch`, with `count` arguments of 8 bytes. */
void onnxcc_rt_record_launch(onnxcc_context *context, int64_t items, int64_t grain,
                             int64_t scratch_bytes, kernel_entry *kernel, const void *arguments,
                             int64_t count, const int64_t *awaited, int64_t awaited_count);

/* As `onnxcc_rt_call`. */
void onnxcc_rt_record_call(onnxcc_context *context, const char *node, const char *function,
                           const char *attributes, const onnxcc_value *arguments, int64_t count,
                           int64_t result_count, const int64_t *awaited, int64_t awaited_count);

/* As `onnxcc_rt_reserve`, but if the slot grows, its old memory stays until the segment has run. */
void *onnxcc_rt_reserve_in_segment(onnxcc_context *context, int64_t slot, int64_t bytes);

/* Runs the segment, beside what has been launched on a GPU. If the host program has failed since it
 * recorded the tasks they run all the same, since a failure of theirs comes first. */
void onnxcc_rt_run_segment(onnxcc_context *context);

/* Makes a task of the segment that has just run the last call, whose results can then be read. */
void onnxcc_rt_collect(onnxcc_context *context, int64_t task);

/* The rest is shared by tasks.c, which records a segment, and task_scheduler.c, which runs it. */

/* A growing array. Its items move, so they refer to each other by number. */
struct list {
  struct slot slot;
  int64_t bytes;
};

enum { NO_TASK = -1 };

struct task {
  alignas(CACHE_LINE) _Atomic int64_t waiting; /* for so many others */
  int64_t last_follower;                       /* among `segment.followers`, or NO_TASK */
  int64_t arguments;                           /* where they start in `segment.arguments` */
  kernel_entry *kernel;                        /* NULL for a call */
  union {
    struct {
      int64_t items, grain, scratch_bytes;
    };
    struct {
      const char *node, *function, *attributes;
      int64_t count, result_count;
      struct lane *lane; /* that holds the results, `results` bytes into its own */
      int64_t results;
    };
  };
};

struct follower {
  int64_t task, previous;
};

/* One thread's part in running a segment. Kernels and calls run in its context as they would in the
 * caller's, with scratch memory, a failure and a pool of its own. That pool is the idle lanes. */
struct lane {
  alignas(CACHE_LINE) onnxcc_pool pool;
  struct segment *segment;
  onnxcc_task *job;
  void *job_state;
  atomic_int open_seats, helpers;
  atomic_bool wants_caller, is_asleep;
  system_bell bell;
  alignas(CACHE_LINE) onnxcc_context context;
  struct list results;
};

struct segment {
  onnxcc_context *context;
  struct list tasks, followers, arguments;
  struct list retired; /* slots */
  int64_t first, end;  /* the tasks that have yet to run */
  int64_t demand;      /* how many threads they could keep busy, at most */
  bool has_branches, has_run;

  /* While it runs. Each task is put among the `ready` at most once, as its number plus 1. */
  int lane_count;
  int64_t process;
  struct slot ready;
  alignas(CACHE_LINE) _Atomic int64_t ready_first;
  _Atomic int64_t ready_end, unfinished;
  alignas(CACHE_LINE) _Atomic int64_t failed_task; /* the first; NO_TASK if the run was stopped */
  atomic_int sleepers;
  system_mutex failing;
  onnxcc_status status;
  char error[MAX_ERROR_LENGTH];
  struct lane lanes[]; /* one for each thread; the first is the caller's */
};

static inline struct task *task_at(const struct segment *segment, int64_t number) {
  return (struct task *)segment->tasks.slot.data + number;
}

/* tasks.c */
static void run_task(struct lane *lane, struct task *task);

/* task_scheduler.c. A failure ends up in the segment's context. */
static void run_pending(struct segment *segment);
