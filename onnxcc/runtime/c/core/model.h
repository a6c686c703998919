/* What the compiler tells the runtime about a model. lowering/host/description.py writes it. */
#pragma once

#include "../gpu/launcher.h"
#include "../onnxcc.h"

struct port {
  const onnxcc_port *described;
  const void *default_data;
  const int64_t *default_shape;
  int64_t aliased_input; /* the input that an output may alias in place, or -1 */
};

struct model {
  void (*main)(onnxcc_context *context, const void *weights);
  const void *weights;
  /* What the code needs, and then what each ISA variant needs. All lists end with NULL. */
  const char *const *const *cpu_features;
  int64_t slot_count;
  int64_t input_count;
  const struct port *const *inputs;
  int64_t output_count;
  const struct port *const *outputs;
  const struct device_code *device; /* NULL unless there is work for a GPU */
};

extern const struct model onnxcc_model;
