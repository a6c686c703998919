/* The part of Bionic's sys/auxv.h that the runtime uses. */
#pragma once

unsigned long getauxval(unsigned long kind);
