/* What a library's contexts share on one GPU: the code, the weights and the memory of outputs. */
#include <inttypes.h>
#include <stdlib.h>

#include "state.h"

/* A launcher written in Python may collect garbage, and so free a context or an output, in any of
 * its functions. So none is called under `cards_lock`, and freeing never takes `loading_lock`. */
static system_mutex cards_lock = SYSTEM_MUTEX_INIT;
static system_mutex loading_lock = SYSTEM_MUTEX_INIT;
static struct card *cards;

/* The child of a fork has neither the driver's state nor the threads that may hold these locks, so
 * it must touch nothing, and frees nothing. */
static bool are_cards_inherited(void) {
  static _Atomic int64_t first_user;
  int64_t process = system_process(), known = 0;
  return !atomic_compare_exchange_strong(&first_user, &known, process) && known != process;
}

static bool reaches_device(onnxcc_context *context) {
  return !are_cards_inherited() ||
         !fail(context, ONNXCC_DEVICE_UNAVAILABLE,
               "a GPU cannot be used after a fork: start the process anew, as `spawn` does");
}

static void free_loans(struct loan *loan) {
  for (struct loan *next; loan; loan = next) {
    next = loan->next;
    loan->card->launcher->free(loan->card->module, loan->data);
    free(loan);
  }
}

static void free_card(struct card *card) {
  free_loans(card->spares);
  if (card->weights)
    card->launcher->free(card->module, card->weights);
  card->launcher->unload(card->module);
  free(card);
}

static void upload_weights(onnxcc_context *context, struct card *card) {
  const struct device_code *code = onnxcc_model.device;
  const struct launcher *launcher = card->launcher;
  void *queue;
  if (!(card->weights = allocate_on_card(context, code->weight_bytes)) || !code->weight_bytes ||
      !succeeded(context, launcher->open_queue(card->module, &queue)))
    return;
  if (succeeded(context, launcher->upload(queue, card->weights, code->weights, code->weight_bytes)))
    succeeded(context, launcher->wait(queue));
  launcher->close_queue(queue);
}

static struct card *load_card(onnxcc_context *context, const struct launcher *launcher) {
  struct card *card = malloc(sizeof *card);
  if (!card)
    return out_of_memory(context, sizeof *card);
  *card = (struct card){.launcher = launcher, .id = context->options.device_id, .users = 1};
  const char *problem = launcher->load(onnxcc_model.device, card->id, &card->module);
  if (problem) {
    fail(context, ONNXCC_DEVICE_UNAVAILABLE, "the model was compiled for a GPU, but %s", problem);
    free(card);
    return NULL;
  }
  context->device->card = card;
  upload_weights(context, card);
  if (has_failed(context)) {
    free_card(card);
    return NULL;
  }
  system_lock(&cards_lock);
  card->next = cards;
  cards = card;
  system_unlock(&cards_lock);
  return card;
}

static struct card *acquire_card(onnxcc_context *context, const struct launcher *launcher) {
  system_lock(&loading_lock);
  system_lock(&cards_lock);
  struct card *card = cards;
  while (card && (card->launcher != launcher || card->id != context->options.device_id))
    card = card->next;
  if (card)
    card->users++;
  system_unlock(&cards_lock);
  card = card ? card : load_card(context, launcher);
  system_unlock(&loading_lock);
  return card;
}

static void release_card(struct card *card) {
  system_lock(&cards_lock);
  bool is_last = --card->users == 0;
  if (is_last) {
    struct card **link = &cards;
    while (*link != card)
      link = &(*link)->next;
    *link = card->next;
  }
  system_unlock(&cards_lock);
  if (is_last)
    free_card(card);
}

/* Frees all but the `kept` latest spares, and tells whether there were any. */
static bool trim_spares(struct card *card, int64_t kept) {
  system_lock(&cards_lock);
  struct loan **link = &card->spares;
  for (; *link && kept > 0; kept--)
    link = &(*link)->next;
  struct loan *surplus = *link;
  *link = NULL;
  system_unlock(&cards_lock);
  bool has_surplus = surplus;
  free_loans(surplus);
  return has_surplus;
}

static void *allocate_on_card(onnxcc_context *context, int64_t bytes) {
  struct card *card = context->device->card;
  if (bytes < 0 || bytes > MAX_BYTES)
    return out_of_memory(context, bytes);
  void *data;
  const char *problem;
  while ((problem = card->launcher->allocate(card->module, bytes ? bytes : 1, &data)))
    if (!trim_spares(card, 0)) {
      fail(context, ONNXCC_OUT_OF_MEMORY,
           "out of memory: cannot allocate %" PRId64 " bytes on the GPU: %s", bytes, problem);
      return NULL;
    }
  return data;
}

/* Rounds up to three significant bits, so that an output that grows a little finds a spare. */
static int64_t size_class(int64_t bytes) {
  int64_t step = 1;
  while (step * 8 <= bytes)
    step *= 2;
  return (bytes + step - 1) / step * step;
}

/* Reusing memory spares the driver's slow allocator, and brings back the addresses of a graph. */
static struct loan *lend(onnxcc_context *context, int64_t bytes) {
  struct card *card = context->device->card;
  bytes = size_class(bytes);
  system_lock(&cards_lock);
  struct loan **best = NULL; /* by address, so that the order of their return does not matter */
  for (struct loan **link = &card->spares; *link; link = &(*link)->next)
    if ((*link)->bytes == bytes && (!best || (uintptr_t)(*link)->data < (uintptr_t)(*best)->data))
      best = link;
  struct loan *loan = best ? *best : NULL;
  if (loan)
    *best = loan->next;
  card->users++;
  system_unlock(&cards_lock);
  if (loan)
    return loan;
  if (!(loan = malloc(sizeof *loan)))
    out_of_memory(context, sizeof *loan);
  else if ((*loan = (struct loan){card, allocate_on_card(context, bytes), bytes, NULL}).data)
    return loan;
  free(loan);
  release_card(card);
  return NULL;
}

static void take_back(void *state, void *data) {
  (void)data;
  if (are_cards_inherited())
    return;
  struct loan *loan = state;
  struct card *card = loan->card;
  system_lock(&cards_lock);
  loan->next = card->spares;
  card->spares = loan;
  system_unlock(&cards_lock);
  trim_spares(card, 2 * onnxcc_model.output_count);
  release_card(card);
}
