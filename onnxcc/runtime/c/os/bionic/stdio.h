/* The part of Bionic's stdio.h that the runtime uses. */
#pragma once

#include <stdarg.h>
#include <stddef.h>

typedef struct __sFILE FILE;

FILE *fopen(const char *path, const char *mode);
int fclose(FILE *file);
int fgetc(FILE *file);
int fscanf(FILE *file, const char *format, ...);
int snprintf(char *text, size_t capacity, const char *format, ...);
int vsnprintf(char *text, size_t capacity, const char *format, va_list arguments);
