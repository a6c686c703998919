"""Hopper's instructions in the simulator, and a planted fault for each hazard of asynchronous work.

A kernel's `n` names the fault that it commits, so that one compilation serves them all.
"""

import enum
import re
from contextlib import closing

import numpy as np
import pytest

from onnxcc.backends.cuda import layouts
from onnxcc.backends.cuda.layouts import SwizzledTile
from onnxcc.backends.targets.gpus import GPUS, SM_90A
from onnxcc.backends.targets.processors import find_target
from onnxcc.dialects.builders import grids, hopper, kernels
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import for_range, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dtypes import DType
from tests.cuda.hand_built import (
    Bodies,
    Queue,
    accumulator_position,
    assembled,
    link,
    module_of,
    reports,
)

BODIES = Bodies()
RANDOM = np.random.default_rng(0)
F16, F32, I32, U8 = DType.F16, DType.F32, DType.I32, DType.U8
STAGES, SLICES = 2, 5

Fault = enum.IntEnum(
    "Fault",
    "NO_INIT NO_INIT_FENCE NO_INIT_BARRIER SECOND_INIT FEW_ARRIVALS MANY_ARRIVALS FEW_BYTES"
    " MANY_BYTES STALE_PHASE NO_FULL_WAIT NO_EMPTY_WAIT EARLY_RELEASE NO_WGMMA_FENCE NO_COMMIT"
    " NO_LAST_WAIT EXTRA_COPY GREEDY NO_PROXY_FENCE EARLY_PROXY_FENCE NO_BARRIER LATE_LHS"
    " LHS_IN_FLIGHT OVERWRITE NO_REFENCE LONE_WARP SHIFTED_TILE UNFINISHED LATE_STORE"
    " EARLY_LOAD EARLY_STORE EARLY_WAIT OWN_TILE WRONG_WAY SECOND_ARRIVAL",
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
            row, column = accumulator_position(thread, 4 * piece + i)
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
            with when(planted(at, Fault.SECOND_ARRIVAL)):
                full[stage].arrive()
            start = shared + stage * stage_bytes
            with when(planted(at, Fault.NO_PROXY_FENCE)):
                start.store(Scalar.literal(0, U8))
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
    with unless(at, Fault.EARLY_WAIT):
        hopper.wait_for_earlier_kernels()
    group = hopper.warpgroup_id(384)
    with when(equal(integer(group), 0)):
        with unless(at, Fault.GREEDY):
            hopper.set_registers("dec", 40)
        with when(is_thread(at, 0)):
            produce()
    with otherwise():
        hopper.set_registers("inc", 232)
        with when(planted(at, Fault.WRONG_WAY)):
            hopper.set_registers("inc", 224)
        consume(group - 1)


@BODIES.add
def pipelined(at, y, maps, record, _):
    pipeline(at, y, maps, record, columns=48, depth=32)


def run_pipeline(gpu, a, b, fault=0):
    maps = gpu.upload_maps((a, (32, 128), 64), (b, (16, 32), 32))
    y, record = gpu.allocate(128 * 48 * 4), gpu.upload(np.zeros(16, np.int64))
    shared = STAGES * (128 + 48) * 64 + 32
    launch = {"blocks": 2, "threads": 384, "shared": shared, "is_dependent": True}
    gpu.launch(pipelined, y, maps, record, n=fault, **launch)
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
    Fault.WRONG_WAY: "setmaxnreg goes the wrong way, from 232 to 224",
    Fault.SECOND_ARRIVAL: "one arrival too many",
    Fault.NO_PROXY_FENCE: "missing fence: tensor copy at offset 0 .* no fence.proxy.async",
    Fault.EARLY_WAIT: "a wait before griddepcontrol.wait",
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
    shift = 32 * count(at, Fault.SHIFTED_TILE) + at.thread // 127 * 64 * count(at, Fault.OWN_TILE)
    rhs = tile.descriptor(at.shared + shift)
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
    Fault.NO_BARRIER: "race: wgmma at offset 0 .* which thread 0 wrote",
    Fault.LATE_LHS: "missing fence: no wgmma.fence",
    Fault.NO_REFENCE: "missing fence: no wgmma.fence",
    Fault.LHS_IN_FLIGHT: "an access to the registers of a wgmma before the wait for it",
    Fault.OVERWRITE: "store at offset .* a wgmma of warpgroup 0 may still be reading",
    Fault.LONE_WARP: "registers of a wgmma before the wait",
    Fault.SHIFTED_TILE: "out of step with its swizzle of 32 bytes",
    Fault.OWN_TILE: "the threads of a warpgroup give a wgmma different operands",
    Fault.UNFINISHED: "the block ends before the wait for a wgmma",
}


@pytest.mark.parametrize("fault", PRODUCT_REPORTS, ids=lambda fault: fault.name)
def test_a_fault_in_the_product(gpu, fault):
    a = small_integers(64, 16)
    with reports(PRODUCT_REPORTS[fault]):
        gpu.run(from_registers, (64, 64), a, a, n=fault, threads=128, shared=4096)


# Tensor maps


@BODIES.add
def copies_a_box(at, y, maps, record, corner):
    """Copies a box of 8 x 3 x 2 floats to offset `n`."""
    barrier, box = hopper.Mbarrier(at.shared + 256, record.address), at.shared + at.n
    barrier.init(1)
    hopper.fence_proxy_async()
    coordinates = [corner.holding(I32).load(axis).index() for axis in range(3)]
    hopper.copy_tensor(box, maps.address, coordinates, barrier)
    barrier.arrive(48 * 4)
    barrier.wait(0)
    with for_range(0, 48) as place:
        y.store(box.load(place), place)


def box_at(gpu, maps, corner, n=0):
    y, record = gpu.allocate(48 * 4), gpu.upload(np.zeros(16, np.int64))
    corner = gpu.upload(np.int32(corner))
    gpu.launch(copies_a_box, y, maps, record, corner, n=n, threads=1, shared=1032)
    return gpu.download(y, (2, 3, 8))


@pytest.mark.parametrize("corner", [(0, 0, 0), (4, 2, 1), (8, 3, 2), (-4, -1, -1), (12, 0, 0)])
def test_a_box_has_zeros_outside_its_tensor(gpu, corner):
    x = np.float32(RANDOM.normal(size=(3, 5, 12)))
    i, j, k = (start + 8 for start in reversed(corner))
    expected = np.pad(x, 8)[i : i + 2, j : j + 3, k : k + 8]
    assert np.array_equal(box_at(gpu, gpu.upload_maps((x, (8, 3, 2))), corner), expected)


def test_a_tensor_copy_is_checked(gpu):
    x = np.zeros((3, 5, 12), np.float32)
    maps = gpu.upload_maps((x, (8, 3, 2)))
    with reports("a box starts at element 2, which is no multiple of 16 bytes"):
        box_at(gpu, maps, (2, 0, 0))
    with reports("misaligned tensor copy at offset 64 of shared memory.* multiple of 128"):
        box_at(gpu, maps, (0, 0, 0), n=16)
    with reports("misaligned tensor copy at offset 128 of shared memory.* multiple of 256"):
        box_at(gpu, gpu.upload_maps((x, (8, 3, 2), 32)), (0, 0, 0), n=32)
    with reports("3 coordinates for a tensor map of 2 axes"):
        box_at(gpu, gpu.upload_maps((x[0], (8, 3))), (0, 0, 0))
    with reports("given no tensor map"):
        box_at(gpu, gpu.allocate(128), (0, 0, 0))
    too_large = gpu.encode_map(gpu.upload(x), 4, (12, 5, 4), (48, 240), (8, 3, 2))
    with reports("out-of-bounds tensor copy of 32 bytes at offset 720 of 720"):
        box_at(gpu, gpu.upload(too_large), (0, 0, 2))


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "start at a multiple of 16 bytes"),
        ({"sizes": (64, 0)}, "have sizes from 1"),
        ({"strides": (136,)}, "have strides that are multiples of 16 bytes"),
        ({"strides": (2**40,)}, "have strides .* below 2.40"),
        ({"box": (64, 257)}, "have a box with sizes from 1 to 256"),
        ({"box": (4, 8)}, "have a box whose lines are multiples of 16 bytes"),
        ({"swizzle": 64}, "have a box whose lines fill its swizzle"),
        ({"swizzle": 16}, "have a swizzle of 32, 64 or 128"),
    ],
)
def test_the_rules_of_a_tensor_map(gpu, change, rule):
    view = {"address": 16, "itemsize": 2, "sizes": (64, 8), "strides": (128,), "box": (64, 8)}
    assert gpu.encode_map(**view).any()
    with reports(f"a tensor map must {rule}"):
        gpu.encode_map(**view | change)


# Barriers of some threads


@BODIES.add
def hands_over(at, y, x, *_):
    """Warp 0 passes 32 numbers to warp 1 through a named barrier. Warp 2 takes no part."""
    warp, lane = integer(at.thread // 32), at.thread % 32
    with when(equal(warp, 0)):
        with unless(at, Fault.LATE_STORE):
            at.shared.store(x.load(lane), lane)
        with unless(at, Fault.FEW_ARRIVALS):
            grids.named_barrier(3, 64, "arrive")
        with when(planted(at, Fault.LATE_STORE)):
            at.shared.store(x.load(lane), lane)
    with when(equal(warp, 1)):
        grids.named_barrier(3, 64)
    with when(equal(warp, integer(1 + count(at, Fault.NO_BARRIER)))):
        y.store(at.shared.load(31 - lane), lane)


def test_a_named_barrier_orders_only_its_own_threads(gpu):
    def run(fault):
        return gpu.run(hands_over, 32, x, n=fault, blocks=2, threads=96, shared=128)

    x = np.float32(range(32))
    assert np.array_equal(run(0), x[::-1])
    for fault in Fault.LATE_STORE, Fault.NO_BARRIER:
        with reports("race: load at offset .* which thread (0|31) wrote"):
            run(fault)
    with reports("thread 32: deadlock: only 32 of 64 threads come to named barrier 3"):
        run(Fault.FEW_ARRIVALS)


@BODIES.add
def signals(at, y, x, record, _):
    """Warp 0 stores, and one of its threads tells warp 1 through an mbarrier."""
    barrier, lane = hopper.Mbarrier(at.shared + 32, record.address), at.thread % 32
    with when(is_thread(at, 0)):
        barrier.init(1)
    grids.barrier()
    with when(integer(at.thread) < 32):
        at.shared.store(x.load(lane), lane)
        with unless(at, Fault.NO_BARRIER):
            grids.barrier("warp")
        with when(is_thread(at, 31)):
            barrier.arrive()
    with otherwise():
        with when(is_thread(at, 40)):
            barrier.wait(0)
        with unless(at, Fault.NO_FULL_WAIT):
            grids.barrier("warp")
        y.store(at.shared.load(lane), lane)


def test_one_thread_can_arrive_or_wait_for_its_warp_only_across_a_barrier(gpu):
    def run(fault):
        return gpu.run(signals, 32, x, np.zeros(32), n=fault, blocks=2, threads=64, shared=136)

    x = np.float32(range(32))
    assert np.array_equal(run(0), x)
    for fault in Fault.NO_BARRIER, Fault.NO_FULL_WAIT:
        with reports("thread 32: race: load at offset 0 of shared memory, which thread 0 wrote"):
            run(fault)


# Programmatic dependent launch


@BODIES.add
def scales(at, y, x, weights, _):
    hopper.launch_dependents()
    scale = weights.load()
    with when(planted(at, Fault.EARLY_LOAD)):
        kernels.Cell.holding(x.load())
    with when(planted(at, Fault.EARLY_STORE)):
        y.store(scale)
    hopper.wait_for_earlier_kernels()
    y.store(x.load() * scale)


def test_a_dependent_launch_touches_only_weights_before_its_wait(gpu):
    x, y, weights = (gpu.upload(np.float32([value])) for value in (5, 0, 3))
    gpu.launch(scales, y, x, weights, threads=1, is_dependent=True)
    gpu.launch(scales, x, y, weights, threads=1, is_dependent=True)
    assert gpu.download(x, 1) == 45
    for fault, report in (Fault.EARLY_LOAD, "load"), (Fault.EARLY_STORE, "store"):
        gpu.launch(scales, y, x, weights, n=fault, threads=1)
        with reports(f"{report} before griddepcontrol.wait, .* memory that an earlier kernel"):
            gpu.launch(scales, y, x, weights, n=fault, threads=1, is_dependent=True)


# Images


def test_an_image_has_its_own_shared_memory(gpu):
    buffers = [gpu.allocate(4)] * 3
    gpu.launch(scales, *buffers, shared=227 << 10)
    with reports("232449 bytes of shared memory, but a GPU takes 0 to 232448"):
        gpu.launch(scales, *buffers, shared=(227 << 10) + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("image", "lacking"), [("sm_80", 3), ("sm_90", 1), ("sm_90a", 0)])
def test_an_image_has_only_its_own_instructions(tmp_path, image, lacking):
    bodies = Bodies()
    uses = {
        "wgmma.fence": lambda *_: hopper.wgmma_fence(),
        "fence.proxy.async": lambda *_: hopper.fence_proxy_async(),
        "mbarrier": lambda at, y, *_: hopper.Mbarrier(at.shared + 2 * at.thread, y).init(1),
    }
    for name, body in uses.items():
        bodies.add(body, name.replace(".", "_"))
    with closing(
        Queue(link(module_of(bodies), find_target(), tmp_path, GPUS[image]), bodies)
    ) as gpu:
        for name in list(uses)[:lacking]:
            with reports(f"the image {image} cannot use .*{name}"):
                gpu.launch(uses[name], threads=128, shared=1024)
        for name in list(uses)[lacking:]:
            gpu.launch(uses[name], threads=128, shared=1024)


# What ptxas makes of them


@pytest.mark.slow
def test_the_pipeline_stays_asynchronous_with_its_bounded_waits(tmp_path):
    def widest(at, y, maps, record, _):
        pipeline(at, y, maps, record, columns=256, depth=64, faults=False)

    others = {body.__name__: body for body in (copies_a_box, hands_over, signals)}
    sass = assembled({"widest": widest, **others}, 384, tmp_path)
    assert len(re.findall(r"HGMMA\.64x256x16\.F32 R\d+, gdesc\[\w+\]\.tnspB,", sass)) == 4
    assert re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", sass) == ["0x1", "0x0"]
    assert all(each in sass for each in ("UTMALDG.2D", "USETMAXREG", "GLOBALTIMER", "ACQBULK"))
    assert all(each in sass for each in ("UTMALDG.3D", "BAR.ARV"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (r"wgmma\.wait_group[^;]*;", "", "is injected|are serialized"),
        (r"wgmma\.fence[^;]*;", "", "warpgroup.arrive is injected"),
        (
            r"wgmma\.commit_group[^;]*;",
            r"{ .param .b64 p; call free, (p); } \g<0>",
            "instructions are serialized",
        ),
        (r"wgmma\.mma_async[^;]*;", r"/* \g<0> */", "its wgmma has become no HGMMA"),
    ],
)
def test_a_wgmma_that_ptxas_mends_or_drops_is_found(tmp_path, old, new, report):
    def multiplies(at, *buffers):
        at.n = 0
        from_registers(at, *buffers)

    def edit(ptx):
        declared = ".extern .func free(.param .b64 p);\n.visible .entry"
        return re.sub(old, new, ptx).replace(".visible .entry", declared)

    with pytest.raises(AssertionError, match=report):
        assembled({"multiplies": multiplies}, 128, tmp_path, edit)
