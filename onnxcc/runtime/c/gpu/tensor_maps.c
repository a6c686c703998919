/* A context keeps the tensor map of each place in the host program that asks for one, and encodes
 * it again only when its address or its sizes change. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

struct kept_map {
  void *address; /* NULL until it is encoded */
  struct tensor_view view;
  int64_t words[TENSOR_MAP_WORDS];
};

/* Each is allocated alone, since a launch may hold on to one while it asks for the next. */
static struct kept_map *map_at(struct device *device, int64_t site) {
  if (site >= device->map_count) {
    int64_t count = 2 * site + 1;
    struct kept_map **maps = realloc(device->maps, (size_t)count * sizeof *maps);
    if (!maps)
      return NULL;
    memset(maps + device->map_count, 0, (size_t)(count - device->map_count) * sizeof *maps);
    device->maps = maps, device->map_count = count;
  }
  if (!device->maps[site])
    device->maps[site] = calloc(1, sizeof **device->maps);
  return device->maps[site];
}

const int64_t *onnxcc_rt_device_tensor_map(onnxcc_context *context, int64_t site, void *address,
                                           const struct tensor_view *view) {
  struct device *device = context->device;
  if (has_failed(context))
    return NULL;
  struct kept_map *map = map_at(device, site);
  if (!map)
    return out_of_memory(context, sizeof *map);
  if (map->address != address || memcmp(&map->view, view, sizeof *view)) {
    const char *problem = device->launcher->encode_map(device->queue, address, view, map->words);
    map->address = succeeded(context, problem) ? address : NULL;
    map->view = *view;
  }
  return map->words;
}

static void free_tensor_maps(struct device *device) {
  for (int64_t i = 0; i < device->map_count; i++)
    free(device->maps[i]);
  free(device->maps);
}
