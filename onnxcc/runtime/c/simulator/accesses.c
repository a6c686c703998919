/* A kernel's loads, stores and asynchronous copies, each checked before it happens.
 *
 * Two threads race if they touch one byte of shared memory, one of them writes it, and nothing
 * orders them. Each byte remembers its last writer, one reader, and each warpgroup's last wgmma. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

/* These stand for a write's stamp while a copy has yet to land, and in an mbarrier's bytes. */
#define IN_FLIGHT UINT64_MAX
#define HOLDS_MBARRIER (IN_FLIGHT - 1)

static void require_aligned(struct block *block, const char *access, uintptr_t address,
                            int64_t alignment) {
  if (address & (alignment - 1))
    fault(block,
          "misaligned %s at offset %" PRId64 " of %s memory, which must be a multiple of %" PRId64,
          access, offset_of(address), region_of(address) == SHARED_REGION ? "shared" : "global",
          alignment);
}

INLINE uint8_t *global_bytes(struct block *block, const char *access, uintptr_t address,
                             int64_t bytes, int64_t alignment) {
  uint8_t *found = find_global(address, bytes);
  if (!found) fault(block, "%s", explain_global(access, address, bytes));
  require_aligned(block, access, address, alignment);
  if (running_thread(block)->is_early && allocations[region_of(address)].is_output)
    fault(block, "%s before griddepcontrol.wait, in memory that an earlier kernel writes", access);
  return found;
}

static uint8_t *global_output(struct block *block, uintptr_t address, int64_t bytes,
                              int64_t alignment) {
  uint8_t *found = global_bytes(block, "store", address, bytes, alignment);
  if (running_thread(block)->is_early)
    fault(block, "store before griddepcontrol.wait, to memory that an earlier kernel may read");
  allocations[region_of(address)].is_output = true;
  return found;
}

INLINE int64_t shared_offset(struct block *block, const char *access, uintptr_t address,
                             int64_t bytes, int64_t alignment) {
  if (region_of(address) != SHARED_REGION)
    fault(block, "%s at %p, which is not in shared memory", access, (void *)address);
  int64_t offset = offset_of(address);
  if (!fits(offset, bytes, block->shared.size))
    fault(block,
          "out-of-bounds %s of %" PRId64 " bytes at offset %" PRId64 " of %" PRId64
          " bytes of shared memory",
          access, bytes, offset, block->shared.size);
  require_aligned(block, access, address, alignment);
  return offset;
}

/* Converts a 32-bit address of shared memory to a pointer. */
static uintptr_t from_window(uint32_t address) {
  return start_of(SHARED_REGION) + address - WINDOW_START;
}

uint32_t onnxcc_simulator_shared_address(struct block *block, uintptr_t address) {
  if (region_of(address) != SHARED_REGION)
    fault(block, "%p is not in shared memory", (void *)address);
  return offset_of(address) + WINDOW_START;
}

/* A swizzle of 32, 64 or 128 bytes xors 1, 2 or 3 bits of an address, from bit 7 on, into those
 * from bit 4 on. */
INLINE uint32_t swizzled(uint32_t address, uint32_t swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - LINE));
}

static _Noreturn void report_unordered(struct block *block, const char *access, int64_t offset,
                                       stamp earlier, const char *use) {
  if (earlier == HOLDS_MBARRIER)
    fault(block, "%s at offset %" PRId64 " of shared memory, which holds an mbarrier", access,
          offset);
  if (earlier == IN_FLIGHT || earlier % TICK >= COPY_ENGINES)
    fault(block, "%s at offset %" PRId64 " of shared memory before the wait for the copy to it",
          access, offset);
  fault(block,
        "race: %s at offset %" PRId64 " of shared memory, which thread %d %s with no barrier since",
        access, offset, (int)(earlier % TICK), use);
}

INLINE void require_ordered(struct block *block, const char *access, int64_t offset,
                            stamp earlier, const char *use) {
  if (earlier >= HOLDS_MBARRIER || is_concurrent(block, earlier))
    report_unordered(block, access, offset, earlier, use);
}

/* Checks that the async proxy sees the last writes, for each warp of `threads` from `first` on. */
static void require_visible(struct block *block, const char *access, int64_t offset, int64_t bytes,
                            int32_t first, int32_t threads) {
  stamp checked = 0;
  for (int64_t at = offset; at < offset + bytes; at++) {
    stamp written = block->shared.uses[at].write;
    for (int32_t thread = first; written != checked && thread < first + threads; thread += WARP) {
      if (written >= HOLDS_MBARRIER || is_concurrent_with(block, thread, written))
        report_unordered(block, access, at, written, "wrote");
      if (!is_fenced(block, thread, written))
        fault(block,
              "missing fence: %s at offset %" PRId64 " of shared memory, which thread %d wrote"
              " with no fence.proxy.async before the barrier",
              access, at, (int)(written % TICK));
    }
    checked = written;
  }
}

static void require_not_multiplied(struct block *block, const char *access, int64_t offset,
                                   int64_t bytes) {
  const stamp *known = &block->horizons[block->running].of[TENSOR_CORES];
  for (int64_t line = offset / LINE; line * LINE < offset + bytes; line++)
    for (int32_t group = 0; group * WARPGROUP < block->launch->threads; group++) {
      stamp read = block->shared.multiplied[line][group];
      if (read > block->warpgroups[group].known_complete && read > known[group])
        fault(block,
              "%s at offset %" PRId64 " of shared memory, which a wgmma of warpgroup %d may still"
              " be reading",
              access, line * LINE, group);
    }
}

static void restamp(struct block *block, int64_t offset, int64_t bytes, stamp written) {
  for (int64_t at = offset; at < offset + bytes; at++) block->shared.uses[at].write = written;
}

static void note_read(struct block *block, int64_t offset, int64_t bytes) {
  struct shared_memory *shared = &block->shared;
  for (int64_t at = offset; at < offset + bytes; at++) {
    stamp written = shared->uses[at].write;
    require_ordered(block, "load", at, written, "wrote");
    if (!is_concurrent(block, shared->uses[at].read))
      shared->uses[at].read = now(block);
    if (written >= block->block_met) continue;
    struct readable *line = &shared->readable[at / LINE];
    if (line->since != block->block_met) *line = (struct readable){block->block_met, 0};
    line->bytes |= 1u << at % LINE;
  }
}

INLINE const uint8_t *read_shared(struct block *block, const char *access, uintptr_t address,
                                  int64_t bytes, int64_t alignment) {
  uint64_t offset = shared_offset(block, access, address, bytes, alignment);
  const struct readable *line = &block->shared.readable[offset / LINE];
  uint32_t readable = line->since == block->block_met ? line->bytes >> offset % LINE : 0;
  if (bytes > LINE || ~readable & ((1u << bytes) - 1)) note_read(block, offset, bytes);
  return block->shared.data + offset;
}

/* With no `source`, the bytes are in flight. Threads that store the same value do not race. */
static void write_shared(struct block *block, int64_t offset, int64_t bytes, const void *source) {
  struct shared_memory *shared = &block->shared;
  const char *access = source ? "store" : "copy";
  if (block->has_multiplied) require_not_multiplied(block, access, offset, bytes);
  for (int64_t at = offset; at < offset + bytes; at++) {
    stamp written = shared->uses[at].write;
    uint8_t value = source ? ((const uint8_t *)source)[at - offset] : POISON;
    if (!source || written >= HOLDS_MBARRIER || value != shared->data[at])
      require_ordered(block, access, at, written, "wrote");
    require_ordered(block, access, at, shared->uses[at].read, "read");
    shared->uses[at].write = source ? now(block) : IN_FLIGHT;
    shared->readable[at / LINE].bytes = 0;
    shared->data[at] = value;
  }
}

uintptr_t onnxcc_simulator_shared(struct block *block) {
  (void)block;
  return start_of(SHARED_REGION);
}

/* Returns the address to load from. An inactive lane asks for no bytes. */
const void *onnxcc_simulator_load(struct block *block, uintptr_t address, int64_t bytes,
                                  int64_t alignment) {
  static const uint64_t zero;
  if (!bytes) return &zero;
  if (region_of(address) == SHARED_REGION)
    return read_shared(block, "load", address, bytes, alignment);
  if (is_on_own_stack(block, address, bytes)) return (const void *)address;
  return global_bytes(block, "load", address, bytes, alignment);
}

void onnxcc_simulator_store(struct block *block, uintptr_t address, int64_t bytes,
                            int64_t alignment, const void *source) {
  if (!bytes) return;
  if (region_of(address) == SHARED_REGION)
    write_shared(block, shared_offset(block, "store", address, bytes, alignment), bytes, source);
  else if (is_on_own_stack(block, address, bytes))
    memcpy((void *)address, source, bytes);
  else
    memcpy(global_output(block, address, bytes, alignment), source, bytes);
}

/* Asynchronous copies */

static void start_copy(struct block *block, uintptr_t destination, uintptr_t source, int64_t bytes,
                       uint32_t valid) {
  struct thread *thread = running_thread(block);
  int64_t offset = shared_offset(block, "copy", destination, bytes, bytes);
  struct copy copy = {.offset = offset, .bytes = bytes, .group = thread->groups};
  if (valid > bytes) fault(block, "a copy of %" PRId64 " bytes reads %u", bytes, valid);
  require_aligned(block, "copy", source, bytes);
  if (valid) memcpy(copy.data, global_bytes(block, "copy", source, valid, bytes), valid);
  if (thread->copy_count == thread->copy_capacity) {
    int64_t capacity = 2 * thread->copy_capacity + 8;
    struct copy *grown = realloc(thread->copies, capacity * sizeof copy);
    if (!grown) fault(block, "out of memory");
    thread->copies = grown, thread->copy_capacity = capacity;
  }
  write_shared(block, offset, bytes, NULL);
  thread->copies[thread->copy_count++] = copy;
}

/* Completes the running thread's first `groups` groups of copies. */
static void land_copies(struct block *block, int64_t groups) {
  struct thread *thread = running_thread(block);
  int64_t landed = 0;
  for (; landed < thread->copy_count && thread->copies[landed].group < groups; landed++) {
    const struct copy *copy = &thread->copies[landed];
    memcpy(block->shared.data + copy->offset, copy->data, copy->bytes);
    restamp(block, copy->offset, copy->bytes, now(block));
  }
  if (!landed) return;
  thread->copy_count -= landed;
  memmove(thread->copies, thread->copies + landed, thread->copy_count * sizeof(struct copy));
}

#define COPY(cache, bytes)                                                                         \
  void onnxcc_simulator_cp_async_##cache##_shared_global_##bytes##_s(                              \
      struct block *block, int32_t site, uintptr_t shared, uintptr_t source, uint32_t valid) {     \
    (void)site;                                                                                    \
    start_copy(block, shared, source, bytes, valid);                                               \
  }
COPY(ca, 4)
COPY(ca, 8)
COPY(cg, 16)

void onnxcc_simulator_cp_async_commit_group(struct block *block, int32_t site) {
  (void)site;
  running_thread(block)->groups++;
}

void onnxcc_simulator_cp_async_wait_group(struct block *block, int32_t site, int32_t pending) {
  (void)site;
  land_copies(block, running_thread(block)->groups - pending);
}

/* Programmatic dependent launch. Until a thread has waited, earlier kernels count as running.
 * An older image may share such a kernel, since its PTX leaves both instructions out. */

void onnxcc_simulator_griddepcontrol_wait(struct block *block, int32_t site) {
  (void)site;
  running_thread(block)->is_early = false;
}

/* The next kernel is taken to start at once in any case. */
void onnxcc_simulator_griddepcontrol_launch_dependents(struct block *block, int32_t site) {
  (void)block, (void)site;
}
