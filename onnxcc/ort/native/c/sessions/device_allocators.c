/* Allocators that belong to a session. Memory on a GPU comes from the session's library. */

struct device_allocator {
  OrtAllocator api;
  OrtMemoryInfo memory;
  OrtSession *session;
  pthread_mutex_t lock;
  onnxcc_value *blocks;
  size_t count;
};

static void *allocate_on_device(OrtAllocator *api, size_t bytes) {
  struct device_allocator *allocator = (struct device_allocator *)api;
  bool (*lend)(onnxcc_context *, onnxcc_value *, int64_t) =
      (__typeof__(lend))allocator->session->library->binding("lend-value-1");
  onnxcc_context *context;
  OrtStatus *failure = take_context(allocator->session, &context);
  if (failure)
    return ReleaseStatus(failure), NULL;
  onnxcc_value block = ONNXCC_VALUE_INIT;
  bool is_lent = bytes <= INT64_MAX / 2 && lend(context, &block, (int64_t)bytes);
  return_context(allocator->session, context);
  pthread_mutex_lock(&allocator->lock);
  if (is_lent)
    *APPEND(allocator->blocks, allocator->count) = block;
  pthread_mutex_unlock(&allocator->lock);
  return block.data;
}

static void free_on_device(OrtAllocator *api, void *data) {
  struct device_allocator *allocator = (struct device_allocator *)api;
  pthread_mutex_lock(&allocator->lock);
  for (size_t i = 0; i < allocator->count; i++) {
    if (allocator->blocks[i].data == data) {
      allocator->session->library->value_free(&allocator->blocks[i]);
      allocator->blocks[i] = allocator->blocks[--allocator->count];
      break;
    }
  }
  pthread_mutex_unlock(&allocator->lock);
}

static const OrtMemoryInfo *device_memory(const OrtAllocator *api) {
  return &((const struct device_allocator *)api)->memory;
}

static OrtStatus *CreateAllocator(const OrtSession *session, const OrtMemoryInfo *memory,
                                  OrtAllocator **out) {
  REQUIRE(session);
  TRY(require_usable(memory));
  if (!is_on_gpu(memory))
    return GetAllocatorWithDefaultOptions(out);
  if (!uses_gpu(session) || memory->id != session->context_options.device_id)
    return refuse("the session has no allocator for GPU %d: it has no work there", memory->id);
  struct device_allocator *allocator = NEW(struct device_allocator, 1);
  *allocator = (struct device_allocator){{.version = ALLOCATOR_VERSION,
                                          .Alloc = allocate_on_device,
                                          .Free = free_on_device,
                                          .Info = device_memory,
                                          .Reserve = allocate_on_device},
                                         *memory,
                                         retain_session(session),
                                         .lock = PTHREAD_MUTEX_INITIALIZER};
  *out = &allocator->api;
  return NULL;
}

static void ReleaseAllocator(OrtAllocator *api) {
  if (!api || api->Alloc != allocate_on_device)
    return;
  struct device_allocator *allocator = (struct device_allocator *)api;
  while (allocator->count)
    free_on_device(api, allocator->blocks->data);
  ReleaseSession(allocator->session);
  free(allocator->blocks);
  free(allocator);
}
