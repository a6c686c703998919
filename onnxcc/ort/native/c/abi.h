/* The types of ONNX Runtime's C API that this library uses. A test compiles the library against
 * the real header instead, which checks each entry's place and signature. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef ORT_API_VERSION

#define OPAQUE(name) typedef struct name name
OPAQUE(OrtArenaCfg);
OPAQUE(OrtCUDAProviderOptionsV2);
OPAQUE(OrtCompileApi);
OPAQUE(OrtEnv);
OPAQUE(OrtEpApi);
OPAQUE(OrtEpDevice);
OPAQUE(OrtHardwareDevice);
OPAQUE(OrtInteropApi);
OPAQUE(OrtIoBinding);
OPAQUE(OrtKeyValuePairs);
OPAQUE(OrtMapTypeInfo);
OPAQUE(OrtMemoryInfo);
OPAQUE(OrtModelEditorApi);
OPAQUE(OrtModelMetadata);
OPAQUE(OrtOptionalTypeInfo);
OPAQUE(OrtPrepackedWeightsContainer);
OPAQUE(OrtRunOptions);
OPAQUE(OrtSequenceTypeInfo);
OPAQUE(OrtSession);
OPAQUE(OrtSessionOptions);
OPAQUE(OrtStatus);
OPAQUE(OrtTensorTypeAndShapeInfo);
OPAQUE(OrtThreadingOptions);
OPAQUE(OrtTypeInfo);
OPAQUE(OrtValue);

typedef enum {
  ORT_OK = 0,
  ORT_FAIL = 1,
  ORT_INVALID_ARGUMENT = 2,
  ORT_NO_SUCHFILE = 3,
  ORT_INVALID_PROTOBUF = 7,
  ORT_NOT_IMPLEMENTED = 9,
  ORT_EP_FAIL = 11,
  ORT_MODEL_LOAD_CANCELED = 12,
} OrtErrorCode;

typedef enum {
  ONNX_TYPE_UNKNOWN = 0,
  ONNX_TYPE_TENSOR = 1,
  ONNX_TYPE_SEQUENCE = 2,
  ONNX_TYPE_MAP = 3,
  ONNX_TYPE_OPTIONAL = 6,
} ONNXType;

typedef enum {
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8,
} ONNXTensorElementDataType;

typedef enum {
  ORT_LOGGING_LEVEL_VERBOSE,
  ORT_LOGGING_LEVEL_INFO,
  ORT_LOGGING_LEVEL_WARNING,
  ORT_LOGGING_LEVEL_ERROR,
  ORT_LOGGING_LEVEL_FATAL,
} OrtLoggingLevel;

typedef enum { ORT_ENABLE_LAYOUT = 3, ORT_ENABLE_ALL = 99 } GraphOptimizationLevel;
typedef enum { ORT_SEQUENTIAL, ORT_PARALLEL } ExecutionMode;
typedef enum { OrtDeviceAllocator } OrtAllocatorType;
typedef enum { OrtMemTypeCPUOutput = -1, OrtMemTypeDefault } OrtMemType;
typedef enum { OrtMemoryInfoDeviceType_CPU, OrtMemoryInfoDeviceType_GPU } OrtMemoryInfoDeviceType;
typedef enum { OrtHardwareDeviceType_CPU, OrtHardwareDeviceType_GPU } OrtHardwareDeviceType;

typedef enum {
  OrtDeviceMemoryType_DEFAULT = 0,
  OrtDeviceMemoryType_HOST_ACCESSIBLE = 5,
} OrtDeviceMemoryType;

typedef enum {
  OrtExecutionProviderDevicePolicy_PREFER_GPU = 3,
  OrtExecutionProviderDevicePolicy_MAX_PERFORMANCE = 4,
} OrtExecutionProviderDevicePolicy;

typedef void (*OrtLoggingFunction)(void *state, OrtLoggingLevel severity, const char *category,
                                   const char *id, const char *location, const char *message);
typedef void (*RunAsyncCallbackFn)(void *state, OrtValue **outputs, size_t count,
                                   OrtStatus *status);

/* Each of these structs goes on with fields that nothing here reads. */
typedef struct OrtAllocator {
  uint32_t version;
  void *(*Alloc)(struct OrtAllocator *allocator, size_t bytes);
  void (*Free)(struct OrtAllocator *allocator, void *data);
  const OrtMemoryInfo *(*Info)(const struct OrtAllocator *allocator);
  void *(*Reserve)(struct OrtAllocator *allocator, size_t bytes);
  void *optional_functions[5]; /* callers test them for NULL */
} OrtAllocator;

typedef struct OrtCUDAProviderOptions {
  int device_id, cudnn_conv_algo_search;
  size_t gpu_mem_limit;
  int arena_extend_strategy, do_copy_in_default_stream, has_user_compute_stream;
  void *user_compute_stream;
} OrtCUDAProviderOptions;

typedef struct OrtOpenVINOProviderOptions {
  const char *device_type;
} OrtOpenVINOProviderOptions;

typedef struct OrtEnvCreationOptions {
  uint32_t version;
  int32_t logging_severity_level;
  const char *log_id;
  OrtLoggingFunction custom_logging_function;
  void *custom_logging_param;
  const OrtThreadingOptions *threading_options;
} OrtEnvCreationOptions;

#endif
