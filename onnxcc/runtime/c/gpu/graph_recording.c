/* Graph capture. A context's launches and copies are recorded until something must wait for them.
 * They are then queued one by one, or as a CUDA graph if the same recording came before. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

/* A launch is a `struct launch` with its parameters in place. A copy starts with COPY. */
enum { LAUNCH_WORDS = 5, COPY_WORDS = 4, COPY = -1 };
enum { FEWEST_GRAPH_COMMANDS = 2, MOST_RECORDED_COMMANDS = 4096 };

static bool succeeded(onnxcc_context *context, const char *problem) {
  if (problem)
    fail(context, ONNXCC_DEVICE_FAILED, "the %sGPU failed: %s",
         onnxcc_is_simulated() ? "simulated " : "", problem);
  return !problem;
}

static int64_t *new_command(onnxcc_context *context, int64_t length) {
  struct device *device = context->device;
  struct recording *recording = &device->recorded;
  if (device->recorded_commands == MOST_RECORDED_COMMANDS)
    submit(context);
  if (recording->length + length > device->recorded_capacity) {
    int64_t capacity = 2 * (recording->length + length);
    int64_t *words = realloc(recording->words, (size_t)capacity * sizeof *words);
    if (!words)
      return out_of_memory(context, capacity * (int64_t)sizeof *words);
    recording->words = words;
    device->recorded_capacity = capacity;
  }
  device->recorded_commands++;
  recording->length += length;
  return recording->words + recording->length - length;
}

/* The `arguments` follow the parameters of `head`. */
static void record_launch(onnxcc_context *context, const struct launch *head,
                          const int64_t *arguments, int64_t count) {
  int64_t total = head->parameter_count + count;
  int64_t *word = new_command(context, LAUNCH_WORDS + total);
  if (!word)
    return;
  *word++ = head->kernel, *word++ = head->blocks, *word++ = head->threads;
  *word++ = head->shared_bytes, *word++ = total;
  for (int64_t i = 0; i < total; i++)
    word[i] = i < head->parameter_count ? head->parameters[i] : *arguments++;
  context->device->is_unchecked = true;
}

static void record_copy(onnxcc_context *context, void *destination, const void *source,
                        int64_t bytes) {
  int64_t *word = bytes > 0 && destination != source ? new_command(context, COPY_WORDS) : NULL;
  if (word)
    word[0] = COPY, word[1] = (intptr_t)destination, word[2] = (intptr_t)source, word[3] = bytes;
}

/* Reads the command at `word`, and gives the start of the next. */
static const int64_t *read_command(const int64_t *word, struct command *command) {
  if (word[0] == COPY) {
    *command = (struct command){true, .destination = (void *)word[1], (void *)word[2], word[3]};
    return word + COPY_WORDS;
  }
  struct launch launch = {word[0], word[1], word[2], word[3], word[4], word + LAUNCH_WORDS};
  *command = (struct command){.launch = launch};
  return launch.parameters + launch.parameter_count;
}

static const char *enqueue_recorded(const struct device *device) {
  const int64_t *word = device->recorded.words;
  const char *problem = NULL;
  for (int64_t i = 0; i < device->recorded_commands && !problem; i++) {
    struct command next;
    word = read_command(word, &next);
    problem = next.is_copy
                  ? device->launcher->copy(device->queue, next.destination, next.source, next.bytes)
                  : device->launcher->launch(device->queue, &next.launch);
  }
  return problem;
}

/* Builds a graph of the recording, or returns NULL. The commands then run one by one, which reports
 * any error. */
static void *build_recorded(const struct device *device) {
  const int64_t *word = device->recorded.words, count = device->recorded_commands;
  struct command *commands = malloc((size_t)count * sizeof *commands);
  if (!commands)
    return NULL;
  for (int64_t i = 0; i < count; i++)
    word = read_command(word, &commands[i]);
  void *graph = NULL;
  const char *problem = device->launcher->build_graph(device->queue, commands, count, &graph);
  free(commands);
  return problem ? NULL : graph;
}

static void forget_recording(struct device *device, struct cached_recording *known) {
  if (known->graph)
    device->launcher->free_graph(device->queue, known->graph);
  free(known->recording.words);
  *known = (struct cached_recording){0};
}

static void forget_recordings(struct device *device) {
  for (int i = 0; i < CACHED_RECORDINGS; i++)
    forget_recording(device, &device->known[i]);
}

/* The cache's entry for the current recording. A new entry evicts the least recently used. */
static struct cached_recording *recall_recorded(struct device *device) {
  const struct recording *recording = &device->recorded;
  size_t bytes = (size_t)recording->length * sizeof *recording->words;
  struct cached_recording *oldest = device->known;
  for (struct cached_recording *each = oldest; each < device->known + CACHED_RECORDINGS; each++) {
    if (each->recording.length == recording->length &&
        !memcmp(each->recording.words, recording->words, bytes))
      return each;
    oldest = each->last_use < oldest->last_use ? each : oldest;
  }
  forget_recording(device, oldest);
  int64_t *words = malloc(bytes);
  if (words)
    oldest->recording =
        (struct recording){memcpy(words, recording->words, bytes), recording->length};
  return words ? oldest : NULL;
}

static void *graph_of_recorded(struct device *device) {
  bool wants_graph = !device->forgoes_graphs && device->recorded_commands >= FEWEST_GRAPH_COMMANDS;
  struct cached_recording *known = wants_graph ? recall_recorded(device) : NULL;
  if (!known)
    return NULL;
  known->last_use = ++device->submissions;
  if (++known->sightings == 2)
    known->graph = build_recorded(device);
  return known->graph;
}

/* Turns graph capture off. Private to the Python binding. */
static void forgo_graphs(onnxcc_context *context) { context->device->forgoes_graphs = true; }

/* Queues what has been recorded, or drops it if the run has failed. */
static void submit(onnxcc_context *context) {
  struct device *device = context->device;
  if (device->recorded_commands && !has_failed(context)) {
    void *graph = graph_of_recorded(device);
    device->is_busy = true;
    succeeded(context,
              graph ? device->launcher->replay(device->queue, graph) : enqueue_recorded(device));
  }
  device->recorded.length = device->recorded_commands = 0;
}

/* Downloads the failure record and the first `bytes` beside it, and clears the record. */
static void read_mailbox(onnxcc_context *context, int64_t bytes) {
  static const struct device_failure CLEAR;
  struct device *device = context->device;
  const struct launcher *launcher = device->launcher;
  const struct device_failure *failure = &device->received.failure;
  bool has_arrived = succeeded(context, launcher->download(device->queue, &device->received,
                                                           device->mailbox,
                                                           (int64_t)sizeof CLEAR + bytes));
  if (has_arrived && failure->message)
    fail_with_values(context, ONNXCC_RUN_FAILED, failure->message, failure->values);
  device->is_busy = !has_arrived || failure->message;
  if (device->is_busy)
    succeeded(context, launcher->upload(device->queue, device->mailbox, &CLEAR, sizeof CLEAR));
  device->is_unchecked = false;
}

/* Waits for all work so far, fails the run if a kernel's check did, and downloads `bytes`. */
static void receive(onnxcc_context *context, void *host, const void *source, int64_t bytes) {
  struct device *device = context->device;
  int64_t mailed = device->is_unchecked && bytes <= MAILBOX_BYTES ? bytes : 0;
  record_copy(context, device->mailbox->data, source, mailed);
  submit(context);
  if (device->is_unchecked)
    read_mailbox(context, has_failed(context) ? 0 : mailed);
  if (bytes == 0 || has_failed(context)) {
    if (device->is_busy)
      succeeded(context, device->launcher->wait(device->queue));
  } else if (mailed) {
    memcpy(host, device->received.data, (size_t)bytes);
  } else {
    succeeded(context, device->launcher->download(device->queue, host, source, bytes));
  }
  device->is_busy = false;
}

static void wait_for_device(onnxcc_context *context) { receive(context, NULL, NULL, 0); }
