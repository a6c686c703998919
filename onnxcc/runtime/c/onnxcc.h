/* The C API of a model compiled by onnxcc.
 *
 * Every library exports the same functions. To link several models into one program, compile each
 * with a --prefix of its own. Or open each with dlopen(path, RTLD_NOW | RTLD_LOCAL) and look its
 * functions up with dlsym. A context or an output goes only to the library that made it.
 *
 * Structs that the caller fills begin with their own size, so that they can grow in later versions
 * without breaking a program that is already built. Start each from its ONNXCC_*_INIT.
 */
#ifndef ONNXCC_H
#define ONNXCC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONNXCC_API_VERSION 1
#define ONNXCC_MAX_RANK 16

#ifndef ONNXCC_API
#define ONNXCC_API
#endif

typedef enum onnxcc_status {
  ONNXCC_OK = 0,
  ONNXCC_INVALID_ARGUMENT = 1, /* the call itself is wrong, such as a null pointer */
  ONNXCC_INVALID_INPUT = 2,    /* wrong type, rank or size of an input or output buffer */
  ONNXCC_RUN_FAILED = 3,       /* a node cannot take its values, such as an index out of range */
  ONNXCC_OUT_OF_MEMORY = 4,
  ONNXCC_UNSUPPORTED_CPU = 5,
  ONNXCC_DEVICE_UNAVAILABLE = 6, /* no driver, no such GPU, or one that cannot run the code */
  ONNXCC_DEVICE_FAILED = 7,      /* the driver reported an error */
  ONNXCC_CANCELLED = 8
} onnxcc_status;

/* Element types, numbered as in ONNX. One of fewer than 8 bits takes the low bits of a byte. */
typedef enum onnxcc_type {
  ONNXCC_FLOAT32 = 1,
  ONNXCC_UINT8 = 2,
  ONNXCC_INT8 = 3,
  ONNXCC_UINT16 = 4,
  ONNXCC_INT16 = 5,
  ONNXCC_INT32 = 6,
  ONNXCC_INT64 = 7,
  ONNXCC_STRING = 8, /* an element is an onnxcc_string */
  ONNXCC_BOOL = 9,
  ONNXCC_FLOAT16 = 10,
  ONNXCC_FLOAT64 = 11,
  ONNXCC_UINT32 = 12,
  ONNXCC_UINT64 = 13,
  ONNXCC_BFLOAT16 = 16,
  ONNXCC_FLOAT8_E4M3FN = 17,
  ONNXCC_FLOAT8_E4M3FNUZ = 18,
  ONNXCC_FLOAT8_E5M2 = 19,
  ONNXCC_FLOAT8_E5M2FNUZ = 20,
  ONNXCC_UINT4 = 21,
  ONNXCC_INT4 = 22,
  ONNXCC_FLOAT4_E2M1FN = 23,
  ONNXCC_FLOAT8_E8M0FNU = 24,
  ONNXCC_UINT2 = 25,
  ONNXCC_INT2 = 26,
  ONNXCC_FLOAT6_E2M3FN = 27,
  ONNXCC_FLOAT6_E3M2FN = 28
} onnxcc_type;

/* Any bytes, usually UTF-8. An input's need no terminator, and `data` may be NULL if there are none.
 * An output's are followed by a NUL, and live until it is freed. Equal ones may share their bytes. */
typedef struct onnxcc_string {
  const char *data;
  size_t length;
} onnxcc_string;

typedef enum onnxcc_kind {
  ONNXCC_NONE = 0, /* no value, for an optional port */
  ONNXCC_TENSOR = 1,
  ONNXCC_SEQUENCE = 2 /* of tensors, which may differ in shape */
} onnxcc_kind;

typedef enum onnxcc_device { ONNXCC_CPU = 0, ONNXCC_CUDA = 1 } onnxcc_device;

/* An input or an output of the model. It lives as long as the library is loaded. For a sequence,
 * the type, rank and shape are those of its items. A rank of -1 stands for any: a sequence can have
 * it, and so can an output whose rank depends on the run. */
typedef struct onnxcc_port {
  const char *name; /* UTF-8 */
  int64_t kind;     /* an onnxcc_kind */
  int64_t type;     /* an onnxcc_type */
  int64_t rank;
  const int64_t *shape;          /* -1 where the size is known only at run time */
  const char *const *axis_names; /* the model's name for each axis, or NULL */
  int64_t optional;              /* its value may be ONNXCC_NONE */
  int64_t has_default;           /* an input for which ONNXCC_NONE selects the model's default */
} onnxcc_port;

/* A tensor in row-major order, or a sequence of them: of an input sequence, set only `kind`,
 * `items` and `item_count`. An input is never written, and its data needs no special alignment. If
 * the library uses a GPU, a tensor of numbers may lie in that GPU's memory, unless it is an item. */
typedef struct onnxcc_value {
  uint32_t struct_size;
  int32_t kind;   /* an onnxcc_kind */
  int32_t device; /* an onnxcc_device */
  int32_t type;   /* an onnxcc_type */
  int64_t rank;
  int64_t shape[ONNXCC_MAX_RANK];
  void *data;
  /* Set in outputs, for onnxcc_value_free. */
  void (*release)(void *state, void *data);
  void *release_state;
  const struct onnxcc_value *items; /* an output's items live until it is freed */
  size_t item_count;
} onnxcc_value;

#define ONNXCC_VALUE_INIT \
  {sizeof(onnxcc_value), ONNXCC_TENSOR, ONNXCC_CPU, 0, 0, {0}, 0, 0, 0, 0, 0}

typedef void onnxcc_task(void *state, int32_t member);

/* A thread pool that contexts share, even across libraries. Get one from onnxcc_pool_create, or
 * fill one in to supply threads of your own. */
typedef struct onnxcc_pool {
  uint32_t struct_size;
  int32_t threads; /* counting the calling thread */
  /* Calls `task` for member 0 on this thread, and on other threads for as many of the members from 1
   * to `members` - 1 as it likes, each once at most. Returns when those calls have. Several contexts
   * may call it at once. */
  void (*run)(struct onnxcc_pool *pool, onnxcc_task *task, void *state, int32_t members);
} onnxcc_pool;

#define ONNXCC_POOL_INIT {sizeof(onnxcc_pool), 0, 0}

typedef struct onnxcc_options {
  uint32_t struct_size;
  /* Includes the caller. 0 for all of `pool`, or else one per core that the process may use. */
  int32_t threads;
  /* Memory for outputs, on the device where each is wanted. `allocate` returns NULL on failure. */
  void *(*allocate)(void *state, size_t output, size_t bytes);
  void (*release)(void *state, void *data); /* may be NULL */
  void *allocator_state;
  /* For a library that uses a GPU. A run with a value on the GPU starts after the work that is on
   * `stream`, a CUstream or cudaStream_t. NULL is the legacy default stream. */
  int64_t device_id;
  void *stream;
  onnxcc_pool *pool; /* must outlive the context; NULL for threads of its own */
} onnxcc_options;

#define ONNXCC_OPTIONS_INIT {sizeof(onnxcc_options), 0, 0, 0, 0, 0, 0, 0}

/* For one run. Either pointer may be NULL. */
typedef struct onnxcc_run_options {
  uint32_t struct_size;
  /* The run stops with ONNXCC_CANCELLED soon after this is not 0. Another thread or a signal's
   * handler may set it. */
  const volatile int32_t *cancel;
  /* The caller's output buffers, in an array of its own with a value for each output: ONNXCC_NONE,
   * or a tensor of that output's type and shape, which is written in place and stays the caller's.
   * A buffer may overlap an input or another buffer, which costs a copy. After a failure its
   * contents are undefined. An output of strings takes none. */
  const onnxcc_value *targets;
} onnxcc_run_options;

#define ONNXCC_RUN_OPTIONS_INIT {sizeof(onnxcc_run_options), 0, 0}

/* Threads and a workspace. A context does one run at a time; any number of contexts run at once. */
typedef struct onnxcc_context onnxcc_context;

typedef void (*onnxcc_function)(void);

#ifdef __cplusplus
}
#endif

#endif

/* The types above are the same for all models. These names differ with the prefix. */
#ifndef ONNXCC_FUNCTIONS
#define ONNXCC_FUNCTIONS

#ifdef __cplusplus
extern "C" {
#endif

/* The ONNXCC_API_VERSION that the library was built with. */
ONNXCC_API int32_t onnxcc_api_version(void);

/* ONNXCC_CUDA if the library has work for a GPU. */
ONNXCC_API onnxcc_device onnxcc_library_device(void);

/* Whether the library's GPU is onnxcc's simulator, whose memory is no real device's. */
ONNXCC_API int32_t onnxcc_is_simulated(void);

ONNXCC_API size_t onnxcc_input_count(void);
ONNXCC_API size_t onnxcc_output_count(void);

/* NULL if there is no such port. */
ONNXCC_API const onnxcc_port *onnxcc_input(size_t index);
ONNXCC_API const onnxcc_port *onnxcc_output(size_t index);

/* `options` may be NULL. After a failure too, ask `*context` for the error and then free it. */
ONNXCC_API onnxcc_status onnxcc_context_create(const onnxcc_options *options,
                                               onnxcc_context **context);

ONNXCC_API void onnxcc_context_free(onnxcc_context *context);

/* Runs the model. Inputs and outputs are in the order of the ports. Of an output, set only
 * `struct_size`, and `device` to where it is wanted. After a success it is complete, `device` says
 * where it is, and it owns its data, until onnxcc_value_free. After a failure no output holds
 * anything, and the context can be used again. */
ONNXCC_API onnxcc_status onnxcc_run(onnxcc_context *context, const onnxcc_value *inputs,
                                    size_t input_count, onnxcc_value *outputs,
                                    size_t output_count);

/* As onnxcc_run. `options` may be NULL. */
ONNXCC_API onnxcc_status onnxcc_run_with(onnxcc_context *context, const onnxcc_value *inputs,
                                         size_t input_count, onnxcc_value *outputs,
                                         size_t output_count, const onnxcc_run_options *options);

/* The bytes that the context keeps on `device` between runs. Any thread may ask at any time. */
ONNXCC_API size_t onnxcc_workspace_size(const onnxcc_context *context, onnxcc_device device);

/* Frees the workspace on all devices. The next run allocates what it needs again. */
ONNXCC_API onnxcc_status onnxcc_workspace_release(onnxcc_context *context);

/* `threads` includes the caller, and is 0 for one per core of the process. They start when
 * there is work for them, and run this library's code: free the pool before it is unloaded. NULL for
 * a count that is negative or above 4096, or if there is no memory. */
ONNXCC_API onnxcc_pool *onnxcc_pool_create(int32_t threads);

/* Frees a pool, which this library must have created. */
ONNXCC_API void onnxcc_pool_free(onnxcc_pool *pool);

/* Makes the context's later runs start after the work that is now on a CUDA stream. */
ONNXCC_API onnxcc_status onnxcc_follow_stream(onnxcc_context *context, void *stream);

/* Frees an output's data and items. It may outlive its context, but not the library. */
ONNXCC_API void onnxcc_value_free(onnxcc_value *value);

/* Why the last call on `context` failed, or "". It is valid until the next call. */
ONNXCC_API const char *onnxcc_last_error(const onnxcc_context *context);

/* An entry point that is private to one of onnxcc's own language bindings, or NULL. */
ONNXCC_API onnxcc_function onnxcc_binding(const char *name);

#ifdef __cplusplus
}
#endif

#endif
