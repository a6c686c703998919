/* The launcher that forwards each call to one written in Python. Private to the Python binding.
 *
 * A signal's exception can end a ctypes callback before its first line, and leave its result
 * undefined. So the callback returns nothing, and a request has failed unless it clears
 * `problem`. */
#include <string.h>

#include "state.h"

struct request {
  const char *function;
  int64_t arguments[4];
  const char *problem;
  void *result;
};

static void (*answer_request)(struct request *request);

static const char *forward(struct request request, void **result) {
  request.problem = "Python was interrupted";
  answer_request(&request);
  if (result && !request.problem)
    *result = request.result;
  return request.problem;
}

#define WORD(pointer) (int64_t)(intptr_t)(pointer)
#define FORWARD(result, name, ...) \
  forward((struct request){.function = name, .arguments = {__VA_ARGS__}}, result)

static const char *python_load(const struct device_code *code, int64_t device_id, void **module) {
  return FORWARD(module, "load", WORD(code), device_id);
}

static void python_drop(void *handle) { FORWARD(NULL, "drop", WORD(handle)); }

static const char *python_allocate(void *module, int64_t bytes, void **address) {
  return FORWARD(address, "allocate", WORD(module), bytes);
}

static void python_free(void *module, void *address) {
  FORWARD(NULL, "free", WORD(module), WORD(address));
}

static const char *python_open_queue(void *module, void **queue) {
  return FORWARD(queue, "open_queue", WORD(module));
}

static const char *python_upload(void *queue, void *destination, const void *source,
                                 int64_t bytes) {
  return FORWARD(NULL, "upload", WORD(queue), WORD(destination), WORD(source), bytes);
}

static const char *python_download(void *queue, void *destination, const void *source,
                                   int64_t bytes) {
  return FORWARD(NULL, "download", WORD(queue), WORD(destination), WORD(source), bytes);
}

static const char *python_copy(void *queue, void *destination, const void *source, int64_t bytes) {
  return FORWARD(NULL, "copy", WORD(queue), WORD(destination), WORD(source), bytes);
}

static const char *python_launch(void *queue, const struct launch *launch) {
  return FORWARD(NULL, "launch", WORD(queue), WORD(launch), launch->map_count);
}

static const char *python_wait(void *queue) { return FORWARD(NULL, "wait", WORD(queue)); }

static const char *python_follow(void *queue, void *stream) {
  return FORWARD(NULL, "follow", WORD(queue), WORD(stream));
}

struct handles {
  void *stream, *kernels[];
};

static const char *python_encode_map(void *queue, void *address, const struct tensor_view *view,
                                     int64_t words[TENSOR_MAP_WORDS]) {
  struct handles *handles = NULL;
  const char *problem = FORWARD((void **)&handles, "handles", WORD(queue));
  return problem ? problem : encode_cuda_map(handles->stream, address, view, words);
}

/* CuPy builds graphs only by capture, so the driver builds them from CuPy's stream and kernels. */
static const char *python_build_graph(void *queue, const struct command *commands, int64_t count,
                                     void **graph) {
  struct handles *handles = NULL;
  const char *problem = FORWARD((void **)&handles, "handles", WORD(queue));
  return problem ? problem
                 : build_cuda_graph(handles->stream, handles->kernels, commands, count, graph);
}

/* Creates a context that launches through Python. All calls must pass the same `answer`. */
static onnxcc_status create_python_context(const onnxcc_options *options,
                                            void (*answer)(struct request *request),
                                            onnxcc_context **context) {
  static const struct launcher PYTHON_LAUNCHER = {
      .load = python_load,
      .unload = python_drop,
      .allocate = python_allocate,
      .free = python_free,
      .open_queue = python_open_queue,
      .close_queue = python_drop,
      .upload = python_upload,
      .download = python_download,
      .copy = python_copy,
      .launch = python_launch,
      .wait = python_wait,
      .follow = python_follow,
      .build_graph = python_build_graph,
      .replay = replay_cuda_graph,
      .free_graph = free_cuda_graph,
      .update_graph = update_cuda_graph,
      .encode_map = python_encode_map,
  };
  answer_request = answer;
  return create_context(options, &PYTHON_LAUNCHER, context);
}

/* Downloads an output, after the default stream's work. Its context may have been freed. */
static bool read_device_output(const onnxcc_value *value, void *host, int64_t bytes) {
  return transfer_beside(value, value->data, host, bytes, false);
}

static onnxcc_function device_binding(const char *name) {
  if (strcmp(name, "relayed-context-1") == 0)
    return (onnxcc_function)create_python_context;
  if (strcmp(name, "forgo-graphs-1") == 0)
    return (onnxcc_function)forgo_graphs;
  if (strcmp(name, "lend-value-1") == 0)
    return (onnxcc_function)allocate_value;
  if (strcmp(name, "transfer-beside-1") == 0)
    return (onnxcc_function)transfer_beside;
  return strcmp(name, "read-device-output-1") == 0 ? (onnxcc_function)read_device_output : NULL;
}
