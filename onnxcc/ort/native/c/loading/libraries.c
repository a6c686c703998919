/* A model's library while it is loaded, and the thread pools that sessions share. */

#define LIBRARY_FUNCTIONS(X)                                                            \
  X(api_version) X(library_device) X(input) X(output) X(context_create) X(context_free) \
  X(run_with) X(workspace_release) X(value_free) X(last_error) X(binding)

/* It stays loaded for its session, and for as long as any of its outputs lives. */
struct library {
  atomic_size_t references;
  void *handle;
#define FIELD(name) __typeof__(onnxcc_##name) *name;
  LIBRARY_FUNCTIONS(FIELD)
};

/* The loader has such a lock itself, but the thread sanitiser cannot see that one. */
static pthread_mutex_t loader_lock = PTHREAD_MUTEX_INITIALIZER;

static struct library *retain_library(struct library *library) {
  atomic_fetch_add(&library->references, 1);
  return library;
}

static void release_library(struct library *library) {
  if (library && atomic_fetch_sub(&library->references, 1) == 1) {
    pthread_mutex_lock(&loader_lock);
    dlclose(library->handle);
    pthread_mutex_unlock(&loader_lock);
    free(library);
  }
}

static OrtStatus *load_library(const char *path, struct library **out) {
  pthread_mutex_lock(&loader_lock);
  void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  pthread_mutex_unlock(&loader_lock);
  if (!handle)
    return fail(ORT_FAIL, "%s", dlerror());
  struct library *library = NEW(struct library, 1);
  atomic_init(&library->references, 1);
  library->handle = handle;
  bool is_whole = true;
#define LOOK_UP(name) \
  is_whole &= !!(library->name = (__typeof__(library->name))dlsym(handle, "onnxcc_" #name));
  LIBRARY_FUNCTIONS(LOOK_UP)
  if (!is_whole || library->api_version() != ONNXCC_API_VERSION) {
    release_library(library);
    return fail(ORT_FAIL, "%s is no library of onnxcc's API version %d", path, ONNXCC_API_VERSION);
  }
  *out = library;
  return NULL;
}

/* A path to an open file that no other call gives. The loader knows its libraries by their paths,
 * and the number of a closed descriptor is used again. */
static char *unique_path(int file) {
  static atomic_uint_fast64_t serial = 1;
  char spelling[2 * 64 + 1] = "";
  for (uint64_t bits = atomic_fetch_add(&serial, 1); bits; bits /= 2)
    strcat(spelling, bits % 2 ? "./" : "/");
  return format("/proc/self/fd/../fd/%s%d", spelling, file);
}

/* A file in memory with these contents, or -1. */
static int memory_file(onnxcc_string contents) {
  enum { CLOSE_ON_EXEC = 1 };
  int file = (int)syscall(SYS_memfd_create, "onnxcc-model", CLOSE_ON_EXEC);
  for (size_t done = 0; file >= 0 && done < contents.length;) {
    ssize_t count = TEMP_FAILURE_RETRY(write(file, contents.data + done, contents.length - done));
    if (count < 0)
      return close(file), -1;
    done += (size_t)count;
  }
  return file;
}

static struct shared_pool {
  onnxcc_pool *pool;
  size_t users;
  struct shared_pool *next;
} *pools;
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;

/* The pool with a thread for each core, or a larger one for a session that asks for more. */
static onnxcc_pool *join_pool(int threads) {
  int cores = core_count(), size = threads > cores ? threads : cores;
  pthread_mutex_lock(&pools_lock);
  struct shared_pool *shared = pools;
  while (shared && shared->pool->threads != size)
    shared = shared->next;
  if (!shared) {
    shared = NEW(struct shared_pool, 1);
    *shared = (struct shared_pool){or_abort(onnxcc_pool_create(size)), 0, pools};
    pools = shared;
  }
  shared->users++;
  pthread_mutex_unlock(&pools_lock);
  return shared->pool;
}

static void leave_pool(onnxcc_pool *pool) {
  pthread_mutex_lock(&pools_lock);
  struct shared_pool **link = &pools;
  while (*link && (*link)->pool != pool)
    link = &(*link)->next;
  struct shared_pool *shared = *link;
  if (shared && --shared->users == 0) {
    *link = shared->next;
    onnxcc_pool_free(pool);
    free(shared);
  }
  pthread_mutex_unlock(&pools_lock);
}
