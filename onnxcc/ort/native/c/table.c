/* The tables of functions that programs call. No entry is a null pointer. */

typedef void (*entry)(void);

static OrtStatus *lacking(const char *name) {
  return fail(ORT_NOT_IMPLEMENTED, "onnxcc stands in for ONNX Runtime, and has no %s", name);
}

/* This function and the refusals stand for entries of any signature. Every ABI that ONNX Runtime
 * has lets a function ignore its arguments, and a caller ignore a result. */
static void *do_nothing(void) { return NULL; }

#define TIMES_4(...) __VA_ARGS__ __VA_ARGS__ __VA_ARGS__ __VA_ARGS__
#define TIMES_256(...) TIMES_4(TIMES_4(TIMES_4(TIMES_4(__VA_ARGS__))))

/* Bindings such as C#'s fetch these tables when they start, so each must be there. */
#define LACKING_TABLE(Api)                                                 \
  static OrtStatus *refuse_##Api(void) { return lacking("Ort" #Api); }     \
  static const Ort##Api *Get##Api(void) {                                  \
    static const entry TABLE[] = {TIMES_256((entry)refuse_##Api, )};       \
    return (const Ort##Api *)TABLE;                                        \
  }

LACKING_TABLE(ModelEditorApi)
LACKING_TABLE(CompileApi)
LACKING_TABLE(EpApi)
LACKING_TABLE(InteropApi)

#define HAS(name)
#define IGNORES(name)
#define LACKS(name) \
  static OrtStatus *refuse_##name(void) { return lacking(#name); }
#include "entries.h"
#undef HAS
#undef IGNORES
#undef LACKS

static const entry API[] = {
#define HAS(name) (entry) name,
#define IGNORES(name) (entry) do_nothing,
#define LACKS(name) (entry) refuse_##name,
#include "entries.h"
#undef HAS
#undef IGNORES
#undef LACKS
};

/* Each version of the API only adds entries at the end, so one table serves them all. */
static const void *GetApi(uint32_t version) {
  if (1 <= version && version <= NEWEST_API_VERSION)
    return API;
  fprintf(stderr, "onnxcc: the program asks for version %u of ONNX Runtime's API, not 1 to %u\n",
          version, NEWEST_API_VERSION);
  return NULL;
}

static const char *GetVersionString(void) { return RELEASE; }

const void *get_api_base(void) {
  static const entry BASE[] = {(entry)GetApi, (entry)GetVersionString};
  return BASE;
}
