/* The launcher that leads to one written in Python. This is no part of the C API.
 *
 * A signal's exception can end a ctypes callback before its first line, and its result is then
 * undefined. So the one callback has no result, and a call has failed unless it says otherwise. */
#include <string.h>

#include "state.h"

struct request {
  const char *function;
  int64_t arguments[4];
  const char *problem;
  void *result;
};

static void (*answer_request)(struct request *request);

static const char *relay(struct request request, void **result) {
  request.problem = "Python was interrupted";
  answer_request(&request);
  if (result && !request.problem)
    *result = request.result;
  return request.problem;
}

#define WORD(pointer) (int64_t)(intptr_t)(pointer)
#define RELAY(result, name, ...) \
  relay((struct request){.function = name, .arguments = {__VA_ARGS__}}, result)

static const char *relay_load(const struct device_code *code, int64_t card, void **module) {
  return RELAY(module, "load", WORD(code), card);
}

static void relay_drop(void *handle) { RELAY(NULL, "drop", WORD(handle)); }

static const char *relay_allocate(void *module, int64_t bytes, void **address) {
  return RELAY(address, "allocate", WORD(module), bytes);
}

static void relay_free(void *module, void *address) {
  RELAY(NULL, "free", WORD(module), WORD(address));
}

static const char *relay_open_queue(void *module, void **queue) {
  return RELAY(queue, "open_queue", WORD(module));
}

static const char *relay_upload(void *queue, void *target, const void *source, int64_t bytes) {
  return RELAY(NULL, "upload", WORD(queue), WORD(target), WORD(source), bytes);
}

static const char *relay_download(void *queue, void *target, const void *source, int64_t bytes) {
  return RELAY(NULL, "download", WORD(queue), WORD(target), WORD(source), bytes);
}

static const char *relay_copy(void *queue, void *target, const void *source, int64_t bytes) {
  return RELAY(NULL, "copy", WORD(queue), WORD(target), WORD(source), bytes);
}

static const char *relay_launch(void *queue, const struct launch *launch) {
  return RELAY(NULL, "launch", WORD(queue), WORD(launch));
}

static const char *relay_wait(void *queue) { return RELAY(NULL, "wait", WORD(queue)); }

static const char *relay_follow(void *queue, void *stream) {
  return RELAY(NULL, "follow", WORD(queue), WORD(stream));
}

/* CuPy builds graphs only by capture, so the driver builds them from CuPy's stream and kernels. */
static const char *relay_build_graph(void *queue, const struct command *commands, int64_t count,
                                     void **graph) {
  struct {
    void *stream, *kernels[];
  } *handles = NULL;
  const char *problem = RELAY((void **)&handles, "handles", WORD(queue));
  return problem ? problem
                 : build_cuda_graph(handles->stream, handles->kernels, commands, count, graph);
}

/* A process has one `answer`. */
static onnxcc_status create_relayed_context(const onnxcc_options *options,
                                            void (*answer)(struct request *request),
                                            onnxcc_context **context) {
  static const struct launcher RELAYED = {
      .load = relay_load,
      .unload = relay_drop,
      .allocate = relay_allocate,
      .free = relay_free,
      .open_queue = relay_open_queue,
      .close_queue = relay_drop,
      .upload = relay_upload,
      .download = relay_download,
      .copy = relay_copy,
      .launch = relay_launch,
      .wait = relay_wait,
      .follow = relay_follow,
      .build_graph = relay_build_graph,
      .replay = replay_cuda_graph,
      .free_graph = free_cuda_graph,
  };
  answer_request = answer;
  return create_context(options, &RELAYED, context);
}

/* Copies an output whose context may be gone, after the default stream's work. */
static bool read_loan(const onnxcc_value *value, void *host, int64_t bytes) {
  return transfer_beside(value, value->data, host, bytes, false);
}

static onnxcc_function device_binding(const char *name) {
  if (strcmp(name, "relayed-context-1") == 0)
    return (onnxcc_function)create_relayed_context;
  if (strcmp(name, "forgo-graphs-1") == 0)
    return (onnxcc_function)forgo_graphs;
  if (strcmp(name, "lend-value-1") == 0)
    return (onnxcc_function)lend_value;
  if (strcmp(name, "transfer-beside-1") == 0)
    return (onnxcc_function)transfer_beside;
  return strcmp(name, "read-device-output-1") == 0 ? (onnxcc_function)read_loan : NULL;
}
