/* What a session tells about its model: the ports and the metadata. */

static OrtStatus *require_port(const struct ports *ports, size_t index) {
  if (index >= ports->count)
    return fail(ORT_FAIL, "there is no port %zu: the model has %zu of its kind", index,
                ports->count);
  return NULL;
}

#define PORT_ENTRIES(Role, ports)                                                    \
  GETTER(SessionGet##Role##Count, OrtSession, size_t, self->manifest.ports.count)    \
                                                                                     \
  static OrtStatus *SessionGet##Role##Name(const OrtSession *self, size_t index,     \
                                           OrtAllocator *allocator, char **out) {    \
    TRY(require_port(&self->manifest.ports, index));                                 \
    return give_text(allocator, self->manifest.ports.list[index].name, out);         \
  }                                                                                  \
                                                                                     \
  static OrtStatus *SessionGet##Role##TypeInfo(const OrtSession *self, size_t index, \
                                               OrtTypeInfo **out) {                  \
    TRY(require_port(&self->manifest.ports, index));                                 \
    *out = copy_type(self->manifest.ports.list[index].type);                         \
    return NULL;                                                                     \
  }

PORT_ENTRIES(Input, inputs)
PORT_ENTRIES(Output, outputs)
PORT_ENTRIES(OverridableInitializer, overridable)

/* Every port takes and gives values on the host, whichever provider computes them. */
static OrtStatus *memory_of_ports(const struct ports *ports, const OrtMemoryInfo **out,
                                  size_t count) {
  if (count != ports->count)
    return refuse("there is room for %zu ports, but the model has %zu", count, ports->count);
  while (count--)
    out[count] = &HOST_MEMORY;
  return NULL;
}

static OrtStatus *SessionGetMemoryInfoForInputs(const OrtSession *session,
                                                const OrtMemoryInfo **out, size_t count) {
  return memory_of_ports(&session->manifest.inputs, out, count);
}

static OrtStatus *SessionGetMemoryInfoForOutputs(const OrtSession *session,
                                                 const OrtMemoryInfo **out, size_t count) {
  return memory_of_ports(&session->manifest.outputs, out, count);
}

static OrtStatus *SessionGetModelMetadata(const OrtSession *session, OrtModelMetadata **out) {
  const OrtModelMetadata *own = &session->manifest.metadata;
  *(*out = NEW(OrtModelMetadata, 1)) = (OrtModelMetadata){
      copy_text(own->producer),    copy_text(own->graph_name),        copy_text(own->domain),
      copy_text(own->description), copy_text(own->graph_description), own->version,
      copy_pairs(&own->custom)};
  return NULL;
}

static void ReleaseModelMetadata(OrtModelMetadata *metadata) {
  if (metadata)
    clear_metadata(metadata);
  free(metadata);
}

#define METADATA_TEXT(name, field)                                                            \
  static OrtStatus *name(const OrtModelMetadata *self, OrtAllocator *allocator, char **out) { \
    return give_text(allocator, self->field, out);                                            \
  }

METADATA_TEXT(ModelMetadataGetProducerName, producer)
METADATA_TEXT(ModelMetadataGetGraphName, graph_name)
METADATA_TEXT(ModelMetadataGetDomain, domain)
METADATA_TEXT(ModelMetadataGetDescription, description)
METADATA_TEXT(ModelMetadataGetGraphDescription, graph_description)
GETTER(ModelMetadataGetVersion, OrtModelMetadata, int64_t, self->version)

static OrtStatus *ModelMetadataLookupCustomMetadataMap(const OrtModelMetadata *metadata,
                                                       OrtAllocator *allocator, const char *key,
                                                       char **out) {
  const char *value = GetKeyValue(&metadata->custom, key);
  *out = NULL;
  return value ? give_text(allocator, value, out) : NULL;
}

static OrtStatus *ModelMetadataGetCustomMetadataMapKeys(const OrtModelMetadata *metadata,
                                                        OrtAllocator *allocator, char ***out,
                                                        int64_t *count) {
  *out = NULL, *count = (int64_t)metadata->custom.count;
  if (*count)
    TRY(AllocatorAlloc(allocator, metadata->custom.count * sizeof **out, (void **)out));
  for (int64_t i = 0; i < *count; i++)
    TRY(give_text(allocator, metadata->custom.keys[i], &(*out)[i]));
  return NULL;
}
