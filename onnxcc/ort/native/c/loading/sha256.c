/* SHA-256, as FIPS 180-4 defines it. Opening a session hashes its model, so x86's instructions for
 * that are used where they exist. */

enum { BLOCK_BYTES = 64, DIGEST_LENGTH = 64 };

struct digest {
  char hex[DIGEST_LENGTH + 1];
};

struct sha256 {
  uint32_t state[8];
  uint64_t length;
  unsigned char pending[BLOCK_BYTES];
};

static const struct sha256 FRESH_HASH = {.state = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
}};

static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress_portably(uint32_t state[8], const unsigned char *block, size_t blocks) {
  for (; blocks--; block += BLOCK_BYTES) {
    uint32_t w[64], v[8];
    memcpy(w, block, BLOCK_BYTES);
    for (int t = 0; t < 16; t++)
      w[t] = __builtin_bswap32(w[t]);
    for (int t = 16; t < 64; t++)
      w[t] = w[t - 16] + (rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^ w[t - 15] >> 3) +
             w[t - 7] + (rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^ w[t - 2] >> 10);
    memcpy(v, state, sizeof v);
#pragma GCC unroll 8
    for (int t = 0; t < 64; t++) {
      uint32_t a = v[0], b = v[1], c = v[2], e = v[4];
      uint32_t first = v[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                       ((e & v[5]) ^ (~e & v[6])) + ROUND_CONSTANTS[t] + w[t];
      uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
      v[7] = v[6], v[6] = v[5], v[5] = e, v[4] = v[3] + first;
      v[3] = c, v[2] = b, v[1] = a, v[0] = first + second;
    }
    for (int i = 0; i < 8; i++)
      state[i] += v[i];
  }
}

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

/* The instructions hold the state as the vectors ABEF and CDGH, with A and C in the top lanes. */
__attribute__((target("sha,ssse3"))) static void
compress_with_sha_ni(uint32_t state[8], const unsigned char *block, size_t blocks) {
  const int *s = (const int *)state;
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  __m128i abef = _mm_set_epi32(s[0], s[1], s[4], s[5]);
  __m128i cdgh = _mm_set_epi32(s[2], s[3], s[6], s[7]);
  for (; blocks--; block += BLOCK_BYTES) {
    __m128i w[16], abef_before = abef, cdgh_before = cdgh;
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      w[i] = i < 4 ? _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)block + i), big_endian)
                   : _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(w[i - 4], w[i - 3]),
                                                        _mm_alignr_epi8(w[i - 1], w[i - 2], 4)),
                                          w[i - 1]);
      __m128i words = _mm_add_epi32(w[i], _mm_loadu_si128((const __m128i *)ROUND_CONSTANTS + i));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
    }
    abef = _mm_add_epi32(abef, abef_before), cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  uint32_t v[8];
  _mm_storeu_si128((__m128i *)v, abef);
  _mm_storeu_si128((__m128i *)v + 1, cdgh);
  memcpy(state, (uint32_t[]){v[3], v[2], v[7], v[6], v[1], v[0], v[5], v[4]}, sizeof v);
}
#endif

/* Flags that differ between processors with different instruction sets. */
static uint64_t cpu_flags[2];
static void (*compress)(uint32_t state[8], const unsigned char *, size_t) = compress_portably;

__attribute__((constructor)) static void identify_cpu(void) {
#ifdef __x86_64__
  unsigned unused, basic = 0, extended = 0, newer = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &newer, &unused);
  cpu_flags[0] = basic, cpu_flags[1] = (uint64_t)extended << 32 | newer;
  if (extended & bit_SHA)
    compress = compress_with_sha_ni;
#else
  enum { HWCAP = 16, HWCAP2 = 26 }; /* older headers lack the second */
  cpu_flags[0] = getauxval(HWCAP), cpu_flags[1] = getauxval(HWCAP2);
#endif
}

static void absorb(struct sha256 *hash, const void *data, size_t size) {
  for (const unsigned char *next = data; size;) {
    size_t held = hash->length % BLOCK_BYTES, taken = size - size % BLOCK_BYTES;
    if (held || !taken) {
      taken = size < BLOCK_BYTES - held ? size : BLOCK_BYTES - held;
      memcpy(hash->pending + held, next, taken);
      compress(hash->state, hash->pending, held + taken == BLOCK_BYTES);
    } else {
      compress(hash->state, next, taken / BLOCK_BYTES);
    }
    next += taken, size -= taken, hash->length += taken;
  }
}

static struct digest finish_hash(struct sha256 *hash) {
  static const unsigned char PADDING[BLOCK_BYTES] = {0x80};
  uint64_t bits = __builtin_bswap64(8 * hash->length);
  absorb(hash, PADDING, BLOCK_BYTES - (hash->length + sizeof bits) % BLOCK_BYTES);
  absorb(hash, &bits, sizeof bits);
  struct digest digest;
  for (int i = 0; i < 8; i++)
    snprintf(digest.hex + 8 * i, 9, "%08" PRIx32, hash->state[i]);
  return digest;
}

static struct digest digest_of(const void *data, size_t size) {
  struct sha256 hash = FRESH_HASH;
  absorb(&hash, data, size);
  return finish_hash(&hash);
}
