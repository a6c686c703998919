/* A request to open a session: the model, and the options that decide its library. */

enum { PROTOCOL = 1, LARGEST_MODEL = INT32_MAX };
enum command { COMPILE, OPEN, RUN, END_PROFILING }; /* as in server.py */

static const char DATA_FOLDER_KEY[] = "session.model_external_initializers_file_folder_path";

struct request {
  const OrtSessionOptions *options;
  char *path;              /* absolute, or NULL for a model in memory */
  onnxcc_string bytes;     /* of a model in memory */
  bool is_embedded;        /* those bytes are in the file of the program or of a library too */
  struct message streamed; /* holds those bytes if they came from a pipe */
  char *data_folder;       /* absolute, or NULL */
  struct message settings, weights;
  struct digest model_digest, weights_digest, settings_digest;
};

static void clear_request(struct request *request) {
  free(request->path);
  free(request->data_folder);
  clear_message(&request->streamed);
  clear_message(&request->settings);
  clear_message(&request->weights);
}

static const char *model_name(const struct request *request) {
  return request->path ? request->path : "a model given as bytes";
}

/* Links are kept, since external data may lie beside a link to the model. */
static char *absolute(const char *path) {
  if (!path || !*path)
    return NULL;
  FREED char *folder = *path == '/' ? NULL : getcwd(NULL, 0);
  return folder ? format("%s/%s", folder, path) : copy_text(path);
}

/* Whether another process would find no file at the path, or another one. */
static bool is_nameless(const char *path, const struct stat *status) {
  return S_ISFIFO(status->st_mode) || !status->st_nlink || starts_with(path, "/proc/self/") ||
         starts_with(path, "/dev/fd/") || equals(path, "/dev/stdin");
}

static void set_bytes(struct request *request, const void *data, size_t size) {
  request->bytes = (onnxcc_string){data, size};
  request->model_digest = digest_of(data, size);
}

static OrtStatus *unreadable(const char *path) {
  return fail(errno == ENOENT ? ORT_NO_SUCHFILE : ORT_FAIL, "cannot read %s: %m", path);
}

static OrtStatus *set_path(struct request *request, const char *path) {
  struct stat status;
  CLOSED int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0 || fstat(file, &status))
    return unreadable(path);
  if (!S_ISREG(status.st_mode) && !S_ISFIFO(status.st_mode))
    return fail(ORT_INVALID_PROTOBUF, "%s is a folder or a device, not an ONNX model", path);
  if (!is_nameless(path, &status)) {
    request->path = absolute(path);
    return digest_file(file, &request->model_digest) ? NULL : unreadable(path);
  }
  if (!put_file(&request->streamed, file, LARGEST_MODEL))
    return unreadable(path);
  set_bytes(request, request->streamed.data, request->streamed.size);
  return NULL;
}

/* The pairs, less those that say only where a library runs or finds its files. */
static void put_deciding_pairs(struct message *message, const OrtKeyValuePairs *pairs) {
  CLEANUP(clear_pairs) OrtKeyValuePairs deciding = copy_pairs(pairs);
  RemoveKeyValuePair(&deciding, DEVICE_KEY);
  RemoveKeyValuePair(&deciding, STREAM_KEY);
  RemoveKeyValuePair(&deciding, DATA_FOLDER_KEY);
  put_pairs(message, &deciding);
}

static bool is_parallel(const OrtSessionOptions *options, OrtThreadingOptions threads) {
  return options->mode == ORT_PARALLEL && threads.inter_op != 1;
}

static void set_settings(struct request *request, OrtThreadingOptions threads) {
  const OrtSessionOptions *options = request->options;
  struct message *settings = &request->settings;
  request->data_folder = absolute(GetKeyValue(&options->entries, DATA_FOLDER_KEY));
  put_number(settings, options->level);
  put_number(settings, is_parallel(options, threads));
  put_deciding_pairs(settings, &options->entries);
  put_pairs(settings, &options->named_sizes);
  put_pairs(settings, &options->denoted_sizes);
  put_number(settings, (int64_t)options->provider_count);
  for (size_t i = 0; i < options->provider_count; i++) {
    put_text(settings, options->providers[i].name);
    put_deciding_pairs(settings, &options->providers[i].settings);
  }
  struct sha256 hash = FRESH_HASH;
  absorb(&hash, BUILD_ID, strlen(BUILD_ID));
  absorb(&hash, cpu_flags, sizeof cpu_flags);
  absorb(&hash, settings->data, settings->size);
  request->settings_digest = finish_hash(&hash);
}

static OrtStatus *set_weights(struct request *request) {
  const OrtSessionOptions *options = request->options;
  put_number(&request->weights, (int64_t)options->weights_count);
  for (size_t i = 0; i < options->weights_count; i++) {
    LOANS loans = {0};
    onnxcc_value tensor;
    TRY(lend_tensor(options->weights[i].tensor, &tensor, &loans));
    put_number(&request->weights, options->weights[i].role);
    put_text(&request->weights, options->weights[i].name);
    put_value(&request->weights, &tensor);
  }
  if (request->weights.is_broken)
    return out_of_memory(request->weights.size);
  if (options->weights_count)
    request->weights_digest = digest_of(request->weights.data, request->weights.size);
  return NULL;
}

/* The first message to a server. requests.py reads it. */
static void put_request(struct message *message, enum command command,
                        const struct request *request) {
  put_number(message, PROTOCOL);
  put_number(message, command);
  put_text(message, request->path);
  put_bytes(message, request->bytes.data, request->bytes.length);
  put_number(message, request->is_embedded);
  put_text(message, request->data_folder);
  put_number(message, number_in(settings_of(request->options, CUDA_PROVIDER), DEVICE_KEY));
  put_text(message, request->settings_digest.hex);
  put_message(message, &request->settings);
  put_text(message, request->weights_digest.hex);
  put_message(message, &request->weights);
}
