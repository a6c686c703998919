/* Chooses a token from the logits. Nothing is sorted: top-k keeps a heap, and top-p and min-p each
 * come down to a least weight. The passes over the whole vocabulary use vectors of four floats,
 * which every target has, and need no libm, which WebAssembly lacks. */
#include <float.h>
#include <string.h>

#include "state.h"

typedef float floats __attribute__((vector_size(16), may_alias));
typedef uint32_t words __attribute__((vector_size(16)));
typedef uint64_t halves __attribute__((vector_size(16)));

enum { LANES = 4, GROUP = 4 * LANES, BLOCK = 16 * GROUP };

#define LOWEST (-__builtin_inff())
#define INLINE static inline __attribute__((always_inline))

static int64_t padded(int64_t count) { return (count + GROUP - 1) / GROUP * GROUP; }

static void pad(float *values, int64_t count, float value) {
  for (int64_t i = count; i < padded(count); i++)
    values[i] = value;
}

static int64_t sampler_bytes(int64_t vocabulary) {
  return padded(vocabulary) * (int64_t)(2 * sizeof(float) + sizeof(int32_t) + sizeof(bool));
}

static struct sampler sampler_in(void *memory, int64_t vocabulary) {
  int64_t count = padded(vocabulary);
  float *logits = memory, *weights = logits + count;
  int32_t *ids = (int32_t *)(weights + count);
  pad(logits, vocabulary, LOWEST);
  return (struct sampler){vocabulary, logits, weights, ids, memset(ids + count, 0, (size_t)count), 0};
}

/* Whether any value of a group is above `bound`, or is NaN. */
INLINE bool exceeds(const float *group, float bound) {
  const floats *x = (const floats *)group;
  halves within = (halves)((x[0] <= bound) & (x[1] <= bound) & (x[2] <= bound) & (x[3] <= bound));
  return ~(within[0] & within[1]) != 0;
}

/* Each token of the history is penalised once, however often it occurs. */
static void penalise(struct sampler *sampler, double penalty, const int64_t *history,
                     int64_t length) {
  for (int64_t i = 0; i < length; i++) {
    float *logit = &sampler->logits[history[i]];
    if (!sampler->is_penalised[history[i]])
      *logit = (float)(*logit < 0 ? *logit * penalty : *logit / penalty);
    sampler->is_penalised[history[i]] = true;
  }
  for (int64_t i = 0; i < length; i++)
    sampler->is_penalised[history[i]] = false;
}

/* The first of the largest logits. */
static int64_t argmax(const float *logits, int64_t count) {
  int64_t best = HAS_NO_CANDIDATE;
  float largest = LOWEST;
  for (int64_t first = 0; first < count; first += GROUP)
    if (exceeds(logits + first, largest))
      for (int64_t i = first; i < first + GROUP; i++) {
        if (logits[i] != logits[i])
          return HAS_NAN;
        if (logits[i] > largest)
          largest = logits[best = i];
      }
  return best;
}

/* Puts a candidate in the place of the root of a min-heap, and sifts it down. */
static void replace_least(float *heap, int32_t *ids, int64_t count, float logit, int64_t id) {
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && heap[child + 1] < heap[child];
    if (heap[child] >= logit)
      break;
    heap[at] = heap[child], ids[at] = ids[child];
  }
  heap[at] = logit, ids[at] = (int32_t)id;
}

/* Makes candidates of the `k` largest logits, which go into `weights`. */
static void keep_top_k(struct sampler *sampler, int64_t k) {
  float *heap = sampler->weights;
  for (int64_t i = 0; i < padded(k); i++)
    heap[i] = LOWEST, sampler->ids[i] = 0;
  for (int64_t first = 0; first < sampler->vocabulary; first += GROUP)
    if (exceeds(sampler->logits + first, heap[0]))
      for (int64_t i = first; i < first + GROUP; i++)
        if (sampler->logits[i] > heap[0])
          replace_least(heap, sampler->ids, k, sampler->logits[i], i);
}

/* 2 to the power of x, for x <= 0: a Taylor series on the fraction, and the integer added to the
 * exponent. It is 0 for a power too small to matter, and for NaN. */
INLINE floats power_of_two(floats x) {
  const float rounder = 0x1.8p23f;
  floats shifted = x + rounder, r = (x - (shifted - rounder)) * 0.69314718f, square = r * r;
  floats tail = (1.f / 24 + r * (1.f / 120)) + square * (1.f / 720);
  floats series = (1 + r) + square * ((0.5f + r * (1.f / 6)) + square * tail);
  return (floats)(((words)series + ((words)shifted << 23)) & (words)(x > -100));
}

/* The softmax without its division: the largest logit gets the weight 1. */
static void weigh(float *weights, const float *logits, int64_t count, float largest,
                  double temperature) {
  double exact = 1.4426950408889634 / temperature;
  float scale = exact < FLT_MAX ? (float)exact : FLT_MAX;
  for (int64_t i = 0, end = padded(count); i < end; i += LANES)
    *(floats *)(weights + i) = power_of_two((*(const floats *)(logits + i) - largest) * scale);
}

INLINE floats from_cutoff(floats weights, float cutoff) {
  return (floats)((words)weights & (words)(weights >= cutoff));
}

/* The sum of the weights that reach `cutoff`. Blocks add up in double, so no small one is lost. */
static double mass_of(const float *weights, int64_t count, float cutoff) {
  double mass = 0;
  for (int64_t first = 0; first < count; first += BLOCK) {
    floats sum = {0};
    for (int64_t i = first, end = least(first + BLOCK, count); i < end; i += GROUP) {
      const floats *x = (const floats *)(weights + i);
      sum += (from_cutoff(x[0], cutoff) + from_cutoff(x[1], cutoff)) +
             (from_cutoff(x[2], cutoff) + from_cutoff(x[3], cutoff));
    }
    mass += (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
  return mass;
}

/* Drops the candidates up to `bound`, and counts the rest. `ids` is NULL while all tokens are in. */
static int64_t keep_above(struct sampler *sampler, const int32_t *ids, int64_t count, float bound) {
  float *weights = sampler->weights;
  int64_t kept = 0;
  for (int64_t first = 0; first < count; first += GROUP)
    if (exceeds(weights + first, bound))
      for (int64_t i = first; i < first + GROUP; i++) {
        sampler->ids[kept] = ids ? ids[i] : (int32_t)i;
        weights[kept] = weights[i];
        kept += weights[i] > bound;
      }
  pad(weights, kept, 0);
  return kept;
}

/* The highest cutoff that leaves `mass`, by bisection: positive floats are ordered as their bits. */
static float nucleus_cutoff(const float *weights, int64_t count, double mass) {
  union {
    float value;
    uint32_t bits;
  } low = {0}, high = {1}, middle;
  while (low.bits < high.bits) {
    middle.bits = high.bits - (high.bits - low.bits) / 2;
    if (mass_of(weights, count, middle.value) >= mass)
      low = middle;
    else
      high.bits = middle.bits - 1;
  }
  return low.value;
}

/* A number in [0, 1), from SplitMix64. */
static double uniform(uint64_t *state) {
  uint64_t z = *state += UINT64_C(0x9E3779B97F4A7C15);
  z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
  return (double)(int64_t)((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* Draws one of the candidates that reach `cutoff`. Gives -1 if rounding leads past the last. */
static int64_t draw(struct sampler *sampler, int64_t count, float cutoff) {
  const float *weights = sampler->weights;
  double left = uniform(&sampler->random) * mass_of(weights, count, cutoff);
  int64_t i = 0;
  for (double block; i + BLOCK < count && (block = mass_of(weights + i, BLOCK, cutoff)) <= left;) {
    left -= block;
    i += BLOCK;
  }
  for (; i < count; i++)
    if (weights[i] >= cutoff && (left -= weights[i]) < 0)
      return i;
  return -1;
}

static int64_t sample(struct sampler *sampler, const onnxcc_generate_options *options,
                      const int64_t *history, int64_t length) {
  if (options->repetition_penalty != 1)
    penalise(sampler, options->repetition_penalty, history, length);
  int64_t count = sampler->vocabulary, best = argmax(sampler->logits, count);
  if (best < 0 || options->temperature == 0 || sampler->logits[best] > FLT_MAX)
    return best;
  const int32_t *ids = NULL;
  if (options->top_k && options->top_k < count) {
    keep_top_k(sampler, count = options->top_k);
    ids = sampler->ids;
  }
  float *weights = sampler->weights, cutoff = (float)options->min_p;
  weigh(weights, ids ? weights : sampler->logits, count, sampler->logits[best],
        options->temperature);
  if (options->top_p < 1) {
    double total = mass_of(weights, count, 0);
    /* The weights up to this bound together make up less than the share that top-p leaves out. */
    float bound = (float)(0.99 * (1 - options->top_p) * total / (double)count);
    count = keep_above(sampler, ids, count, bound);
    ids = sampler->ids;
    float nucleus = nucleus_cutoff(weights, count, options->top_p * total);
    cutoff = nucleus > cutoff ? nucleus : cutoff;
  }
  int64_t drawn = draw(sampler, count, cutoff);
  return drawn < 0 ? best : ids ? ids[drawn] : drawn;
}
