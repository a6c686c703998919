/* The part of Bionic's inttypes.h that the runtime uses. */
#pragma once

#include <stdint.h>

#define PRId64 "ld"
#define PRIu64 "lu"
