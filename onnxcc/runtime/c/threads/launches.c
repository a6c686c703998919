/* The parallel for loop behind a kernel launch, with work stealing. Each thread starts on its own
 * range of the work items, so that it meets the same data from one kernel to the next, and then
 * steals from the other ranges. Items run in chunks, between which a run can be cancelled. */
#include "../core/services.h"

enum {
  CHUNKS_PER_RANGE = 16,
  MOST_GRAINS_PER_CHUNK = 64,
  NANOSECONDS_PER_POLL = 100000000,
};

struct shared_launch {
  kernel_entry *kernel;
  onnxcc_context *context;
  const void *arguments;
  char *scratch;
  int64_t scratch_bytes; /* of each member */
  int64_t chunk;
  int members;
};

static bool is_stopped(onnxcc_context *context) {
  const volatile int32_t *cancel = context->run.cancel;
  if (cancel && __atomic_load_n(cancel, __ATOMIC_RELAXED))
    fail(context, ONNXCC_CANCELLED, "the run was cancelled");
  return has_failed(context);
}

static bool must_stop(onnxcc_context *context) {
  struct watch *watch = context->watch;
  if (is_stopped(context) || !watch)
    return has_failed(context);
  int64_t now = system_rough_clock();
  if (watch->due && now < watch->due)
    return false;
  if (watch->due) {
    int64_t process = system_process();
    if (watch->wants_stop(watch))
      fail(context, ONNXCC_CANCELLED, "the run was interrupted");
    if (system_process() != process)
      fail(context, ONNXCC_CANCELLED, "a run cannot go on in the child of a fork");
    now = system_rough_clock();
  }
  watch->due = now + NANOSECONDS_PER_POLL;
  return has_failed(context);
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void run_chunks(void *state, int32_t member) {
  const struct shared_launch launch = *(const struct shared_launch *)state;
  char *scratch = launch.scratch + member * launch.scratch_bytes;
  for (int turn = 0; turn < launch.members; turn++) {
    struct range *range = &launch.context->ranges[(member + turn) % launch.members];
    while (atomic_load_explicit(&range->next, memory_order_relaxed) < range->end) {
      if (member == 0 ? must_stop(launch.context) : is_stopped(launch.context))
        return;
      int64_t first = atomic_fetch_add_explicit(&range->next, launch.chunk, memory_order_relaxed);
      int64_t end = least(first + launch.chunk, range->end);
      if (first < end)
        launch.kernel(launch.context, scratch, first, end, launch.arguments);
    }
  }
}

static void share(struct shared_launch *launch, int64_t items) {
  onnxcc_context *context = launch->context;
  int64_t each = items / launch->members, extra = items % launch->members, first = 0;
  for (int i = 0; i < launch->members; i++) {
    atomic_store_explicit(&context->ranges[i].next, first, memory_order_relaxed);
    context->ranges[i].end = first += each + (i < extra);
  }
  onnxcc_pool *pool = atomic_load(&context->pool);
  pool->run(pool, run_chunks, launch, launch->members);
}

void onnxcc_rt_launch(onnxcc_context *context, int64_t items, int64_t grain, int64_t scratch_bytes,
                      kernel_entry *kernel, const void *arguments) {
  if (has_failed(context) || items <= 0)
    return;
  if (scratch_bytes < 0 || scratch_bytes > MAX_BYTES) {
    out_of_memory(context, INT64_MAX);
    return;
  }
  grain = grain > 0 ? least(grain, items) : 1;
  int members = (int)least(items / grain, context->options.threads);
  char *scratch = grow(context, &context->scratch, scratch_bytes * members, 0);
  if (!scratch)
    return;
  /* A grain of several work items takes microseconds, but a single item may take any time. */
  int64_t chunk = grain > 1 ? grain * least(items / grain, MOST_GRAINS_PER_CHUNK) : 1;
  if (members == 1) {
    for (int64_t first = 0; first < items && !must_stop(context); first += chunk)
      kernel(context, scratch, first, least(first + chunk, items), arguments);
    return;
  }
  chunk = least(chunk, items / members / CHUNKS_PER_RANGE);
  share(&(struct shared_launch){kernel, context, arguments, scratch, scratch_bytes,
                                chunk > grain ? chunk : grain, members},
        items);
}
