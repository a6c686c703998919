/* The encoding of manifests, and of what the library and its server say to each other. A number is
 * an int64. Bytes and texts follow their length, and lists their count. See messages.py. */

struct message {
  char *data;
  size_t size, capacity;
  size_t position; /* of the next field to take */
  bool is_broken;  /* it is shorter than its fields, or ran out of memory */
};

static void clear_message(struct message *message) {
  free(message->data);
  *message = (struct message){0};
}

#define MESSAGE CLEANUP(clear_message) struct message

/* Adds room for `size` bytes at the end, and gives its address. NULL if the message is broken. */
static char *extend(struct message *message, size_t size) {
  if (!message->is_broken && size >= message->capacity - message->size) {
    size_t capacity = 2 * message->size + size + 64;
    char *data = size < SIZE_MAX / 4 ? realloc(message->data, capacity) : NULL;
    if (data)
      message->data = data, message->capacity = capacity;
    message->is_broken = !data;
  }
  if (message->is_broken)
    return NULL;
  message->size += size;
  return message->data + message->size - size;
}

static void put_raw(struct message *message, const void *data, size_t size) {
  char *room = extend(message, size);
  if (room && size)
    memcpy(room, data, size);
}

static void put_number(struct message *message, int64_t number) {
  put_raw(message, &number, sizeof number);
}

static void put_bytes(struct message *message, const void *data, size_t size) {
  put_number(message, (int64_t)size);
  put_raw(message, data, size);
}

static void put_text(struct message *message, const char *text) {
  put_bytes(message, text, text ? strlen(text) : 0);
}

static void put_message(struct message *message, const struct message *part) {
  message->is_broken |= part->is_broken;
  put_raw(message, part->data, part->size);
}

static void put_pairs(struct message *message, const OrtKeyValuePairs *pairs) {
  put_number(message, (int64_t)pairs->count);
  for (size_t i = 0; i < pairs->count; i++) {
    put_text(message, pairs->keys[i]);
    put_text(message, pairs->values[i]);
  }
}

/* A broken message gives zeros and empty fields, so a reader checks only once, at its end. */
static int64_t take_number(struct message *message) {
  int64_t number = 0;
  message->is_broken |= message->size - message->position < sizeof number;
  if (message->is_broken)
    return 0;
  memcpy(&number, message->data + message->position, sizeof number);
  message->position += sizeof number;
  return number;
}

static size_t take_count(struct message *message, size_t most) {
  size_t count = (size_t)take_number(message);
  message->is_broken |= count > most || count > message->size - message->position;
  return message->is_broken ? 0 : count;
}

/* The bytes stay in the message. */
static onnxcc_string take_bytes(struct message *message) {
  size_t size = take_count(message, SIZE_MAX);
  message->position += size;
  return (onnxcc_string){size ? message->data + message->position - size : "", size};
}

static char *take_text(struct message *message) {
  onnxcc_string text = take_bytes(message);
  return or_abort(strndup(text.data, text.length));
}

static OrtKeyValuePairs take_pairs(struct message *message) {
  size_t count = take_count(message, SIZE_MAX);
  OrtKeyValuePairs pairs = {count, NEW(char *, count), NEW(char *, count)};
  for (size_t i = 0; i < count; i++) {
    pairs.keys[i] = take_text(message);
    pairs.values[i] = take_text(message);
  }
  return pairs;
}

/* Adds all that is left to read from a file or a pipe. False after an error, which is in errno. */
static bool put_file(struct message *message, int descriptor, size_t most) {
  enum { CHUNK = 1 << 16 };
  for (char *room; message->size <= most && (room = extend(message, CHUNK));) {
    ssize_t count = TEMP_FAILURE_RETRY(read(descriptor, room, CHUNK));
    message->size -= CHUNK - (size_t)(count > 0 ? count : 0);
    if (count <= 0)
      return count == 0;
  }
  errno = message->is_broken ? ENOMEM : EFBIG;
  return false;
}
