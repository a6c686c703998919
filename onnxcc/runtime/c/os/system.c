/* system.h, on the system that the runtime is compiled for. */
#if defined(__linux__)
#include "system_linux.c"
#elif defined(__APPLE__)
#include "system_apple.c"
#elif defined(__wasm__)
#include "system_wasm.c"
#elif defined(_WIN32)
#include "system_windows.c"
#else
#error "the runtime has no port to this system"
#endif
