/* The device's global memory. An address holds an allocation's number and an offset, so checking it
 * takes no search. No processor maps such an address, so the host cannot touch it. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "simulator.h"

enum {
  REGION_BITS = 39,
  REGIONS = 1 << 16,
  SHARED_REGION = 0,
};

#define DEVICE_SPACE ((uintptr_t)REGIONS << REGION_BITS)
/* An allocation starts in the middle of its region, so that an underrun is attributed to it. */
#define REGION_START (INT64_C(1) << (REGION_BITS - 1))

static struct allocation {
  uint8_t *data;
  int64_t size;
  bool is_output; /* a kernel has stored to it */
} allocations[REGIONS];

static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;

/* The region of an address, or at least `REGIONS` if the address is not the device's. */
static uintptr_t region_of(uintptr_t address) { return (address - DEVICE_SPACE) >> REGION_BITS; }

static uintptr_t start_of(uintptr_t region) {
  return DEVICE_SPACE + (region << REGION_BITS) + REGION_START;
}

static int64_t offset_of(uintptr_t address) {
  return (int64_t)(address - start_of(region_of(address)));
}

static bool fits(int64_t offset, int64_t bytes, int64_t size) {
  return offset >= 0 && bytes >= 0 && bytes <= size - offset;
}

/* Where the host keeps these bytes, or NULL unless they lie in one allocation. */
INLINE uint8_t *find_global(uintptr_t address, int64_t bytes) {
  if (region_of(address) >= REGIONS) return NULL;
  const struct allocation *found = &allocations[region_of(address)];
  int64_t offset = offset_of(address);
  return found->data && fits(offset, bytes, found->size) ? found->data + offset : NULL;
}

/* Explains why `find_global` returned NULL. */
static const char *explain_global(const char *access, uintptr_t address, int64_t bytes) {
  uintptr_t region = region_of(address);
  if (region >= REGIONS || region == SHARED_REGION)
    return complain("%s of %" PRId64 " bytes at %p, which is not in global memory", access, bytes,
                    (void *)address);
  if (!allocations[region].data)
    return complain("%s of %" PRId64 " bytes in memory that is not allocated", access, bytes);
  return complain("out-of-bounds %s of %" PRId64 " bytes at offset %" PRId64 " of %" PRId64
                  " bytes of global memory",
                  access, bytes, offset_of(address), allocations[region].size);
}

/* Regions are taken in turn, so that an address stays invalid for long after it is freed. */
static uintptr_t claim_region(struct allocation allocation) {
  static uintptr_t last;
  uintptr_t claimed = SHARED_REGION;
  pthread_mutex_lock(&allocating);
  for (int tried = 0; tried < REGIONS && claimed == SHARED_REGION; tried++) {
    last = (last + 1) % REGIONS;
    if (last != SHARED_REGION && !allocations[last].data) allocations[claimed = last] = allocation;
  }
  pthread_mutex_unlock(&allocating);
  return claimed;
}

static const char *allocate(void *module, int64_t bytes, void **address) {
  (void)module;
  /* Poison touches every page, so the system must be able to back them. */
  int64_t most = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
  uint8_t *data = bytes >= 0 && bytes <= most && bytes < REGION_START ? malloc(bytes + 1) : NULL;
  uintptr_t region = data ? claim_region((struct allocation){data, bytes, false}) : SHARED_REGION;
  if (region == SHARED_REGION) {
    free(data);
    return complain("the simulated GPU is out of memory for %" PRId64 " bytes", bytes);
  }
  memset(data, POISON, bytes);
  *address = (void *)start_of(region);
  return NULL;
}

static void release(void *module, void *address) {
  (void)module;
  uintptr_t region = region_of((uintptr_t)address);
  if (region >= REGIONS) return;
  pthread_mutex_lock(&allocating);
  free(allocations[region].data);
  allocations[region] = (struct allocation){0};
  pthread_mutex_unlock(&allocating);
}
