/* The hooks that the host program of a profiling build calls around each launch. They are outside
 * the C API: only such a library exports `onnxcc_profile`, which points to `onnxcc_rt_observe`. */
#include "context.h"

/* The times are in nanoseconds. `parallelism` is how many threads the launch could keep busy. */
typedef void launch_observer(int64_t site, int64_t start, int64_t end, int64_t operations,
                             int64_t bytes, int64_t parallelism);

static launch_observer *observer;

void onnxcc_rt_observe(launch_observer *function) { observer = function; }

int64_t onnxcc_rt_clock(onnxcc_context *context) {
  if (!observer)
    return 0;
  if (context->device)
    wait_for_device(context);
  return system_clock();
}

void onnxcc_rt_launched(onnxcc_context *context, int64_t site, int64_t start, int64_t items,
                        int64_t operations, int64_t bytes, int64_t parallelism) {
  if (observer && start && items > 0 && !has_failed(context))
    observer(site, start, onnxcc_rt_clock(context), operations, bytes, parallelism);
}
