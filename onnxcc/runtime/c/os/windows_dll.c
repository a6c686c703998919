/* What a DLL needs beyond Windows' own libraries. MinGW's start-up code has it too, but would take
 * minutes to build on first use. */
#include <stdarg.h>
#include <stdio.h>
#include <windows.h>

/* The system's C library exports only the function that all of these are made from. */
int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
  return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size,
                                 format, NULL, arguments);
}

int snprintf(char *text, size_t size, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(text, size, format, arguments);
  va_end(arguments);
  return length;
}

/* The stack probe. A stack grows one page at a time, so a function that needs rax bytes calls this
 * to touch each page first. It must change no register. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "  push %rcx\n"
        "  xor %ecx, %ecx\n"
        "  neg %rax\n"
        "1:test %al, (%rsp, %rcx)\n"
        "  sub $4096, %rcx\n"
        "  cmp %rax, %rcx\n"
        "  jg 1b\n"
        "  test %al, (%rsp, %rax)\n"
        "  neg %rax\n"
        "  pop %rcx\n"
        "  ret\n");

/* Thread-local storage: each thread gets a copy of what the linker sorts between these markers. */
__attribute__((section(".tls"))) static char first_local;
__attribute__((section(".tls$ZZZ"))) static char last_local;
ULONG _tls_index;
const IMAGE_TLS_DIRECTORY _tls_used = {
    .StartAddressOfRawData = (ULONG_PTR)&first_local,
    .EndAddressOfRawData = (ULONG_PTR)&last_local,
    .AddressOfIndex = (ULONG_PTR)&_tls_index,
};
