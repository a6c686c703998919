/* Runs a grid, one block after the other. Each thread is a fiber, which runs until it has to wait
 * for other threads. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "simulator.h"

enum {
  GUARD_BYTES = 64 << 10,
  STACK_BYTES = (512 + 128) << 10, /* CUDA's most for a thread, and room for the simulator */
  STACK_STRIDE = GUARD_BYTES + STACK_BYTES,
  STAGGER = 17 * 64, /* spreads the tops of the stacks over the sets of the cache */
};

/* Saves the registers on the stack and its pointer in `from`, and goes on with the stack `to`.
 * A new fiber's stack holds `FRAME_WORDS` words. The one at `ENTRY_WORD` is a function, which gets
 * `block` as its argument. */
void onnxcc_simulator_switch(struct block *block, void **from, void *to);

#define SWITCH(instructions)                                                                       \
  __asm__(".pushsection .text\n.p2align 4\n.globl onnxcc_simulator_switch\n"                       \
          ".hidden onnxcc_simulator_switch\n.type onnxcc_simulator_switch, %function\n"            \
          "onnxcc_simulator_switch:\n" instructions ".popsection\n")

#if defined(__x86_64__)
enum { FRAME_WORDS = 8, ENTRY_WORD = 6 };
SWITCH("push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
       "mov %rsp, (%rsi)\n mov %rdx, %rsp\n"
       "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n"
       "pop %rax\n jmp *%rax\n");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, ENTRY_WORD = 1 };
#define EACH_PAIR(move)                                                                            \
  move " x29, x30, [sp]\n" move " x19, x20, [sp, 16]\n" move " x21, x22, [sp, 32]\n"               \
  move " x23, x24, [sp, 48]\n" move " x25, x26, [sp, 64]\n" move " x27, x28, [sp, 80]\n"           \
  move " d8, d9, [sp, 96]\n" move " d10, d11, [sp, 112]\n" move " d12, d13, [sp, 128]\n"           \
  move " d14, d15, [sp, 144]\n"
SWITCH("sub sp, sp, 160\n" EACH_PAIR("stp") "mov x3, sp\n str x3, [x1]\n mov sp, x2\n"
       EACH_PAIR("ldp") "add sp, sp, 160\n ret\n");
#else
#error "the simulator runs on x86-64 and AArch64"
#endif

static const struct stop LEFT = {"the kernel's end", .site = ENDED};

INLINE void stop_at(struct block *block, struct stop stop) {
  struct thread *thread = running_thread(block);
  thread->stop = stop;
  onnxcc_simulator_switch(block, &thread->resumption, block->scheduler);
}

static _Noreturn void leave(struct block *block) {
  stop_at(block, LEFT);
  abort(); /* a thread that has left is never resumed */
}

static void blame(struct block *block, int32_t thread, const char *what) {
  const char *kernel = block->code->kernel_names[block->launch->kernel];
  block->error = complain("simulated kernel %s, block %" PRId64 ", thread %d: %s", kernel,
                          block->number, thread, what);
  block->has_ended = true;
}

static _Noreturn void fault(struct block *block, const char *format, ...) {
  char what[MESSAGE_BYTES];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  blame(block, block->running, what);
  leave(block);
}

static void require_hopper(struct block *block, const char *instruction, bool is_exact) {
  const struct device_code *image = block->code;
  if (is_exact ? image->capability != 90 || !image->is_exact : image->capability < 90)
    fault(block, "the image %s cannot use %s", image->name, instruction);
}

/* One of the kernel's own checks has failed, which the host learns from the device's record. */
void onnxcc_simulator_end_launch(struct block *block) {
  block->has_ended = true;
  leave(block);
}

static _Noreturn void run_thread(struct block *block) {
  block->code->simulated_kernels[block->launch->kernel](block->launch->parameters, block);
  leave(block);
}

static bool is_on_own_stack(const struct block *block, uintptr_t address, int64_t bytes) {
  uintptr_t stack = (uintptr_t)block->threads[block->running].stack;
  return fits((int64_t)(address - stack), bytes, STACK_BYTES);
}

/* Takes the stack that was freed last, so that threads that never wait all share one. */
static char *take_stack(struct block *block) {
  if (block->free_stack_count) return block->free_stacks[--block->free_stack_count];
  char *stack = block->stacks + (size_t)block->stack_count * STACK_STRIDE + GUARD_BYTES;
  if (mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE)) return NULL;
  block->stack_count++;
  return stack;
}

static bool start(struct block *block, struct thread *thread) {
  if (!(thread->stack = take_stack(block))) return false;
  size_t stagger = (thread->stack - block->stacks) / STACK_STRIDE * STAGGER % GUARD_BYTES;
  uintptr_t *frame = (uintptr_t *)(thread->stack + STACK_BYTES - stagger) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[ENTRY_WORD] = (uintptr_t)run_thread;
  thread->resumption = frame;
  thread->groups = 0, thread->is_early = block->launch->is_dependent;
  return true;
}

static void retire(struct block *block, int32_t number) {
  struct thread *thread = &block->threads[number];
  block->running = number;
  land_copies(block, INT64_MAX);
  if (thread->stack) block->free_stacks[block->free_stack_count++] = thread->stack;
  thread->stack = NULL;
}

INLINE void resume(struct block *block, int32_t number) {
  struct thread *thread = &block->threads[number];
  if (!thread->stack && !start(block, thread)) {
    blame(block, number, "out of memory for a stack");
    return;
  }
  block->running = number;
  onnxcc_simulator_switch(block, &block->scheduler, thread->resumption);
  if (thread->stop.site == ENDED) retire(block, number);
}

static void require_together(struct block *block, int32_t number, int32_t other) {
  const struct stop *own = &block->threads[number].stop, *its = &block->threads[other].stop;
  if (own->site == its->site || block->has_ended) return;
  char what[MESSAGE_BYTES];
  snprintf(what, sizeof what, "divergent barrier: it is at %s, but thread %d is at %s%s", own->name,
           other, its->name, strcmp(own->name, its->name) ? "" : " elsewhere");
  blame(block, number, what);
}

/* Lets whole warps go on. */
static void wake(struct block *block, int32_t first, int32_t threads) {
  for (int32_t number = first; number < first + threads; number += WARP)
    block->warps[number / WARP].is_woken = true;
}

static bool phase_has_ended(const struct thread *thread) {
  return thread->stop.phases && thread->stop.phases->completed != thread->awaited_phase;
}

/* Notes that a warp has come to an instruction of its warpgroup, and wakes that if all have. */
static void gather_warp(struct block *block, int32_t thread) {
  int32_t first = thread / WARPGROUP * WARPGROUP;
  struct warpgroup *group = &block->warpgroups[thread / WARPGROUP];
  if (first + WARPGROUP > block->launch->threads)
    blame(block, thread, "its warpgroup works together, but has fewer than 128 threads");
  if (++group->gathered_warps < WARPGROUP / WARP) return;
  for (int32_t warp = first; warp < first + WARPGROUP; warp += WARP)
    require_together(block, warp, first);
  group->gathered_warps = 0, group->lacks_leader = true;
  wake(block, first, WARPGROUP);
}

/* Runs a warp until it waits for another, or has left. Returns whether any of its threads ran. */
static bool run_warp(struct block *block, int32_t first) {
  int32_t end = first + WARP < block->launch->threads ? first + WARP : block->launch->threads;
  const struct stop *stop = &block->threads[first].stop;
  struct warp *warp = &block->warps[first / WARP];
  for (bool has_run = false;; has_run = true) {
    bool is_woken = warp->is_woken, runs = false, awaits_phase = false, is_together = true;
    if (!is_woken && !warp->awaits_phase) return has_run;
    for (int32_t number = first; number < end && !block->has_ended; number++) {
      const struct thread *thread = &block->threads[number];
      if (is_woken || phase_has_ended(thread)) resume(block, number), runs = true;
      awaits_phase |= thread->stop.site == WAITING;
      is_together &= thread->stop.site == stop->site;
    }
    *warp = (struct warp){.awaits_phase = awaits_phase};
    if (!runs) return has_run;
    if (awaits_phase) continue;
    for (int32_t number = first; number < end && !is_together; number++)
      require_together(block, number, first);
    if (block->has_ended || !(stop->step || stop->spans_warpgroup)) return true;
    if (end - first < WARP) {
      blame(block, first, "its warp works together, but has fewer than 32 threads");
    } else if (stop->spans_warpgroup) {
      gather_warp(block, first);
    } else {
      stop->step(block, &block->threads[first]);
      wake(block, first, WARP);
    }
  }
}

/* No thread can go on. One that waits for a phase is resumed anyway, to say what it lacks. */
static void report_deadlock(struct block *block) {
  int32_t chosen = -1;
  for (int32_t number = block->launch->threads; number--;) {
    const struct phases *phases = block->threads[number].stop.phases;
    bool has_root = chosen >= 0 && has_wrong_byte_count(block, block->threads[chosen].stop.phases);
    if (phases && (!has_root || has_wrong_byte_count(block, phases))) chosen = number;
  }
  resume(block, chosen);
}

/* Runs the warps until all are at the block's next barrier, or have left. Odd blocks run theirs
 * backwards, so that a result that depends on the order shows. */
static void run_to_barrier(struct block *block) {
  int32_t warps = (block->launch->threads + WARP - 1) / WARP;
  int32_t leader = block->number % 2 ? warps - 1 : 0, direction = block->number % 2 ? -1 : 1;
  for (bool has_run = true; has_run && !block->has_ended;) {
    has_run = false;
    for (int32_t turn = 0; turn < warps; turn++)
      has_run |= run_warp(block, (leader + turn * direction) * WARP);
  }
  for (int32_t warp = 0; warp < warps && !block->has_ended; warp++)
    if (block->warps[warp].awaits_phase) report_deadlock(block);
  for (int32_t turn = 0; turn < warps; turn++)
    require_together(block, (leader + turn * direction) * WARP, leader * WARP);
}

static void run_block(struct block *block) {
  memset(block->shared.data, POISON, block->shared.size);
  block->began = tick(block), block->uses_horizons = block->has_multiplied = false;
  do {
    order_block(block);
    wake(block, 0, block->launch->threads);
    run_to_barrier(block);
  } while (!block->has_ended && block->threads[0].stop.site != ENDED);
  const char *copying = reset_barriers(block), *multiplying = reset_warpgroups(block);
  if (!block->has_ended && (copying || multiplying))
    blame(block, 0, copying ? copying : multiplying);
}

static const char *run_grid(struct block *block, const struct launch *launch) {
  block->launch = launch, block->shared.size = launch->shared_bytes;
  block->has_ended = false, block->error = NULL;
  for (block->number = 0; block->number < launch->blocks && !block->has_ended; block->number++)
    run_block(block);
  for (int32_t number = 0; number < launch->threads; number++) retire(block, number);
  return block->error;
}

static void *map(size_t bytes, int protection) {
  void *pages = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

static void destroy_block(struct block *block) {
  for (int32_t number = 0; number < MOST_THREADS; number++) free(block->threads[number].copies);
  if (block->stacks) munmap(block->stacks, (size_t)MOST_THREADS * STACK_STRIDE);
  munmap(block, sizeof *block);
}

static struct block *create_block(const struct device_code *code) {
  struct block *block = map(sizeof *block, PROT_READ | PROT_WRITE);
  if (!block) return NULL;
  block->code = code;
  if ((block->stacks = map((size_t)MOST_THREADS * STACK_STRIDE, PROT_NONE))) return block;
  destroy_block(block);
  return NULL;
}

#define SPECIAL_REGISTER(name, value)                                                              \
  uint32_t onnxcc_simulator_read_ptx_sreg_##name##_x(struct block *block, int32_t site) {          \
    (void)site;                                                                                    \
    return block->value;                                                                           \
  }
SPECIAL_REGISTER(tid, running)
SPECIAL_REGISTER(ctaid, number)
SPECIAL_REGISTER(nctaid, launch->blocks)

void onnxcc_simulator_barrier_cta_sync_aligned_all(struct block *block, int32_t site,
                                                   uint32_t barrier) {
  if (barrier) fault(block, "barrier %u is not simulated", barrier);
  stop_at(block, (struct stop){"a block's barrier", .site = site});
}
