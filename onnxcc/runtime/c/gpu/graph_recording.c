/* Graph capture. A context's launches and copies are recorded until something must wait for them.
 * They are then queued one by one, or as a CUDA graph if the same kernels came before. Only the
 * nodes whose sizes or addresses differ from last time are updated, so that one graph serves every
 * step of decoding. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

/* A launch is a `struct launch` with its parameters in place. A copy starts with COPY. */
enum { LAUNCH_WORDS = 7, COPY_WORDS = 4, COPY = -1 };
enum { FEWEST_GRAPH_COMMANDS = 2, MOST_RECORDED_COMMANDS = 4096 };
/* After this many failures to build or update a graph, its commands are queued one by one. */
enum { MOST_REFUSALS = 4 };

static bool succeeded(onnxcc_context *context, const char *problem) {
  if (problem && !blame_candidate(context->device, problem))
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
  struct device *device = context->device;
  int64_t scalars = count - head->map_count;
  int64_t total = head->parameter_count + scalars + head->map_count * TENSOR_MAP_WORDS;
  int64_t *word = new_command(context, LAUNCH_WORDS + total);
  if (!word)
    return;
  *word++ = head->kernel, *word++ = head->blocks, *word++ = head->threads;
  *word++ = head->shared_bytes, *word++ = total, *word++ = head->map_count;
  *word++ = device->ends_with_launch && device->shared->image->has_dependent_launch;
  for (int64_t i = 0; i < head->parameter_count + scalars; i++)
    *word++ = i < head->parameter_count ? head->parameters[i] : *arguments++;
  for (int64_t i = 0; i < head->map_count; i++, word += TENSOR_MAP_WORDS)
    memcpy(word, (const void *)*arguments++, TENSOR_MAP_WORDS * sizeof *word);
  device->is_unchecked = device->ends_with_launch = true;
}

static void record_copy(onnxcc_context *context, void *destination, const void *source,
                        int64_t bytes) {
  int64_t *word = bytes > 0 && destination != source ? new_command(context, COPY_WORDS) : NULL;
  if (!word)
    return;
  word[0] = COPY, word[1] = (intptr_t)destination, word[2] = (intptr_t)source, word[3] = bytes;
  context->device->ends_with_launch = false;
}

/* Reads the command at `word`, and gives the start of the next. */
static const int64_t *read_command(const int64_t *word, struct command *command) {
  if (word[0] == COPY) {
    *command = (struct command){true, .destination = (void *)word[1], (void *)word[2], word[3]};
    return word + COPY_WORDS;
  }
  struct launch launch = {word[0], word[1], word[2], word[3],
                          word[4], word + LAUNCH_WORDS, word[5], word[6]};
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

static void forget_graph(struct device *device, struct cached_recording *known) {
  if (known->graph)
    device->launcher->free_graph(device->queue, known->graph);
  known->graph = NULL;
}

static bool is_within(const void *address, const struct slot *slot) {
  return (uintptr_t)address - (uintptr_t)slot->data < (uintptr_t)slot->capacity;
}

/* To the driver a kernel's parameters are only numbers, but a copy is bound to its memory. */
static void forget_graphs_that_copy(struct device *device, const struct slot *freed) {
  for (struct cached_recording *each = device->known; each < device->known + CACHED_RECORDINGS;
       each++) {
    const int64_t *word = each->recording.words;
    for (struct command it; each->graph && word < each->recording.words + each->recording.length;) {
      word = read_command(word, &it);
      if (it.is_copy && (is_within(it.source, freed) || is_within(it.destination, freed)))
        forget_graph(device, each);
    }
  }
}

static void forget_recording(struct device *device, struct cached_recording *known) {
  forget_graph(device, known);
  free(known->recording.words);
  *known = (struct cached_recording){0};
}

static void forget_recordings(struct device *device) {
  for (int i = 0; i < CACHED_RECORDINGS; i++)
    forget_recording(device, &device->known[i]);
}

/* A command's first word, its kernel or COPY, decides how long it is. */
static bool have_same_kernels(const struct recording *one, const struct recording *other) {
  if (one->length != other->length)
    return false;
  struct command command;
  const int64_t *word = one->words, *end = word + one->length;
  while (word < end && *word == other->words[word - one->words])
    word = read_command(word, &command);
  return word == end;
}

/* The cache's entry for the current recording. If there is none, this adds one in place of the
 * least recently used, and returns NULL. */
static struct cached_recording *recall_recorded(struct device *device) {
  const struct recording *recording = &device->recorded;
  struct cached_recording *oldest = device->known;
  for (struct cached_recording *each = oldest; each < device->known + CACHED_RECORDINGS; each++) {
    if (have_same_kernels(&each->recording, recording))
      return each->last_use = ++device->submissions, each;
    oldest = each->last_use < oldest->last_use ? each : oldest;
  }
  forget_recording(device, oldest);
  size_t bytes = (size_t)recording->length * sizeof *recording->words;
  int64_t *words = malloc(bytes);
  if (words)
    *oldest = (struct cached_recording){{memcpy(words, recording->words, bytes), recording->length},
                                        .last_use = ++device->submissions};
  return NULL;
}

/* Updates the nodes that differ from the current recording, and tells whether that worked. */
static bool update_nodes(struct device *device, const struct cached_recording *known) {
  const int64_t *start = device->recorded.words, *word = start;
  for (int64_t i = 0; i < device->recorded_commands; i++) {
    struct command command;
    const int64_t *next = read_command(word, &command);
    const int64_t *old = known->recording.words + (word - start);
    if (memcmp(word, old, (size_t)(next - word) * sizeof *word) &&
        device->launcher->update_graph(device->queue, known->graph, i, &command))
      return false;
    word = next;
  }
  return true;
}

static void *graph_of_recorded(struct device *device) {
  bool wants_graph = !device->forgoes_graphs && device->recorded_commands >= FEWEST_GRAPH_COMMANDS;
  struct cached_recording *known = wants_graph ? recall_recorded(device) : NULL;
  if (!known)
    return NULL;
  if (known->graph && !update_nodes(device, known))
    known->refusals++, forget_graph(device, known);
  if (!known->graph && known->refusals < MOST_REFUSALS && !(known->graph = build_recorded(device)))
    known->refusals++;
  memcpy(known->recording.words, device->recorded.words,
         (size_t)device->recorded.length * sizeof(int64_t));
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
  device->ends_with_launch = false;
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
  if (has_arrived && failure->message && !blame_candidate(device, failure->message))
    fail_with_values(context, ONNXCC_RUN_FAILED, failure->message, failure->values);
  else if (has_arrived && failure->has_timed_out)
    succeeded(context, "a kernel gave up waiting for its own threads or copies");
  device->is_busy = !has_arrived || failure->message || failure->has_timed_out;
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
  while (device->outgrown_count)
    free_device_slot(context, &device->outgrown[--device->outgrown_count]);
}

static void wait_for_device(onnxcc_context *context) { receive(context, NULL, NULL, 0); }
