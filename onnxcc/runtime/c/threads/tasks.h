/* The services for the host program of a parallel build, beside core/services.h. The program
 * records a task-graph segment, with tasks numbered from 0, and then runs it. `awaited` lists the
 * earlier tasks that a task depends on. */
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

/* Runs the segment, concurrently with the work launched on a GPU. The tasks run even if the host
 * program has failed since it recorded them, because a task's failure takes precedence. */
void onnxcc_rt_run_segment(onnxcc_context *context);

/* Selects a call of the segment that has just run, so that `onnxcc_rt_result` reads its results. */
void onnxcc_rt_collect(onnxcc_context *context, int64_t task);

/* The rest is shared by tasks.c, which records a segment, and task_scheduler.c, which runs it. */

/* A growing array. Its items move, so they refer to each other by number. */
struct list {
  struct slot slot;
  int64_t bytes;
};

enum { NO_TASK = -1 };

struct task {
  alignas(CACHE_LINE) _Atomic int64_t waiting; /* the number of unfinished predecessors */
  int64_t last_successor;                       /* among `segment.successors`, or NO_TASK */
  int64_t arguments;                           /* where they start in `segment.arguments` */
  kernel_entry *kernel;                        /* NULL for a call */
  union {
    struct {
      int64_t items, grain, scratch_bytes;
    };
    struct {
      const char *node, *function, *attributes;
      int64_t count, result_count;
      struct runner *runner; /* holds the call's results, at the offset `results` */
      int64_t results;
    };
  };
};

struct successor {
  int64_t task, previous;
};

/* One thread's state while it runs a segment. Kernels and calls run in its private context, which
 * has its own scratch memory, status and pool. That pool's workers are the idle runners. */
struct runner {
  alignas(CACHE_LINE) onnxcc_pool pool;
  struct segment *segment;
  onnxcc_task *job;
  void *job_state;
  atomic_int open_slots, helpers;
  atomic_bool wants_caller, is_asleep;
  system_condition condition;
  alignas(CACHE_LINE) onnxcc_context context;
  struct list results;
};

struct segment {
  onnxcc_context *context;
  struct list tasks, successors, arguments;
  struct list retired; /* outgrown slots that recorded tasks still use */
  int64_t first, end;  /* the tasks that have yet to run */
  int64_t demand;      /* how many threads they could keep busy, at most */
  bool has_branches, has_run;

  /* The state of a running segment. A task enters `ready` at most once, as its number plus 1. */
  int runner_count;
  int64_t process;
  struct slot ready;
  alignas(CACHE_LINE) _Atomic int64_t ready_first;
  _Atomic int64_t ready_end, unfinished;
  alignas(CACHE_LINE) _Atomic int64_t failed_task; /* the lowest; NO_TASK if the run was stopped */
  atomic_int sleepers;
  system_mutex failing;
  onnxcc_status status;
  char error[MAX_ERROR_LENGTH];
  struct runner runners[]; /* one for each thread; the first is the caller's */
};

static inline struct task *task_at(const struct segment *segment, int64_t number) {
  return (struct task *)segment->tasks.slot.data + number;
}

/* tasks.c */
static void run_task(struct runner *runner, struct task *task);

/* task_scheduler.c. A failure ends up in the segment's context. */
static void run_pending(struct segment *segment);
