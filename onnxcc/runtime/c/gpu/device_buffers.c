/* Device buffers that are not the output of a run, for Python's `OrtValue`. */
#include "state.h"

/* Allocates device memory for `value`. onnxcc_value_free releases it. */
static bool allocate_value(onnxcc_context *context, onnxcc_value *value, int64_t bytes) {
  struct device_buffer *buffer = are_devices_inherited() ? NULL : acquire_buffer(context, bytes);
  if (!buffer)
    return false;
  value->data = buffer->data;
  value->release = recycle_buffer;
  value->release_state = buffer;
  return true;
}

/* Copies to or from any address on the device of `value`, after the default stream's work. */
static bool transfer_beside(const onnxcc_value *value, void *device, void *host, int64_t bytes,
                            bool is_upload) {
  const struct shared_device *shared = ((const struct device_buffer *)value->release_state)->shared;
  const struct launcher *launcher = shared->launcher;
  void *queue;
  if (are_devices_inherited() || launcher->open_queue(shared->module, &queue))
    return false;
  bool has_arrived =
      !launcher->follow(queue, NULL) &&
      !(is_upload ? launcher->upload(queue, device, host, bytes) || launcher->wait(queue)
                  : launcher->download(queue, host, device, bytes) != NULL);
  launcher->close_queue(queue);
  return has_arrived;
}
