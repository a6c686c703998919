/* ONNX Runtime's C API on top of onnxcc's libraries, as one translation unit. Each file builds on
 * those before it. A function with a name in CamelCase is the API's entry of that name. */
#define _GNU_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "abi.h"
#include "exports.h"
#include "onnxcc.h"

#include "objects/status.c"
#include "objects/pairs.c"
#include "objects/environment.c"
#include "objects/memory.c"
#include "objects/tensors.c"
#include "objects/strings.c"
#include "objects/containers.c"
#include "objects/types.c"
#include "objects/options.c"
#include "objects/providers.c"

#include "loading/messages.c"
#include "loading/loans.c"
#include "loading/sha256.c"
#include "loading/cache.c"
#include "loading/manifests.c"
#include "loading/requests.c"
#include "loading/origins.c"
#include "loading/lookup.c"
#include "loading/server.c"
#include "loading/libraries.c"

#include "sessions/sessions.c"
#include "sessions/opening.c"
#include "sessions/descriptions.c"
#include "sessions/conversions.c"
#include "sessions/runs.c"
#include "sessions/bindings.c"
#include "sessions/device_allocators.c"

#include "table.c"
