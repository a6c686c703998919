/* Tensors on a GPU that are no run's output, for Python's `OrtValue`. */
#include "state.h"

/* Gives `value` memory, which onnxcc_value_free takes back. */
static bool lend_value(onnxcc_context *context, onnxcc_value *value, int64_t bytes) {
  struct loan *loan = are_cards_inherited() ? NULL : lend(context, bytes);
  if (!loan)
    return false;
  value->data = loan->data;
  value->release = take_back;
  value->release_state = loan;
  return true;
}

/* Copies to or from any memory of the card that lent `value`, after the default stream's work. */
static bool transfer_beside(const onnxcc_value *value, void *device, void *host, int64_t bytes,
                            bool is_upload) {
  const struct card *card = ((const struct loan *)value->release_state)->card;
  const struct launcher *launcher = card->launcher;
  void *queue;
  if (are_cards_inherited() || launcher->open_queue(card->module, &queue))
    return false;
  bool has_arrived =
      !launcher->follow(queue, NULL) &&
      !(is_upload ? launcher->upload(queue, device, host, bytes) || launcher->wait(queue)
                  : launcher->download(queue, host, device, bytes) != NULL);
  launcher->close_queue(queue);
  return has_arrived;
}
