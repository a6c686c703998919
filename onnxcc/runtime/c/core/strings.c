/* String interning. Generated code holds a string as an int64 handle, which is its number in the
 * context's table, so equal strings have equal handles. The model's constants come first, in the
 * compiler's order, and stay. The strings that a run adds are dropped when it ends. */
#include <inttypes.h>
#include <string.h>

#include "context.h"

/* Each constant is its length as a uint32_t, and then its bytes. The first is the empty string.
 * lowering/host/description.py writes them. */
extern const struct constant_strings {
  const char *data;
  int64_t count;
} onnxcc_strings;

struct interned {
  size_t start, length; /* in the table's `bytes` */
  size_t first_use;     /* while an output is written: 1 + the first element that holds it, or 0 */
  uint32_t hash;
};

/* Open addressing with linear probing. At most half of the buckets are taken. */
struct bucket {
  uint32_t hash, number; /* 1 + the handle, or 0 if it is free */
};

enum { MAX_STRINGS = 1 << 30, FEWEST_BUCKETS = 64 };

#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE struct interned *interned_at(const struct string_table *table, int64_t handle) {
  return (struct interned *)table->strings.data + handle;
}

ALWAYS_INLINE struct bucket *bucket_at(const struct string_table *table, uint32_t place) {
  return (struct bucket *)table->buckets.data + (place & (table->bucket_count - 1));
}

ALWAYS_INLINE uint64_t load_bytes(const char *data, size_t count) {
  uint64_t word = 0;
  memcpy(&word, data, count);
  return word;
}

/* A word that holds each of up to 8 bytes at least once. The loads may overlap. */
ALWAYS_INLINE uint64_t short_word(const char *data, size_t length) {
  if (length >= 4)
    return load_bytes(data, 4) | load_bytes(data + length - 4, 4) << 32;
  if (length == 0)
    return 0;
  return load_bytes(data, 1) | load_bytes(data + length / 2, 1) << 8 |
         load_bytes(data + length - 1, 1) << 16;
}

ALWAYS_INLINE uint64_t mix(uint64_t word, uint64_t seed) {
  word *= UINT64_C(0x9E3779B97F4A7C15);
  word = (word ^ word >> 32) * seed;
  return word ^ word >> 32;
}

/* The seed is odd and differs between contexts, so no fixed set of strings makes long chains. */
ALWAYS_INLINE uint32_t hash_string(onnxcc_string text, uint64_t seed) {
  uint64_t hash = seed * (text.length + 1);
  if (text.length <= 8)
    return (uint32_t)mix(hash ^ short_word(text.data, text.length), seed);
  for (size_t at = 0; at < text.length - 8; at += 8)
    hash = mix(hash ^ load_bytes(text.data + at, 8), seed);
  return (uint32_t)mix(hash ^ load_bytes(text.data + text.length - 8, 8), seed);
}

ALWAYS_INLINE bool same_bytes(const char *a, const char *b, size_t length) {
  return length <= 8 ? short_word(a, length) == short_word(b, length) : !memcmp(a, b, length);
}

ALWAYS_INLINE void place_in_bucket(struct string_table *table, int64_t handle) {
  uint32_t hash = interned_at(table, handle)->hash, place = hash;
  while (bucket_at(table, place)->number)
    place++;
  *bucket_at(table, place) = (struct bucket){hash, (uint32_t)handle + 1};
}

/* Doubles the buckets. Strings go back in order, so that no constant's chain passes over a run's. */
static bool rehash(onnxcc_context *context) {
  struct string_table *table = &context->strings;
  if (table->count == MAX_STRINGS) {
    fail(context, ONNXCC_OUT_OF_MEMORY, "a run has more than %d different strings", MAX_STRINGS);
    return false;
  }
  int64_t count = table->bucket_count ? 2 * (int64_t)table->bucket_count : FEWEST_BUCKETS;
  int64_t each = sizeof(struct interned), bytes = count * (int64_t)sizeof(struct bucket);
  if (!enlarge(context, &table->strings, count / 2 * each, table->count * each) ||
      !enlarge(context, &table->buckets, bytes, 0))
    return false;
  memset(table->buckets.data, 0, (size_t)bytes);
  table->bucket_count = (uint32_t)count;
  for (int64_t handle = 0; handle < table->count; handle++)
    place_in_bucket(table, handle);
  return true;
}

/* The handle of a string that the table lacks, or -1 after a failure. */
static int64_t add_string(onnxcc_context *context, onnxcc_string text, uint32_t hash) {
  struct string_table *table = &context->strings;
  if (table->count == table->bucket_count / 2 && !rehash(context))
    return -1;
  int64_t start = table->byte_count, length = (int64_t)text.length;
  if ((!table->bytes.data || length > table->bytes.capacity - start) &&
      !enlarge(context, &table->bytes, extended_size(&table->bytes, start, length), start))
    return -1;
  if (length)
    memcpy(table->bytes.data + start, text.data, text.length);
  table->byte_count += length;
  *interned_at(table, table->count) = (struct interned){(size_t)start, text.length, 0, hash};
  place_in_bucket(table, table->count);
  return table->count++;
}

ALWAYS_INLINE int64_t intern(onnxcc_context *context, onnxcc_string text) {
  const struct string_table *table = &context->strings;
  uint32_t hash = hash_string(text, table->seed);
  for (uint32_t place = hash; bucket_at(table, place)->number; place++) {
    const struct bucket *bucket = bucket_at(table, place);
    const struct interned *held = interned_at(table, bucket->number - 1);
    if (bucket->hash == hash && held->length == text.length &&
        same_bytes(table->bytes.data + held->start, text.data, text.length))
      return bucket->number - 1;
  }
  return add_string(context, text, hash);
}

static void release_strings(onnxcc_context *context) {
  free_slot(context, &context->strings.bytes);
  free_slot(context, &context->strings.strings);
  free_slot(context, &context->strings.buckets);
  context->strings = (struct string_table){0};
}

static void begin_strings(onnxcc_context *context) {
  struct string_table *table = &context->strings;
  if (table->count)
    return;
  table->seed = mix((uint64_t)system_date() ^ (uintptr_t)context, UINT64_C(0xD6E8FEB86659FD93)) | 1;
  const char *next = onnxcc_strings.data;
  while (table->count < onnxcc_strings.count) {
    onnxcc_string text = {next + sizeof(uint32_t), (size_t)load_bytes(next, sizeof(uint32_t))};
    if (add_string(context, text, hash_string(text, table->seed)) < 0) {
      release_strings(context);
      return;
    }
    next = text.data + text.length;
  }
}

static void forget_run_strings(struct string_table *table) {
  for (; table->count > onnxcc_strings.count; table->count--) {
    const struct interned *last = interned_at(table, table->count - 1);
    uint32_t place = last->hash;
    while (bucket_at(table, place)->number != table->count)
      place++;
    bucket_at(table, place)->number = 0;
    table->byte_count = (int64_t)last->start;
  }
}

static bool intern_strings(onnxcc_context *context, const char *port, const void *strings,
                           int64_t count, int64_t *handles) {
  for (int64_t i = 0; i < count; i++) {
    onnxcc_string text; /* the caller's need not be aligned */
    memcpy(&text, (const char *)strings + (size_t)i * sizeof text, sizeof text);
    if (text.length && (!text.data || text.length > (size_t)PTRDIFF_MAX)) {
      fail(context, ONNXCC_INVALID_INPUT, "string %" PRId64 " of input '%s' has length %zu%s", i,
           port, text.length, text.data ? "" : ", and no data");
      return false;
    }
    if ((handles[i] = intern(context, text)) < 0)
      return false;
  }
  return true;
}

/* A handle that no string has, as in memory that a failed kernel left, stands for the empty one. */
ALWAYS_INLINE struct interned *known_string(const struct string_table *table, int64_t handle) {
  return interned_at(table, (uint64_t)handle < (uint64_t)table->count ? handle : 0);
}

/* Replaces an output's handles by one allocation: the elements, and each distinct string once. */
static void write_strings(onnxcc_context *context, size_t index) {
  const struct string_table *table = &context->strings;
  onnxcc_value *output = value_at(context->outputs, index);
  const int64_t *handles = output->data;
  size_t count = context->staging[index].handle_count;
  int64_t bytes = (int64_t)count * (int64_t)sizeof(onnxcc_string);
  for (size_t i = 0; i < count; i++) {
    struct interned *string = known_string(table, handles[i]);
    if (!string->first_use)
      string->first_use = i + 1, bytes += (int64_t)string->length + 1;
  }
  onnxcc_string *elements = allocate_for_caller(context, output, index, bytes);
  char *next = elements ? (char *)(elements + count) : NULL;
  for (size_t i = 0; elements && i < count; i++) {
    const struct interned *string = known_string(table, handles[i]);
    if (string->first_use <= i) {
      elements[i] = elements[string->first_use - 1];
      continue;
    }
    elements[i] = (onnxcc_string){next, string->length};
    memcpy(next, table->bytes.data + string->start, string->length);
    next += string->length;
    *next++ = '\0';
  }
  for (size_t i = 0; i < count; i++)
    known_string(table, handles[i])->first_use = 0;
  for (size_t i = 0; elements && i < output->item_count; i++) {
    onnxcc_value *item = value_at(output->items, i);
    item->data = elements + ((const int64_t *)item->data - handles);
  }
}

static void end_strings(onnxcc_context *context) {
  for (size_t i = 0; i < onnxcc_output_count() && !has_failed(context); i++)
    if (onnxcc_output(i)->type == ONNXCC_STRING &&
        value_at(context->outputs, i)->kind != ONNXCC_NONE)
      write_strings(context, i);
  forget_run_strings(&context->strings);
}
