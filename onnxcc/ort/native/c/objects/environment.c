/* Environments, which hold the defaults for logging and threads. */

enum { MAX_THREADS = 4096, MAX_LOG_ID = 256 };

struct logger {
  OrtLoggingFunction function; /* NULL for the standard error */
  void *state;
  int level; /* the least severity that is logged; -1 in options stands for the environment's */
  char id[MAX_LOG_ID];
};

struct OrtThreadingOptions {
  int intra_op, inter_op;
};

struct OrtEnv {
  struct logger logger;
  OrtThreadingOptions threads;
};

PRINTF(3)
static void log_line(const struct logger *logger, OrtLoggingLevel level, const char *pattern, ...) {
  if ((int)level < logger->level)
    return;
  va_list arguments;
  va_start(arguments, pattern);
  FREED char *message = format_list(pattern, arguments);
  va_end(arguments);
  if (logger->function)
    logger->function(logger->state, level, "onnxcc", logger->id, "libonnxruntime", message);
  else
    fprintf(stderr, "onnxcc: %s\n", message);
}

static void set_log_id(struct logger *logger, const char *id) {
  snprintf(logger->id, sizeof logger->id, "%s", id ? id : "");
}

static OrtStatus *UpdateEnvWithCustomLogLevel(OrtEnv *env, OrtLoggingLevel level) {
  if (level > ORT_LOGGING_LEVEL_FATAL)
    return refuse("%d is no logging level: give one from 0 to 4", (int)level);
  __atomic_store_n(&env->logger.level, (int)level, __ATOMIC_RELAXED);
  return NULL;
}

static OrtStatus *CreateEnvWithCustomLoggerAndGlobalThreadPools(OrtLoggingFunction function,
                                                                void *state, OrtLoggingLevel level,
                                                                const char *id,
                                                                const OrtThreadingOptions *threads,
                                                                OrtEnv **out) {
  OrtEnv env = {{.function = function, .state = state},
                threads ? *threads : (OrtThreadingOptions){0}};
  TRY(UpdateEnvWithCustomLogLevel(&env, level));
  set_log_id(&env.logger, id);
  *(*out = NEW(OrtEnv, 1)) = env;
  return NULL;
}

static OrtStatus *CreateEnvWithCustomLogger(OrtLoggingFunction function, void *state,
                                            OrtLoggingLevel level, const char *id, OrtEnv **out) {
  return CreateEnvWithCustomLoggerAndGlobalThreadPools(function, state, level, id, NULL, out);
}

static OrtStatus *CreateEnvWithGlobalThreadPools(OrtLoggingLevel level, const char *id,
                                                 const OrtThreadingOptions *threads, OrtEnv **out) {
  return CreateEnvWithCustomLoggerAndGlobalThreadPools(NULL, NULL, level, id, threads, out);
}

static OrtStatus *CreateEnv(OrtLoggingLevel level, const char *id, OrtEnv **out) {
  return CreateEnvWithGlobalThreadPools(level, id, NULL, out);
}

static OrtStatus *CreateEnvWithOptions(const OrtEnvCreationOptions *options, OrtEnv **out) {
  REQUIRE(options);
  return CreateEnvWithCustomLoggerAndGlobalThreadPools(
      options->custom_logging_function, options->custom_logging_param,
      (OrtLoggingLevel)options->logging_severity_level, options->log_id, options->threading_options,
      out);
}

static void ReleaseEnv(OrtEnv *env) { free(env); }

static OrtStatus *CreateThreadingOptions(OrtThreadingOptions **out) {
  *out = NEW(OrtThreadingOptions, 1);
  return NULL;
}

/* As in ONNX Runtime, a count that is not positive means the default. */
static OrtStatus *set_threads(int *field, int threads) {
  if (threads > MAX_THREADS)
    return refuse("%d threads are more than the limit of %d", threads, MAX_THREADS);
  *field = threads > 0 ? threads : 0;
  return NULL;
}

static OrtStatus *SetGlobalIntraOpNumThreads(OrtThreadingOptions *options, int threads) {
  return set_threads(&options->intra_op, threads);
}

static OrtStatus *SetGlobalInterOpNumThreads(OrtThreadingOptions *options, int threads) {
  return set_threads(&options->inter_op, threads);
}

static void ReleaseThreadingOptions(OrtThreadingOptions *options) { free(options); }

static const char *GetBuildInfoString(void) { return BUILD_INFO; }
