/* Prints the SHA-256 of each start of its input, as this processor computes it and portably. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

#include "loading/sha256.c"

int main(void) {
  char input[1000];
  size_t size = fread(input, 1, sizeof input, stdin);
  for (int pass = 0; pass < 2; pass++, compress = compress_portably) {
    for (size_t length = 0; length <= size; length++) {
      struct sha256 hash = FRESH_HASH;
      absorb(&hash, input, length / 3);
      absorb(&hash, input + length / 3, length - length / 3);
      printf("%s %s\n", finish_hash(&hash).hex, digest_of(input, length).hex);
    }
  }
}
