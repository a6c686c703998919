/* Opens a session: on a precompiled library, a cached one, or one that the server compiles. */

enum { KEYS_PORT = 3 }; /* the kind of a library's port with the keys of maps */

/* Gives a tensor's type what the compiler has settled about it. */
static void refine(OrtTypeInfo *type, const onnxcc_port *compiled) {
  OrtTensorTypeAndShapeInfo *tensor = &(type->inner ? type->inner : type)->tensor;
  tensor->type = element_type_of(compiled->type);
  if (compiled->rank < 0)
    return;
  bool is_declared = tensor->rank == (size_t)compiled->rank;
  tensor->has_shape = true, tensor->rank = (size_t)compiled->rank;
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    if (compiled->shape[axis] >= 0 || !is_declared) {
      tensor->shape[axis] = compiled->shape[axis];
      set_text(&tensor->names[axis], NULL);
    }
  }
}

/* Gives each port its slot, from `slot` on. Returns the first slot that is left. */
static size_t assign_slots(struct ports *ports, size_t slot) {
  for (size_t i = 0; i < ports->count; slot += 1 + ports->list[i++].is_map)
    ports->list[i].slot = slot;
  return slot;
}

static bool match_ports(struct ports *ports, size_t slots, const onnxcc_port *(*port_at)(size_t)) {
  for (struct port *port = ports->list; port < ports->list + ports->count; port++) {
    const onnxcc_port *compiled = port_at(port->slot);
    if (!compiled || !equals(compiled->name, port->name) ||
        port->is_map != (compiled->kind == KEYS_PORT))
      return false;
    if (compiled->kind == ONNXCC_TENSOR)
      refine(port->type, compiled);
  }
  return !port_at(slots);
}

/* Makes the session use the library at `path`, whose manifest it has read. */
static OrtStatus *adopt_library(OrtSession *session, const char *path) {
  struct manifest *manifest = &session->manifest;
  session->input_slots = assign_slots(&manifest->inputs, 0);
  session->overridable_slots =
      assign_slots(&manifest->overridable, session->input_slots) - session->input_slots;
  session->output_slots = assign_slots(&manifest->outputs, 0);
  if (manifest->runs_in_server)
    return NULL;
  TRY(load_library(path, &session->library));
  if (!match_ports(&manifest->inputs, session->input_slots, session->library->input) ||
      !match_ports(&manifest->outputs, session->output_slots, session->library->output))
    return fail(ORT_FAIL, "the library's inputs or outputs are not those that the model declares");
  onnxcc_context *context;
  TRY(take_context(session, &context));
  return_context(session, context);
  return NULL;
}

static bool open_existing(OrtSession *session, const struct request *request, bool is_precompiled) {
  FREED char *path = find_library(request, is_precompiled, &session->manifest);
  if (!path)
    return false;
  OrtStatus *failure = adopt_library(session, path);
  if (failure) {
    log_line(&session->logger, ORT_LOGGING_LEVEL_WARNING, "%s cannot run here: %s", path,
             failure->message);
    ReleaseStatus(failure);
    unload(session);
    return false;
  }
  log_line(&session->logger, ORT_LOGGING_LEVEL_INFO, "%s runs from the %s library %s",
           model_name(request), is_precompiled ? "precompiled" : "cached", path);
  return true;
}

/* The server answers with the library's path in the cache, or else with its contents. */
static OrtStatus *compile(OrtSession *session, const struct request *request) {
  CLEANUP(stop_server) struct server server = {0};
  MESSAGE question = {0}, reply = {0};
  FREED char *need = format("%s must be compiled, since no precompiled or cached library was made "
                            "from it with these weights",
                            model_name(request));
  log_line(&session->logger, ORT_LOGGING_LEVEL_INFO, "%s", need);
  TRY(start_server(&server, need));
  put_request(&question, COMPILE, request);
  TRY(ask(&server, &question, &reply, &request->options->cancel));
  FREED char *cached = take_text(&reply);
  CLOSED int file = *cached ? open_regular(cached) : memory_file(take_bytes(&reply));
  if (!read_manifest(file, &session->manifest))
    return fail(ORT_FAIL, "cannot open the library of %s: %m", model_name(request));
  if (!equals(session->manifest.model, request->model_digest.hex))
    return fail(ORT_FAIL, "%s changed while it was being opened", model_name(request));
  FREED char *path = unique_path(file);
  return adopt_library(session, *cached ? cached : path);
}

static OrtStatus *prepare_server(OrtSession *session, const struct request *request) {
  const OrtSessionOptions *options = request->options;
  bool is_needed = !session->library || options->profile_prefix || options->optimized_path;
  if (!is_needed && !session->manifest.overridable.count)
    return NULL;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  session->is_profiling = options->profile_prefix != NULL;
  session->profiling_start = session->is_profiling ? (uint64_t)nanoseconds(now) : 0;
  put_request(&session->opening, OPEN, request);
  put_text(&session->opening, session->manifest.fingerprint);
  put_number(&session->opening, session->context_options.threads);
  put_text(&session->opening, options->optimized_path);
  put_number(&session->opening, session->is_profiling);
  put_text(&session->opening, options->profile_prefix);
  return is_needed ? require_server(session, &options->cancel) : NULL;
}

/* A precompiled library takes any size, but the session must show the sizes that it was given. */
static void show_named_sizes(struct ports *ports, const OrtKeyValuePairs *sizes) {
  for (size_t i = 0; i < ports->count; i++) {
    OrtTensorTypeAndShapeInfo *tensor = &ports->list[i].type->tensor;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
      if (GetKeyValue(sizes, tensor->names[axis])) {
        tensor->shape[axis] = number_in(sizes, tensor->names[axis]);
        set_text(&tensor->names[axis], NULL);
      }
    }
  }
}

static struct logger logger_of(const OrtEnv *env, const OrtSessionOptions *options) {
  struct logger logger = options->logger;
  if (!logger.function)
    logger.function = env->logger.function, logger.state = env->logger.state;
  if (logger.level < 0)
    logger.level = __atomic_load_n(&env->logger.level, __ATOMIC_RELAXED);
  if (!*logger.id)
    set_log_id(&logger, env->logger.id);
  return logger;
}

static onnxcc_options context_options(const OrtSessionOptions *options, OrtThreadingOptions asked) {
  const OrtKeyValuePairs *cuda = settings_of(options, CUDA_PROVIDER);
  bool has_more_branches = is_parallel(options, asked) && asked.inter_op > asked.intra_op;
  int threads = asked.intra_op && has_more_branches ? asked.inter_op : asked.intra_op;
  return (onnxcc_options){sizeof(onnxcc_options), threads, .device_id = number_in(cuda, DEVICE_KEY),
                          .stream = (void *)(intptr_t)number_in(cuda, STREAM_KEY),
                          .pool = threads == 1 ? NULL : join_pool(threads)};
}

static OrtStatus *open_session(OrtSession *session, const OrtEnv *env, struct request *request) {
  const OrtSessionOptions *options = request->options;
  OrtThreadingOptions threads = options->uses_global_threads ? env->threads : options->threads;
  session->logger = logger_of(env, options);
  session->context_options = context_options(options, threads);
  set_settings(request, threads);
  TRY(set_weights(request));
  if (!open_existing(session, request, true) && !open_existing(session, request, false))
    TRY(compile(session, request));
  if (*session->manifest.warnings)
    log_line(&session->logger, ORT_LOGGING_LEVEL_WARNING, "%s", session->manifest.warnings);
  show_named_sizes(&session->manifest.inputs, &options->named_sizes);
  show_named_sizes(&session->manifest.outputs, &options->named_sizes);
  return prepare_server(session, request);
}

static OrtStatus *create_session(const OrtEnv *env, struct request *request, OrtSession **out) {
  OrtSession *session = new_session();
  OrtStatus *failure = open_session(session, env, request);
  if (is_set(&request->options->cancel)) {
    ReleaseStatus(failure);
    failure = fail(ORT_MODEL_LOAD_CANCELED, "opening %s was cancelled", model_name(request));
  }
  if (failure)
    ReleaseSession(session);
  *out = failure ? NULL : session;
  return failure;
}

static OrtStatus *CreateSession(const OrtEnv *env, const char *path,
                                const OrtSessionOptions *options, OrtSession **out) {
  REQUIRE(env);
  REQUIRE(path);
  CLEANUP(clear_request) struct request request = {.options = options ? options : &DEFAULT_OPTIONS};
  *out = NULL;
  TRY(set_path(&request, path));
  return create_session(env, &request, out);
}

static OrtStatus *CreateSessionFromArray(const OrtEnv *env, const void *data, size_t size,
                                         const OrtSessionOptions *options, OrtSession **out) {
  REQUIRE(env);
  REQUIRE(data);
  CLEANUP(clear_request) struct request request = {.options = options ? options : &DEFAULT_OPTIONS};
  set_bytes(&request, data, size);
  trace_origin(&request);
  return create_session(env, &request, out);
}

/* Sessions of one model map the same library, so they share its packed weights anyway. */
static OrtStatus *CreateSessionWithPrepackedWeightsContainer(const OrtEnv *env, const char *path,
                                                             const OrtSessionOptions *options,
                                                             OrtPrepackedWeightsContainer *unused,
                                                             OrtSession **out) {
  (void)unused;
  return CreateSession(env, path, options, out);
}

static OrtStatus *CreateSessionFromArrayWithPrepackedWeightsContainer(
    const OrtEnv *env, const void *data, size_t size, const OrtSessionOptions *options,
    OrtPrepackedWeightsContainer *unused, OrtSession **out) {
  (void)unused;
  return CreateSessionFromArray(env, data, size, options, out);
}
