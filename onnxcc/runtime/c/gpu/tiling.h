/* A view as the arguments of `cuTensorMapEncodeTiled`, for the driver and the simulator alike. */
#pragma once

#include "launcher.h"

struct tiling {
  int type, swizzle;
  uint32_t rank;
  const uint64_t *sizes, *strides;
  uint32_t box[MOST_MAP_AXES], steps[MOST_MAP_AXES];
};

/* Each has the value of its namesake in cuda.h, whose name starts with CU_. */
enum {
  TENSOR_MAP_DATA_TYPE_UINT8 = 0,
  TENSOR_MAP_DATA_TYPE_UINT16 = 1,
  TENSOR_MAP_DATA_TYPE_UINT32 = 2,
  TENSOR_MAP_DATA_TYPE_UINT64 = 4,
  TENSOR_MAP_SWIZZLE_NONE = 0,
  TENSOR_MAP_SWIZZLE_32B = 1,
  TENSOR_MAP_SWIZZLE_64B = 2,
  TENSOR_MAP_SWIZZLE_128B = 3,
  TENSOR_MAP_INTERLEAVE_NONE = 0,
  TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
};

/* A copy moves only bits, so all elements count as unsigned integers. */
static inline struct tiling tiling_of(const struct tensor_view *view) {
  int64_t size = view->element_bytes, span = view->swizzle_bytes;
  struct tiling tiling = {
      .type = size == 1   ? TENSOR_MAP_DATA_TYPE_UINT8
              : size == 2 ? TENSOR_MAP_DATA_TYPE_UINT16
              : size == 4 ? TENSOR_MAP_DATA_TYPE_UINT32
                          : TENSOR_MAP_DATA_TYPE_UINT64,
      .swizzle = span == 0    ? TENSOR_MAP_SWIZZLE_NONE
                 : span == 32 ? TENSOR_MAP_SWIZZLE_32B
                 : span == 64 ? TENSOR_MAP_SWIZZLE_64B
                              : TENSOR_MAP_SWIZZLE_128B,
      .rank = (uint32_t)view->rank,
      .sizes = (const uint64_t *)view->sizes,
      .strides = (const uint64_t *)view->strides,
  };
  for (int axis = 0; axis < MOST_MAP_AXES; axis++)
    tiling.box[axis] = (uint32_t)view->box[axis], tiling.steps[axis] = 1;
  return tiling;
}
