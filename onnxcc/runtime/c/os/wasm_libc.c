/* The little of the C library that the runtime needs in WebAssembly. Linking WASI's would bring
 * imports that a browser lacks. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

/* Memory never shrinks and ends at 4 GiB, so freed blocks merge, and the last one grows in place. */

enum { PAGE = 1 << 16, PAGES = 1 << 16 };

/* A block's header. It fills the cache line before the data, and counts in `bytes`. */
struct block {
  _Alignas(CACHE_LINE) size_t bytes;
  struct block *next; /* in the free list, which is sorted by address */
};

static struct block *free_blocks;

static struct block *after(struct block *block, size_t bytes) {
  return (struct block *)((uintptr_t)block + bytes);
}

static void merge_with_next(struct block *block) {
  if (block->next && after(block, block->bytes) == block->next)
    *block = (struct block){block->bytes + block->next->bytes, block->next->next};
}

static void add_free_block(struct block *block) {
  struct block *previous = NULL, **link = &free_blocks;
  for (; *link && *link < block; link = &previous->next)
    previous = *link;
  block->next = *link;
  *link = block;
  merge_with_next(block);
  if (previous)
    merge_with_next(previous);
}

static struct block *take_first_fit(uint64_t bytes) {
  for (struct block **link = &free_blocks, *block; (block = *link); link = &block->next) {
    if (block->bytes < bytes)
      continue;
    *link = block->bytes == bytes ? block->next : after(block, (size_t)bytes);
    if (block->bytes > bytes)
      **link = (struct block){block->bytes - (size_t)bytes, block->next};
    block->bytes = (size_t)bytes;
    return block;
  }
  return NULL;
}

static bool grow_heap_to_fit(uint64_t bytes) {
  size_t held = __builtin_wasm_memory_size(0);
  for (struct block *block = free_blocks; block; block = block->next)
    if ((uintptr_t)after(block, block->bytes) == held * PAGE)
      bytes -= block->bytes;
  size_t pages = (size_t)((bytes + PAGE - 1) / PAGE);
  /* The last page stays out, so that no address past the end of a block wraps around. */
  if (held + pages >= PAGES || __builtin_wasm_memory_grow(0, pages) == SIZE_MAX)
    return false;
  struct block *block = (struct block *)(held * PAGE);
  block->bytes = pages * PAGE;
  add_free_block(block);
  return true;
}

__attribute__((export_name("malloc"))) void *malloc(size_t bytes) {
  uint64_t whole = ((uint64_t)bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE + CACHE_LINE;
  struct block *block = take_first_fit(whole);
  if (!block && grow_heap_to_fit(whole))
    block = take_first_fit(whole);
  return block ? block + 1 : NULL;
}

__attribute__((export_name("free"))) void free(void *data) {
  if (data)
    add_free_block((struct block *)data - 1);
}

void *calloc(size_t count, size_t size) {
  void *data = (uint64_t)count * size <= SIZE_MAX ? malloc(count * size) : NULL;
  return data ? memset(data, 0, count * size) : NULL;
}

/* memcpy and memset are each one bulk-memory instruction. */
void *memcpy(void *restrict to, const void *restrict source, size_t bytes) {
  return __builtin_memcpy(to, source, bytes);
}

void *memset(void *to, int value, size_t bytes) { return __builtin_memset(to, value, bytes); }

int memcmp(const void *a, const void *b, size_t bytes) {
  for (const unsigned char *x = a, *y = b; bytes; bytes--, x++, y++)
    if (*x != *y)
      return *x - *y;
  return 0;
}

int strcmp(const char *a, const char *b) {
  while (*a && *a == *b)
    a++, b++;
  return (unsigned char)*a - (unsigned char)*b;
}

struct text {
  char *start;
  size_t capacity, length;
};

static void put_character(struct text *text, char character) {
  if (++text->length < text->capacity)
    text->start[text->length - 1] = character;
}

static void put_digits(struct text *text, uint64_t number) {
  if (number >= 10)
    put_digits(text, number / 10);
  put_character(text, (char)('0' + number % 10));
}

/* Supports only %s, %d, %zu and %lld. */
int vsnprintf(char *restrict start, size_t capacity, const char *restrict format, va_list values) {
  struct text text = {start, capacity, 0};
  for (; *format; format++) {
    if (*format != '%') {
      put_character(&text, *format);
    } else if (*++format == 's') {
      for (const char *rest = va_arg(values, const char *); *rest; rest++)
        put_character(&text, *rest);
    } else {
      int64_t number = *format == 'd'   ? va_arg(values, int)
                       : *format == 'z' ? (int64_t)va_arg(values, size_t)
                                        : va_arg(values, int64_t);
      if (number < 0)
        put_character(&text, '-');
      put_digits(&text, number < 0 ? -(uint64_t)number : (uint64_t)number);
      while (*format == 'l' || *format == 'z')
        format++;
    }
  }
  if (capacity)
    start[text.length < capacity ? text.length : capacity - 1] = '\0';
  return (int)text.length;
}

int snprintf(char *restrict start, size_t capacity, const char *restrict format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(start, capacity, format, values);
  va_end(values);
  return length;
}
