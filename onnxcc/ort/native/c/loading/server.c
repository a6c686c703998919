/* The server is a child process with onnxcc's Python in it. It compiles a model, or runs one that
 * no single standalone library covers. Each question and each reply follows its length. */

enum { CANCEL_CHECK_MILLISECONDS = 10 };

struct server {
  pid_t process; /* 0 if there is none */
  pid_t parent;  /* the child of a fork must start a server of its own */
  int socket;
};

static bool is_serving(const struct server *server) {
  return server->process && server->parent == getpid();
}

/* The server ends when its socket does, whatever it is doing. */
static void stop_server(struct server *server) {
  if (is_serving(server)) {
    shutdown(server->socket, SHUT_RDWR);
    (void)TEMP_FAILURE_RETRY(waitpid(server->process, NULL, 0));
  }
  if (server->process)
    close(server->socket);
  server->process = 0;
}

/* What is preloaded into the program, such as this library or a sanitiser, is not for Python. */
static char **server_environment(void) {
  char **kept = NULL;
  size_t count = 0;
  for (char **entry = environ; entry && *entry; entry++)
    if (!starts_with(*entry, "LD_PRELOAD="))
      *APPEND(kept, count) = *entry;
  *APPEND(kept, count) = NULL;
  return kept;
}

/* Starts the server with `socket` as its input. Gives 0, or the number of an error. */
static int spawn_server(pid_t *process, int socket) {
  if (getauxval(AT_SECURE)) /* a set-user-ID program must not run what its caller's PATH names */
    return EPERM;
  /* With -P, Python imports nothing from the current folder, which may be a model's. */
  char *python = (char *)variable("ONNXCC_PYTHON"), *serve = "--serve-libonnxruntime";
  char *module[] = {python, "-P", "-m", "onnxcc", serve, NULL}, *script[] = {"onnxcc", serve, NULL};
  char **command = python ? module : script;
  FREED char **environment = server_environment();
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t signals;
  sigset_t none, all;
  sigemptyset(&none), sigfillset(&all);
  posix_spawnattr_init(&signals);
  posix_spawnattr_setsigmask(&signals, &none);
  posix_spawnattr_setsigdefault(&signals, &all);
  posix_spawnattr_setflags(&signals, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  int error = posix_spawnp(process, *command, &files, &signals, command, environment);
  posix_spawnattr_destroy(&signals);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

/* `need` says in a message what the server was for. */
static OrtStatus *start_server(struct server *server, const char *need) {
  int ends[2];
  stop_server(server);
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
    return fail(ORT_FAIL, "%s, but onnxcc cannot be started: %m", need);
  pid_t process;
  int error = spawn_server(&process, ends[1]);
  close(ends[1]);
  if (!error) {
    *server = (struct server){process, getpid(), ends[0]};
    return NULL;
  }
  close(ends[0]);
  errno = error;
  return fail(ORT_FAIL,
              "%s, but onnxcc cannot be started (%m): put it on PATH, or set ONNXCC_PYTHON to the "
              "Python that has it",
              need);
}

/* Sends or receives `size` bytes. False if the server has gone, or `cancel` was set meanwhile. */
static bool transfer(const struct server *server, bool sends, void *data, size_t size,
                     const int32_t *cancel) {
  for (char *next = data; size && !is_set(cancel);) {
    struct pollfd wanted = {server->socket, sends ? POLLOUT : POLLIN, 0};
    poll(&wanted, 1, cancel ? CANCEL_CHECK_MILLISECONDS : -1);
    ssize_t count = sends ? send(server->socket, next, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                          : recv(server->socket, next, size, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
      return false;
    if (count > 0)
      next += count, size -= (size_t)count;
  }
  return !size;
}

/* A reply starts with an error code. After an error the rest is its message. */
static OrtStatus *ask(struct server *server, const struct message *question, struct message *reply,
                      const int32_t *cancel) {
  size_t size = question->size;
  if (question->is_broken)
    return out_of_memory(size);
  if (!transfer(server, true, &size, sizeof size, cancel) ||
      !transfer(server, true, question->data, size, cancel) ||
      !transfer(server, false, &size, sizeof size, cancel) || !extend(reply, size) ||
      !transfer(server, false, reply->data, size, cancel)) {
    stop_server(server);
    return reply->is_broken ? out_of_memory(size)
                            : fail(ORT_FAIL, "onnxcc's process ended without an answer");
  }
  OrtErrorCode code = (OrtErrorCode)take_number(reply);
  FREED char *problem = code ? take_text(reply) : NULL;
  return code ? CreateStatus(code, problem) : NULL;
}
