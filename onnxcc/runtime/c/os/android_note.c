/* The ELF note that marks a library as Android's, with the oldest API level that it runs on. */
#include <stdint.h>

enum { NT_ANDROID_TYPE_IDENT = 1 };

__attribute__((section(".note.android.ident"), aligned(4), used)) static const struct {
  int32_t name_bytes, content_bytes, type;
  char name[8];
  int32_t api_level;
} note = {sizeof "Android", sizeof(int32_t), NT_ANDROID_TYPE_IDENT, "Android", __ANDROID_API__};
