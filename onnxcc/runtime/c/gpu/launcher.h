/* What the runtime needs of a GPU. The CUDA driver, CuPy and the simulator each fill this table. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct launcher;

/* An image: a library's code for one kind of GPU, with the weights that all images share.
 * lowering/host/images.py writes it. Python reads the first three fields, of any release. */
struct device_code {
  const char *ptx; /* NULL in a simulated library */
  int64_t kernel_count;
  const char *const *kernel_names; /* NULL for a kernel that only other images have */
  const void *weights;
  int64_t weight_bytes;
  /* In a simulated library: the simulator, and each kernel as a function of the host that takes
   * its parameters in an array, and the simulator's state. */
  const struct launcher *simulator;
  void (*const *simulated_kernels)(const int64_t *parameters, void *block);
  const char *name; /* such as "sm_90a" */
  int64_t number;   /* from 0, for the oldest */
  int64_t capability, is_exact; /* it runs on that capability, and unless exact on any later one */
  int64_t shared_bytes;         /* the most that a launch asks for */
  int64_t has_dependent_launch;
  const struct device_code *older;
};

/* The failure record. It starts zeroed in device memory, and the first failed check fills it. */
struct device_failure {
  const char *message; /* in the host's memory */
  int64_t values[14];
  int64_t has_timed_out; /* a thread gave up waiting for an mbarrier */
};

enum { TENSOR_MAP_WORDS = 16, MOST_MAP_AXES = 5 };

/* What a tensor map describes, the contiguous axis first. lowering/tensor_maps.py writes it. */
struct tensor_view {
  int64_t element_bytes, rank, swizzle_bytes;
  int64_t sizes[MOST_MAP_AXES], strides[MOST_MAP_AXES], box[MOST_MAP_AXES];
};

/* A grid along one axis. Each parameter takes one word, but for the tensor maps at their end. */
struct launch {
  int64_t kernel; /* its place among `kernel_names` */
  int64_t blocks, threads, shared_bytes;
  int64_t parameter_count; /* in words */
  const int64_t *parameters;
  int64_t map_count;
  int64_t is_dependent; /* it may start while the launch before runs, and waits for that itself */
};

/* A step of a graph: a launch, or a copy within the device's memory. */
struct command {
  bool is_copy;
  struct launch launch;
  void *destination;
  const void *source;
  int64_t bytes;
};

/* Each function returns NULL, or an error message that is valid until the thread's next call.
 *
 * A `module` is the code loaded on one device, and any thread may use it. A `queue` runs its work
 * in order, and one thread uses it at a time. Only `download` and `wait` wait for that work, but
 * `upload` is done with its source when it returns. Memory is aligned to at least 16 bytes, and is
 * freed only when no queued work uses it. */
struct launcher {
  const char *(*load)(const struct device_code *code, int64_t device_id, void **module);
  void (*unload)(void *module);
  const char *(*allocate)(void *module, int64_t bytes, void **address);
  void (*free)(void *module, void *address);

  const char *(*open_queue)(void *module, void **queue);
  void (*close_queue)(void *queue);
  const char *(*upload)(void *queue, void *destination, const void *source, int64_t bytes);
  const char *(*download)(void *queue, void *destination, const void *source, int64_t bytes);
  const char *(*copy)(void *queue, void *destination, const void *source, int64_t bytes);
  const char *(*launch)(void *queue, const struct launch *launch);
  const char *(*wait)(void *queue);
  /* Later work waits for what has been put on a CUDA stream of the caller's. */
  const char *(*follow)(void *queue, void *stream);

  /* A graph runs its commands in order whenever it is replayed. Building one queues nothing. */
  const char *(*build_graph)(void *queue, const struct command *commands, int64_t count,
                             void **graph);
  const char *(*replay)(void *queue, void *graph);
  void (*free_graph)(void *queue, void *graph);
  /* Gives one command other sizes and addresses, for later replays. Its kernel stays the same. */
  const char *(*update_graph)(void *queue, void *graph, int64_t position,
                              const struct command *command);

  const char *(*encode_map)(void *queue, void *address, const struct tensor_view *view,
                            int64_t words[TENSOR_MAP_WORDS]);
};
