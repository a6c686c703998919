/* Converts between NumPy's arrays of text and `onnxcc_string`. runtime/strings.py calls these too. */
#include <string.h>

#include "interpreter.h"

enum { MOST_CACHE_BITS = 15 };

/* The UTF-8 that an object holds. Its `data` is NULL if it has none. */
ALWAYS_INLINE onnxcc_string text_of(const struct interpreter *python, object *element) {
  object *type = element ? type_of(python, element) : NULL;
  if (type == python->bytes)
    return (onnxcc_string){python->PyBytes_AsString(element), (size_t)python->PyBytes_Size(element)};
  intptr_t length = 0;
  const char *data = type == python->str ? python->PyUnicode_AsUTF8AndSize(element, &length) : NULL;
  return (onnxcc_string){data, (size_t)length};
}

/* Copies the text, since another thread may change the array once the run releases the GIL. */
static object *pack_objects(const struct interpreter *python, object *const *elements,
                            size_t count) {
  size_t bytes = count * sizeof(onnxcc_string);
  for (size_t i = 0; i < count; i++) {
    onnxcc_string text = text_of(python, elements[i]);
    if (!text.data) {
      python->PyErr_Clear();
      return new_reference(python, python->none);
    }
    bytes += text.length;
  }
  object *packed = python->PyBytes_FromStringAndSize(NULL, (intptr_t)bytes);
  if (!packed)
    return NULL;
  onnxcc_string *strings = (onnxcc_string *)python->PyBytes_AsString(packed);
  char *next = (char *)(strings + count);
  for (size_t i = 0; i < count; i++) {
    onnxcc_string text = text_of(python, elements[i]);
    strings[i] = (onnxcc_string){memcpy(next, text.data, text.length), text.length};
    next += text.length;
  }
  return packed;
}

/* Writes a code point above ASCII as UTF-8, and gives its end. NULL if it is no character. */
static char *put_utf8(char *next, uint32_t point) {
  if (point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF))
    return NULL;
  int following = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  *next++ = (char)(0xFF80 >> following | point >> 6 * following);
  while (following--)
    *next++ = (char)(0x80 | (point >> 6 * following & 0x3F));
  return next;
}

static object *pack_code_points(const struct interpreter *python, const uint32_t *points,
                                size_t width, size_t count) {
  size_t most = count * (sizeof(onnxcc_string) + width * sizeof *points);
  object *packed = python->PyBytes_FromStringAndSize(NULL, (intptr_t)most);
  if (!packed)
    return NULL;
  onnxcc_string *strings = (onnxcc_string *)python->PyBytes_AsString(packed);
  char *next = (char *)(strings + count);
  for (size_t i = 0; i < count; i++, points += width) {
    const char *start = next;
    size_t length = width;
    while (length && !points[length - 1])
      length--;
    for (size_t j = 0; j < length; j++) {
      if (points[j] < 0x80) {
        *next++ = (char)points[j];
      } else if (!(next = put_utf8(next, points[j]))) {
        python->Py_DecRef(packed);
        return new_reference(python, python->none);
      }
    }
    strings[i] = (onnxcc_string){start, (size_t)(next - start)};
  }
  return packed;
}

static object *pack_strings(const struct interpreter *python, const void *elements, int64_t width,
                            int64_t count) {
  return width ? pack_code_points(python, elements, (size_t)width, (size_t)count)
               : pack_objects(python, elements, (size_t)count);
}

/* Making a `str` is slow. Equal strings share their address, so a direct-mapped cache remembers the
 * element that last had each. */
static bool unpack_strings(const struct interpreter *python, const onnxcc_string *strings,
                           int64_t count, object **elements) {
  int bits = 1;
  while (bits < MOST_CACHE_BITS && count >> bits)
    bits++;
  object *cache = python->PyBytes_FromStringAndSize(NULL, (intptr_t)sizeof(uint32_t) << bits);
  if (!cache)
    return false;
  uint32_t *earlier = memset(python->PyBytes_AsString(cache), 0, sizeof *earlier << bits);
  object *made = cache;
  for (int64_t i = 0; i < count && made; i++) {
    onnxcc_string text = strings[i];
    uint32_t *seen = &earlier[(uint32_t)(uintptr_t)text.data * 2654435761u >> (32 - bits)];
    bool is_repeat = i && strings[*seen].data == text.data && strings[*seen].length == text.length;
    made = is_repeat ? new_reference(python, elements[*seen])
                     : python->PyUnicode_DecodeUTF8(text.data, (intptr_t)text.length,
                                                    "surrogateescape");
    if (elements[i])
      python->Py_DecRef(elements[i]);
    elements[i] = made;
    *seen = (uint32_t)i;
  }
  python->Py_DecRef(cache);
  return made;
}

/* The strings for the handles that a call into Python gets. They last until the next is interned. */
static void look_up_strings(const onnxcc_context *context, const int64_t *handles, int64_t count,
                            onnxcc_string *strings) {
  for (int64_t i = 0; i < count; i++) {
    const struct interned *found = known_string(&context->strings, handles[i]);
    strings[i] = (onnxcc_string){context->strings.bytes.data + found->start, found->length};
  }
}

static onnxcc_function strings_binding(const char *name) {
  if (strcmp(name, "pack-strings-1") == 0)
    return (onnxcc_function)pack_strings;
  if (strcmp(name, "unpack-strings-1") == 0)
    return (onnxcc_function)unpack_strings;
  if (strcmp(name, "intern-strings-1") == 0)
    return (onnxcc_function)intern_strings;
  return strcmp(name, "look-up-strings-1") == 0 ? (onnxcc_function)look_up_strings : NULL;
}
