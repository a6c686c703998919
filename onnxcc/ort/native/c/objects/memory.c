/* Descriptions of memory, and the allocator for the host. */

enum { NVIDIA = 0x10de };

struct OrtMemoryInfo {
  char name[64];
  OrtAllocatorType allocator;
  int id;
  OrtMemType type;
  OrtMemoryInfoDeviceType device;
  OrtDeviceMemoryType access;
  uint32_t vendor;
};

static const OrtMemoryInfo HOST_MEMORY = {.name = "Cpu"};

static OrtMemoryInfo gpu_memory(int id) {
  return (OrtMemoryInfo){"Cuda", .id = id, .device = OrtMemoryInfoDeviceType_GPU, .vendor = NVIDIA};
}

static bool is_on_gpu(const OrtMemoryInfo *memory) {
  return memory->device != OrtMemoryInfoDeviceType_CPU &&
         memory->access == OrtDeviceMemoryType_DEFAULT;
}

/* Any memory can be described, since bindings such as Node's describe all kinds when they start. */
static OrtStatus *require_usable(const OrtMemoryInfo *memory) {
  REQUIRE(memory);
  if (is_on_gpu(memory) && memory->vendor != NVIDIA)
    return refuse("onnxcc cannot use the memory '%s': it has the CPU's and CUDA's", memory->name);
  return NULL;
}

static OrtStatus *CreateMemoryInfo_V2(const char *name, OrtMemoryInfoDeviceType device,
                                      uint32_t vendor, int32_t id, OrtDeviceMemoryType access,
                                      size_t alignment, OrtAllocatorType allocator,
                                      OrtMemoryInfo **out) {
  (void)alignment;
  REQUIRE(name);
  OrtMemType type = access == OrtDeviceMemoryType_DEFAULT ? OrtMemTypeDefault : OrtMemTypeCPUOutput;
  *(*out = NEW(OrtMemoryInfo, 1)) =
      (OrtMemoryInfo){"", allocator, id, type, device, access, vendor};
  snprintf((*out)->name, sizeof(*out)->name, "%s", name);
  return NULL;
}

static OrtStatus *CreateMemoryInfo(const char *name, OrtAllocatorType allocator, int id,
                                   OrtMemType type, OrtMemoryInfo **out) {
  REQUIRE(name);
  OrtMemoryInfo kind = starts_with(name, HOST_MEMORY.name) ? HOST_MEMORY : gpu_memory(id);
  if (strstr(name, "Pinned"))
    kind.access = OrtDeviceMemoryType_HOST_ACCESSIBLE;
  uint32_t vendor = starts_with(name, "Cuda") ? NVIDIA : 0;
  TRY(CreateMemoryInfo_V2(name, kind.device, vendor, kind.id, kind.access, 0, allocator, out));
  (*out)->type = type;
  return NULL;
}

static OrtStatus *CreateCpuMemoryInfo(OrtAllocatorType allocator, OrtMemType type,
                                      OrtMemoryInfo **out) {
  return CreateMemoryInfo(HOST_MEMORY.name, allocator, 0, type, out);
}

static void ReleaseMemoryInfo(OrtMemoryInfo *memory) { free(memory); }

static OrtStatus *CompareMemoryInfo(const OrtMemoryInfo *a, const OrtMemoryInfo *b, int *out) {
  bool is_same = equals(a->name, b->name) && a->allocator == b->allocator && a->id == b->id &&
                 a->type == b->type && a->device == b->device && a->access == b->access;
  *out = is_same ? 0 : -1;
  return NULL;
}

GETTER(MemoryInfoGetName, OrtMemoryInfo, const char *, self->name)
GETTER(MemoryInfoGetId, OrtMemoryInfo, int, self->id)
GETTER(MemoryInfoGetMemType, OrtMemoryInfo, OrtMemType, self->type)
GETTER(MemoryInfoGetType, OrtMemoryInfo, OrtAllocatorType, self->allocator)

static void MemoryInfoGetDeviceType(const OrtMemoryInfo *memory, OrtMemoryInfoDeviceType *out) {
  *out = memory->device;
}

static OrtDeviceMemoryType MemoryInfoGetDeviceMemType(const OrtMemoryInfo *memory) {
  return memory->access;
}

static uint32_t MemoryInfoGetVendorId(const OrtMemoryInfo *memory) { return memory->vendor; }

static void *allocate_on_host(OrtAllocator *allocator, size_t bytes) {
  (void)allocator;
  return allocate_aligned(bytes);
}

static void free_on_host(OrtAllocator *allocator, void *data) {
  (void)allocator;
  free_aligned(data);
}

static const OrtMemoryInfo *host_memory(const OrtAllocator *allocator) {
  (void)allocator;
  return &HOST_MEMORY;
}

enum { ALLOCATOR_VERSION = 18 }; /* the API's version that added `Reserve` */

static OrtAllocator host_allocator = {.version = ALLOCATOR_VERSION,
                                      .Alloc = allocate_on_host,
                                      .Free = free_on_host,
                                      .Info = host_memory,
                                      .Reserve = allocate_on_host};

static OrtStatus *GetAllocatorWithDefaultOptions(OrtAllocator **out) {
  *out = &host_allocator;
  return NULL;
}

static OrtStatus *GetSharedAllocator(OrtEnv *env, const OrtMemoryInfo *memory, OrtAllocator **out) {
  (void)env;
  REQUIRE(memory);
  *out = is_on_gpu(memory) ? NULL : &host_allocator;
  return NULL;
}

static OrtStatus *AllocatorAlloc(OrtAllocator *allocator, size_t bytes, void **out) {
  REQUIRE(allocator);
  *out = allocator->Alloc(allocator, bytes);
  return *out || !bytes ? NULL : out_of_memory(bytes);
}

static OrtStatus *AllocatorFree(OrtAllocator *allocator, void *data) {
  REQUIRE(allocator);
  allocator->Free(allocator, data);
  return NULL;
}

static OrtStatus *AllocatorGetInfo(const OrtAllocator *allocator, const OrtMemoryInfo **out) {
  REQUIRE(allocator);
  *out = allocator->Info(allocator);
  return NULL;
}

/* An allocator that keeps no statistics gives no pairs. */
static OrtStatus *AllocatorGetStats(const OrtAllocator *allocator, OrtKeyValuePairs **out) {
  (void)allocator;
  CreateKeyValuePairs(out);
  return NULL;
}

/* A copy of `text` that the caller frees with its own allocator. */
static OrtStatus *give_text(OrtAllocator *allocator, const char *text, char **out) {
  TRY(AllocatorAlloc(allocator, strlen(text) + 1, (void **)out));
  strcpy(*out, text);
  return NULL;
}

/* Stands for the objects that configure what onnxcc does not have: arenas and shared packing. */
static char placeholder;

static OrtStatus *CreateArenaCfgV2(const char *const *keys, const size_t *values, size_t count,
                                   OrtArenaCfg **out) {
  (void)keys, (void)values, (void)count;
  *out = (OrtArenaCfg *)&placeholder;
  return NULL;
}

static OrtStatus *CreateArenaCfg(size_t limit, int growth, int first_chunk, int waste,
                                 OrtArenaCfg **out) {
  (void)limit, (void)growth, (void)first_chunk, (void)waste;
  return CreateArenaCfgV2(NULL, NULL, 0, out);
}

static OrtStatus *CreatePrepackedWeightsContainer(OrtPrepackedWeightsContainer **out) {
  *out = (OrtPrepackedWeightsContainer *)&placeholder;
  return NULL;
}
