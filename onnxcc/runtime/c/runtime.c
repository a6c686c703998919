/* The runtime, as one translation unit so that its parts can be static. */
#define _GNU_SOURCE
#ifdef _WIN32
#define ONNXCC_API __declspec(dllexport)
#else
#define ONNXCC_API __attribute__((visibility("default")))
#endif

#include "core/api.c"
#include "python/interrupts.c" /* before arrays.c, which builds on it */
#include "python/arrays.c"
#include "core/cpu.c"
#include "core/errors.c"
#include "threads/pool.c"
#include "core/profile.c"
#include "python/provider.c"
#include "core/services.c"
#include "threads/launches.c"
#include "threads/task_scheduler.c"
#include "threads/tasks.c"
#include "os/system.c"
#include "core/values.c"
#include "core/output_buffers.c"

#ifdef WITH_STRINGS
#include "core/strings.c"
#include "python/strings.c" /* after core/strings.c, whose table it reads */
#else
#include "core/no_strings.c"
#endif

#ifdef WITH_DEVICE
#include "gpu/graph_recording.c"
#include "gpu/devices.c"
#include "gpu/services.c"
#include "gpu/tensor_maps.c"
#include "gpu/trials.c"
#include "gpu/driver.c"
#include "gpu/cuda_graphs.c" /* after driver.c, whose calls it uses */
#include "gpu/device_buffers.c" /* before python_launcher.c, which names its functions */
#include "gpu/python_launcher.c"
#else
#include "gpu/no_device.c"
#endif

#ifdef WITH_GENERATION
#include "llm/caches.c"
#include "llm/generation.c"
#include "llm/sampler.c"
#else
#include "llm/no_generation.c"
#endif
