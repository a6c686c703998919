"""A model that is compiled into a program is cached, as onnxruntime-genai's for allocators is."""

import os
import subprocess
import sys

import pytest

from tests.models import model
from tests.runtime.programs import output_of, tool

PROGRAM = """
#include <dlfcn.h>
#include <stddef.h>

static QUALIFIER unsigned char bytes[] = {BYTES};

int main(void) {
  void **(*base)(void) = dlsym(dlopen("libonnxruntime.so", RTLD_NOW), "OrtGetApiBase");
  void **api = ((void **(*)(int))base()[0])(1), *env, *session;
  void *(*create_env)(int, const char *, void **) = api[3];
  void *(*create_session_from_array)(void *, const void *, size_t, void *, void **) = api[8];
  for (size_t i = 0; KEY && i < sizeof bytes; i++)
    ((unsigned char *)bytes)[i] ^= KEY;
  return create_env(1, "embedded", &env) ||
         create_session_from_array(env, bytes, sizeof bytes, NULL, &session);
}
"""


@pytest.mark.slow
@pytest.mark.xdist_group("libonnxruntime")
@pytest.mark.parametrize(("qualifier", "key", "is_cached"), [("const", 0, True), ("", 1, False)])
def test_bytes_are_cached_if_the_programs_file_has_them(tmp_path, qualifier, key, is_cached):
    proto = model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    proto.doc_string = str(tmp_path)  # so that no other test has cached it
    contents = ",".join(str(byte ^ key) for byte in proto.SerializeToString())
    macros = f"-DQUALIFIER={qualifier}", f"-DKEY={key}", f"-DBYTES={contents}"
    program = tmp_path / "program"
    output_of(tool("cc"), *macros, "-xc", "-", "-ldl", "-o", program, input=PROGRAM)

    def compiles():
        command = sys.executable, "-m", "onnxcc", "exec", "--native", "--", program
        env = os.environ | {"ONNXCC_CACHE_BYTES": ""}
        result = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
        return "must be compiled" in result.stderr

    assert [compiles(), compiles()] == [True, not is_cached]
