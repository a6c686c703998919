/* Runs the model of test_launchers.py on GPU 1, with tensors on both sides. It prints `picked` from
 * each run, or else why it cannot start. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { WIDTH = 64 };

#define EXPECT(condition) \
  if (!(condition))       \
  fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

static CUdeviceptr own_memory;

/* The first output lands at an address that is no multiple of 16. */
static void *allocate(void *state, size_t output, size_t bytes) {
  (void)state;
  return output == 0 ? (void *)(own_memory + 4) : malloc(bytes);
}

static void run(onnxcc_context *context, CUstream stream, float scale) {
  float x[3 * WIDTH], picked[2 * WIDTH];
  for (int i = 0; i < 3 * WIDTH; i++)
    x[i] = scale * (float)(i % 7 - 3);
  CUdeviceptr on_device;
  EXPECT(!cuMemAlloc(&on_device, sizeof x) && !cuMemcpyHtoDAsync(on_device, x, sizeof x, stream));
  int64_t rows[] = {2, 0}, count = 1;
  onnxcc_value in[] = {ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT};
  onnxcc_value out[] = {ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT, ONNXCC_VALUE_INIT};
  in[0].device = out[0].device = ONNXCC_CUDA;
  in[0].type = ONNXCC_FLOAT32, in[0].rank = 2, in[0].shape[0] = 3, in[0].shape[1] = WIDTH;
  in[1].type = in[2].type = ONNXCC_INT64, in[1].rank = in[2].rank = 1;
  in[1].shape[0] = 2, in[2].shape[0] = 1;
  in[0].data = (void *)on_device, in[1].data = rows, in[2].data = &count;
  EXPECT(onnxcc_run(context, in, 3, out, 3) == ONNXCC_OK);
  EXPECT(out[0].device == ONNXCC_CUDA && out[1].device == ONNXCC_CPU);
  EXPECT(!cuMemcpyDtoHAsync(picked, (CUdeviceptr)out[0].data, sizeof picked, stream));
  EXPECT(!cuStreamSynchronize(stream) && !cuMemFree(on_device));
  for (int i = 0; i < 2 * WIDTH; i++)
    printf("%.9g%c", picked[i], i + 1 < 2 * WIDTH ? ' ' : '\n');
  for (int i = 0; i < 3; i++)
    onnxcc_value_free(&out[i]);
}

int main(void) {
  EXPECT(onnxcc_library_device() == ONNXCC_CUDA && !onnxcc_is_simulated());
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  options.device_id = 1;
  onnxcc_context *context;
  onnxcc_status status = onnxcc_context_create(&options, &context);
  if (status != ONNXCC_OK)
    printf("%s\n", onnxcc_last_error(context));
  onnxcc_context_free(context);
  if (status != ONNXCC_OK)
    return status != ONNXCC_DEVICE_UNAVAILABLE;

  CUcontext primary;
  CUstream stream;
  EXPECT(!cuDevicePrimaryCtxRetain(&primary, 1) && !cuCtxPushCurrent(primary));
  EXPECT(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuMemAlloc(&own_memory, 1024));
  options.stream = stream;
  for (int round = 0; round < 2; round++, options.allocate = allocate) {
    EXPECT(onnxcc_context_create(&options, &context) == ONNXCC_OK);
    run(context, stream, (float)(2 * round + 1));
    run(context, stream, (float)(2 * round + 2));
    onnxcc_context_free(context);
  }
  return 0;
}
