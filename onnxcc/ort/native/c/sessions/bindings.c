/* I/O bindings: the names and values of a call, kept from one run to the next. */

/* Parallel arrays, as a call takes them. */
struct bound {
  const char **names; /* the session's own */
  OrtValue **values;
  bool *are_received; /* the caller bound only a device, and each run allocates the output anew */
  bool *are_on_gpu;
  size_t count;
};

struct OrtIoBinding {
  OrtSession *session;
  struct bound inputs, outputs;
};

static struct bound new_bound(size_t room) {
  return (struct bound){NEW(const char *, room), NEW(OrtValue *, room), NEW(bool, room),
                        NEW(bool, room), 0};
}

static void unbind(struct bound *bound) {
  for (; bound->count; bound->values[bound->count] = NULL)
    ReleaseValue(bound->values[--bound->count]);
}

static void free_bound(struct bound *bound) {
  unbind(bound);
  free(bound->names);
  free(bound->values);
  free(bound->are_received);
  free(bound->are_on_gpu);
}

/* A port that is bound again keeps its place. */
static void bind_port(struct bound *bound, const struct port *port, const OrtValue *value,
                      bool is_wanted_on_gpu) {
  size_t place = 0;
  while (place < bound->count && bound->names[place] != port->name)
    place++;
  bound->count += place == bound->count;
  OrtValue *earlier = bound->values[place];
  bound->names[place] = port->name, bound->values[place] = value ? retain(value) : NULL;
  bound->are_received[place] = !value, bound->are_on_gpu[place] = is_wanted_on_gpu;
  ReleaseValue(earlier);
}

static OrtStatus *CreateIoBinding(OrtSession *session, OrtIoBinding **out) {
  REQUIRE(session);
  *(*out = NEW(OrtIoBinding, 1)) = (OrtIoBinding){
      retain_session(session), new_bound(session->input_slots + session->overridable_slots),
      new_bound(session->output_slots)};
  return NULL;
}

static void ReleaseIoBinding(OrtIoBinding *binding) {
  if (!binding)
    return;
  free_bound(&binding->inputs);
  free_bound(&binding->outputs);
  ReleaseSession(binding->session);
  free(binding);
}

static void ClearBoundInputs(OrtIoBinding *binding) { unbind(&binding->inputs); }

static void ClearBoundOutputs(OrtIoBinding *binding) { unbind(&binding->outputs); }

static OrtStatus *BindInput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
  REQUIRE(value);
  const struct port *port;
  TRY(find_input(binding->session, name, binding->inputs.count, &port));
  bind_port(&binding->inputs, port, value, false);
  return NULL;
}

static OrtStatus *BindOutput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
  REQUIRE(value);
  const struct port *port;
  TRY(find_output(binding->session, name, binding->outputs.count, &port));
  bind_port(&binding->outputs, port, value, false);
  return NULL;
}

static OrtStatus *BindOutputToDevice(OrtIoBinding *binding, const char *name,
                                     const OrtMemoryInfo *memory) {
  TRY(require_usable(memory));
  if (is_on_gpu(memory) && !uses_gpu(binding->session))
    return refuse("an output is bound to a GPU, but the session's library uses none");
  const struct port *port;
  TRY(find_output(binding->session, name, binding->outputs.count, &port));
  bind_port(&binding->outputs, port, NULL, is_on_gpu(memory));
  return NULL;
}

static OrtStatus *RunWithBinding(OrtSession *session, const OrtRunOptions *options,
                                 const OrtIoBinding *binding) {
  REQUIRE(binding);
  const struct bound *inputs = &binding->inputs, *outputs = &binding->outputs;
  for (size_t i = 0; i < outputs->count; i++) {
    if (outputs->are_received[i]) {
      ReleaseValue(outputs->values[i]);
      outputs->values[i] = NULL;
    }
  }
  return run_call(session, &(struct call){options, inputs->names, outputs->names,
                                          (const OrtValue *const *)inputs->values, outputs->values,
                                          outputs->are_on_gpu, inputs->count, outputs->count});
}

/* The names lie end to end, without terminators. */
static OrtStatus *GetBoundOutputNames(const OrtIoBinding *binding, OrtAllocator *allocator,
                                      char **text, size_t **lengths, size_t *count) {
  const struct bound *outputs = &binding->outputs;
  *text = NULL, *lengths = NULL;
  if (!(*count = outputs->count))
    return NULL;
  TRY(AllocatorAlloc(allocator, *count * sizeof **lengths, (void **)lengths));
  size_t total = 1;
  for (size_t i = 0; i < *count; i++)
    total += (*lengths)[i] = strlen(outputs->names[i]);
  TRY(AllocatorAlloc(allocator, total, (void **)text));
  char *next = *text;
  for (size_t i = 0; i < *count; i++)
    next = stpcpy(next, outputs->names[i]);
  return NULL;
}

static OrtStatus *GetBoundOutputValues(const OrtIoBinding *binding, OrtAllocator *allocator,
                                       OrtValue ***out, size_t *count) {
  const struct bound *outputs = &binding->outputs;
  *out = NULL;
  if ((*count = outputs->count))
    TRY(AllocatorAlloc(allocator, *count * sizeof **out, (void **)out));
  for (size_t i = 0; i < *count; i++)
    (*out)[i] = outputs->values[i] ? retain(outputs->values[i]) : new_value(ONNX_TYPE_UNKNOWN);
  return NULL;
}
