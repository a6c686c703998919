/* The CPU quota that Linux's control groups put on a process, in version 1 or 2. */
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* Reads the numbers in a file. A number that the file lacks keeps its value. */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  FILE *file = open_in(folder, name);
  if (!file)
    return;
  if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1)
    *first = 0;
  fclose(file);
}

static bool lists_cpu(const char *list) {
  for (const char *at = list; (at = strstr(at, "cpu")); at++)
    if ((at == list || at[-1] == ',') && (at[3] == ',' || at[3] == '\0'))
      return true;
  return false;
}

/* The process's group in the unified hierarchy, or in that of the CPU controller. */
static bool find_group(const char *process, bool is_unified, char group[PATH_MAX]) {
  FILE *file = open_in(process, "cgroup");
  bool is_found = false;
  for (char line[PATH_MAX]; file && !is_found && fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
    if ((is_found = path && (is_unified ? !*controllers : lists_cpu(controllers))))
      strcpy(group, path);
  }
  if (file)
    fclose(file);
  return is_found;
}

/* A group is bound by its own quota and by those of the groups above it. */
static int within_groups(const char *mount, const char *group, int cpus) {
  char folder[PATH_MAX];
  if (snprintf(folder, sizeof folder, "%s%s", mount, group) >= PATH_MAX)
    return cpus;
  for (char *end = strchr(folder, '\0'); end && end >= folder + strlen(mount);
       end = strrchr(folder, '/')) {
    *end = '\0';
    long long quota = 0, period = 0;
    read_numbers(folder, "cpu.max", &quota, &period);
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
    if (quota > 0 && period > 0 && (quota - 1) / period < cpus)
      cpus = (int)((quota - 1) / period) + 1;
  }
  return cpus;
}

/* The table of mounts spells a space or a backslash in octal. */
static char *unescaped(char *path) {
  char *to = path;
  for (const char *from = path; *from; to++) {
    unsigned code;
    bool is_escape = *from == '\\' && strlen(from) > 3 && sscanf(from + 1, "%3o", &code) == 1;
    *to = is_escape ? (char)code : *from;
    from += is_escape ? 4 : 1;
  }
  *to = '\0';
  return path;
}

static int within_mount(const char *process, char *line, int cpus) {
  char *filesystem = strstr(line, " - "), group[PATH_MAX];
  if (!filesystem)
    return cpus;
  filesystem += strlen(" - ");
  const char *type = strsep(&filesystem, " ");
  strsep(&filesystem, " ");
  const char *options = strsep(&filesystem, "\n");
  bool is_unified = strcmp(type, "cgroup2") == 0;
  if (!(is_unified || (strcmp(type, "cgroup") == 0 && options && lists_cpu(options))) ||
      !find_group(process, is_unified, group))
    return cpus;
  for (int field = 0; field < 3; field++)
    strsep(&line, " ");
  char *root = strsep(&line, " "), *mount = strsep(&line, " ");
  if (!mount)
    return cpus;
  /* A container's mount shows only the groups under `root`. */
  size_t hidden = strcmp(unescaped(root), "/") == 0 ? 0 : strlen(root);
  bool is_shown = strncmp(group, root, hidden) == 0 && (group[hidden] == '/' || !group[hidden]);
  return within_groups(unescaped(mount), is_shown ? group + hidden : "", cpus);
}

/* `cpus`, or the quota rounded up if that is less. `process` is a folder like /proc/self. */
static int within_cpu_quota(const char *process, int cpus) {
  FILE *mounts = open_in(process, "mountinfo");
  if (!mounts)
    return cpus;
  char *line = NULL;
  for (size_t capacity = 0; getline(&line, &capacity, mounts) > 0;)
    cpus = within_mount(process, line, cpus);
  free(line);
  fclose(mounts);
  return cpus;
}
