/* A model that is given as bytes may be a secret, so it is not cached. But many programs only read
 * a model's file and hand that over. Bytes that equal a file on the disk are no more secret than
 * that file, so they are opened as it is. */

static char *_Atomic opened_files[64]; /* the latest. Whoever takes one out owns it */

void note_opened_file(const char *path) {
  static atomic_size_t next;
  const char *suffix = strrchr(path, '.');
  if (suffix && equals(suffix, ".onnx"))
    free(atomic_exchange(&opened_files[next++ % LENGTH(opened_files)], absolute(path)));
}

static bool holds_model(const char *path, const struct request *request) {
  struct stat status;
  struct digest digest;
  CLOSED int file = open_regular(path);
  return file >= 0 && fstat(file, &status) == 0 && !is_nameless(path, &status) &&
         (size_t)status.st_size == request->bytes.length && digest_file(file, &digest) &&
         equals(digest.hex, request->model_digest.hex);
}

/* Gives a request for bytes the path of a file with the same contents, if the program read one. */
static void trace_origin(struct request *request) {
  for (size_t i = 0; i < LENGTH(opened_files) && !request->path; i++) {
    char *path = atomic_exchange(&opened_files[i], NULL);
    if (path && holds_model(path, request))
      request->path = copy_text(path), request->bytes = (onnxcc_string){0};
    if (!atomic_compare_exchange_strong(&opened_files[i], &(char *){NULL}, path))
      free(path);
  }
}
