/* The options of sessions and of runs. */

/* The ways to hand weights over in memory. They are numbered as in requests.py. */
enum weights_role { INITIALIZER, EXTERNAL_INITIALIZER, EXTERNAL_FILE };

struct weights {
  enum weights_role role;
  char *name;
  OrtValue *tensor; /* of a file, its bytes */
};

struct provider {
  const char *name; /* a constant */
  OrtKeyValuePairs settings;
};

struct OrtSessionOptions {
  struct logger logger;
  OrtThreadingOptions threads;
  bool uses_global_threads, has_memory_pattern;
  GraphOptimizationLevel level;
  ExecutionMode mode;
  int32_t cancel;
  char *optimized_path, *profile_prefix;
  OrtKeyValuePairs entries, named_sizes, denoted_sizes;
  struct provider *providers;
  struct weights *weights;
  size_t provider_count, weights_count;
};

static const OrtSessionOptions DEFAULT_OPTIONS = {
    .logger.level = -1, .has_memory_pattern = true, .level = ORT_ENABLE_ALL};

static OrtStatus *CloneSessionOptions(const OrtSessionOptions *options, OrtSessionOptions **out) {
  REQUIRE(options);
  OrtSessionOptions *copy = *out = NEW(OrtSessionOptions, 1);
  *copy = *options;
  copy->optimized_path = copy->profile_prefix = NULL;
  set_text(&copy->optimized_path, options->optimized_path);
  set_text(&copy->profile_prefix, options->profile_prefix);
  copy->entries = copy_pairs(&options->entries);
  copy->named_sizes = copy_pairs(&options->named_sizes);
  copy->denoted_sizes = copy_pairs(&options->denoted_sizes);
  copy->providers = NEW(struct provider, options->provider_count);
  for (size_t i = 0; i < options->provider_count; i++)
    copy->providers[i] =
        (struct provider){options->providers[i].name, copy_pairs(&options->providers[i].settings)};
  copy->weights = NEW(struct weights, options->weights_count);
  for (size_t i = 0; i < options->weights_count; i++) {
    const struct weights *each = &options->weights[i];
    copy->weights[i] = (struct weights){each->role, copy_text(each->name), retain(each->tensor)};
  }
  return NULL;
}

static OrtStatus *CreateSessionOptions(OrtSessionOptions **out) {
  return CloneSessionOptions(&DEFAULT_OPTIONS, out);
}

static void ReleaseSessionOptions(OrtSessionOptions *options) {
  if (!options)
    return;
  free(options->optimized_path);
  free(options->profile_prefix);
  clear_pairs(&options->entries);
  clear_pairs(&options->named_sizes);
  clear_pairs(&options->denoted_sizes);
  for (size_t i = 0; i < options->provider_count; i++)
    clear_pairs(&options->providers[i].settings);
  for (size_t i = 0; i < options->weights_count; i++) {
    free(options->weights[i].name);
    ReleaseValue(options->weights[i].tensor);
  }
  free(options->providers);
  free(options->weights);
  free(options);
}

/* Defines an entry that changes `self` and cannot fail. `parameters` is in parentheses. */
#define SETTER(name, parameters, change) \
  static OrtStatus *name parameters {    \
    REQUIRE(self);                       \
    change;                              \
    return NULL;                         \
  }

static void set_flag(int32_t *flag, bool value) { __atomic_store_n(flag, value, __ATOMIC_RELAXED); }

static bool is_set(const int32_t *flag) { return flag && __atomic_load_n(flag, __ATOMIC_RELAXED); }

SETTER(SetOptimizedModelFilePath, (OrtSessionOptions *self, const char *path),
       set_text(&self->optimized_path, path && *path ? path : NULL))
SETTER(EnableProfiling, (OrtSessionOptions *self, const char *prefix),
       set_text(&self->profile_prefix, prefix ? prefix : ""))
SETTER(DisableProfiling, (OrtSessionOptions *self), set_text(&self->profile_prefix, NULL))
SETTER(EnableMemPattern, (OrtSessionOptions *self), self->has_memory_pattern = true)
SETTER(DisableMemPattern, (OrtSessionOptions *self), self->has_memory_pattern = false)
SETTER(DisablePerSessionThreads, (OrtSessionOptions *self), self->uses_global_threads = true)
SETTER(SetSessionLogId, (OrtSessionOptions *self, const char *id), set_log_id(&self->logger, id))
SETTER(SetSessionLogSeverityLevel, (OrtSessionOptions *self, int level), self->logger.level = level)
SETTER(SetUserLoggingFunction, (OrtSessionOptions *self, OrtLoggingFunction function, void *state),
       (self->logger.function = function, self->logger.state = state))
SETTER(SessionOptionsSetLoadCancellationFlag, (OrtSessionOptions *self, bool cancel),
       set_flag(&self->cancel, cancel))
GETTER(GetMemPatternEnabled, OrtSessionOptions, int, self->has_memory_pattern)
GETTER(GetSessionExecutionMode, OrtSessionOptions, ExecutionMode, self->mode)

static OrtStatus *SetSessionExecutionMode(OrtSessionOptions *options, ExecutionMode mode) {
  if (mode > ORT_PARALLEL)
    return refuse("%d is no execution mode", (int)mode);
  options->mode = mode;
  return NULL;
}

static OrtStatus *SetSessionGraphOptimizationLevel(OrtSessionOptions *options,
                                                   GraphOptimizationLevel level) {
  if (level > ORT_ENABLE_LAYOUT && level != ORT_ENABLE_ALL)
    return refuse("%d is no level of graph optimisation", (int)level);
  options->level = level;
  return NULL;
}

static OrtStatus *SetIntraOpNumThreads(OrtSessionOptions *options, int threads) {
  return set_threads(&options->threads.intra_op, threads);
}

static OrtStatus *SetInterOpNumThreads(OrtSessionOptions *options, int threads) {
  return set_threads(&options->threads.inter_op, threads);
}

static OrtStatus *override_size(OrtKeyValuePairs *sizes, const char *key, int64_t size) {
  REQUIRE(key);
  if (!*key || size < 0)
    return refuse("cannot give the dimension '%s' a size of %" PRId64, key, size);
  add_number(sizes, key, size);
  return NULL;
}

static OrtStatus *AddFreeDimensionOverride(OrtSessionOptions *options, const char *denotation,
                                           int64_t size) {
  return override_size(&options->denoted_sizes, denotation, size);
}

static OrtStatus *AddFreeDimensionOverrideByName(OrtSessionOptions *options, const char *name,
                                                 int64_t size) {
  return override_size(&options->named_sizes, name, size);
}

static OrtStatus *AddSessionConfigEntry(OrtSessionOptions *options, const char *key,
                                        const char *value) {
  return add_pairs(&options->entries, &key, &value, 1);
}

static OrtStatus *HasSessionConfigEntry(const OrtSessionOptions *options, const char *key,
                                        int *out) {
  *out = GetKeyValue(&options->entries, key) != NULL;
  return NULL;
}

/* Without a buffer, it only tells the size that one needs. */
static OrtStatus *GetSessionConfigEntry(const OrtSessionOptions *options, const char *key,
                                        char *buffer, size_t *size) {
  REQUIRE(key);
  const char *value = GetKeyValue(&options->entries, key);
  if (!value)
    return refuse("the options have no config entry '%s'", key);
  size_t room = buffer ? *size : SIZE_MAX;
  if ((*size = strlen(value) + 1) > room)
    return refuse("the config entry '%s' needs %zu bytes, but the buffer has %zu", key, *size,
                  room);
  if (buffer)
    strcpy(buffer, value);
  return NULL;
}

static OrtStatus *GetSessionOptionsConfigEntries(const OrtSessionOptions *options,
                                                 OrtKeyValuePairs **out) {
  CreateKeyValuePairs(out);
  **out = copy_pairs(&options->entries);
  return NULL;
}

/* The data is read when a session is created. */
static OrtStatus *add_weights(OrtSessionOptions *options, enum weights_role role, const char *name,
                              const OrtValue *tensor) {
  REQUIRE(name);
  TRY(require_tensor(tensor));
  TRY(require_on_host(tensor));
  for (size_t i = 0; i < options->weights_count; i++)
    if (options->weights[i].role == role && equals(options->weights[i].name, name))
      return refuse("the options already have a value for '%s'", name);
  *APPEND(options->weights, options->weights_count) =
      (struct weights){role, copy_text(name), retain(tensor)};
  return NULL;
}

static OrtStatus *AddInitializer(OrtSessionOptions *options, const char *name,
                                 const OrtValue *tensor) {
  return add_weights(options, INITIALIZER, name, tensor);
}

static OrtStatus *AddExternalInitializers(OrtSessionOptions *options, const char *const *names,
                                          const OrtValue *const *tensors, size_t count) {
  for (size_t i = 0; i < count; i++)
    TRY(add_weights(options, EXTERNAL_INITIALIZER, names[i], tensors[i]));
  return NULL;
}

static OrtStatus *AddExternalInitializersFromFilesInMemory(OrtSessionOptions *options,
                                                           const char *const *names,
                                                           char *const *contents,
                                                           const size_t *sizes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    RELEASED OrtValue *bytes = NULL;
    TRY(CreateTensorWithDataAsOrtValue(&HOST_MEMORY, contents[i], sizes[i],
                                       &(int64_t){(int64_t)sizes[i]}, 1,
                                       ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, &bytes));
    TRY(add_weights(options, EXTERNAL_FILE, names[i], bytes));
  }
  return NULL;
}

struct OrtRunOptions {
  int32_t cancel;
  int severity, verbosity;
  char *tag;
  OrtKeyValuePairs entries;
};

static OrtStatus *CreateRunOptions(OrtRunOptions **out) {
  (*out = NEW(OrtRunOptions, 1))->severity = -1;
  return NULL;
}

static void ReleaseRunOptions(OrtRunOptions *options) {
  if (!options)
    return;
  free(options->tag);
  clear_pairs(&options->entries);
  free(options);
}

SETTER(RunOptionsSetTerminate, (OrtRunOptions *self), set_flag(&self->cancel, true))
SETTER(RunOptionsUnsetTerminate, (OrtRunOptions *self), set_flag(&self->cancel, false))
SETTER(RunOptionsSetRunLogSeverityLevel, (OrtRunOptions *self, int level), self->severity = level)
SETTER(RunOptionsSetRunLogVerbosityLevel, (OrtRunOptions *self, int level), self->verbosity = level)
SETTER(RunOptionsSetRunTag, (OrtRunOptions *self, const char *tag), set_text(&self->tag, tag))
GETTER(RunOptionsGetRunLogSeverityLevel, OrtRunOptions, int, self->severity)
GETTER(RunOptionsGetRunLogVerbosityLevel, OrtRunOptions, int, self->verbosity)
GETTER(RunOptionsGetRunTag, OrtRunOptions, const char *, self->tag ? self->tag : "")

static OrtStatus *AddRunConfigEntry(OrtRunOptions *options, const char *key, const char *value) {
  return add_pairs(&options->entries, &key, &value, 1);
}

static const char *GetRunConfigEntry(const OrtRunOptions *options, const char *key) {
  return GetKeyValue(&options->entries, key);
}
