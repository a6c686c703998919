/* The part of the CUDA driver's API that driver.c uses, so that building needs no CUDA toolkit.
 * Handles are pointers, a device is an int, and every function returns 0 or the code of an error. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef unsigned long long device_address;

/* Each has the value of its namesake in cuda.h, whose name starts with CU_. */
enum {
  DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
  FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  JIT_ERROR_LOG_BUFFER = 5,
  JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
  STREAM_NON_BLOCKING = 1,
  MEMORYTYPE_DEVICE = 2,
  EVENT_DISABLE_TIMING = 2,
  LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1,
  GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1,
  TENSOR_MAP_DATA_TYPE_UINT8 = 0,
  TENSOR_MAP_DATA_TYPE_UINT16 = 1,
  TENSOR_MAP_DATA_TYPE_UINT32 = 2,
  TENSOR_MAP_DATA_TYPE_UINT64 = 4,
  TENSOR_MAP_SWIZZLE_NONE = 0,
  TENSOR_MAP_SWIZZLE_32B = 1,
  TENSOR_MAP_SWIZZLE_64B = 2,
  TENSOR_MAP_SWIZZLE_128B = 3,
  TENSOR_MAP_INTERLEAVE_NONE = 0,
  TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
};

/* CUDA_KERNEL_NODE_PARAMS_v1 and CUDA_MEMCPY3D, with the names that their fields have in cuda.h. */
struct kernel_node {
  void *func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra;
};

struct copy_node {
  size_t srcXInBytes, srcY, srcZ, srcLOD;
  int srcMemoryType;
  const void *srcHost;
  device_address srcDevice;
  void *srcArray, *reserved0;
  size_t srcPitch, srcHeight, dstXInBytes, dstY, dstZ, dstLOD;
  int dstMemoryType;
  void *dstHost;
  device_address dstDevice;
  void *dstArray, *reserved1;
  size_t dstPitch, dstHeight, WidthInBytes, Height, Depth;
};

/* CUlaunchAttribute, CUlaunchConfig and CUgraphEdgeData. An attribute's value is a union, of which
 * only the first int is used. */
struct launch_attribute {
  int id, pad;
  int value[16];
};

struct launch_config {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void *hStream;
  struct launch_attribute *attrs;
  unsigned numAttrs;
};

struct graph_edge {
  unsigned char from_port, to_port, type, reserved[5];
};

/* The driver's functions, by symbol name. Without its suffix, a name means an older function. */
#define DRIVER_FUNCTIONS(F)                                                                       \
  F(cuInit, unsigned flags)                                                                       \
  F(cuGetErrorName, int error, const char **name)                                                 \
  F(cuGetErrorString, int error, const char **text)                                               \
  F(cuDeviceGetCount, int *count)                                                                 \
  F(cuDeviceGet, int *device, int ordinal)                                                        \
  F(cuDeviceGetAttribute, int *value, int attribute, int device)                                  \
  F(cuDevicePrimaryCtxRetain, void **context, int device)                                         \
  F(cuCtxPushCurrent_v2, void *context)                                                           \
  F(cuCtxPopCurrent_v2, void **context)                                                           \
  F(cuModuleLoadDataEx, void **module, const void *image, unsigned count, int *options,           \
    void **values)                                                                                \
  F(cuModuleUnload, void *module)                                                                 \
  F(cuModuleGetFunction, void **function, void *module, const char *name)                         \
  F(cuFuncSetAttribute, void *function, int attribute, int value)                                 \
  F(cuMemAlloc_v2, device_address *address, size_t bytes)                                         \
  F(cuMemFree_v2, device_address address)                                                         \
  F(cuMemAllocHost_v2, void **address, size_t bytes)                                              \
  F(cuMemFreeHost, void *address)                                                                 \
  F(cuMemcpyHtoDAsync_v2, device_address to, const void *source, size_t bytes, void *stream)      \
  F(cuMemcpyDtoHAsync_v2, void *to, device_address source, size_t bytes, void *stream)            \
  F(cuMemcpyDtoDAsync_v2, device_address to, device_address source, size_t bytes,                 \
    void *stream)                                                                                 \
  F(cuStreamCreate, void **stream, unsigned flags)                                                \
  F(cuStreamDestroy_v2, void *stream)                                                             \
  F(cuStreamSynchronize, void *stream)                                                            \
  F(cuStreamWaitEvent, void *stream, void *event, unsigned flags)                                 \
  F(cuEventCreate, void **event, unsigned flags)                                                  \
  F(cuEventRecord, void *event, void *stream)                                                     \
  F(cuEventDestroy_v2, void *event)                                                               \
  F(cuLaunchKernel, void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,      \
    unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,            \
    void *stream, void **parameters, void **extra)                                                \
  F(cuStreamGetCtx, void *stream, void **context)                                                 \
  F(cuGraphCreate, void **graph, unsigned flags)                                                  \
  F(cuGraphAddKernelNode, void **node, void *graph, void *const *after, size_t count,             \
    const struct kernel_node *launch)                                                             \
  F(cuGraphAddMemcpyNode, void **node, void *graph, void *const *after, size_t count,             \
    const struct copy_node *copy, void *context)                                                  \
  F(cuGraphInstantiateWithFlags, void **executable, void *graph, unsigned long long flags)        \
  F(cuGraphDestroy, void *graph)                                                                  \
  F(cuGraphLaunch, void *executable, void *stream)                                                \
  F(cuGraphExecKernelNodeSetParams, void *executable, void *node,                                 \
    const struct kernel_node *launch)                                                             \
  F(cuGraphExecMemcpyNodeSetParams, void *executable, void *node, const struct copy_node *copy,   \
    void *context)                                                                                \
  F(cuGraphExecDestroy, void *executable)

/* The functions that only Hopper needs. They came with CUDA 11.8, 12.0 and 12.3. */
#define NEWER_DRIVER_FUNCTIONS(F)                                                                 \
  F(cuLaunchKernelEx, const struct launch_config *config, void *function, void **parameters,      \
    void **extra)                                                                                 \
  F(cuTensorMapEncodeTiled, void *map, int type, uint32_t rank, void *address,                    \
    const uint64_t *sizes, const uint64_t *strides, const uint32_t *box, const uint32_t *steps,   \
    int interleave, int swizzle, int promotion, int fill)                                         \
  F(cuGraphAddDependencies_v2, void *graph, void *const *from, void *const *to,                   \
    const struct graph_edge *edges, size_t count)
