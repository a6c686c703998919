/* The instructions that a warpgroup executes together: `wgmma` and `setmaxnreg`.
 *
 * A product is computed when it starts. Its registers and its operands in shared memory then count
 * as in use until the wait for its group. */
#include <inttypes.h>
#include <string.h>

#include "simulator.h"

enum { ROWS = 64, MOST_COLUMNS = 256, K_BYTES = 32, BLOCK_REGISTERS = 64 << 10 };

static struct warpgroup *running_warpgroup(struct block *block) {
  return &block->warpgroups[block->running / WARPGROUP];
}

/* Waits for the warpgroup. Returns true in the first thread to go on, which acts for all. */
static bool leads_warpgroup(struct block *block, const char *name, int32_t site) {
  require_hopper(block, name, true);
  stop_at(block, (struct stop){name, site, .spans_warpgroup = true});
  struct warpgroup *group = running_warpgroup(block);
  bool leads = group->lacks_leader;
  group->lacks_leader = false;
  return leads;
}

/* Registers */

void onnxcc_simulator_new_registers(struct block *block, int32_t number, void *words,
                                    int64_t bytes) {
  if (number >= MOST_REGISTER_SETS) fault(block, "too many sets of registers to simulate");
  memset(words, POISON, bytes);
}

void onnxcc_simulator_touch_registers(struct block *block, int32_t number) {
  struct warpgroup *group = running_warpgroup(block);
  if (group->registers[number].multiplied > group->complete)
    fault(block, "an access to the registers of a wgmma before the wait for it");
  group->registers[number].touched = block->clock;
}

static void use_registers(struct block *block, int32_t number) {
  struct warpgroup *group = running_warpgroup(block);
  if (group->fenced <= block->began || group->fenced <= group->registers[number].touched)
    fault(block, "missing fence: no wgmma.fence lies between a wgmma and its registers' last use");
  group->registers[number].multiplied = group->started;
}

/* Operands */

/* Checks the 16 bytes at an address that a descriptor leads to, and notes that they are in use. */
static const uint8_t *read_chunk(struct block *block, uint32_t address, uint32_t swizzle_bytes) {
  int32_t group = block->running / WARPGROUP;
  uintptr_t place = from_window(swizzled(address, swizzle_bytes));
  int64_t offset = shared_offset(block, "wgmma", place, LINE, LINE);
  require_visible(block, "wgmma", offset, LINE, group * WARPGROUP, WARPGROUP);
  block->shared.multiplied[offset / LINE][group] = block->warpgroups[group].started;
  return block->shared.data + offset;
}

/* Reads `extent` rows or columns, with K in words as a fragment has it.
 *
 * A descriptor has the start in bits 0-13, the leading offset in 16-29 and the stride offset in
 * 32-45, all in units of 16 bytes, and the swizzle in 62-63. Lines are as long as the swizzle is
 * wide, and the stride offset leads from 8 lines to the next. They run along K, or if the operand
 * is transposed along M or N, where the leading offset leads from one line's width to the next. */
static void read_operand(struct block *block, uint64_t descriptor, int extent, bool is_transposed,
                         uint32_t words[][K_BYTES / 4]) {
  const uint64_t field = 0x3fff, known = field | field << 16 | field << 32 | UINT64_C(3) << 62;
  uint32_t start = (descriptor & field) * LINE, width = 256 >> (descriptor >> 62);
  uint32_t leading = (descriptor >> 16 & field) * LINE, stride = (descriptor >> 32 & field) * LINE;
  if (descriptor & ~known || width == 256)
    fault(block, "the descriptor %#" PRIx64 " has a base offset, stray bits or no swizzle",
          descriptor);
  int lines = is_transposed ? K_BYTES / 2 : extent, length = is_transposed ? 2 * extent : K_BYTES;
  if (start % (8 * width) + (start % width ? length : 0) > width)
    fault(block, "a descriptor starts at address %u, out of step with its swizzle of %u bytes",
          start, width);
  for (int line = 0; line < lines; line++)
    for (int at = 0; at < length; at += LINE) {
      uint32_t along = at / width * leading + at % width;
      const uint8_t *chunk =
          read_chunk(block, start + line / 8 * stride + line % 8 * width + along, width);
      if (!is_transposed) memcpy((uint8_t *)words[line] + at, chunk, LINE);
      for (int i = 0; is_transposed && i < LINE / 2; i++)
        memcpy((uint8_t *)words[at / 2 + i] + 2 * line, chunk + 2 * i, 2);
    }
}

/* wgmma.mma_async. Each warp has 16 rows, which it holds as `mma.sync` does. */

static void multiply_tile(struct thread *threads, enum kind kind, int columns,
                          uint32_t left[][K_BYTES / 4], uint32_t right[][K_BYTES / 4]) {
  struct panel a[ROWS / 8], b;
  for (int i = 0; i < ROWS / 8; i++) widen(&a[i], left + 8 * i, KINDS[kind].left);
  for (int piece = 0; piece < columns / 8; piece++) {
    widen(&b, right + 8 * piece, KINDS[kind].right);
    for (int warp = 0; warp < WARPGROUP / WARP; warp++) {
      uint32_t *sums[WARP];
      for (int lane = 0; lane < WARP; lane++)
        sums[lane] = threads[warp * WARP + lane].operands.wgmma.sums + 4 * piece;
      accumulate(sums, &a[2 * warp], &b, KINDS[kind].left);
    }
  }
}

/* `lhs` is a descriptor, or else the address of the registers that `lhs_number` names. */
void onnxcc_simulator_wgmma(struct block *block, int32_t site, enum kind kind, int32_t columns,
                            int32_t transposes_left, int32_t transposes_right, int32_t sums_number,
                            int32_t lhs_number, uint32_t *sums, uint64_t lhs, uint64_t rhs,
                            int32_t accumulates) {
  running_thread(block)->operands.wgmma = (struct wgmma){sums, lhs, rhs, accumulates};
  if (!leads_warpgroup(block, "a wgmma", site)) return;
  running_warpgroup(block)->started = tick(block);
  block->has_multiplied = true;
  use_registers(block, sums_number);
  uint32_t left[ROWS][K_BYTES / 4], right[MOST_COLUMNS][K_BYTES / 4];
  struct thread *threads = &block->threads[block->running / WARPGROUP * WARPGROUP];
  for (int number = 0; number < WARPGROUP; number++) {
    const struct wgmma *own = &threads[number].operands.wgmma;
    if (own->rhs != rhs || own->accumulates != accumulates || (lhs_number < 0 && own->lhs != lhs))
      fault(block, "the threads of a warpgroup give a wgmma different operands");
    if (!accumulates) memset(own->sums, 0, columns / 2 * sizeof *sums);
    if (lhs_number >= 0)
      gather_lhs(left + number / WARP * 16, number % WARP, (const uint32_t *)own->lhs);
  }
  if (lhs_number >= 0) use_registers(block, lhs_number);
  else read_operand(block, lhs, ROWS, transposes_left, left);
  read_operand(block, rhs, columns, transposes_right, right);
  multiply_tile(threads, kind, columns, left, right);
}

void onnxcc_simulator_fence_wgmma(struct block *block, int32_t site) {
  if (leads_warpgroup(block, "a wgmma.fence", site)) running_warpgroup(block)->fenced = tick(block);
}

void onnxcc_simulator_wgmma_commit(struct block *block, int32_t site) {
  struct warpgroup *group = running_warpgroup(block);
  if (leads_warpgroup(block, "a wgmma.commit_group", site))
    group->commits[group->commit_count++ % KEPT_COMMITS] = tick(block);
}

void onnxcc_simulator_wgmma_wait(struct block *block, int32_t site, uint32_t pending) {
  struct warpgroup *group = running_warpgroup(block);
  if (leads_warpgroup(block, "a wgmma.wait_group", site) && pending < KEPT_COMMITS)
    advance(&group->complete, group->commits[(group->commit_count - 1 - pending) % KEPT_COMMITS]);
  block->horizons[block->running].of[TENSOR_CORES + block->running / WARPGROUP] = group->complete;
  block->uses_horizons = true;
}

/* setmaxnreg. A block starts with the most registers that let it run alone on a processor. */

static int32_t initial_registers(const struct block *block) {
  int32_t each = BLOCK_REGISTERS / WARPGROUP / ((block->launch->threads - 1) / WARPGROUP + 1);
  return each < 248 ? each / 8 * 8 : 248;
}

static void set_registers(struct block *block, int32_t site, int32_t count, int32_t direction) {
  if (!leads_warpgroup(block, "a setmaxnreg", site)) return;
  struct warpgroup *group = running_warpgroup(block);
  int32_t held = initial_registers(block) + group->extra_registers;
  if ((count - held) * direction < 0)
    fault(block, "setmaxnreg goes the wrong way, from %d to %d registers", held, count);
  group->extra_registers += count - held;
}

void onnxcc_simulator_setmaxnreg_inc(struct block *block, int32_t site, int32_t count) {
  set_registers(block, site, count, 1);
}

void onnxcc_simulator_setmaxnreg_dec(struct block *block, int32_t site, int32_t count) {
  set_registers(block, site, count, -1);
}

/* Clears the warpgroups for the next block. Returns what this one has left undone, if anything. */
static const char *reset_warpgroups(struct block *block) {
  const char *undone = NULL;
  int32_t extra = 0;
  for (struct warpgroup *group = block->warpgroups; group < block->warpgroups + MOST_WARPGROUPS;
       group++) {
    if (group->started > group->complete) undone = "the block ends before the wait for a wgmma";
    extra += group->extra_registers;
    group->complete = tick(block), group->extra_registers = group->gathered_warps = 0;
  }
  return extra > 0 ? "deadlock: setmaxnreg takes more registers than are given up" : undone;
}
