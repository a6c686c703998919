/* The KV caches of a context, on the GPU if it has one. They grow geometrically, so a model with a
 * long context needs only the memory, and the address space, of the text at hand. */
#include "state.h"

enum { SPARE_ROWS = 256, ROW_MULTIPLE = 64 };

/* A cache as `blocks` runs of rows, such as one for each head. `axis` counts the rows. */
struct cache_layout {
  int64_t axis, blocks, row_bytes;
};

static size_t cache_count(void) { return onnxcc_output_count() - FIRST_CACHE_OUTPUT; }

static struct cache_layout cache_layout(size_t index) {
  const onnxcc_port *port = onnxcc_input(FIRST_CACHE_INPUT + index);
  struct cache_layout layout = {0, 1, type_size(port->type)};
  for (; layout.axis < port->rank - 1 && port->shape[layout.axis] >= 0; layout.axis++)
    layout.blocks *= port->shape[layout.axis];
  for (int64_t axis = layout.axis + 1; axis < port->rank; axis++)
    layout.row_bytes *= port->shape[axis];
  return layout;
}

static void allocate_cache(onnxcc_context *context, struct slot *cache, int64_t bytes) {
#ifdef WITH_DEVICE
  grow_on_device(context, cache, bytes, 0);
#else
  if (bytes > MAX_BYTES || !(cache->data = system_allocate_pages((size_t)bytes)))
    out_of_memory(context, bytes);
  else
    context->workspace_bytes[ONNXCC_CPU] += cache->capacity = bytes;
#endif
}

static void copy_rows(onnxcc_context *context, char *destination, const char *source,
                      int64_t bytes) {
#ifdef WITH_DEVICE
  onnxcc_rt_device_copy(context, destination, source, bytes);
#else
  onnxcc_rt_copy(context, destination, source, bytes);
#endif
}

static void free_cache(onnxcc_context *context, struct slot *cache) {
  if (!cache->data)
    return;
#ifdef WITH_DEVICE
  if (are_devices_inherited())
    return;
  wait_for_device(context);
  free_device_slot(context, cache);
#else
  system_free_pages(cache->data, (size_t)cache->capacity);
  context->workspace_bytes[ONNXCC_CPU] -= cache->capacity;
#endif
}

static void free_caches(onnxcc_context *context, struct slot *caches) {
  for (size_t i = 0; caches && i < cache_count(); i++)
    free_cache(context, &caches[i]);
  free(caches);
}

static void move_cache(onnxcc_context *context, size_t index, char *destination, int64_t capacity) {
  struct generation *own = context->generation;
  struct cache_layout layout = cache_layout(index);
  for (int64_t block = 0; own->cached && block < layout.blocks; block++)
    copy_rows(context, destination + block * capacity * layout.row_bytes,
              own->caches[index].data + block * own->capacity * layout.row_bytes,
              own->cached * layout.row_bytes);
  if (own->caches)
    free_cache(context, &own->caches[index]);
}

static void bind_cache(onnxcc_context *context, size_t index) {
  struct generation *own = context->generation;
  const onnxcc_port *port = onnxcc_input(FIRST_CACHE_INPUT + index);
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.device = own->caches[index].is_on_device ? ONNXCC_CUDA : ONNXCC_CPU;
  value.type = (int32_t)port->type;
  value.rank = port->rank;
  memcpy(value.shape, port->shape, (size_t)port->rank * sizeof *port->shape);
  value.shape[cache_layout(index).axis] = own->capacity;
  value.data = own->caches[index].data;
  own->inputs[FIRST_CACHE_INPUT + index] = own->targets[FIRST_CACHE_OUTPUT + index] = value;
}

static onnxcc_status reserve_caches(onnxcc_context *context, int64_t rows) {
  struct generation *own = context->generation;
  if (rows <= own->capacity)
    return ONNXCC_OK;
  int64_t roomy = (rows + rows / 2 + SPARE_ROWS) / ROW_MULTIPLE * ROW_MULTIPLE;
  int64_t capacity = least(roomy, own->options.context_length);
  struct slot *larger = calloc(cache_count() + 1, sizeof *larger);
  if (!larger)
    out_of_memory(context, (int64_t)(cache_count() * sizeof *larger));
  for (size_t i = 0; i < cache_count() && !has_failed(context); i++) {
    struct cache_layout layout = cache_layout(i);
    allocate_cache(context, &larger[i], layout.blocks * capacity * layout.row_bytes);
  }
  if (has_failed(context)) {
    free_caches(context, larger);
    return status_of(context);
  }
  /* Each old cache is freed as soon as it is copied, so the rows are never in memory twice. */
  for (size_t i = 0; i < cache_count(); i++)
    move_cache(context, i, larger[i].data, capacity);
  free(own->caches);
  own->caches = larger;
  own->capacity = capacity;
  for (size_t i = 0; i < cache_count(); i++)
    bind_cache(context, i);
  if (has_failed(context))
    own->cached = 0;
  return status_of(context);
}
