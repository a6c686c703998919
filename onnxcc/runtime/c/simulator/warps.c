/* The instructions that a warp executes together, as the PTX manual defines them. Each thread
 * leaves its operands and stops. Then one `warp_step` computes the results of all. */
#include <math.h>
#include <string.h>

#include "simulator.h"

static void require_whole_warp(struct block *block, uint32_t members) {
  if (members != UINT32_MAX) fault(block, "the mask %#x leaves out threads of the warp", members);
}

static void meet(struct block *block, struct thread *warp) {
  block->warp_met[(warp - block->threads) / WARP] = block->clock += MOST_THREADS;
}

void onnxcc_simulator_bar_warp_sync(struct block *block, int32_t site, uint32_t members) {
  require_whole_warp(block, members);
  stop_at(block, (struct stop){"a warp's barrier", site, meet});
}

/* shfl.sync */

enum shuffle { UP, BUTTERFLY, INDEX };

static void exchange(struct block *block, struct thread *warp) {
  (void)block;
  for (struct thread *thread = warp; thread < warp + WARP; thread++)
    thread->results.words[0] = warp[thread->operands.shuffle.source].operands.shuffle.value;
}

/* `span` holds a bound in its low 5 bits, and from bit 8 on the bits that number a warp's segments.
 * A thread whose source lies past the bound keeps its own value. */
static uint32_t source_lane(enum shuffle mode, int32_t lane, int32_t operand, int32_t span) {
  operand &= 31;
  int32_t segment_bits = span >> 8 & 31, segment = lane & segment_bits;
  int32_t bound = segment | (span & 31 & ~segment_bits);
  if (mode == UP) return lane - operand >= bound ? lane - operand : lane;
  int32_t source = mode == BUTTERFLY ? lane ^ operand : segment | (operand & ~segment_bits);
  return source <= bound ? source : lane;
}

#define SHUFFLE(name, mode)                                                                        \
  uint32_t onnxcc_simulator_shfl_sync_##name##_i32(struct block *block, int32_t site,              \
                                                   uint32_t members, uint32_t value,               \
                                                   int32_t operand, int32_t span) {                \
    struct thread *thread = running_thread(block);                                                 \
    require_whole_warp(block, members);                                                            \
    thread->operands.shuffle.value = value;                                                        \
    thread->operands.shuffle.source = source_lane(mode, block->running % WARP, operand, span);     \
    stop_at(block, (struct stop){"a shuffle", site, exchange});                                    \
    return thread->results.words[0];                                                               \
  }
SHUFFLE(up, UP)
SHUFFLE(bfly, BUTTERFLY)
SHUFFLE(idx, INDEX)

/* ldmatrix: threads 8m to 8m + 7 name the rows of matrix m. Of each matrix, thread 4g + t gets
 * elements 2t and 2t + 1 of row g, or of column g if it is transposed. */

static inline void deal_matrices(struct thread *warp, bool is_transposed) {
  for (int lane = 0; lane < WARP; lane++)
    for (int matrix = 0; matrix < 4; matrix++) {
      uint16_t pair[2];
      for (int half = 0; half < 2; half++) {
        int group = lane / 4, along = lane % 4 * 2 + half;
        int row = is_transposed ? along : group, column = is_transposed ? group : along;
        memcpy(&pair[half], warp[8 * matrix + row].operands.row + 2 * column, 2);
      }
      warp[lane].results.words[matrix] = pair[0] | (uint32_t)pair[1] << 16;
    }
}

#define LOAD_MATRICES(name, is_transposed)                                                         \
  static void deal_##name(struct block *block, struct thread *warp) {                              \
    (void)block;                                                                                   \
    deal_matrices(warp, is_transposed);                                                            \
  }                                                                                                \
  const void *onnxcc_simulator_ldmatrix_sync_aligned_m8n8_##name##_b16_p3(                         \
      struct block *block, int32_t site, uintptr_t row) {                                          \
    running_thread(block)->operands.row = read_shared(block, "load of a matrix", row, LINE, LINE); \
    stop_at(block, (struct stop){"a load of matrices", site, deal_##name});                        \
    return &running_thread(block)->results;                                                        \
  }
LOAD_MATRICES(x4, false)
LOAD_MATRICES(x4_trans, true)

/* mma.sync */

enum factor { F16, BF16, TF32 };

#define TF32_BITS UINT32_C(0xffffe000)

static float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static float widen_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 0    ? fraction * 0x1p-24f
               : exponent == 31 ? (fraction ? NAN : INFINITY)
                                : float_of((exponent - 15 + 127) << 23 | fraction << 13);
  return bits >> 15 ? -size : size;
}

/* cvt.rna.tf32.f32: to the nearest, and ties away from zero. */
uint32_t onnxcc_simulator_f2tf32_rna(struct block *block, int32_t site, float value) {
  (void)block, (void)site;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (isnan(value) ? INT32_MAX : bits + 0x1000) & TF32_BITS;
}

static inline float element_of(enum factor kind, uint32_t word, int place) {
  uint16_t half = word >> 16 * place;
  if (kind == TF32) return float_of(word & TF32_BITS);
  return kind == F16 ? widen_half(half) : float_of((uint32_t)half << 16);
}

/* K spans 8 words. Thread 4g + t holds words t and t + 4 of B's column g, and of A's rows g and g +
 * 8, where the row changes first. Its accumulators are columns 2t and 2t + 1 of the same two rows.
 *
 * The manual leaves the order and the rounding of the additions open. Here they are in double. */
static inline void multiply(struct thread *warp, enum factor kind) {
  const int packed = kind == TF32 ? 1 : 2;
  double left[16][16], right[16][8], sums[16][8];
  for (int lane = 0; lane < WARP; lane++) {
    int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; i++) {
      sums[g + i / 2 * 8][2 * t + i % 2] = warp[lane].operands.product.sums[i];
      for (int place = 0; place < packed; place++)
        left[g + i % 2 * 8][(t + i / 2 * 4) * packed + place] =
            element_of(kind, warp[lane].operands.product.left[i], place);
    }
    for (int i = 0; i < 2; i++)
      for (int place = 0; place < packed; place++)
        right[(t + i * 4) * packed + place][g] =
            element_of(kind, warp[lane].operands.product.right[i], place);
  }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 8 * packed; k++)
      for (int column = 0; column < 8; column++)
        sums[row][column] += left[row][k] * right[k][column];
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++)
      warp[lane].results.sums[i] = (float)sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

#define MMA(name, kind)                                                                            \
  static void multiply_##kind(struct block *block, struct thread *warp) {                          \
    (void)block;                                                                                   \
    multiply(warp, kind);                                                                          \
  }                                                                                                \
  const void *onnxcc_simulator_mma_##name(struct block *block, int32_t site, uint32_t a0,          \
                                          uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,      \
                                          uint32_t b1, float c0, float c1, float c2, float c3) {   \
    struct thread *thread = running_thread(block);                                                 \
    thread->operands.product = (struct fragments){{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};   \
    stop_at(block, (struct stop){"a product of matrices", site, multiply_##kind});                 \
    return &thread->results;                                                                       \
  }
MMA(m16n8k16_row_col_f32_f32, F16)
MMA(m16n8k16_row_col_bf16, BF16)
MMA(m16n8k8_row_col_tf32, TF32)
