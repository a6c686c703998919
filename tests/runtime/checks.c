/* Checks of the C API on the model of conftest.py. The argument names the one to run. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define CHECK(name) static void name(struct call *call)

static void expect(int condition, const char *text, int line) {
  if (!condition) {
    fprintf(stderr, "line %d: %s\n", line, text);
    exit(1);
  }
}

/* These take the place of glibc's allocator for the library too. */

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);
static atomic_long allocations, releases;

static void *counted(void *data) {
  allocations += data != NULL;
  return data;
}

void *malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t bytes) { return counted(__libc_calloc(count, bytes)); }
void *realloc(void *data, size_t bytes) { return counted(__libc_realloc(data, bytes)); }
void *aligned_alloc(size_t to, size_t bytes) { return counted(__libc_memalign(to, bytes)); }
int posix_memalign(void **data, size_t to, size_t bytes) {
  return (*data = aligned_alloc(to, bytes)) ? 0 : ENOMEM;
}
void free(void *data) {
  releases += data != NULL;
  __libc_free(data);
}

enum { X, Y, ROWS, BIAS, INPUTS };
enum { TOTAL, PICKED, OUTPUTS };
enum { WIDTH = 4, FEW = 3, MANY = 50000 /* enough to be shared among threads */ };

static float numbers[2 * MANY * WIDTH];

struct call {
  onnxcc_context *context;
  onnxcc_value inputs[INPUTS], outputs[OUTPUTS];
  int64_t row;
};

static onnxcc_value tensor(onnxcc_type type, int rank, int64_t length, void *data) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.type = type, value.rank = rank, value.data = data;
  value.shape[0] = length, value.shape[1] = WIDTH;
  return value;
}

static void prepare(struct call *call, int64_t n) {
  call->row = n - 1;
  call->inputs[X] = tensor(ONNXCC_FLOAT32, 2, n, numbers);
  call->inputs[Y] = tensor(ONNXCC_FLOAT32, 2, n, numbers + n * WIDTH);
  call->inputs[ROWS] = tensor(ONNXCC_INT64, 1, 1, &call->row);
  call->inputs[BIAS] = call->outputs[TOTAL] = call->outputs[PICKED] = tensor(0, 0, 0, NULL);
  call->inputs[BIAS].kind = ONNXCC_NONE;
}

static void recreate(struct call *call, const onnxcc_options *options) {
  onnxcc_context_free(call->context);
  EXPECT(onnxcc_context_create(options, &call->context) == ONNXCC_OK);
}

static void use_threads(struct call *call, int threads) {
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.threads = threads;
  recreate(call, &options);
}

static onnxcc_status run(struct call *call) {
  return onnxcc_run(call->context, call->inputs, INPUTS, call->outputs, OUTPUTS);
}

static void verify_and_free(onnxcc_value *total, onnxcc_value *picked, int64_t n) {
  EXPECT(total->kind == ONNXCC_TENSOR && total->type == ONNXCC_FLOAT32 && total->rank == 2);
  EXPECT(total->shape[0] == n && total->shape[1] == WIDTH && picked->shape[0] == 1);
  for (int64_t i = 0; i < n * WIDTH; i++)
    EXPECT(((float *)total->data)[i] == 6 * (numbers[i] + numbers[n * WIDTH + i]) + 1);
  EXPECT(memcmp(picked->data, numbers + (n - 1) * WIDTH, WIDTH * sizeof(float)) == 0);
  onnxcc_value_free(total);
  onnxcc_value_free(picked);
}

static void succeeds(struct call *call, int64_t n) {
  prepare(call, n);
  EXPECT(run(call) == ONNXCC_OK && *onnxcc_last_error(call->context) == '\0');
  verify_and_free(&call->outputs[TOTAL], &call->outputs[PICKED], n);
}

static int says(const struct call *call, const char *words) {
  fprintf(stderr, "the error is: %s\n", onnxcc_last_error(call->context));
  return strstr(onnxcc_last_error(call->context), words) != NULL;
}

/* The call fails, leaves no output, and the context works afterwards. */
static void fails(struct call *call, onnxcc_status status, const char *words) {
  EXPECT(run(call) == status);
  EXPECT(says(call, words));
  EXPECT(!call->outputs[TOTAL].data && !call->outputs[PICKED].data);
  succeeds(call, FEW);
}

CHECK(ports_are_described) {
  (void)call;
  EXPECT(onnxcc_api_version() == ONNXCC_API_VERSION);
  EXPECT(onnxcc_input_count() == INPUTS && onnxcc_output_count() == OUTPUTS);
  EXPECT(!onnxcc_input(INPUTS) && !onnxcc_output(OUTPUTS));
  const onnxcc_port *x = onnxcc_input(X);
  EXPECT(!strcmp(x->name, "x") && x->kind == ONNXCC_TENSOR && x->type == ONNXCC_FLOAT32);
  EXPECT(x->rank == 2 && x->shape[0] == -1 && x->shape[1] == WIDTH);
  EXPECT(!strcmp(x->axis_names[0], "n") && !x->axis_names[1]);
  EXPECT(!x->optional && onnxcc_input(BIAS)->optional);
  EXPECT(!strcmp(onnxcc_output(PICKED)->name, "picked"));
}

CHECK(wrong_inputs_are_named) {
  const onnxcc_status bad = ONNXCC_INVALID_INPUT;
  onnxcc_value *y = &call->inputs[Y];
  y->type = ONNXCC_INT32, fails(call, bad, "input 'y' must be float32, but is int32");
  y->type = -7, fails(call, bad, "but is an unknown type");
  y->rank = 1000, fails(call, bad, "input 'y' must have rank 2, but has rank 1000");
  y->shape[1] = 5, fails(call, bad, "axis 1 of input 'y' must have size 4, but has 5");
  y->shape[0] = -1, fails(call, bad, "axis 0 of input 'y' has size -1");
  y->shape[0] = INT64_MAX, fails(call, bad, "has size 9223372036854775807");
  y->shape[0] = 2, fails(call, bad, "'n' is 3 on axis 0 of input 'x' but 2 on axis 0 of input 'y'");
  y->data = NULL, fails(call, bad, "input 'y' has no data");
  y->kind = ONNXCC_NONE, fails(call, bad, "input 'y' is missing");
  y->kind = 9, fails(call, bad, "input 'y' must be a tensor");
  y->device = 1, fails(call, bad, "in the CPU's memory");
}

CHECK(an_index_out_of_range_is_named) {
  call->row = FEW, fails(call, ONNXCC_RUN_FAILED, "Gather 'picked'");
  call->row = -FEW - 1, fails(call, ONNXCC_RUN_FAILED, "-4");
  call->row = INT64_MAX, fails(call, ONNXCC_RUN_FAILED, "9223372036854775807");
  call->row = INT64_MIN, fails(call, ONNXCC_RUN_FAILED, "-9223372036854775808");
  prepare(call, 0), fails(call, ONNXCC_RUN_FAILED, "Gather 'picked'");
}

CHECK(null_pointers_and_wrong_counts_are_refused) {
  const onnxcc_status bad = ONNXCC_INVALID_ARGUMENT;
  onnxcc_value *in = call->inputs, *out = call->outputs;
  EXPECT(onnxcc_context_create(NULL, NULL) == bad);
  EXPECT(onnxcc_run(NULL, in, INPUTS, out, OUTPUTS) == bad);
  EXPECT(strstr(onnxcc_last_error(NULL), "no context") != NULL);
  EXPECT(onnxcc_run(call->context, NULL, INPUTS, out, OUTPUTS) == bad && says(call, "4 inputs"));
  EXPECT(onnxcc_run(call->context, in, INPUTS, NULL, OUTPUTS) == bad && says(call, "2 outputs"));
  EXPECT(onnxcc_run(call->context, in, 1, out, OUTPUTS) == bad && says(call, "but got 1"));
  EXPECT(onnxcc_run(call->context, in, INPUTS, out, 3) == bad && says(call, "but got 3"));
  onnxcc_context_free(NULL);
  onnxcc_value_free(NULL);
  succeeds(call, FEW);
  onnxcc_value_free(&out[TOTAL]); /* a second time */
}

CHECK(a_wrong_struct_size_is_refused) {
  const onnxcc_status bad = ONNXCC_INVALID_ARGUMENT;
  call->inputs[X].struct_size = 0, fails(call, bad, "input 0 has a wrong struct_size");
  call->inputs[Y].struct_size += 8, fails(call, bad, "input 1 has a wrong struct_size");
  call->outputs[PICKED].struct_size = 8, fails(call, bad, "output 1 has a wrong struct_size");
}

CHECK(wrong_options_give_a_context_that_only_reports) {
  onnxcc_options wrong[] = {{0}, ONNXCC_OPTIONS_INIT};
  const char *causes[] = {"struct_size", "thread count -1"};
  wrong[1].threads = -1;
  for (int i = 0; i < 2; i++) {
    onnxcc_context_free(call->context);
    EXPECT(onnxcc_context_create(&wrong[i], &call->context) == ONNXCC_INVALID_ARGUMENT);
    EXPECT(run(call) == ONNXCC_INVALID_ARGUMENT && says(call, causes[i]));
  }
}

CHECK(structs_of_a_later_version_are_accepted) {
  struct {
    onnxcc_value value;
    int64_t added;
  } longer[INPUTS + OUTPUTS], *out = longer + INPUTS;
  for (int i = 0; i < INPUTS + OUTPUTS; i++) {
    longer[i].value = i < INPUTS ? call->inputs[i] : call->outputs[i - INPUTS];
    longer[i].value.struct_size = sizeof *longer;
    longer[i].added = 77;
  }
  EXPECT(onnxcc_run(call->context, &longer->value, INPUTS, &out->value, OUTPUTS) == ONNXCC_OK);
  EXPECT(out[TOTAL].added == 77 && out[PICKED].added == 77);
  verify_and_free(&out[TOTAL].value, &out[PICKED].value, FEW);
}

CHECK(inputs_need_no_alignment) {
  enum { N = 100, BYTES = N * WIDTH * sizeof(float) };
  static _Alignas(64) char shifted[1 + BYTES];
  prepare(call, N);
  call->inputs[X].data = memcpy(shifted + 1, numbers, BYTES);
  EXPECT(run(call) == ONNXCC_OK);
  verify_and_free(&call->outputs[TOTAL], &call->outputs[PICKED], N);
}

CHECK(outputs_outlive_their_context) {
  EXPECT(run(call) == ONNXCC_OK);
  recreate(call, NULL);
  verify_and_free(&call->outputs[TOTAL], &call->outputs[PICKED], FEW);
}

CHECK(sizes_already_seen_allocate_only_outputs) {
  use_threads(call, 2);
  const int64_t sizes[] = {FEW, MANY, 100};
  for (int round = 0; round < 3; round++) {
    long before = allocations;
    for (int i = 0; i < 3; i++)
      succeeds(call, sizes[i]);
    EXPECT(round == 0 ? allocations - before > 3 * OUTPUTS : allocations - before == 3 * OUTPUTS);
  }
}

CHECK(nothing_leaks) {
  struct call own = {0};
  (void)call;
  long held = allocations - releases;
  use_threads(&own, 1); /* glibc keeps the memory of threads that have ended */
  succeeds(&own, FEW), succeeds(&own, MANY);
  own.row = MANY, fails(&own, ONNXCC_RUN_FAILED, "Gather");
  onnxcc_context_free(own.context);
  EXPECT(allocations - releases == held);
}

struct arena {
  struct call *call;
  float memory[OUTPUTS][FEW * WIDTH];
  int held, limit;
};

static void *take(void *state, size_t output, size_t bytes) {
  struct arena *arena = state;
  EXPECT(bytes == (output == TOTAL ? FEW : 1) * WIDTH * sizeof(float));
  EXPECT(run(arena->call) == ONNXCC_INVALID_ARGUMENT); /* the context is busy */
  return arena->held < arena->limit ? arena->held++, arena->memory[output] : NULL;
}

static void give_back(void *state, void *data) {
  struct arena *arena = state;
  EXPECT(data == arena->memory[TOTAL] || data == arena->memory[PICKED]);
  arena->held--;
}

CHECK(an_allocator_holds_the_outputs) {
  struct arena arena = {.call = call, .limit = 1};
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.allocate = take, options.release = give_back, options.allocator_state = &arena;
  recreate(call, &options);
  EXPECT(run(call) == ONNXCC_OUT_OF_MEMORY && says(call, "out of memory") && arena.held == 0);
  arena.limit = OUTPUTS;
  succeeds(call, FEW);
  long before = allocations;
  EXPECT(run(call) == ONNXCC_OK && allocations == before && arena.held == OUTPUTS);
  EXPECT(call->outputs[TOTAL].data == arena.memory[TOTAL]);
  verify_and_free(&call->outputs[TOTAL], &call->outputs[PICKED], FEW);
  EXPECT(arena.held == 0);
}

static void *run_a_context(void *argument) {
  int number = (int)(intptr_t)argument;
  struct call call = {0};
  use_threads(&call, 1 + number % 4);
  for (int turn = 0; turn < 20; turn++)
    succeeds(&call, turn % 2 ? MANY - number : 1 + number);
  onnxcc_context_free(call.context);
  return NULL;
}

CHECK(many_contexts_run_at_once) {
  (void)call;
  pthread_t threads[12];
  for (intptr_t i = 0; i < 12; i++)
    EXPECT(pthread_create(&threads[i], NULL, run_a_context, (void *)i) == 0);
  for (int i = 0; i < 12; i++)
    pthread_join(threads[i], NULL);
}

CHECK(a_context_survives_a_fork) {
  use_threads(call, 2);
  succeeds(call, MANY);
  pid_t child = fork();
  succeeds(call, MANY);
  if (child == 0) {
    onnxcc_context_free(call->context);
    _exit(0);
  }
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static onnxcc_status run_with(struct call *call, const onnxcc_run_options *options) {
  return onnxcc_run_with(call->context, call->inputs, INPUTS, call->outputs, OUTPUTS, options);
}

CHECK(an_output_buffer_is_written_and_stays_the_callers) {
  float total[FEW * WIDTH];
  onnxcc_value buffers[OUTPUTS] = {tensor(ONNXCC_FLOAT32, 2, FEW, total), ONNXCC_VALUE_INIT};
  buffers[PICKED].kind = ONNXCC_NONE;
  onnxcc_run_options options = ONNXCC_RUN_OPTIONS_INIT;
  options.targets = buffers;
  EXPECT(run_with(call, &options) == ONNXCC_OK && call->outputs[TOTAL].data == total);
  verify_and_free(&call->outputs[TOTAL], &call->outputs[PICKED], FEW);
  buffers[TOTAL].type = ONNXCC_INT32;
  EXPECT(run_with(call, &options) == ONNXCC_INVALID_INPUT);
  EXPECT(strstr(onnxcc_last_error(call->context), "'total' must be float32") != NULL);
  options.struct_size = 0;
  EXPECT(run_with(call, &options) == ONNXCC_INVALID_ARGUMENT);
  succeeds(call, FEW);
}

CHECK(a_flag_cancels_a_run) {
  int32_t flag = 1;
  onnxcc_run_options options = ONNXCC_RUN_OPTIONS_INIT;
  options.cancel = &flag;
  EXPECT(run_with(call, &options) == ONNXCC_CANCELLED && !call->outputs[TOTAL].data);
  succeeds(call, FEW);
}

CHECK(the_workspace_is_measured_and_released) {
  use_threads(call, 1);
  long held = allocations - releases;
  succeeds(call, MANY);
  EXPECT(onnxcc_workspace_size(call->context, ONNXCC_CPU) >= MANY * WIDTH * sizeof(float));
  EXPECT(onnxcc_workspace_size(call->context, ONNXCC_CUDA) == 0);
  EXPECT(onnxcc_workspace_release(call->context) == ONNXCC_OK);
  EXPECT(onnxcc_workspace_size(call->context, ONNXCC_CPU) == 0 && allocations - releases == held);
  succeeds(call, MANY);
}

static atomic_int own_pool_jobs;

static void run_only_the_ends(onnxcc_pool *pool, onnxcc_task *task, void *state, int32_t members) {
  EXPECT(1 < members && members <= pool->threads);
  own_pool_jobs++;
  task(state, members - 1);
  task(state, 0);
}

CHECK(a_context_takes_a_pool_of_the_programs) {
  onnxcc_pool pool = ONNXCC_POOL_INIT;
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.pool = &pool, options.threads = 9;
  onnxcc_context *refused;
  EXPECT(onnxcc_context_create(&options, &refused) == ONNXCC_INVALID_ARGUMENT);
  onnxcc_context_free(refused);
  pool.threads = 3, pool.run = run_only_the_ends;
  recreate(call, &options);
  succeeds(call, MANY);
  EXPECT(own_pool_jobs > 0);
}

enum { POOL_THREADS = 4 };
static onnxcc_pool *shared_pool;
static atomic_int arrivals;

/* Holds its thread until all of the pool's CPUs are taken. */
static void meet(void *helpers, int32_t member) {
  *(atomic_int *)helpers += member > 0;
  for (arrivals++; arrivals < POOL_THREADS;)
    usleep(100);
}

static void *call_with_one_helper(void *helpers) {
  shared_pool->run(shared_pool, meet, helpers, 2);
  return NULL;
}

CHECK(a_pool_helps_two_callers_at_once) {
  (void)call;
  shared_pool = onnxcc_pool_create(POOL_THREADS);
  atomic_int helpers[2] = {0, 0};
  pthread_t other;
  EXPECT(pthread_create(&other, NULL, call_with_one_helper, &helpers[0]) == 0);
  call_with_one_helper(&helpers[1]);
  pthread_join(other, NULL);
  EXPECT(helpers[0] == 1 && helpers[1] == 1);
  onnxcc_pool_free(shared_pool);
}

/* Calls the pool from inside its own job, until there are as many callers as CPUs. */
static void nest(void *depth, int32_t member) {
  EXPECT(member == 0 || (intptr_t)depth < POOL_THREADS);
  if (member == 0 && (intptr_t)depth < POOL_THREADS)
    shared_pool->run(shared_pool, nest, (void *)((intptr_t)depth + 1), POOL_THREADS);
  else if (member == 0)
    usleep(20000); /* time for a helper to come, which none may */
}

CHECK(callers_that_fill_a_pool_get_no_help) {
  (void)call;
  EXPECT(!onnxcc_pool_create(-1));
  shared_pool = onnxcc_pool_create(POOL_THREADS);
  nest(NULL, 0);
  onnxcc_pool_free(shared_pool);
}

#define ENTRY(name) {#name, name}

static const struct {
  const char *name;
  void (*run)(struct call *);
} CHECKS[] = {
    ENTRY(ports_are_described),
    ENTRY(wrong_inputs_are_named),
    ENTRY(an_index_out_of_range_is_named),
    ENTRY(null_pointers_and_wrong_counts_are_refused),
    ENTRY(a_wrong_struct_size_is_refused),
    ENTRY(wrong_options_give_a_context_that_only_reports),
    ENTRY(structs_of_a_later_version_are_accepted),
    ENTRY(inputs_need_no_alignment),
    ENTRY(outputs_outlive_their_context),
    ENTRY(sizes_already_seen_allocate_only_outputs),
    ENTRY(nothing_leaks),
    ENTRY(an_allocator_holds_the_outputs),
    ENTRY(many_contexts_run_at_once),
    ENTRY(a_context_survives_a_fork),
    ENTRY(an_output_buffer_is_written_and_stays_the_callers),
    ENTRY(a_flag_cancels_a_run),
    ENTRY(the_workspace_is_measured_and_released),
    ENTRY(a_context_takes_a_pool_of_the_programs),
    ENTRY(a_pool_helps_two_callers_at_once),
    ENTRY(callers_that_fill_a_pool_get_no_help),
};

int main(int argc, char **argv) {
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
    numbers[i] = (float)(i % 1009);
  struct call call = {0};
  onnxcc_status status = onnxcc_context_create(NULL, &call.context);
  if (status != ONNXCC_OK) {
    fputs(onnxcc_last_error(call.context), stderr);
    prepare(&call, FEW);
    return run(&call);
  }
  for (size_t i = 0; argc == 2 && i < sizeof CHECKS / sizeof *CHECKS; i++) {
    if (strcmp(argv[1], CHECKS[i].name) == 0) {
      prepare(&call, FEW);
      CHECKS[i].run(&call);
      onnxcc_context_free(call.context);
      return puts("passed") < 0;
    }
  }
  return 1;
}
