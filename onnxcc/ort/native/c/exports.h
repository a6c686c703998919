/* What the library's translation units give each other. building.py writes the one that holds the
 * constants and the exported symbols. */
#pragma once

#include <stddef.h>
#include <stdint.h>

extern const uint32_t NEWEST_API_VERSION;
extern const char RELEASE[];    /* of ONNX Runtime, such as "1.32.0" */
extern const char BUILD_INFO[]; /* names onnxcc and its version */
extern const char BUILD_ID[];   /* a digest of onnxcc's code */

/* libonnxruntime.c. Each is exported under ONNX Runtime's name, with every symbol version. */
const void *get_api_base(void);
void *append_cpu_provider(void *options, int uses_arena);
void *append_cuda_provider(void *options, int device_id);

/* The absolute path of this library, or NULL. */
const char *own_path(void);

/* Tells that the program reads this file, which may hold a model that it will give as bytes. */
void note_opened_file(const char *path);

/* shared_runtime.c. The memory is aligned to a cache line. */
void *allocate_aligned(size_t bytes);
void free_aligned(void *data);
int core_count(void);
