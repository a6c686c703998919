/* Runs a session, in its library or else in its server. */

static const char SHRINKING_KEY[] = "memory.enable_memory_arena_shrinkage";

/* One call, in the terms of the API. */
struct call {
  const OrtRunOptions *options;
  const char *const *input_names, *const *output_names;
  const OrtValue *const *inputs;
  OrtValue **outputs;     /* the caller's value for each, or NULL to receive one */
  const bool *are_on_gpu; /* NULL, or where each output that is received is wanted */
  size_t input_count, output_count;
};

/* The same call, by slots. */
struct run {
  OrtSession *session;
  onnxcc_value *inputs, *outputs, *targets;
  const struct port **wanted; /* for each of the call's outputs */
  OrtValue **results;         /* by slot */
  bool needs_server, has_targets;
  struct loans loans;
  struct message reply;
};

static void clear_run(struct run *run) {
  const OrtSession *session = run->session;
  for (size_t slot = 0; slot < session->output_slots; slot++) {
    ReleaseValue(run->results[slot]);
    if (!run->needs_server)
      session->library->value_free(&run->outputs[slot]);
  }
  free(run->inputs);
  free(run->wanted);
  free(run->results);
  clear_loans(&run->loans);
  clear_message(&run->reply);
}

static struct run new_run(OrtSession *session, size_t wanted) {
  size_t inputs = session->input_slots + session->overridable_slots;
  size_t outputs = session->output_slots, all = inputs + 2 * outputs;
  onnxcc_value *values = NEW(onnxcc_value, all);
  for (size_t i = 0; i < all; i++)
    values[i].struct_size = sizeof *values;
  return (struct run){session,
                      values,
                      values + inputs,
                      values + inputs + outputs,
                      NEW(const struct port *, wanted),
                      NEW(OrtValue *, outputs),
                      .needs_server = !session->library || session->is_profiling};
}

/* Callers mostly name ports in the model's order, so the search starts at the place `hint`. */
static const struct port *find_port(const struct ports *ports, const char *name, size_t hint) {
  for (size_t step = 0; name && step < ports->count; step++) {
    const struct port *port = &ports->list[(hint + step) % ports->count];
    if (equals(port->name, name))
      return port;
  }
  return NULL;
}

static OrtStatus *unknown_port(const struct ports *ports, const char *role, const char *name) {
  FREED char *known = copy_text(ports->count ? "" : "none");
  for (size_t i = 0; i < ports->count; i++) {
    FREED char *start = known;
    known = format("%s%s'%s'", start, i ? ", " : "", ports->list[i].name);
  }
  return refuse("the model has no %s '%s'; its %ss are %s", role, name ? name : "", role, known);
}

static OrtStatus *find_input(const OrtSession *session, const char *name, size_t hint,
                             const struct port **out) {
  const struct manifest *manifest = &session->manifest;
  if (!(*out = find_port(&manifest->inputs, name, hint)))
    *out = find_port(&manifest->overridable, name, 0);
  return *out ? NULL : unknown_port(&manifest->inputs, "input", name);
}

static OrtStatus *find_output(const OrtSession *session, const char *name, size_t hint,
                              const struct port **out) {
  *out = find_port(&session->manifest.outputs, name, hint);
  return *out ? NULL : unknown_port(&session->manifest.outputs, "output", name);
}

static OrtStatus *place_inputs(struct run *run, const struct call *call) {
  const OrtSession *session = run->session;
  for (size_t i = 0, hint = 0; i < call->input_count; i++) {
    const struct port *port;
    TRY(find_input(session, call->input_names[i], hint, &port));
    if (!call->inputs[i])
      return refuse("the value of input '%s' is a null pointer", port->name);
    TRY(lend_input(port, call->inputs[i], &run->inputs[port->slot], &run->loans));
    run->needs_server |= port->slot >= session->input_slots;
    hint = port->slot + 1;
  }
  return NULL;
}

/* A library computes a plain tensor in the caller's memory. Other outputs are copied there. */
static OrtStatus *place_outputs(struct run *run, const struct call *call) {
  if (!call->output_count)
    return refuse("the run asks for no output");
  for (size_t i = 0, hint = 0; i < call->output_count; i++) {
    TRY(find_output(run->session, call->output_names[i], hint, &run->wanted[i]));
    const struct port *port = run->wanted[i];
    const OrtValue *given = call->outputs[i];
    hint = port->slot + 1;
    if (run->needs_server || port->type->kind != ONNX_TYPE_TENSOR ||
        !is_plain(port->type->tensor.type) || run->results[port->slot])
      continue;
    if (given && given->kind == ONNX_TYPE_TENSOR) {
      TRY(lend_tensor(given, &run->targets[port->slot], &run->loans));
      run->results[port->slot] = retain(given), run->has_targets = true;
    } else if (call->are_on_gpu && call->are_on_gpu[i]) {
      run->outputs[port->slot].device = ONNXCC_CUDA;
    }
  }
  return NULL;
}

static const int32_t *cancel_flag(const OrtRunOptions *options) {
  return options ? &options->cancel : NULL;
}

static OrtStatus *run_in_library(struct run *run, const OrtRunOptions *options) {
  OrtSession *session = run->session;
  const struct library *library = session->library;
  onnxcc_run_options own = {sizeof own, cancel_flag(options),
                            run->has_targets ? run->targets : NULL};
  onnxcc_context *context;
  TRY(take_context(session, &context));
  onnxcc_status status = library->run_with(context, run->inputs, session->input_slots, run->outputs,
                                           session->output_slots, &own);
  OrtStatus *failure = status ? context_failure(library, context, status) : NULL;
  const char *shrinks = options ? GetRunConfigEntry(options, SHRINKING_KEY) : NULL;
  if (shrinks && *shrinks)
    library->workspace_release(context);
  return_context(session, context);
  return failure;
}

static OrtStatus *run_in_server(struct run *run, const OrtRunOptions *options) {
  MESSAGE question = {0};
  put_number(&question, RUN);
  for (const onnxcc_value *input = run->inputs; input < run->outputs; input++) {
    bool lacks_data = input->kind == ONNXCC_TENSOR && !input->data && count_of(input);
    if (input->device != ONNXCC_CPU || lacks_data)
      return refuse("this session runs in Python, and needs its inputs in the CPU's memory");
    put_value(&question, input);
  }
  TRY(ask_server(run->session, &question, &run->reply, cancel_flag(options)));
  for (size_t slot = 0; slot < run->session->output_slots; slot++)
    TRY(take_value(&run->reply, &run->outputs[slot], &run->loans));
  return NULL;
}

static OrtStatus *execute(struct run *run, const OrtRunOptions *options) {
  const int32_t *cancel = cancel_flag(options);
  if (!is_set(cancel)) {
    OrtStatus *failure = (run->needs_server ? run_in_server : run_in_library)(run, options);
    if (!failure || !is_set(cancel))
      return failure;
    ReleaseStatus(failure);
  }
  return fail(ORT_FAIL, "the run was stopped, since the terminate flag of its options is set");
}

/* The call's outputs are set only after a success. */
static OrtStatus *run_call(OrtSession *session, const struct call *call) {
  REQUIRE(session);
  CLEANUP(clear_run) struct run run = new_run(session, call->output_count);
  TRY(place_inputs(&run, call));
  TRY(place_outputs(&run, call));
  TRY(execute(&run, call->options));
  for (size_t i = 0; i < call->output_count; i++) {
    const struct port *port = run.wanted[i];
    OrtValue **result = &run.results[port->slot];
    if (!*result)
      TRY(output_of(session, port, &run.outputs[port->slot], result));
    if (call->outputs[i] && call->outputs[i] != *result)
      TRY(deliver(port, *result, call->outputs[i]));
  }
  for (size_t i = 0; i < call->output_count; i++)
    if (!call->outputs[i])
      call->outputs[i] = retain(run.results[run.wanted[i]->slot]);
  return NULL;
}

static OrtStatus *Run(OrtSession *session, const OrtRunOptions *options,
                      const char *const *input_names, const OrtValue *const *inputs,
                      size_t input_count, const char *const *output_names, size_t output_count,
                      OrtValue **outputs) {
  return run_call(session, &(struct call){options, input_names, output_names, inputs, outputs, NULL,
                                          input_count, output_count});
}

struct background_run {
  OrtSession *session;
  struct call call;
  RunAsyncCallbackFn callback;
  void *state;
};

static void *run_in_background(void *argument) {
  struct background_run run = *(struct background_run *)argument;
  free(argument);
  OrtStatus *failure = run_call(run.session, &run.call);
  ReleaseSession(run.session);
  run.callback(run.state, run.call.outputs, failure ? 0 : run.call.output_count, failure);
  return NULL;
}

/* The caller keeps the call's arrays and values until the callback, which owns the status. */
static OrtStatus *RunAsync(OrtSession *session, const OrtRunOptions *options,
                           const char *const *input_names, const OrtValue *const *inputs,
                           size_t input_count, const char *const *output_names, size_t output_count,
                           OrtValue **outputs, RunAsyncCallbackFn callback, void *state) {
  REQUIRE(session);
  REQUIRE(callback);
  struct background_run *run = NEW(struct background_run, 1);
  *run = (struct background_run){
      retain_session(session),
      {options, input_names, output_names, inputs, outputs, NULL, input_count, output_count},
      callback,
      state};
  pthread_t thread;
  if ((errno = pthread_create(&thread, NULL, run_in_background, run))) {
    OrtStatus *failure = fail(ORT_FAIL, "cannot start a thread for the run: %m");
    ReleaseSession(session);
    free(run);
    return failure;
  }
  pthread_detach(thread);
  return NULL;
}
