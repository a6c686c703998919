/* What the files of the device runtime share. */
#pragma once

#include "services.h"

enum {
  DEVICE_ALIGNMENT = 16,
  MAILBOX_BYTES = 1 << 15,
  REMEMBERED_BATCHES = 64,
};

/* An output's memory, while the caller has it and afterwards, until another output takes it. */
struct loan {
  struct card *card;
  void *data;
  int64_t bytes;
  struct loan *next;
};

/* The library's code and weights on one GPU. Contexts and loans keep it alive. */
struct card {
  const struct launcher *launcher;
  int64_t id;
  void *module, *weights;
  int64_t users;
  struct loan *spares; /* the latest first */
  struct card *next;
};

/* Launches and copies, as words. Equal words mean equal work, so one graph serves them. */
struct batch {
  int64_t *words;
  int64_t length;
};

struct known_batch {
  struct batch batch;
  void *graph;
  int64_t sightings, last_use;
};

/* A small download travels beside the record of a failure, so that one transfer brings both. */
struct mailbox {
  struct device_failure failure;
  char data[MAILBOX_BYTES];
};

struct input_copy {
  struct slot slot;
  bool holds_default;
};

/* An output that is computed on one side and wanted on the other crosses when the run ends. */
struct crossing {
  struct slot on_device, on_host;
  int64_t bytes_up, bytes_down;
  int64_t bytes_deferred; /* stay on the device, but their target cannot take them before */
};

struct device {
  const struct launcher *launcher;
  struct card *card;
  void *queue;
  struct mailbox *mailbox, received;
  bool is_busy;      /* the queue may have work that has not ended */
  bool is_unchecked; /* a kernel has been recorded since the record of a failure was read */
  bool forgoes_graphs;
  struct batch recorded;
  int64_t recorded_capacity, recorded_commands, submissions;
  struct known_batch known[REMEMBERED_BATCHES];
  struct slot scratch;
  struct input_copy *inputs; /* PARTS for each port */
  struct crossing *outputs;
};

/* driver.c */
static const struct launcher *driver_launcher(void);

/* cuda_graphs.c. `kernels` holds the driver's handle of each kernel. */
static const char *build_cuda_graph(void *stream, void *const *kernels,
                                    const struct command *commands, int64_t count, void **graph);
static const char *replay_cuda_graph(void *queue, void *graph);
static void free_cuda_graph(void *queue, void *graph);

/* devices.c. Those that can fail give NULL, and fail the context. */
static struct card *acquire_card(onnxcc_context *context, const struct launcher *launcher);
static bool are_cards_inherited(void);
static bool trim_spares(struct card *card, int64_t kept);
static void release_card(struct card *card);
static void *allocate_on_card(onnxcc_context *context, int64_t bytes);
static struct loan *lend(onnxcc_context *context, int64_t bytes);
static void take_back(void *loan, void *data);

/* graph_recording.c */
static bool succeeded(onnxcc_context *context, const char *problem);
static void record_launch(onnxcc_context *context, const struct launch *head,
                          const int64_t *arguments, int64_t count);
static void record_copy(onnxcc_context *context, void *target, const void *source, int64_t bytes);
static void receive(onnxcc_context *context, void *host, const void *source, int64_t bytes);
static void forget_batches(struct device *device);
