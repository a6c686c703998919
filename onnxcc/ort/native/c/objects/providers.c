/* The choice of providers. As in ONNX Runtime, appending one that cannot run here fails, which is
 * how programs learn to try the next. */

static const char CPU_PROVIDER[] = "CPUExecutionProvider",
                  CUDA_PROVIDER[] = "CUDAExecutionProvider",
                  OPENVINO_PROVIDER[] = "OpenVINOExecutionProvider";
static const char DEVICE_KEY[] = "device_id", STREAM_KEY[] = "user_compute_stream";

struct OrtHardwareDevice {
  OrtHardwareDeviceType type;
  uint32_t vendor_id;
  const char *vendor;
};

struct OrtEpDevice {
  const char *provider;
  OrtHardwareDevice hardware;
  OrtMemoryInfo memory;
};

enum { MAX_GPUS = 64 };

/* The CPU, and then each GPU. */
static OrtEpDevice devices[1 + MAX_GPUS];
static const OrtEpDevice *device_list[1 + MAX_GPUS];
static int found_gpus;

static void find_devices(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  int (*start)(unsigned) = driver ? (int (*)(unsigned))dlsym(driver, "cuInit") : NULL;
  int (*count)(int *) = driver ? (int (*)(int *))dlsym(driver, "cuDeviceGetCount") : NULL;
  if (!start || !count || start(0) || count(&found_gpus))
    found_gpus = 0;
  found_gpus = found_gpus < MAX_GPUS ? found_gpus : MAX_GPUS;
  devices[0] = (OrtEpDevice){CPU_PROVIDER, {OrtHardwareDeviceType_CPU, 0, ""}, HOST_MEMORY};
  for (int id = 0; id < found_gpus; id++)
    devices[1 + id] =
        (OrtEpDevice){CUDA_PROVIDER, {OrtHardwareDeviceType_GPU, NVIDIA, "NVIDIA"}, gpu_memory(id)};
  for (int i = 0; i <= found_gpus; i++)
    device_list[i] = &devices[i];
}

static int gpu_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_devices);
  return found_gpus;
}

static OrtStatus *GetAvailableProviders(char ***out, int *count) {
  static const char *const NAMES[] = {CUDA_PROVIDER, CPU_PROVIDER};
  *count = gpu_count() ? 2 : 1;
  *out = (char **)NAMES + LENGTH(NAMES) - *count;
  return NULL;
}

static const OrtKeyValuePairs *settings_of(const OrtSessionOptions *options, const char *provider) {
  for (size_t i = 0; i < options->provider_count; i++)
    if (options->providers[i].name == provider)
      return &options->providers[i].settings;
  return &NO_PAIRS;
}

static OrtStatus *append_provider(OrtSessionOptions *options, const char *name,
                                  const OrtKeyValuePairs *settings) {
  REQUIRE(options);
  int64_t id = number_in(settings, DEVICE_KEY);
  if (name == CUDA_PROVIDER && !number_in(settings, "simulate") && (id < 0 || id >= gpu_count()))
    return fail(ORT_FAIL, "%s is not available: NVIDIA's driver is missing, or has no GPU %" PRId64,
                name, id);
  *APPEND(options->providers, options->provider_count) =
      (struct provider){name, copy_pairs(settings)};
  return NULL;
}

static OrtStatus *SessionOptionsAppendExecutionProvider(OrtSessionOptions *options,
                                                        const char *name, const char *const *keys,
                                                        const char *const *values, size_t count) {
  REQUIRE(name);
  const char *const known[] = {CPU_PROVIDER, CUDA_PROVIDER, OPENVINO_PROVIDER};
  FREED char *in_full = format("%sExecutionProvider", name);
  CLEANUP(clear_pairs) OrtKeyValuePairs settings = {0};
  TRY(add_pairs(&settings, keys, values, count));
  for (size_t i = 0; i < LENGTH(known); i++)
    if (strcasecmp(known[i], name) == 0 || strcasecmp(known[i], in_full) == 0)
      return append_provider(options, known[i], &settings);
  return refuse("onnxcc has no provider '%s': choose CPU, CUDA or OpenVINO", name);
}

static OrtStatus *SessionOptionsAppendExecutionProvider_OpenVINO_V2(OrtSessionOptions *options,
                                                                    const char *const *keys,
                                                                    const char *const *values,
                                                                    size_t count) {
  return SessionOptionsAppendExecutionProvider(options, OPENVINO_PROVIDER, keys, values, count);
}

static OrtStatus *
SessionOptionsAppendExecutionProvider_OpenVINO(OrtSessionOptions *options,
                                               const OrtOpenVINOProviderOptions *settings) {
  REQUIRE(settings);
  return SessionOptionsAppendExecutionProvider_OpenVINO_V2(
      options, &(const char *){"device_type"}, &settings->device_type, !!settings->device_type);
}

static OrtStatus *SessionOptionsAppendExecutionProvider_CUDA(OrtSessionOptions *options,
                                                             const OrtCUDAProviderOptions *given) {
  REQUIRE(given);
  CLEANUP(clear_pairs) OrtKeyValuePairs settings = {0};
  add_number(&settings, DEVICE_KEY, given->device_id);
  if (given->has_user_compute_stream)
    add_number(&settings, STREAM_KEY, (intptr_t)given->user_compute_stream);
  return append_provider(options, CUDA_PROVIDER, &settings);
}

void *append_cpu_provider(void *options, int uses_arena) {
  (void)uses_arena;
  return append_provider(options, CPU_PROVIDER, &NO_PAIRS);
}

void *append_cuda_provider(void *options, int device_id) {
  return SessionOptionsAppendExecutionProvider_CUDA(
      options, &(OrtCUDAProviderOptions){.device_id = device_id});
}

struct OrtCUDAProviderOptionsV2 {
  OrtKeyValuePairs settings;
};

static OrtStatus *CreateCUDAProviderOptions(OrtCUDAProviderOptionsV2 **out) {
  *out = NEW(OrtCUDAProviderOptionsV2, 1);
  return NULL;
}

static void ReleaseCUDAProviderOptions(OrtCUDAProviderOptionsV2 *cuda) {
  if (cuda)
    clear_pairs(&cuda->settings);
  free(cuda);
}

static OrtStatus *UpdateCUDAProviderOptions(OrtCUDAProviderOptionsV2 *cuda, const char *const *keys,
                                            const char *const *values, size_t count) {
  return add_pairs(&cuda->settings, keys, values, count);
}

static OrtStatus *UpdateCUDAProviderOptionsWithValue(OrtCUDAProviderOptionsV2 *cuda,
                                                     const char *key, void *value) {
  add_number(&cuda->settings, key, (intptr_t)value);
  return NULL;
}

static OrtStatus *GetCUDAProviderOptionsByName(const OrtCUDAProviderOptionsV2 *cuda,
                                               const char *key, void **out) {
  *out = (void *)(intptr_t)number_in(&cuda->settings, key);
  return NULL;
}

static OrtStatus *GetCUDAProviderOptionsAsString(const OrtCUDAProviderOptionsV2 *cuda,
                                                 OrtAllocator *allocator, char **out) {
  FREED char *text = copy_text("");
  for (size_t i = 0; i < cuda->settings.count; i++) {
    FREED char *start = text;
    text =
        format("%s%s%s=%s", start, i ? ";" : "", cuda->settings.keys[i], cuda->settings.values[i]);
  }
  return give_text(allocator, text, out);
}

static OrtStatus *
SessionOptionsAppendExecutionProvider_CUDA_V2(OrtSessionOptions *options,
                                              const OrtCUDAProviderOptionsV2 *cuda) {
  REQUIRE(cuda);
  return append_provider(options, CUDA_PROVIDER, &cuda->settings);
}

static OrtStatus *GetEpDevices(const OrtEnv *env, const OrtEpDevice *const **out, size_t *count) {
  (void)env;
  *count = 1 + (size_t)gpu_count(), *out = device_list;
  return NULL;
}

static OrtStatus *SessionOptionsAppendExecutionProvider_V2(
    OrtSessionOptions *options, OrtEnv *env, const OrtEpDevice *const *chosen, size_t chosen_count,
    const char *const *keys, const char *const *values, size_t count) {
  (void)env;
  if (chosen_count != 1)
    return refuse("a provider takes one device, not %zu", chosen_count);
  CLEANUP(clear_pairs) OrtKeyValuePairs settings = {0};
  TRY(add_pairs(&settings, keys, values, count));
  add_number(&settings, DEVICE_KEY, chosen[0]->memory.id);
  return append_provider(options, chosen[0]->provider, &settings);
}

static OrtStatus *SessionOptionsSetEpSelectionPolicy(OrtSessionOptions *options,
                                                     OrtExecutionProviderDevicePolicy policy) {
  bool wants_gpu = policy == OrtExecutionProviderDevicePolicy_PREFER_GPU ||
                   policy == OrtExecutionProviderDevicePolicy_MAX_PERFORMANCE;
  return wants_gpu && gpu_count() ? append_cuda_provider(options, 0) : NULL;
}

#define PROPERTY(name, Owner, Result, value) \
  static Result name(const Owner *self) {    \
    (void)self;                              \
    return value;                            \
  }

PROPERTY(EpDevice_EpName, OrtEpDevice, const char *, self->provider)
PROPERTY(EpDevice_EpVendor, OrtEpDevice, const char *, "onnxcc")
PROPERTY(EpDevice_EpMetadata, OrtEpDevice, const OrtKeyValuePairs *, &NO_PAIRS)
PROPERTY(EpDevice_EpOptions, OrtEpDevice, const OrtKeyValuePairs *, &NO_PAIRS)
PROPERTY(EpDevice_Device, OrtEpDevice, const OrtHardwareDevice *, &self->hardware)
PROPERTY(HardwareDevice_Type, OrtHardwareDevice, OrtHardwareDeviceType, self->type)
PROPERTY(HardwareDevice_VendorId, OrtHardwareDevice, uint32_t, self->vendor_id)
PROPERTY(HardwareDevice_Vendor, OrtHardwareDevice, const char *, self->vendor)
PROPERTY(HardwareDevice_DeviceId, OrtHardwareDevice, uint32_t, 0)
PROPERTY(HardwareDevice_Metadata, OrtHardwareDevice, const OrtKeyValuePairs *, &NO_PAIRS)

static const OrtMemoryInfo *EpDevice_MemoryInfo(const OrtEpDevice *device,
                                                OrtDeviceMemoryType access) {
  return access == OrtDeviceMemoryType_DEFAULT ? &device->memory : NULL;
}
