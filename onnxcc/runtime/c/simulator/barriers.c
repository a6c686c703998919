/* The barriers that join some of a block's threads: named barriers, and mbarriers. */
#include <inttypes.h>
#include <string.h>

#include "simulator.h"

enum { MOST_MBARRIER_COUNT = (1 << 20) - 1 };

/* Lets the other threads run until `phases` moves on. Returns false if it never will. */
static bool await_phase(struct block *block, const struct phases *phases) {
  running_thread(block)->awaited_phase = phases->completed;
  stop_at(block, (struct stop){"a wait for a phase", WAITING, .phases = phases});
  return phases->completed != running_thread(block)->awaited_phase;
}

static void complete_phase(struct block *block, struct phases *phases) {
  join(block, &phases->published, &phases->arrived);
  phases->completed++;
}

/* Named barriers */

static void do_nothing(struct block *block, struct thread *warp) { (void)block, (void)warp; }

static void meet_at(struct block *block, int32_t site, uint32_t number, int32_t threads,
                    bool waits) {
  if (number < 1 || number >= NAMED_BARRIERS || threads < WARP || threads % WARP)
    fault(block, "named barrier %u for %d threads: it must be 1 to 15, for whole warps", number,
          threads);
  stop_at(block, (struct stop){"a named barrier", site, .step = do_nothing});
  struct named_barrier *barrier = &block->named_barriers[number];
  if (barrier->arrivals++ && barrier->threads != threads)
    fault(block, "named barrier %u is for %d threads here, and for %d in another thread", number,
          threads, barrier->threads);
  barrier->threads = threads;
  publish(block, &barrier->phases.arrived);
  if (barrier->arrivals == threads) {
    barrier->arrivals = 0;
    complete_phase(block, &barrier->phases);
  } else if (waits && !await_phase(block, &barrier->phases)) {
    fault(block, "deadlock: only %d of %d threads come to named barrier %u", barrier->arrivals,
          threads, number);
  }
  if (waits) acquire(block, &barrier->phases.published);
}

void onnxcc_simulator_barrier_cta_sync_aligned_count(struct block *block, int32_t site,
                                                     uint32_t number, int32_t threads) {
  meet_at(block, site, number, threads, true);
}

void onnxcc_simulator_barrier_cta_arrive_aligned_count(struct block *block, int32_t site,
                                                       uint32_t number, int32_t threads) {
  meet_at(block, site, number, threads, false);
}

/* mbarriers. The first of a barrier's bytes in shared memory holds its number. */

static int64_t mbarrier_offset(struct block *block, uint32_t address) {
  return shared_offset(block, "mbarrier", from_window(address), MBARRIER_BYTES, MBARRIER_BYTES);
}

void onnxcc_simulator_mbarrier_init(struct block *block, int32_t site, uint32_t address,
                                    int32_t count) {
  (void)site;
  require_hopper(block, "an mbarrier that counts bytes", false);
  int64_t offset = mbarrier_offset(block, address);
  if (count < 1 || count > MOST_MBARRIER_COUNT) fault(block, "an mbarrier for %d arrivals", count);
  if (block->mbarrier_count == MOST_MBARRIERS) fault(block, "too many mbarriers to simulate");
  write_shared(block, offset, MBARRIER_BYTES, NULL);
  restamp(block, offset, MBARRIER_BYTES, HOLDS_MBARRIER);
  struct mbarrier *barrier = &block->mbarriers[block->mbarrier_count];
  block->shared.data[offset] = block->mbarrier_count++;
  barrier->offset = offset, barrier->count = barrier->pending = count;
  barrier->phases.completed = barrier->expected_bytes = barrier->copied_bytes = 0;
  barrier->initialised = barrier->observed = now(block), barrier->fenced = NEVER;
}

static struct mbarrier *find_mbarrier(struct block *block, uint32_t address) {
  int64_t offset = mbarrier_offset(block, address);
  if (block->shared.uses[offset].write != HOLDS_MBARRIER)
    fault(block, "the mbarrier at offset %" PRId64 " has not been initialised", offset);
  struct mbarrier *barrier = &block->mbarriers[block->shared.data[offset]];
  require_ordered(block, "mbarrier", offset, barrier->initialised, "initialised");
  return barrier;
}

/* Until a wait has seen the last phase end, a device might count this towards that phase. */
static struct mbarrier *enter_phase(struct block *block, uint32_t address, const char *what) {
  struct mbarrier *barrier = find_mbarrier(block, address);
  if (barrier->observed == NEVER || is_concurrent(block, barrier->observed))
    fault(block,
          "%s in phase %" PRId64 " of the mbarrier at offset %" PRId64 ", before a wait for the"
          " phase before: a phase, a count of arrivals or a count of bytes is wrong",
          what, barrier->phases.completed, barrier->offset);
  return barrier;
}

static void settle(struct block *block, struct mbarrier *barrier) {
  if (barrier->pending || barrier->copied_bytes != barrier->expected_bytes) return;
  barrier->pending = barrier->count, barrier->expected_bytes = barrier->copied_bytes = 0;
  barrier->observed = NEVER;
  complete_phase(block, &barrier->phases);
}

void onnxcc_simulator_mbarrier_expect(struct block *block, int32_t site, uint32_t address,
                                      int32_t bytes) {
  (void)site;
  struct mbarrier *barrier = enter_phase(block, address, "an arrival");
  if (bytes < 0 || (barrier->expected_bytes += bytes) > MOST_MBARRIER_COUNT)
    fault(block, "an mbarrier cannot expect %d more bytes", bytes);
  if (!barrier->pending--)
    fault(block, "one arrival too many at the mbarrier at offset %" PRId64, barrier->offset);
  publish(block, &barrier->phases.arrived);
  settle(block, barrier);
}

void onnxcc_simulator_mbarrier_arrive(struct block *block, int32_t site, uint32_t address) {
  onnxcc_simulator_mbarrier_expect(block, site, address, 0);
}

/* The first wait to see a phase end lands its copies, as the work of the barrier's own agent. */
static void observe(struct block *block, struct mbarrier *barrier) {
  int32_t agent = COPY_ENGINES + (barrier - block->mbarriers);
  barrier->observed = block->clock + agent;
  for (int32_t i = 0; i < barrier->box_count; i++)
    restamp(block, barrier->boxes[i].offset, barrier->boxes[i].bytes, barrier->observed);
  barrier->box_count = 0;
  barrier->phases.published.of[agent] = tick(block);
}

void onnxcc_simulator_mbarrier_wait(struct block *block, int32_t site, uint32_t address,
                                    uint32_t parity, uintptr_t record) {
  (void)site;
  struct mbarrier *barrier = find_mbarrier(block, address);
  if (!find_global(record, sizeof(struct device_failure)))
    fault(block, "a wait has no failure record in which to note a timeout");
  if (running_thread(block)->is_early)
    fault(block, "a wait before griddepcontrol.wait could time out behind a slow kernel");
  while (barrier->phases.completed % 2 == parity)
    if (!await_phase(block, &barrier->phases))
      fault(block,
            "deadlock: phase %" PRId64 " of the mbarrier at offset %" PRId64 " has %d of %d"
            " arrivals, and %" PRId64 " of %" PRId64 " bytes",
            barrier->phases.completed, barrier->offset, barrier->count - barrier->pending,
            barrier->count, barrier->copied_bytes, barrier->expected_bytes);
  if (barrier->observed == NEVER) observe(block, barrier);
  acquire(block, &barrier->phases.published);
}

/* Whether a wait is for an mbarrier that lacks only bytes, and so is the root of a deadlock. */
static bool has_wrong_byte_count(const struct block *block, const struct phases *phases) {
  for (int32_t i = 0; i < block->mbarrier_count; i++)
    if (phases == &block->mbarriers[i].phases) return !block->mbarriers[i].pending;
  return false;
}

/* Fences */

void onnxcc_simulator_fence_mbarrier_init(struct block *block, int32_t site) {
  (void)site;
  require_hopper(block, "fence.mbarrier_init or fence.proxy.async", false);
  for (int32_t i = 0; i < block->mbarrier_count; i++) {
    struct mbarrier *barrier = &block->mbarriers[i];
    if (barrier->fenced == NEVER && (int32_t)(barrier->initialised % TICK) == block->running)
      barrier->fenced = now(block);
  }
}

void onnxcc_simulator_fence_proxy(struct block *block, int32_t site) {
  struct fences *fences = &block->fences[block->running];
  fences->times[fences->count++ % KEPT_FENCES] = tick(block) + block->running;
  onnxcc_simulator_fence_mbarrier_init(block, site);
}

/* Clears the barriers for the next block. Returns what this one has left undone, if anything. */
static const char *reset_barriers(struct block *block) {
  const char *undone = NULL;
  for (int32_t i = 0; i < NAMED_BARRIERS; i++) block->named_barriers[i].arrivals = 0;
  for (; block->mbarrier_count; block->mbarrier_count--) {
    struct mbarrier *barrier = &block->mbarriers[block->mbarrier_count - 1];
    if (barrier->box_count) undone = "the block ends before the wait for a tensor copy";
    observe(block, barrier);
    restamp(block, barrier->offset, MBARRIER_BYTES, 0);
  }
  return undone;
}
