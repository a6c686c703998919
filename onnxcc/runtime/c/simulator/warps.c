/* The instructions that a warp executes together, as the PTX manual defines them. Each thread
 * leaves its operands and stops. Then one `warp_step` computes the results of all. */
#include <string.h>

#include "simulator.h"

static void require_whole_warp(struct block *block, uint32_t members) {
  if (members != UINT32_MAX) fault(block, "the mask %#x leaves out threads of the warp", members);
}

static void meet(struct block *block, struct thread *warp) {
  order_warp(block, (warp - block->threads) / WARP);
}

void onnxcc_simulator_bar_warp_sync(struct block *block, int32_t site, uint32_t members) {
  require_whole_warp(block, members);
  stop_at(block, (struct stop){"a warp's barrier", site, .step = meet});
}

/* shfl.sync */

enum shuffle { UP, BUTTERFLY, INDEX };

static void exchange(struct block *block, struct thread *warp) {
  (void)block;
  for (struct thread *thread = warp; thread < warp + WARP; thread++)
    thread->results[0] = warp[thread->operands.shuffle.source].operands.shuffle.value;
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
    stop_at(block, (struct stop){"a shuffle", site, .step = exchange});                            \
    return thread->results[0];                                                                     \
  }
SHUFFLE(up, UP)
SHUFFLE(bfly, BUTTERFLY)
SHUFFLE(idx, INDEX)

/* ldmatrix: threads 8m to 8m + 7 name the rows of matrix m. Of each matrix, thread 4g + t gets
 * elements 2t and 2t + 1 of row g, or of column g if it is transposed. */

INLINE void deal_matrices(struct thread *warp, bool is_transposed) {
  for (int lane = 0; lane < WARP; lane++)
    for (int matrix = 0; matrix < 4; matrix++) {
      uint16_t pair[2];
      for (int half = 0; half < 2; half++) {
        int group = lane / 4, along = lane % 4 * 2 + half;
        int row = is_transposed ? along : group, column = is_transposed ? group : along;
        memcpy(&pair[half], warp[8 * matrix + row].operands.row + 2 * column, 2);
      }
      warp[lane].results[matrix] = pair[0] | (uint32_t)pair[1] << 16;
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
    stop_at(block, (struct stop){"a load of matrices", site, .step = deal_##name});                \
    return &running_thread(block)->results;                                                        \
  }
LOAD_MATRICES(x4, false)
LOAD_MATRICES(x4_trans, true)

/* mma.sync. Thread 4g + t holds words t and t + 4 of column g of the rhs. */

static void multiply(struct thread *warp, enum kind kind) {
  uint32_t left[16][8], right[8][8], *sums[WARP];
  for (int lane = 0; lane < WARP; lane++) {
    const struct fragments *own = &warp[lane].operands.product;
    gather_lhs(left, lane, own->left);
    for (int i = 0; i < 2; i++) right[lane / 4][lane % 4 + 4 * i] = own->right[i];
    sums[lane] = warp[lane].results;
  }
  struct panel a[2], b;
  widen(&a[0], left, KINDS[kind].left), widen(&a[1], left + 8, KINDS[kind].left);
  widen(&b, right, KINDS[kind].right);
  accumulate(sums, a, &b, KINDS[kind].left);
}

#define MMA(name, kind, sum)                                                                       \
  static void multiply_##kind(struct block *block, struct thread *warp) {                          \
    (void)block;                                                                                   \
    multiply(warp, kind);                                                                          \
  }                                                                                                \
  const void *onnxcc_simulator_mma_##name(struct block *block, int32_t site, uint32_t a0,          \
                                          uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,      \
                                          uint32_t b1, sum c0, sum c1, sum c2, sum c3) {           \
    struct thread *thread = running_thread(block);                                                 \
    thread->operands.product = (struct fragments){{a0, a1, a2, a3}, {b0, b1}};                     \
    memcpy(thread->results, (sum[]){c0, c1, c2, c3}, sizeof thread->results);                      \
    stop_at(block, (struct stop){"a product of matrices", site, .step = multiply_##kind});         \
    return thread->results;                                                                        \
  }
MMA(m16n8k16_row_col_f32_f32, F16_F16, float)
MMA(m16n8k16_row_col_bf16, BF16_BF16, float)
MMA(m16n8k8_row_col_tf32, TF32_TF32, float)
MMA(m16n8k32_row_col_s8, S8_S8, int32_t)
MMA(m16n8k32_row_col_u8, U8_U8, int32_t)
MMA(m16n8k32_row_col_s8_u8, S8_U8, int32_t)
MMA(m16n8k32_row_col_u8_s8, U8_S8, int32_t)
