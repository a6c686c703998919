/* A manifest says what a library was compiled from, and describes that model. It is appended to the
 * library's file, so the two cannot be parted, and it is read before any of the library's code
 * runs. manifests.py writes it. */

static const char MANIFEST_MARK[8] = {'o', 'n', 'n', 'x', 'c', 'c', 'M', '1'}; /* format 1 */

enum { MAX_TYPE_DEPTH = 8 };

struct port {
  char *name;
  OrtTypeInfo *type;
  size_t slot; /* its place among the values of a run */
  bool is_map; /* or a sequence of maps. It takes two slots, for keys and for values */
};

struct ports {
  struct port *list;
  size_t count;
};

struct OrtModelMetadata {
  char *producer, *graph_name, *domain, *description, *graph_description;
  int64_t version;
  OrtKeyValuePairs custom;
};

struct manifest {
  char *model, *given_weights, *settings; /* the digests that a request has too */
  OrtKeyValuePairs external_data;         /* the digest of each file, by its name in the model */
  char *fingerprint;                      /* stands for the model with all its files */
  bool runs_in_server;                    /* the file holds no library */
  char *warnings;
  OrtModelMetadata metadata;
  struct ports inputs, overridable, outputs;
};

static OrtTypeInfo *take_type(struct message *message, int depth) {
  OrtTypeInfo *type = NEW(OrtTypeInfo, 1);
  OrtTensorTypeAndShapeInfo *tensor = &type->tensor;
  message->is_broken |= depth > MAX_TYPE_DEPTH;
  type->kind = (ONNXType)take_number(message);
  type->denotation = take_text(message);
  tensor->type = element_type_of(take_number(message));
  tensor->has_shape = take_number(message);
  tensor->rank = take_count(message, ONNXCC_MAX_RANK);
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    tensor->shape[axis] = take_number(message);
    tensor->names[axis] = take_text(message);
  }
  if (!message->is_broken && type->kind != ONNX_TYPE_TENSOR)
    type->inner = take_type(message, depth + 1);
  return type;
}

static struct ports take_ports(struct message *message) {
  size_t count = take_count(message, SIZE_MAX);
  struct ports ports = {NEW(struct port, count), count};
  for (struct port *port = ports.list; port < ports.list + count; port++) {
    port->name = take_text(message);
    port->type = take_type(message, 0);
    for (const OrtTypeInfo *type = port->type; type; type = type->inner)
      port->is_map |= type->kind == ONNX_TYPE_MAP;
  }
  return ports;
}

static void clear_ports(struct ports *ports) {
  for (size_t i = 0; i < ports->count; i++) {
    free(ports->list[i].name);
    ReleaseTypeInfo(ports->list[i].type);
  }
  free(ports->list);
}

static void clear_metadata(OrtModelMetadata *metadata) {
  free(metadata->producer);
  free(metadata->graph_name);
  free(metadata->domain);
  free(metadata->description);
  free(metadata->graph_description);
  clear_pairs(&metadata->custom);
}

static void clear_manifest(struct manifest *manifest) {
  free(manifest->model);
  free(manifest->given_weights);
  free(manifest->settings);
  clear_pairs(&manifest->external_data);
  free(manifest->fingerprint);
  free(manifest->warnings);
  clear_metadata(&manifest->metadata);
  clear_ports(&manifest->inputs);
  clear_ports(&manifest->overridable);
  clear_ports(&manifest->outputs);
  *manifest = (struct manifest){0};
}

static void take_manifest(struct message *message, struct manifest *manifest) {
  OrtModelMetadata *metadata = &manifest->metadata;
  manifest->model = take_text(message);
  manifest->given_weights = take_text(message);
  manifest->settings = take_text(message);
  manifest->external_data = take_pairs(message);
  manifest->fingerprint = take_text(message);
  manifest->runs_in_server = take_number(message);
  manifest->warnings = take_text(message);
  metadata->producer = take_text(message);
  metadata->graph_name = take_text(message);
  metadata->domain = take_text(message);
  metadata->description = take_text(message);
  metadata->graph_description = take_text(message);
  metadata->version = take_number(message);
  metadata->custom = take_pairs(message);
  manifest->inputs = take_ports(message);
  manifest->overridable = take_ports(message);
  manifest->outputs = take_ports(message);
}

/* Replaces `manifest`. False for a file without one, such as one that was cut short. */
static bool read_manifest(int file, struct manifest *manifest) {
  struct {
    uint64_t start; /* of the manifest, which ends where this footer starts */
    char mark[sizeof MANIFEST_MARK];
  } footer;
  clear_manifest(manifest);
  off_t end = file < 0 ? -1 : lseek(file, -(off_t)sizeof footer, SEEK_END);
  if (end < 0 || pread(file, &footer, sizeof footer, end) != sizeof footer ||
      memcmp(footer.mark, MANIFEST_MARK, sizeof footer.mark) || footer.start > (uint64_t)end)
    return false;
  MESSAGE message = {0};
  size_t size = (size_t)end - footer.start;
  char *room = extend(&message, size);
  if (!room || pread(file, room, size, (off_t)footer.start) != (ssize_t)size)
    return false;
  take_manifest(&message, manifest);
  return !message.is_broken && message.position == message.size;
}
