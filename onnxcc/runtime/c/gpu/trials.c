/* A kernel of a kind that has never run on hardware checks itself against the plain one.
 *
 * A trial saves the op's outputs on the host, runs the candidate, sets its results aside, restores
 * the outputs, and runs the plain kernel. So both see the same memory, even if an output is also an
 * input. The candidate's results are put back only if they agree, which gives this run the same
 * bits as later ones. Each context that meets an untried kernel holds a trial of its own. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

enum admission { REFUSED, TRUSTED, ON_TRIAL };

/* A kernel's standing: the number of its trials whose results were all one value, as a warm-up with
 * zeros gives, and so showed little. One trial that shows more settles it. */
enum { CONVICTED = -1, ACQUITTED = 3 };

/* The kernels differ in the order of their sums, and may round operands to 8 bits of mantissa. So
 * floats may differ by this share of their magnitude plus the mean one. A wrong layout or a missed
 * wait differs by far more. Of other types, this share of the elements may be off by one. */
#define TOLERANCE (1.0 / 32)

struct watched {
  void *address;
  int64_t bytes;
  onnxcc_type type;
  struct watched *next;
  char copies[]; /* from before the trial, from the candidate, and from the plain kernel */
};

/* Makes a failure the candidate's fault and not the run's, if a candidate is running. */
static bool blame_candidate(struct device *device, const char *problem) {
  struct trial *trial = &device->trial;
  if (trial->is_candidate_running && !trial->fault[0])
    snprintf(trial->fault, sizeof trial->fault, "it failed: %s", problem);
  return trial->is_candidate_running;
}

int64_t onnxcc_rt_device_admit(onnxcc_context *context, int64_t number, int64_t applies) {
  struct device *device = context->device;
  if (!applies || has_failed(context))
    return REFUSED;
  /* The simulator is there to show a kernel's faults, which giving way would hide. */
  int standing = onnxcc_is_simulated() ? ACQUITTED : device->shared->standings[number];
  if (standing == ACQUITTED)
    return TRUSTED;
  if (standing == CONVICTED || device->trial.is_open)
    return REFUSED;
  wait_for_device(context); /* an earlier kernel's failure is the run's */
  device->trial = (struct trial){.number = number, .is_open = true, .is_candidate_running = true};
  return ON_TRIAL;
}

void onnxcc_rt_device_watch(onnxcc_context *context, void *address, int64_t bytes, int64_t type) {
  struct trial *trial = &context->device->trial;
  if (has_failed(context))
    return;
  struct watched *output = malloc(sizeof *output + 3 * (size_t)bytes);
  if (!output) {
    blame_candidate(context->device, "the host has no memory for its results");
    return;
  }
  *output = (struct watched){address, bytes, (onnxcc_type)type, trial->outputs};
  trial->outputs = output;
  trial->is_candidate_running = false;
  onnxcc_rt_download(context, output->copies, address, bytes);
  trial->is_candidate_running = true;
}

void onnxcc_rt_device_set_aside(onnxcc_context *context) {
  struct trial *trial = &context->device->trial;
  wait_for_device(context);
  trial->is_candidate_running = false;
  for (struct watched *each = trial->outputs; each; each = each->next)
    onnxcc_rt_download(context, each->copies + each->bytes, each->address, each->bytes);
  for (struct watched *each = trial->outputs; each; each = each->next)
    onnxcc_rt_upload(context, each->address, each->copies, each->bytes);
}

static uint64_t bits_at(const char *place, int64_t size) {
  uint64_t bits = 0;
  memcpy(&bits, place, (size_t)size);
  return bits;
}

static bool is_compared_as_float(onnxcc_type type) {
  return type == ONNXCC_FLOAT16 || type == ONNXCC_BFLOAT16 || type == ONNXCC_FLOAT32 ||
         type == ONNXCC_FLOAT64;
}

static double float_value(uint64_t bits, onnxcc_type type) {
  union {
    uint64_t bits;
    double wide;
    float narrow;
  } number = {type == ONNXCC_BFLOAT16 ? bits << 16 : bits};
  if (type != ONNXCC_FLOAT16)
    return type == ONNXCC_FLOAT64 ? number.wide : number.narrow;
  uint64_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? (double)((1024 + fraction) << (exponent - 1)) / (1 << 24)
                                    : (double)fraction / (1 << 24);
  return bits >> 15 ? -magnitude : magnitude;
}

static bool are_close(double found, double wanted, double scale) {
  if (!__builtin_isfinite(found) || !__builtin_isfinite(wanted))
    return found == wanted || (__builtin_isnan(found) && __builtin_isnan(wanted));
  return __builtin_fabs(found - wanted) <= TOLERANCE * (__builtin_fabs(wanted) + scale);
}

/* Counts the elements that the candidate got wrong, among those that either kernel changed. */
static int64_t count_wrong(const struct watched *output, bool *is_varied) {
  const int64_t size = type_size(output->type), bytes = output->bytes;
  const uint64_t mask = UINT64_MAX >> (64 - 8 * size);
  const bool is_float = is_compared_as_float(output->type);
  int64_t written = 0, wrong = 0, off_by_one = 0;
  uint64_t first = 0;
  double total = 0;
  for (int is_judging = 0; is_judging < 2; is_judging++) /* the first pass finds the scale */
    for (const char *at = output->copies; at < output->copies + bytes; at += size) {
      uint64_t old = bits_at(at, size), found = bits_at(at + bytes, size);
      uint64_t wanted = bits_at(at + 2 * bytes, size);
      if (found == old && wanted == old)
        continue;
      double value = is_float ? float_value(wanted, output->type) : 0;
      if (!is_judging) {
        first = written++ ? first : wanted;
        *is_varied |= wanted != first;
        total += __builtin_isfinite(value) ? __builtin_fabs(value) : 0;
      } else if (is_float) {
        wrong += !are_close(float_value(found, output->type), value, total / (double)written);
      } else if (found != wanted) {
        ++*(((found - wanted + 1) & mask) <= 2 ? &off_by_one : &wrong);
      }
    }
  return wrong + ((double)off_by_one > TOLERANCE * (double)written ? off_by_one : 0);
}

static void pass_verdict(onnxcc_context *context, const char *kernel, bool is_varied) {
  struct shared_device *shared = context->device->shared;
  const struct trial *trial = &context->device->trial;
  _Atomic int *standing = &shared->standings[trial->number];
  if (!trial->fault[0]) {
    int old = *standing;
    if (old != CONVICTED && old != ACQUITTED)
      atomic_compare_exchange_strong(standing, &old, is_varied ? ACQUITTED : old + 1);
    for (struct watched *each = trial->outputs; each; each = each->next)
      onnxcc_rt_upload(context, each->address, each->copies + each->bytes, each->bytes);
  } else if (atomic_exchange(standing, CONVICTED) != CONVICTED) {
    log_line("on GPU %" PRId64 ", %s gives way to the plain kernel, since %s", shared->id, kernel,
             trial->fault);
  }
}

/* If the plain kernel has failed too, the input is to blame, and the candidate stays untried. */
void onnxcc_rt_device_judge(onnxcc_context *context, const char *kernel) {
  struct trial *trial = &context->device->trial;
  wait_for_device(context);
  bool is_varied = false;
  int64_t wrong = 0;
  for (struct watched *each = trial->outputs; each && !trial->fault[0]; each = each->next) {
    onnxcc_rt_download(context, each->copies + 2 * each->bytes, each->address, each->bytes);
    wrong += has_failed(context) ? 0 : count_wrong(each, &is_varied);
  }
  if (wrong)
    snprintf(trial->fault, sizeof trial->fault, "%" PRId64 " of its results differ", wrong);
  if (!has_failed(context))
    pass_verdict(context, kernel, is_varied);
  for (struct watched *each = trial->outputs, *next; each; each = next) {
    next = each->next;
    free(each);
  }
  *trial = (struct trial){0};
}
