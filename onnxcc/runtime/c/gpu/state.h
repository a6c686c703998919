/* What the files of the device runtime share. */
#pragma once

#include "services.h"

enum {
  DEVICE_ALIGNMENT = 16,
  MAILBOX_BYTES = 1 << 15,
  CACHED_RECORDINGS = 64,
  MOST_OUTGROWN = 64,
};

/* Device memory for an output. Once the caller frees it, it is cached for later outputs. */
struct device_buffer {
  struct shared_device *shared;
  void *data;
  int64_t bytes;
  struct device_buffer *next;
};

/* The library's code and weights on one GPU. Contexts and buffers hold references to it. */
struct shared_device {
  const struct launcher *launcher;
  int64_t id, processors;
  const struct device_code *image; /* the one that is loaded */
  void *module, *weights;
  int64_t users;
  struct device_buffer *spares; /* cached buffers, the latest first */
  struct shared_device *next;
  _Atomic int standings[]; /* how each unproven kernel has fared. See trials.c */
};

/* Launches and copies, encoded as words. Equal words mean equal work. */
struct recording {
  int64_t *words;
  int64_t length;
};

/* One graph serves all recordings that have the same kernels and copies in the same order. */
struct cached_recording {
  struct recording recording; /* the latest, which is what the graph does */
  void *graph;
  int64_t refusals, last_use;
};

/* The check of an unproven kernel, the candidate, against the plain one. */
struct trial {
  int64_t number;
  bool is_open, is_candidate_running;
  struct watched *outputs;
  char fault[256]; /* why the candidate must give way, if it must */
};

/* The failure record and room for a small download, so that one transfer brings both. */
struct mailbox {
  struct device_failure failure;
  char data[MAILBOX_BYTES];
};

struct input_copy {
  struct slot slot;
  bool holds_default;
};

/* The staging copies of an output, which is transferred to where it is wanted when the run ends. */
struct staged_output {
  struct slot on_device, on_host;
  int64_t bytes_up, bytes_down;
  int64_t bytes_deferred; /* copied within the device, to a buffer that cannot be written earlier */
};

/* One context's state on its GPU. */
struct device {
  const struct launcher *launcher;
  struct shared_device *shared;
  void *queue;
  struct mailbox *mailbox, received;
  bool is_busy;      /* the queue may have work that has not ended */
  bool is_unchecked; /* a kernel has been recorded since the failure record was read */
  bool ends_with_launch; /* the last command of the recording is a launch */
  bool forgoes_graphs;
  struct recording recorded;
  int64_t recorded_capacity, recorded_commands, submissions;
  struct cached_recording known[CACHED_RECORDINGS];
  struct slot scratch;
  struct slot outgrown[MOST_OUTGROWN]; /* recorded work may use these, until the next wait */
  int64_t outgrown_count;
  struct trial trial;
  struct kept_map **maps;
  int64_t map_count;
  struct input_copy *inputs; /* PARTS for each port */
  struct staged_output *outputs;
};

/* driver.c */
static const struct launcher *driver_launcher(void);
static const char *describe_device(int64_t device_id, int64_t *capability, int64_t *processors);

/* cuda_graphs.c. `kernels` holds the driver's handle of each kernel. */
static const char *build_cuda_graph(void *stream, void *const *kernels,
                                    const struct command *commands, int64_t count, void **graph);
static const char *update_cuda_graph(void *queue, void *graph, int64_t position,
                                     const struct command *command);
static const char *replay_cuda_graph(void *queue, void *graph);
static void free_cuda_graph(void *queue, void *graph);

/* devices.c. A function that fails returns NULL, and fails the context. */
static struct shared_device *acquire_device(onnxcc_context *context,
                                            const struct launcher *launcher);
__attribute__((format(printf, 1, 2))) static void log_line(const char *format, ...);
static bool are_devices_inherited(void);
static bool trim_spares(struct shared_device *shared, int64_t kept);
static void release_device(struct shared_device *shared);
static void *allocate_on_device(onnxcc_context *context, int64_t bytes);
static struct device_buffer *acquire_buffer(onnxcc_context *context, int64_t bytes);
static void recycle_buffer(void *buffer, void *data);

/* graph_recording.c */
static bool succeeded(onnxcc_context *context, const char *problem);
static void record_launch(onnxcc_context *context, const struct launch *head,
                          const int64_t *arguments, int64_t count);
static void record_copy(onnxcc_context *context, void *destination, const void *source,
                        int64_t bytes);
static void receive(onnxcc_context *context, void *host, const void *source, int64_t bytes);
static void forget_graphs_that_copy(struct device *device, const struct slot *freed);
static void forget_recordings(struct device *device);

/* services.c */
static void free_device_slot(onnxcc_context *context, struct slot *slot);

/* tensor_maps.c */
static void free_tensor_maps(struct device *device);

/* trials.c */
static bool blame_candidate(struct device *device, const char *problem);
