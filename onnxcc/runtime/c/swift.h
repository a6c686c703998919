/* For Swift, which cannot see the ONNXCC_*_INIT macros, and sees `shape` as a tuple. */
#ifndef ONNXCC_FUNCTIONS_SWIFT
#define ONNXCC_FUNCTIONS_SWIFT

static inline onnxcc_value onnxcc_value_init(void) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  return value;
}

static inline onnxcc_options onnxcc_options_init(void) {
  onnxcc_options options = ONNXCC_OPTIONS_INIT;
  return options;
}

static inline onnxcc_run_options onnxcc_run_options_init(void) {
  onnxcc_run_options options = ONNXCC_RUN_OPTIONS_INIT;
  return options;
}

#ifdef ONNXCC_GENERATE_OPTIONS_INIT
static inline onnxcc_generate_options onnxcc_generate_options_init(void) {
  onnxcc_generate_options options = ONNXCC_GENERATE_OPTIONS_INIT;
  return options;
}
#endif

/* An input. It copies `shape`, and points to `data`, which must stay valid during the run. */
static inline onnxcc_value onnxcc_value_tensor(onnxcc_type type, const void *data,
                                               const int64_t *shape, size_t rank) {
  onnxcc_value value = ONNXCC_VALUE_INIT;
  value.type = (int32_t)type;
  value.rank = (int64_t)rank;
  for (size_t axis = 0; axis < rank && axis < ONNXCC_MAX_RANK; axis++)
    value.shape[axis] = shape[axis];
  value.data = (void *)(uintptr_t)data;
  return value;
}

/* A tensor's size along `axis`, or -1 if it has no such axis. */
static inline int64_t onnxcc_value_size(const onnxcc_value *value, size_t axis) {
  return axis < ONNXCC_MAX_RANK && (int64_t)axis < value->rank ? value->shape[axis] : -1;
}

#endif
