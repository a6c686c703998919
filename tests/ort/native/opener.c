/* Opens a library itself, as bindings for C# and Rust do, and prints the build of ONNX Runtime in
 * it. Given a model too, it reads that file and opens a session on the bytes. */
#include <dlfcn.h>
#include <stdio.h>

#include "onnxruntime_c_api.h"

int main(int count, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW);
  const OrtApiBase *(*base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
  if (!base)
    return puts(library ? "another library" : dlerror()) < 0;
  const OrtApi *api = base()->GetApi(ORT_API_VERSION);
  puts(api->GetBuildInfoString());
  if (count < 3)
    return 0;
  static char bytes[1 << 16];
  size_t size = fread(bytes, 1, sizeof bytes, fopen(arguments[2], "rb"));
  for (size_t i = 0; count > 3 && i < size; i++)
    bytes[i] ^= 1; /* the file is "encrypted" */
  OrtEnv *env;
  OrtSession *session;
  return api->CreateEnv(ORT_LOGGING_LEVEL_INFO, "opener", &env) ||
         api->CreateSessionFromArray(env, bytes, size, NULL, &session);
}
