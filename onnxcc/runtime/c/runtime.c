/* The runtime, as one translation unit so that its parts can be static. */
#define _GNU_SOURCE
#ifdef _WIN32
#define ONNXCC_API __declspec(dllexport)
#else
#define ONNXCC_API __attribute__((visibility("default")))
#endif

#include "api.c"
#include "interrupts.c" /* before arrays.c, which builds on it */
#include "arrays.c"
#include "cpu.c"
#include "errors.c"
#include "pool.c"
#include "profile.c"
#include "python.c"
#include "services.c"
#include "launches.c"
#include "lanes.c"
#include "tasks.c"
#include "system.c"
#include "values.c"
#include "targets.c"

#ifdef WITH_DEVICE
#include "batches.c"
#include "cards.c"
#include "device.c"
#include "driver.c"
#include "graphs.c" /* after driver.c, whose calls it uses */
#include "loans.c" /* before relay.c, which names its functions */
#include "relay.c"
#else
#include "no_device.c"
#endif
