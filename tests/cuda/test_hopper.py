"""Hopper's instructions in the simulator, and a planted fault for each hazard of asynchronous work.

A kernel's `n` names the fault that it commits, so that one compilation serves them all.
"""

import enum
from contextlib import closing

import numpy as np
import pytest

from onnxcc.backends.cuda import layouts
from onnxcc.backends.cuda.layouts import SwizzledTile
from onnxcc.backends.targets.gpus import SM_90A
from onnxcc.backends.targets.processors import find_target
from onnxcc.dialects.builders import grids, hopper, kernels
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import for_range, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dtypes import DType
from tests.cuda.hand_built import Bodies, Queue, link, module_of, reports

BODIES = Bodies()
RANDOM = np.random.default_rng(0)
F16, F32, I32, U8 = DType.F16, DType.F32, DType.I32, DType.U8
STAGES, SLICES = 2, 5

Fault = enum.IntEnum(
    "Fault",
    "NO_INIT NO_INIT_FENCE NO_INIT_BARRIER SECOND_INIT FEW_ARRIVALS MANY_ARRIVALS FEW_BYTES"
    " MANY_BYTES STALE_PHASE NO_FULL_WAIT NO_EMPTY_WAIT EARLY_RELEASE NO_WGMMA_FENCE NO_COMMIT"
    " NO_LAST_WAIT EXTRA_COPY GREEDY NO_PROXY_FENCE EARLY_PROXY_FENCE NO_BARRIER LATE_LHS"
    " LHS_IN_FLIGHT OVERWRITE NO_REFENCE LONE_WARP SHIFTED_TILE UNFINISHED",
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return link(module_of(BODIES), find_target(), tmp_path_factory.mktemp("hopper"), SM_90A)


@pytest.fixture
def gpu(library):
    with closing(Queue(library, BODIES)) as queue:
        yield queue


def planted(at, fault):
    return equal(integer(at.n), int(fault))


def count(at, fault):
    """1 if the fault is planted, and else 0."""
    return planted(at, fault).index(2)


def unless(at, fault):
    return when(~planted(at, fault))


def is_thread(at, number):
    return equal(integer(at.thread), number)


def store_sums(y, sums, thread, top=0):
    for piece in range(sums.pieces):
        vector = sums.get(piece)
        for i in range(4):
            row, column = layouts.accumulator_position(thread, 4 * piece + i)
            y.store(kernels.lane(vector, i), (top + row) * 8 * sums.pieces + column)


def small_integers(*shape):
    return RANDOM.integers(-9, 9, shape).astype(np.float16)


# A GEMM in which one thread feeds two warpgroups through TMA


def pipeline(at, y, maps, record, columns, depth, faults=True):
    """y[128, columns] = a[128, k] @ b[k, columns], in slices of `depth`."""
    at.n = at.n if faults else 0
    left, right = SwizzledTile(F16, 128, depth), SwizzledTile(F16, columns, depth, False)
    stage_bytes, shared = left.bytes + right.bytes, at.shared.holding(U8)
    full = hopper.Mbarrier(shared + STAGES * stage_bytes, record.address)
    empty = full[STAGES]

    def produce():
        with for_range(0, SLICES + count(at, Fault.EXTRA_COPY)) as number:
            stage, turn, k = number % STAGES, number // STAGES, number * depth
            with unless(at, Fault.NO_EMPTY_WAIT):
                empty[stage].wait(turn + 1)
            wrong = count(at, Fault.MANY_BYTES) - count(at, Fault.FEW_BYTES)
            full[stage].arrive(stage_bytes + wrong * right.bytes)
            start = shared + stage * stage_bytes
            hopper.copy_tensor(start, maps.address, [k, 0], full[stage])
            for panel in range(right.panels):
                place, corner = left.bytes + panel * right.panel_bytes, [panel * right.box[0], k]
                hopper.copy_tensor(start + place, (maps + 32).address, corner, full[stage])

    def consume(group):
        sums = hopper.Registers(F32, columns // 8)
        for piece in range(sums.pieces):
            sums.set(Scalar.literal(0, F32), piece)
        with for_range(0, SLICES) as number:
            stage, turn = number % STAGES, number // STAGES
            with unless(at, Fault.NO_FULL_WAIT):
                full[stage].wait(turn * (1 - count(at, Fault.STALE_PHASE)))
            with unless(at, Fault.NO_WGMMA_FENCE):
                hopper.wgmma_fence()
            start = shared + stage * stage_bytes
            for k in range(0, depth, 16):
                lhs = left.descriptor(start, 64 * group, k)
                hopper.wgmma("f16", sums, lhs, right.descriptor(start + left.bytes, 0, k))
            with unless(at, Fault.NO_COMMIT):
                hopper.wgmma_commit()
            hopper.wgmma_wait(1)
            finished = number - 1 + count(at, Fault.EARLY_RELEASE)
            with when(equal(integer(at.thread % 128), 0) & (integer(finished) >= 0)):
                empty[finished % STAGES].arrive()
        with unless(at, Fault.NO_LAST_WAIT):
            hopper.wgmma_wait(0)
        store_sums(y, sums, at.thread % 128, 64 * group)

    with when(is_thread(at, 0) & ~planted(at, Fault.NO_INIT)):
        for stage in range(STAGES):
            full[stage].init(1)
            arrivals = 2 - count(at, Fault.FEW_ARRIVALS) + count(at, Fault.MANY_ARRIVALS)
            empty[stage - STAGES * count(at, Fault.SECOND_INIT)].init(arrivals)
        with unless(at, Fault.NO_INIT_FENCE):
            hopper.fence_mbarrier_init()
    with unless(at, Fault.NO_INIT_BARRIER):
        grids.barrier()
    hopper.launch_dependents()
    hopper.wait_for_earlier_kernels()
    group = hopper.warpgroup_id(384)
    with when(equal(integer(group), 0)):
        with unless(at, Fault.GREEDY):
            hopper.set_registers("dec", 40)
        with when(is_thread(at, 0)):
            produce()
    with otherwise():
        hopper.set_registers("inc", 232)
        consume(group - 1)


@BODIES.add
def pipelined(at, y, maps, record, _):
    pipeline(at, y, maps, record, columns=48, depth=32)


def run_pipeline(gpu, a, b, fault=0):
    maps = gpu.upload_maps((a, (32, 128), 64), (b, (16, 32), 32))
    y, record = gpu.allocate(128 * 48 * 4), gpu.upload(np.zeros(16, np.int64))
    shared = STAGES * (128 + 48) * 64 + 32
    gpu.launch(pipelined, y, maps, record, n=fault, blocks=2, threads=384, shared=shared)
    return gpu.download(y, (128, 48))


def test_a_pipeline_multiplies_and_pads_with_zeros(gpu):
    a, b = small_integers(100, 152), small_integers(152, 40)
    expected = np.pad(np.float32(a) @ np.float32(b), [(0, 28), (0, 8)])
    assert np.array_equal(run_pipeline(gpu, a, b), expected)


PIPELINE_REPORTS = {
    Fault.NO_INIT: "the mbarrier at offset .* has not been initialised",
    Fault.NO_INIT_FENCE: "thread 0: missing fence: no fence.mbarrier_init",
    Fault.NO_INIT_BARRIER: "race: mbarrier .* which thread 0 initialised",
    Fault.SECOND_INIT: "which holds an mbarrier",
    Fault.FEW_ARRIVALS: "an arrival in phase 1 .* a count of arrivals",
    Fault.MANY_ARRIVALS: "deadlock: phase 0 .* has 2 of 3 arrivals",
    Fault.FEW_BYTES: "a tensor copy in phase 1 .* a count of bytes is wrong",
    Fault.MANY_BYTES: "deadlock: phase 0 .* has 1 of 1 arrivals, and 11264 of 14336 bytes",
    Fault.STALE_PHASE: "wgmma at offset 0 of shared memory before the wait for the copy",
    Fault.NO_FULL_WAIT: "wgmma at offset 0 of shared memory before the wait for the copy",
    Fault.NO_EMPTY_WAIT: "thread 0: an arrival in phase 1 .* before a wait for the phase before",
    Fault.EARLY_RELEASE: "copy at offset 0 .* a wgmma of warpgroup 1 may still be reading",
    Fault.NO_WGMMA_FENCE: "thread (128|224): missing fence: no wgmma.fence",
    Fault.NO_COMMIT: "copy at offset 0 .* a wgmma of warpgroup 1 may still be reading",
    Fault.NO_LAST_WAIT: "an access to the registers of a wgmma before the wait for it",
    Fault.EXTRA_COPY: "the block ends before the wait for a tensor copy",
    Fault.GREEDY: "setmaxnreg takes more registers than are given up",
}


@pytest.mark.parametrize("fault", PIPELINE_REPORTS, ids=lambda fault: fault.name)
def test_a_fault_in_the_pipeline(gpu, fault):
    a, b = small_integers(128, 160), small_integers(160, 48)
    with reports(PIPELINE_REPORTS[fault]):
        run_pipeline(gpu, a, b, fault)
    assert np.array_equal(run_pipeline(gpu, a, b), np.float32(a) @ np.float32(b))


# A product whose lhs is in registers, and whose rhs the threads have copied


@BODIES.add
def from_registers(at, y, a, b, _):
    """y[64, 64] = 2 * a[64, 16] @ b[64, 16].T"""
    tile, column, k = SwizzledTile(F16, 64, 16), at.thread // 2, at.thread % 2 * 8
    own, is_valid = at.shared.holding(F16) + tile.position(column, k), integer(1) > 0
    grids.copy_async(own, (b + 4 * at.thread).address, 16, is_valid)
    grids.commit()
    with when(planted(at, Fault.EARLY_PROXY_FENCE)):
        hopper.fence_proxy_async()
    grids.wait(0)
    with when(~planted(at, Fault.NO_PROXY_FENCE) & ~planted(at, Fault.EARLY_PROXY_FENCE)):
        hopper.fence_proxy_async()
    with unless(at, Fault.NO_BARRIER):
        grids.named_barrier(1, 128)
    places = (layouts.lhs_position(F16, at.thread, 2 * word) for word in range(4))
    words = [a.holding(I32).load((row * 16 + k) // 2) for row, k in places]
    lhs, sums = hopper.Registers(I32), hopper.Registers(F32, 8)
    lhs.set(fragment := kernels.shuffle(words, range(4)))
    rhs = tile.descriptor(at.shared + 32 * count(at, Fault.SHIFTED_TILE))
    hopper.wgmma_fence()
    with when(planted(at, Fault.LATE_LHS)):
        lhs.set(fragment)
    hopper.wgmma("f16", sums, lhs, rhs, accumulates=False)
    hopper.wgmma_commit()
    with when(planted(at, Fault.LHS_IN_FLIGHT)):
        lhs.set(fragment)
    with when(planted(at, Fault.OVERWRITE)):
        own.holding(F32).store(Scalar.literal(0, F32))
    with when(~planted(at, Fault.LONE_WARP) | (integer(at.thread) < 32)):
        hopper.wgmma_wait(0)
    sums.set(sums.get())
    with unless(at, Fault.NO_REFENCE):
        hopper.wgmma_fence()
    hopper.wgmma("f16", sums, lhs, rhs)
    hopper.wgmma_commit()
    with unless(at, Fault.UNFINISHED):
        hopper.wgmma_wait(0)
        store_sums(y, sums, at.thread)


def test_an_lhs_in_registers(gpu):
    a, b = small_integers(64, 16), small_integers(64, 16)
    found = gpu.run(from_registers, (64, 64), a, b, blocks=2, threads=128, shared=2048)
    assert np.array_equal(found, 2 * np.float32(a) @ np.float32(b).T)
    with reports("its warpgroup works together, but has fewer than 128 threads"):
        gpu.run(from_registers, (64, 64), a, b, n=Fault.NO_BARRIER, threads=96, shared=2048)


PRODUCT_REPORTS = {
    Fault.NO_PROXY_FENCE: "missing fence: wgmma at offset 0 .* no fence.proxy.async",
    Fault.EARLY_PROXY_FENCE: "missing fence: wgmma at offset 0 .* no fence.proxy.async",
    Fault.NO_BARRIER: "missing fence|race: wgmma at offset 0",
    Fault.LATE_LHS: "missing fence: no wgmma.fence",
    Fault.NO_REFENCE: "missing fence: no wgmma.fence",
    Fault.LHS_IN_FLIGHT: "an access to the registers of a wgmma before the wait for it",
    Fault.OVERWRITE: "store at offset .* a wgmma of warpgroup 0 may still be reading",
    Fault.LONE_WARP: "registers of a wgmma before the wait",
    Fault.SHIFTED_TILE: "out of step with its swizzle of 32 bytes",
    Fault.UNFINISHED: "the block ends before the wait for a wgmma",
}


@pytest.mark.parametrize("fault", PRODUCT_REPORTS, ids=lambda fault: fault.name)
def test_a_fault_in_the_product(gpu, fault):
    a = small_integers(64, 16)
    with reports(PRODUCT_REPORTS[fault]):
        gpu.run(from_registers, (64, 64), a, a, n=fault, threads=128, shared=4096)
