/* A model that is given as bytes may be a secret, so it is not cached. But many programs only read
 * a model's file and hand that over. Bytes that equal a file on the disk are no more secret than
 * that file, so they are opened as it is. Nor are bytes that were compiled into the program. */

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

static bool holds_at(const char *path, off_t offset, onnxcc_string bytes) {
  struct stat status;
  CLOSED int file = open_regular(path);
  if (file < 0 || fstat(file, &status) || is_nameless(path, &status))
    return false;
  char chunk[1 << 14];
  for (size_t done = 0, size; done < bytes.length; done += size) {
    size = bytes.length - done < sizeof chunk ? bytes.length - done : sizeof chunk;
    if (pread(file, chunk, size, offset + (off_t)done) != (ssize_t)size ||
        memcmp(chunk, bytes.data + done, size))
      return false;
  }
  return true;
}

/* The bytes are compared with the object's file, since a program may decrypt a model in place. */
static int embeds(struct dl_phdr_info *object, size_t size, void *wanted) {
  (void)size;
  const onnxcc_string *bytes = wanted;
  for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
       part++) {
    uintptr_t start = (uintptr_t)bytes->data - object->dlpi_addr - part->p_vaddr;
    if (part->p_type == PT_LOAD && start < part->p_filesz) {
      FREED char *path = realpath(*object->dlpi_name ? object->dlpi_name : "/proc/self/exe", NULL);
      return holds_at(path, (off_t)(part->p_offset + start), *bytes);
    }
  }
  return false;
}

/* Marks a request for bytes as embedded, or gives it the path of an equal file that was read. */
static void trace_origin(struct request *request) {
  request->is_embedded = dl_iterate_phdr(embeds, &request->bytes);
  for (size_t i = 0; i < LENGTH(opened_files) && !request->path; i++) {
    char *path = atomic_exchange(&opened_files[i], NULL);
    if (path && holds_model(path, request))
      request->path = copy_text(path), request->bytes = (onnxcc_string){0};
    if (!atomic_compare_exchange_strong(&opened_files[i], &(char *){NULL}, path))
      free(path);
  }
}
