/* The first failure of a run, as a status and a message. Any thread may report one. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "context.h"

static onnxcc_status fail(onnxcc_context *context, onnxcc_status status, const char *format, ...) {
  int earlier = ONNXCC_OK;
  if (!atomic_compare_exchange_strong(&context->status, &earlier, (int)status))
    return (onnxcc_status)earlier;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(context->error, sizeof context->error, format, arguments);
  va_end(arguments);
  return status;
}

/* In `message`, "{}" stands for the next value and "{{" for a brace. */
static onnxcc_status fail_with_values(onnxcc_context *context, onnxcc_status status,
                                      const char *message, const int64_t *values) {
  enum { LONGEST_NUMBER = 21 };
  char text[MAX_ERROR_LENGTH];
  size_t length = 0;
  for (; *message && length + LONGEST_NUMBER < sizeof text; message++) {
    if (message[0] == '{' && message[1] == '}') {
      length += (size_t)snprintf(text + length, LONGEST_NUMBER, "%" PRId64, *values++);
      message++;
    } else {
      text[length++] = *message;
      message += message[0] == '{' && message[1] == '{';
    }
  }
  text[length] = '\0';
  return fail(context, status, "%s", text);
}
