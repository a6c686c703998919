/* The arithmetic of the tensor cores, and the fragments that `mma.sync` and `wgmma` share.
 *
 * The manual leaves the order and the rounding of the additions open. Here they are in double. */
#include <math.h>
#include <string.h>

#include "simulator.h"

enum element { F16, BF16, TF32, S8, U8 };

/* In the order of `MmaOp.KINDS`. */
enum kind { F16_F16, BF16_BF16, TF32_TF32, S8_S8, U8_U8, S8_U8, U8_S8 };
static const struct {
  enum element left, right;
} KINDS[] = {{F16, F16}, {BF16, BF16}, {TF32, TF32}, {S8, S8}, {U8, U8}, {S8, U8}, {U8, S8}};

#define TF32_BITS UINT32_C(0xffffe000)

typedef double pair __attribute__((vector_size(16)));

/* Eight rows of the lhs or columns of the rhs, for each k. */
struct panel {
  union {
    double values[8];
    pair pairs[4];
  } at[32];
};

INLINE float float_of(uint32_t bits) {
  union {
    uint32_t bits;
    float value;
  } both = {bits};
  return both.value;
}

INLINE float widen_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 0    ? fraction * 0x1p-24f
               : exponent == 31 ? (fraction ? NAN : INFINITY)
                                : float_of((exponent - 15 + 127) << 23 | fraction << 13);
  return size * (1 - 2 * (bits >> 15)); /* a branch on the sign would be mispredicted */
}

/* cvt.rna.tf32.f32: to the nearest, and ties away from zero. */
uint32_t onnxcc_simulator_f2tf32_rna(struct block *block, int32_t site, float value) {
  (void)block, (void)site;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (isnan(value) ? INT32_MAX : bits + 0x1000) & TF32_BITS;
}

INLINE int per_word(enum element type) { return type == TF32 ? 1 : type >= S8 ? 4 : 2; }

INLINE float element_of(enum element type, uint32_t word, int place) {
  if (type == F16) return widen_half(word >> 16 * place);
  if (type == BF16) return float_of(word >> 16 * place << 16);
  if (type == TF32) return float_of(word & TF32_BITS);
  return type == S8 ? (int8_t)(word >> 8 * place) : (uint8_t)(word >> 8 * place);
}

INLINE void widen_as(struct panel *panel, uint32_t lines[][8], enum element type) {
  const int packed = per_word(type);
  for (int line = 0; line < 8; line++)
    for (int word = 0; word < 8; word++)
      for (int place = 0; place < packed; place++)
        panel->at[word * packed + place].values[line] = element_of(type, lines[line][word], place);
}

/* Fills a panel from eight lines, in each of which K spans 8 words. The commonest type gets a loop
 * of its own. */
static void widen(struct panel *panel, uint32_t lines[][8], enum element type) {
  if (type == F16) widen_as(panel, lines, F16);
  else widen_as(panel, lines, type);
}

/* Thread 4g + t holds words t and t + 4 of rows g and g + 8, where the row changes first. */
INLINE void gather_lhs(uint32_t rows[][8], int lane, const uint32_t *words) {
  for (int i = 0; i < 4; i++) rows[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = words[i];
}

INLINE void add_to(uint32_t *sum, double term, enum element type) {
  if (type >= S8) {
    *sum += (uint32_t)(int32_t)term;
  } else {
    float total = (float)(float_of(*sum) + term);
    memcpy(sum, &total, sizeof total);
  }
}

/* Adds a tile of 16 by 8. Thread 4g + t has columns 2t and 2t + 1 of rows g and g + 8. */
static void accumulate(uint32_t *const sums[WARP], const struct panel left[2],
                       const struct panel *right, enum element type) {
  const int depth = 8 * per_word(type);
  for (int row = 0; row < 16; row++) {
    pair t0 = {-0.0, -0.0}, t1 = t0, t2 = t0, t3 = t0;
    for (int k = 0; k < depth; k++) {
      double a = left[row / 8].at[k].values[row % 8];
      const pair *b = right->at[k].pairs;
      t0 += a * b[0], t1 += a * b[1], t2 += a * b[2], t3 += a * b[3];
    }
    const pair terms[] = {t0, t1, t2, t3};
    for (int t = 0; t < 4; t++) {
      uint32_t *own = sums[row % 8 * 4 + t] + row / 8 * 2;
      add_to(own, terms[t][0], type), add_to(own + 1, terms[t][1], type);
    }
  }
}

/* cvt.rn.f16x2.f32 and cvt.rn.bf16x2.f32: to the nearest, and ties to even. */

static uint32_t word_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static uint32_t without_low_bits(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static uint32_t round_bf16(float value) {
  return isnan(value) ? 0x7fff : without_low_bits(word_of(value), 16);
}

/* Adding 0.5 leaves a subnormal's multiple of 2^-24 in the low bits. */
static uint32_t round_f16(float value) {
  float size = float_of(word_of(value) & INT32_MAX);
  uint32_t code = size < 0x1p-14f ? word_of(size + 0.5f) - word_of(0.5f)
                  : size < 65520  ? without_low_bits(word_of(size) - ((127 - 15) << 23), 13)
                                  : 0x7c00;
  return isnan(value) ? 0x7fff : code | word_of(value) >> 31 << 15;
}

#define PACK(kind)                                                                                 \
  uint32_t onnxcc_simulator_pack_##kind(struct block *block, float low, float high) {              \
    (void)block;                                                                                   \
    return round_##kind(low) | round_##kind(high) << 16;                                           \
  }
PACK(f16)
PACK(bf16)

/* ex2.approx.ftz.f32, by a Taylor series, since the library is not linked with libm. */
float onnxcc_simulator_ex2_approx_ftz_f(struct block *block, int32_t site, float x) {
  (void)block, (void)site;
  if (!(x >= -126 && x < 128)) return x < 0 ? 0 : x + INFINITY;
  int whole = (int)(x + 127.0);
  double rest = (x + 127.0 - whole) * 0.6931471805599453, sum = 1;
  for (int power = 10; power; power--) sum = 1 + sum * (rest / power);
  return (float)sum * float_of((uint32_t)whole << 23);
}
