/* Reads onnxcc's cache by the rules of the package onnxcc/cache, so that a warm start needs no
 * Python: which files to trust, their seals, and the notes that spare hashing a large file. */

enum { SMALLEST_NOTED = 1 << 22, COARSE_TICK_SECONDS = 2 };

static const char *variable(const char *name) {
  const char *value = secure_getenv(name);
  return value && *value ? value : NULL;
}

static bool is_private(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && (status.st_uid == geteuid() || status.st_uid == 0) &&
         !(status.st_mode & (S_IWGRP | S_IWOTH));
}

/* The path of one of the cache's folders, or NULL if it is absent or others can write to it. */
static char *cache_folder(const char *name) {
  const char *own = variable("ONNXCC_CACHE"), *all = variable("XDG_CACHE_HOME"),
             *home = variable("HOME");
  FREED char *root = own    ? copy_text(own)
                     : all  ? format("%s/onnxcc", all)
                     : home ? format("%s/.cache/onnxcc", home)
                            : NULL;
  FREED char *folder = root ? format("%s/%s", root, name) : NULL;
  return folder && is_private(root) && is_private(folder) ? realpath(folder, NULL) : NULL;
}

static int64_t nanoseconds(struct timespec time) {
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Opens a regular file, or gives -1. preload.c would take a call of `open` for the program's. */
static int open_regular(const char *path) {
  struct stat status;
  bool is_regular = path && stat(path, &status) == 0 && S_ISREG(status.st_mode);
  return is_regular ? openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC) : -1;
}

/* Reads the start of a note or a seal, and counts that as a use. */
static bool read_note(const char *path, char *text, size_t room) {
  CLOSED int note = open_regular(path);
  ssize_t length = note < 0 ? 0 : read(note, text, room - 1);
  if (length <= 0)
    return false;
  futimens(note, NULL);
  text[length] = '\0';
  return true;
}

/* Whether a cached library is as it was written. The server looks closer at one that is not. */
static bool is_sealed(const char *library) {
  struct stat status;
  if (!is_private(library) || stat(library, &status))
    return false;
  FREED char *path = format("%.*s.seal", (int)(strlen(library) - strlen(".so")), library);
  FREED char *expected =
      format("%jd@%" PRId64 " ", (intmax_t)status.st_size, nanoseconds(status.st_mtim));
  char seal[128];
  return read_note(path, seal, sizeof seal) && starts_with(seal, expected);
}

/* A digest of all that changes when a file is written, spelled as digests.py spells it. */
static struct digest stamp_of(int file, struct stat *status) {
  if (fstat(file, status))
    *status = (struct stat){0};
  FREED char *text = format("('flushed', (%ju, %ju, %jd, %" PRId64 ", %" PRId64 "))",
                            (uintmax_t)status->st_dev, (uintmax_t)status->st_ino,
                            (intmax_t)status->st_size, nanoseconds(status->st_mtim),
                            nanoseconds(status->st_ctim));
  return digest_of(text, strlen(text));
}

/* Whether every later write changes the file's stamp. stamps.py gives the reasons. */
static bool has_reliable_stamp(int file, const struct stat *status) {
  enum { TMPFS = 0x01021994, RAMFS = (int)0x858458f6, HUGETLBFS = (int)0x958458f6 };
  struct statfs system;
  if (fstatfs(file, &system) || time(NULL) <= status->st_ctime + COARSE_TICK_SECONDS)
    return false;
  int type = (int)system.f_type;
  return type != TMPFS && type != RAMFS && type != HUGETLBFS && fsync(file) == 0;
}

static bool hash_contents(int file, struct digest *digest) {
  enum { CHUNK = 1 << 17 };
  FREED char *chunk = or_abort(malloc(CHUNK));
  struct sha256 hash = FRESH_HASH;
  ssize_t count;
  while ((count = TEMP_FAILURE_RETRY(pread(file, chunk, CHUNK, (off_t)hash.length))) > 0)
    absorb(&hash, chunk, (size_t)count);
  *digest = finish_hash(&hash);
  return count == 0;
}

/* The digest of a regular file's contents, which are read only if its stamp is new. */
static bool digest_file(int file, struct digest *digest) {
  struct stat status;
  struct digest stamp = stamp_of(file, &status);
  FREED char *notes = status.st_size >= SMALLEST_NOTED ? cache_folder("digests") : NULL;
  FREED char *path = notes ? format("%s/%s.digest", notes, stamp.hex) : NULL;
  if (read_note(path, digest->hex, sizeof digest->hex) &&
      strspn(digest->hex, "0123456789abcdef") == DIGEST_LENGTH)
    return true;
  bool is_reliable = path && has_reliable_stamp(file, &status);
  if (!hash_contents(file, digest))
    return false;
  if (is_reliable && equals(stamp_of(file, &status).hex, stamp.hex)) {
    CLOSED int note = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (note >= 0)
      dprintf(note, "%s", digest->hex);
  }
  return true;
}
