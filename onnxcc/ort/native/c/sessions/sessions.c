/* A session, its contexts and its server. */

struct OrtSession {
  atomic_size_t references; /* bindings, allocators and runs in the background hold one each */
  struct logger logger;
  struct manifest manifest;
  size_t input_slots, overridable_slots, output_slots;

  struct library *library; /* NULL if every run is the server's */
  onnxcc_options context_options;
  uint64_t generator[4]; /* the state of the random operators, which the contexts share */
  pthread_mutex_t contexts_lock;
  onnxcc_context **idle;
  size_t idle_count, context_count;

  pthread_mutex_t server_lock;
  struct server server;
  struct message opening; /* the server's first question, if the session may need one */
  atomic_bool is_profiling;
  uint64_t profiling_start;
};

static OrtSession *new_session(void) {
  OrtSession *session = NEW(OrtSession, 1);
  *session = (OrtSession){.references = 1,
                          .contexts_lock = PTHREAD_MUTEX_INITIALIZER,
                          .server_lock = PTHREAD_MUTEX_INITIALIZER};
  return session;
}

static OrtSession *retain_session(const OrtSession *session) {
  atomic_fetch_add(&((OrtSession *)session)->references, 1);
  return (OrtSession *)session;
}

static bool uses_gpu(const OrtSession *session) {
  return session->library && session->library->library_device() == ONNXCC_CUDA;
}

static OrtStatus *context_failure(const struct library *library, const onnxcc_context *context,
                                  onnxcc_status status) {
  bool is_callers = status == ONNXCC_INVALID_INPUT || status == ONNXCC_INVALID_ARGUMENT;
  bool is_devices = status == ONNXCC_DEVICE_UNAVAILABLE || status == ONNXCC_DEVICE_FAILED;
  return CreateStatus(is_callers   ? ORT_INVALID_ARGUMENT
                      : is_devices ? ORT_EP_FAIL
                                   : ORT_FAIL,
                      library->last_error(context));
}

static OrtStatus *new_context(OrtSession *session, onnxcc_context **out) {
  const struct library *library = session->library;
  onnxcc_status status = library->context_create(&session->context_options, out);
  if (status) {
    OrtStatus *failure = context_failure(library, *out, status);
    library->context_free(*out);
    return failure;
  }
  void (*share)(onnxcc_context *, void *) =
      (__typeof__(share))library->binding("share-generator-1");
  share(*out, session->generator);
  return NULL;
}

/* A context does one run at a time, so a session has as many as it has had runs at once. */
static OrtStatus *take_context(OrtSession *session, onnxcc_context **out) {
  pthread_mutex_lock(&session->contexts_lock);
  *out = session->idle_count ? session->idle[--session->idle_count] : NULL;
  if (!*out)
    *APPEND(session->idle, session->context_count) = NULL;
  pthread_mutex_unlock(&session->contexts_lock);
  return *out ? NULL : new_context(session, out);
}

static void return_context(OrtSession *session, onnxcc_context *context) {
  pthread_mutex_lock(&session->contexts_lock);
  session->idle[session->idle_count++] = context;
  pthread_mutex_unlock(&session->contexts_lock);
}

static void unload(OrtSession *session) {
  while (session->idle_count)
    session->library->context_free(session->idle[--session->idle_count]);
  release_library(session->library);
  session->library = NULL;
}

/* Starts the server, unless it runs. The caller holds its lock, or has the session to itself. */
static OrtStatus *require_server(OrtSession *session, const int32_t *cancel) {
  if (is_serving(&session->server))
    return NULL;
  MESSAGE reply = {0};
  TRY(start_server(&session->server, "the session needs Python, for its model's operators or "
                                     "structure, to feed an initializer, to profile or to save"));
  OrtStatus *failure = ask(&session->server, &session->opening, &reply, cancel);
  if (failure)
    stop_server(&session->server);
  return failure;
}

/* The server answers one question at a time. */
static OrtStatus *ask_server(OrtSession *session, const struct message *question,
                             struct message *reply, const int32_t *cancel) {
  pthread_mutex_lock(&session->server_lock);
  OrtStatus *failure = require_server(session, cancel);
  if (!failure)
    failure = ask(&session->server, question, reply, cancel);
  pthread_mutex_unlock(&session->server_lock);
  return failure;
}

static void ReleaseSession(OrtSession *session) {
  if (!session || atomic_fetch_sub(&session->references, 1) > 1)
    return;
  unload(session);
  leave_pool(session->context_options.pool);
  stop_server(&session->server);
  clear_message(&session->opening);
  clear_manifest(&session->manifest);
  free(session->idle);
  free(session);
}

/* Gives the name of the trace's file, which is empty if the session does not profile. */
static OrtStatus *SessionEndProfiling(OrtSession *session, OrtAllocator *allocator, char **out) {
  MESSAGE question = {0}, reply = {0};
  put_number(&question, END_PROFILING);
  if (atomic_exchange(&session->is_profiling, false))
    TRY(ask_server(session, &question, &reply, NULL));
  FREED char *name = take_text(&reply);
  return give_text(allocator, name, out);
}

GETTER(SessionGetProfilingStartTimeNs, OrtSession, uint64_t, self->profiling_start)
