import ctypes

import pytest

from tests.ort.native.api import Api

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libonnxruntime")]
CACHE_LINE, HUGE_PAGE = 64, 2 << 20


def test_blocks_start_on_a_cache_line_and_large_ones_on_a_huge_page(written):
    api = Api(written)
    allocator = api.make("GetAllocatorWithDefaultOptions")
    for size in (1, 1000, 2 * HUGE_PAGE - 1, 2 * HUGE_PAGE, 3 * HUGE_PAGE + 1):
        block = api.make("AllocatorAlloc", allocator, size)
        assert block.value % (HUGE_PAGE if size >= 2 * HUGE_PAGE else CACHE_LINE) == 0
        ctypes.memset(block, 0xFF, size)
        api.call("AllocatorFree", allocator, block)
