/* Finds a request's library without Python. A library is code, so only two places are searched:
 * the folder of precompiled ones beside this library, and the user's own cache. Neither the model
 * nor its path has any say in that. */

static const char PRECOMPILED_FOLDER[] = "onnxcc-models";

enum { NAME_PREFIX = 16 }; /* a library's name starts with this much of its model's digest */

static char *resolved_path;

/* The loader may know the library by a relative path, and the program may change its folder. */
__attribute__((constructor)) static void resolve_own_path(void) {
  Dl_info info;
  if (dladdr(&resolved_path, &info))
    resolved_path = realpath(info.dli_fname, NULL);
}

const char *own_path(void) { return resolved_path; }

/* A path in the folder of `file`. */
static char *beside(const char *file, const char *name) {
  const char *slash = file ? strrchr(file, '/') : NULL;
  return slash ? format("%.*s/%s", (int)(slash - file), file, name) : NULL;
}

/* Opens a file of external data where locations.py looks for it. */
static int open_external_data(const struct request *request, const char *location) {
  if (request->data_folder) {
    FREED char *path = format("%s/%s", request->data_folder, location);
    return open_regular(path);
  }
  FREED char *target = request->path ? realpath(request->path, NULL) : NULL;
  FREED char *by_link = beside(request->path, location), *by_target = beside(target, location);
  int file = open_regular(by_link);
  return file < 0 ? open_regular(by_target) : file;
}

/* A precompiled library has the settings that it was given, whatever a session asks for. */
static bool is_made_from(const struct manifest *manifest, const struct request *request,
                         bool is_precompiled) {
  if (!equals(manifest->model, request->model_digest.hex) ||
      !equals(manifest->given_weights, request->weights_digest.hex) ||
      !equals(manifest->settings, is_precompiled ? "" : request->settings_digest.hex))
    return false;
  for (size_t i = 0; i < manifest->external_data.count; i++) {
    struct digest digest;
    CLOSED int file = open_external_data(request, manifest->external_data.keys[i]);
    if (file < 0 || !digest_file(file, &digest) ||
        !equals(digest.hex, manifest->external_data.values[i]))
      return false;
  }
  return true;
}

static void close_listing(DIR **listing) {
  if (*listing)
    closedir(*listing);
}

/* The path of the library, whose manifest is then read, or NULL. */
static char *find_library(const struct request *request, bool is_precompiled,
                          struct manifest *manifest) {
  FREED char *folder =
      is_precompiled ? beside(own_path(), PRECOMPILED_FOLDER) : cache_folder("models");
  CLEANUP(close_listing) DIR *listing = folder ? opendir(folder) : NULL;
  for (struct dirent *entry; listing && (entry = readdir(listing));) {
    const char *suffix = strrchr(entry->d_name, '.');
    if (strncmp(entry->d_name, request->model_digest.hex, NAME_PREFIX) || !suffix ||
        !equals(suffix, ".so"))
      continue;
    FREED char *path = format("%s/%s", folder, entry->d_name);
    CLOSED int file = open_regular(path);
    if (read_manifest(file, manifest) && is_made_from(manifest, request, is_precompiled) &&
        (is_precompiled || is_sealed(path)))
      return copy_text(path);
  }
  return NULL;
}
