"""Stands in for the NDK: stubs of Android's C library to link against, and its linker's flags.

The headers that go with the stubs are in `runtime/c/os/bionic/`.
"""

from __future__ import annotations

from onnxcc import runtime

API_LEVEL = 24
PAGE = 16384
HEADERS = runtime.C_SOURCES / "os/bionic"

LINK_FLAGS = (
    *("-shared", "-Bsymbolic", "--as-needed", "--hash-style=gnu", "-zdefs", "-znow"),
    *("--eh-frame-hdr", "--build-id=sha1"),  # for the backtraces in crash reports
    f"-zmax-page-size={PAGE}",
    f"-zcommon-page-size={PAGE}",  # this one aligns the end of RELRO
)

ARM_C_FLAGS = (
    *("-target", "aarch64-linux-none", "-mcpu=generic+reserve_x18+fix_cortex_a53_835769"),
    *("-D__ANDROID__", f"-D__ANDROID_API__={API_LEVEL}", "-funwind-tables"),
)
"""Android's ABI spelt out: under its own name, zig makes every atomic a call into compiler-rt."""

_LIBC = """__sched_cpucount calloc clock_gettime fclose fgetc fopen free fscanf getauxval getpid
    madvise malloc memcmp memcpy memmove memset mmap munmap posix_memalign pthread_cond_signal
    pthread_cond_wait pthread_create pthread_join pthread_mutex_lock pthread_mutex_unlock
    pthread_sigmask sched_getaffinity sched_yield sigfillset snprintf strcmp strlen sysconf
    vsnprintf"""
# LLVM may call these, for which x86-64's baseline has no instructions.
_LIBM = "ceil ceilf floor floorf fma fmaf rint rintf trunc truncf"
FUNCTIONS = {"libc.so": _LIBC.split(), "libm.so": _LIBM.split()}
"""All that a library may import: a link that needs more fails. Each must be in the block `LIBC` of
Bionic's `libc.map.txt` or `libm.map.txt`, for both architectures, at `API_LEVEL`."""

STUB_SOURCE = "".join(f"void {name}(void) {{}}\n" for each in FUNCTIONS.values() for name in each)


def version_script(library: str) -> str:
    """The script that leaves one library's functions in a stub, under Bionic's symbol version."""
    return f"LIBC {{ global: {'; '.join(FUNCTIONS[library])}; local: *; }};\n"
