/* TMA: tensor maps, with the rules that cuda.h gives for them, and `cp.async.bulk.tensor`. */
#include <inttypes.h>
#include <string.h>

#include "simulator.h"

enum { LONGEST_BOX = 256, TENSOR_MAP_BYTES = 8 * TENSOR_MAP_WORDS, TENSOR_MAP_MARK = 0x70616d74 };

/* The simulator's own use of the bytes of a `CUtensorMap`. The contiguous axis is the first. */
struct tensor_map {
  uint32_t mark, rank, swizzle_bytes;
  uint16_t box[MOST_MAP_AXES];
  uintptr_t address;
  int64_t sizes[MOST_MAP_AXES], strides[MOST_MAP_AXES];
};
_Static_assert(sizeof(struct tensor_map) <= TENSOR_MAP_BYTES, "it must fit");

static const char *broken_rule(uintptr_t address, const struct tensor_view *view) {
  int64_t line_bytes = view->box[0] * view->element_bytes, swizzle = view->swizzle_bytes;
  if (view->rank < 1 || view->rank > MOST_MAP_AXES) return "have 1 to 5 axes";
  if (address % LINE) return "start at a multiple of 16 bytes";
  for (int64_t axis = 0; axis < view->rank; axis++) {
    if (view->sizes[axis] < 1 || view->sizes[axis] > INT64_C(1) << 31)
      return "have sizes from 1 to 2^31";
    if (axis && (view->strides[axis - 1] % LINE || view->strides[axis - 1] >> 40))
      return "have strides that are multiples of 16 bytes below 2^40";
    if (view->box[axis] < 1 || view->box[axis] > LONGEST_BOX)
      return "have a box with sizes from 1 to 256";
  }
  if (line_bytes % LINE) return "have a box whose lines are multiples of 16 bytes";
  if (swizzle && swizzle != 32 && swizzle != 64 && swizzle != 128)
    return "have a swizzle of 32, 64 or 128 bytes, or none";
  /* The driver takes shorter lines too, but the manual does not say how they are laid out. */
  return swizzle && line_bytes != swizzle ? "have a box whose lines fill its swizzle" : NULL;
}

static const char *encode_map(void *queue, void *address, const struct tensor_view *view,
                              int64_t words[TENSOR_MAP_WORDS]) {
  (void)queue;
  const char *rule = broken_rule((uintptr_t)address, view);
  if (rule) return complain("a tensor map must %s", rule);
  struct tensor_map map = {TENSOR_MAP_MARK, view->rank, .address = (uintptr_t)address};
  map.swizzle_bytes = view->swizzle_bytes ? view->swizzle_bytes : LINE;
  for (int64_t axis = 0; axis < view->rank; axis++) {
    map.sizes[axis] = view->sizes[axis], map.box[axis] = view->box[axis];
    map.strides[axis] = axis ? view->strides[axis - 1] : view->element_bytes;
  }
  memcpy(memset(words, 0, TENSOR_MAP_BYTES), &map, sizeof map);
  return NULL;
}

/* A map is a kernel's parameter, which the host holds, or lies in global memory. */
static struct tensor_map read_tensor_map(struct block *block, uintptr_t address, uint32_t rank) {
  struct tensor_map map;
  const void *bytes = region_of(address) < REGIONS
                          ? global_bytes(block, "tensor map", address, TENSOR_MAP_BYTES, 64)
                          : (const void *)address;
  memcpy(&map, bytes, sizeof map);
  if (map.mark != TENSOR_MAP_MARK) fault(block, "a tensor copy was given no tensor map");
  if (map.rank != rank) fault(block, "%u coordinates for a tensor map of %u axes", rank, map.rank);
  return map;
}

/* Reads one line of the box at `corner`, with zeros for what lies outside the tensor. */
static void read_line(struct block *block, const struct tensor_map *map, const int64_t *corner,
                      int64_t number, uint8_t *line) {
  int64_t element = map->strides[0], start = 0;
  memset(line, 0, map->box[0] * element);
  for (uint32_t axis = 1; axis < map->rank; number /= map->box[axis++]) {
    int64_t at = corner[axis] + number % map->box[axis];
    if (at < 0 || at >= map->sizes[axis]) return;
    start += at * map->strides[axis];
  }
  int64_t first = corner[0] < 0 ? 0 : corner[0], end = corner[0] + map->box[0];
  int64_t bytes = ((end < map->sizes[0] ? end : map->sizes[0]) - first) * element;
  if (bytes <= 0) return;
  uintptr_t source = map->address + start + first * element;
  memcpy(line + (first - corner[0]) * element,
         global_bytes(block, "tensor copy", source, bytes, LINE), bytes);
}

/* Each coordinate is the first 32 bits of a word of 64. The data is written at once, but counts as
 * in flight until a wait has seen the barrier's phase end. */
void onnxcc_simulator_copy_tensor(struct block *block, int32_t site, uint32_t destination,
                                  uintptr_t map_address, uint32_t barrier_address, uint32_t rank,
                                  const int32_t *coordinates) {
  (void)site;
  const struct tensor_map map = read_tensor_map(block, map_address, rank);
  int64_t corner[MOST_MAP_AXES], bytes = map.strides[0], line_bytes = map.box[0] * map.strides[0];
  for (uint32_t axis = 0; axis < rank; axis++)
    corner[axis] = coordinates[2 * axis], bytes *= map.box[axis];
  if (corner[0] * map.strides[0] % LINE)
    fault(block, "a box starts at element %" PRId64 ", which is no multiple of 16 bytes",
          corner[0]);
  int64_t offset =
      shared_offset(block, "tensor copy", from_window(destination), bytes, 8 * map.swizzle_bytes);

  struct mbarrier *barrier = enter_phase(block, barrier_address, "a tensor copy");
  if (barrier->fenced == NEVER || is_concurrent(block, barrier->fenced))
    fault(block, "missing fence: no fence.mbarrier_init shows the mbarrier at offset %" PRId64
          " to a tensor copy", barrier->offset);
  if (barrier->box_count == MOST_BOXES) fault(block, "too many copies in one phase to simulate");
  require_visible(block, "tensor copy", offset, bytes, block->running, 1);
  write_shared(block, offset, bytes, NULL);
  barrier->boxes[barrier->box_count++] = (struct box){offset, bytes};

  uint8_t line[LONGEST_BOX * sizeof(double)];
  for (int64_t number = 0; number < bytes / line_bytes; number++) {
    read_line(block, &map, corner, number, line);
    for (int64_t at = 0; at < line_bytes; at += LINE)
      memcpy(block->shared.data + swizzled(offset + number * line_bytes + at, map.swizzle_bytes),
             line + at, LINE);
  }
  barrier->copied_bytes += bytes;
  settle(block, barrier);
}
