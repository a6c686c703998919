/* A run that Python can interrupt. It releases the GIL, and on the main thread retakes it
 * periodically to call the handlers of pending signals. No handler is replaced, and one that
 * raises, such as Ctrl-C's, stops the run. runtime/interrupts.py fills the table. */
#include "../core/context.h"

enum { RAISED = -1 };

struct interrupts {
  void *(*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void *);
  int (*PyErr_CheckSignals)(void);
  void (*PyErr_Fetch)(void **, void **, void **);
  void (*PyErr_Restore)(void *, void *, void *);
  unsigned long (*PyThread_get_thread_ident)(void);
  uintptr_t main_thread;
};

struct python_watch {
  struct watch watch;
  const struct interrupts *python;
  void *thread;
  void *exception[3]; /* kept aside, since ending the run may call into Python */
};

static bool has_handler_raised(struct watch *watch) {
  struct python_watch *own = (struct python_watch *)watch;
  const struct interrupts *python = own->python;
  if (python->PyThread_get_thread_ident() != python->main_thread)
    return false;
  python->PyEval_RestoreThread(own->thread);
  if (python->PyErr_CheckSignals() != 0)
    python->PyErr_Fetch(&own->exception[0], &own->exception[1], &own->exception[2]);
  python->PyEval_SaveThread();
  return own->exception[0];
}

/* Releases the GIL, which the caller holds. */
static struct python_watch leave_python(const struct interrupts *python) {
  return (struct python_watch){{has_handler_raised, 0}, python, python->PyEval_SaveThread(), {0}};
}

/* Retakes the GIL. Gives `status`, or RAISED with an exception set. */
static int return_to_python(struct python_watch *own, onnxcc_status status) {
  own->python->PyEval_RestoreThread(own->thread);
  if (!own->exception[0])
    return (int)status;
  own->python->PyErr_Restore(own->exception[0], own->exception[1], own->exception[2]);
  return RAISED;
}

static int run_for_python(const struct interrupts *python, onnxcc_context *context,
                          const onnxcc_value *inputs, onnxcc_value *outputs,
                          const onnxcc_run_options *options) {
  struct python_watch own = leave_python(python);
  return return_to_python(&own, run_watched(context, inputs, onnxcc_input_count(), outputs,
                                            onnxcc_output_count(), options, &own.watch));
}
