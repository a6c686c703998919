/* Which accesses to shared memory happen before which.
 *
 * Barriers of a block or a warp are each one point in time. Named barriers and mbarriers join only
 * some threads, so they pass on vector clocks (Fidge and Mattern). */
#include <string.h>

#include "simulator.h"

INLINE stamp tick(struct block *block) { return block->clock += TICK; }

INLINE stamp now(const struct block *block) { return block->clock + block->running; }

/* Whether nothing orders an earlier use before what a thread does now. */
INLINE bool is_concurrent_with(const struct block *block, int32_t thread, stamp earlier) {
  if (earlier < block->block_met) return false;
  int32_t other = earlier % TICK, warp = thread / WARP;
  if (other == thread || (other / WARP == warp && earlier < block->warp_met[warp])) return false;
  return !block->uses_horizons || earlier >= block->horizons[thread].of[other];
}

INLINE bool is_concurrent(const struct block *block, stamp earlier) {
  return is_concurrent_with(block, block->running, earlier);
}

INLINE void advance(stamp *time, stamp later) { *time = later > *time ? later : *time; }

static void join(const struct block *block, struct horizon *into, const struct horizon *from) {
  for (int32_t i = 0, end = block->launch->threads; i < end; i++)
    advance(&into->of[i], from->of[i]);
  for (int32_t i = TENSOR_CORES, end = COPY_ENGINES + block->mbarrier_count; i < end; i++)
    advance(&into->of[i], from->of[i]);
}

/* Adds what the running thread has done, and all that it knows to be done. */
static void publish(struct block *block, struct horizon *into) {
  int32_t warp = block->running / WARP;
  join(block, into, &block->horizons[block->running]);
  for (int32_t lane = 0; lane < WARP; lane++)
    advance(&into->of[warp * WARP + lane], block->warp_met[warp]);
  into->of[block->running] = tick(block);
}

static void acquire(struct block *block, const struct horizon *from) {
  block->uses_horizons = true;
  join(block, &block->horizons[block->running], from);
}

static void order_warp(struct block *block, int32_t warp) {
  block->warp_met[warp] = tick(block);
  if (!block->uses_horizons) return;
  struct horizon *lanes = &block->horizons[warp * WARP];
  for (int32_t lane = 1; lane < WARP; lane++) join(block, lanes, lanes + lane);
  for (int32_t lane = 1; lane < WARP; lane++) join(block, lanes + lane, lanes);
}

static void order_block(struct block *block) {
  block->block_met = tick(block);
  for (int32_t group = 0; group < MOST_WARPGROUPS; group++)
    block->warpgroups[group].known_complete = block->warpgroups[group].complete;
}

/* TMA and wgmma work in the async proxy. They see an ordinary store only if its thread ran
 * `fence.proxy.async` after it, and that fence happens before what `thread` does now. */
static bool is_fenced(const struct block *block, int32_t thread, stamp written) {
  if (written < block->began || written % TICK >= MOST_THREADS) return true;
  const struct fences *fences = &block->fences[written % TICK];
  for (uint32_t age = 1; age <= KEPT_FENCES; age++) {
    stamp fence = fences->times[(fences->count - age) % KEPT_FENCES];
    if (fence <= written) return false;
    if (!is_concurrent_with(block, thread, fence)) return true;
  }
  return true; /* the fence that would tell has been forgotten */
}
