/* Statuses, and the helpers for memory and text that every file uses. */

struct OrtStatus {
  OrtErrorCode code;
  char *message;
};

#define TRY(call)                 \
  do {                            \
    OrtStatus *failure = (call);  \
    if (failure)                  \
      return failure;             \
  } while (0)

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define PRINTF(position) __attribute__((format(printf, position, position + 1)))

/* Marks a local variable to be given to `function` when it goes out of scope. */
#define CLEANUP(function) __attribute__((cleanup(function)))
#define FREED CLEANUP(free_pointer)
#define CLOSED CLEANUP(close_descriptor)

static void free_pointer(void *variable) { free(*(void **)variable); }

static void close_descriptor(int *descriptor) {
  if (*descriptor >= 0)
    close(*descriptor);
}

/* For bookkeeping, without which not even a status could be made. Tensors fail with a status. */
static void *or_abort(void *memory) {
  if (!memory) {
    fputs("onnxcc: out of memory\n", stderr);
    abort();
  }
  return memory;
}

#define NEW(type, count) ((type *)or_abort(calloc((count) > 0 ? (count) : 1, sizeof(type))))

/* Grows an array by one element, and gives the address of that element. */
#define APPEND(array, count) \
  ((array) = or_abort(realloc((array), ((count) + 1) * sizeof *(array))), &(array)[(count)++])

static char *copy_text(const char *text) { return or_abort(strdup(text ? text : "")); }

static void set_text(char **field, const char *text) {
  char *copy = text ? copy_text(text) : NULL;
  free(*field);
  *field = copy;
}

static bool equals(const char *text, const char *other) { return strcmp(text, other) == 0; }

static bool starts_with(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

static char *format_list(const char *pattern, va_list arguments) {
  char *text;
  return or_abort(vasprintf(&text, pattern, arguments) < 0 ? NULL : text);
}

PRINTF(1) static char *format(const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  char *text = format_list(pattern, arguments);
  va_end(arguments);
  return text;
}

PRINTF(2) static OrtStatus *fail(OrtErrorCode code, const char *pattern, ...) {
  OrtStatus *status = NEW(OrtStatus, 1);
  va_list arguments;
  va_start(arguments, pattern);
  *status = (OrtStatus){code, format_list(pattern, arguments)};
  va_end(arguments);
  return status;
}

#define refuse(...) fail(ORT_INVALID_ARGUMENT, __VA_ARGS__)

#define REQUIRE(pointer)                                           \
  do {                                                             \
    if (!(pointer))                                                \
      return refuse("%s: `%s` is a null pointer", __func__, #pointer); \
  } while (0)

static OrtStatus *out_of_memory(size_t bytes) {
  return fail(ORT_FAIL, "out of memory: cannot allocate %zu bytes", bytes);
}

static OrtStatus *CreateStatus(OrtErrorCode code, const char *message) {
  return fail(code, "%s", message ? message : "");
}

static OrtErrorCode GetErrorCode(const OrtStatus *status) { return status ? status->code : ORT_OK; }

static const char *GetErrorMessage(const OrtStatus *status) {
  return status ? status->message : "";
}

static void ReleaseStatus(OrtStatus *status) {
  if (status)
    free(status->message);
  free(status);
}

/* Defines an entry that only reads a field of `self`. */
#define GETTER(name, Owner, Result, field)               \
  static OrtStatus *name(const Owner *self, Result *out) { \
    REQUIRE(self);                                       \
    *out = (field);                                      \
    return NULL;                                         \
  }
