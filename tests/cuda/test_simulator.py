"""Each of a GPU's ops against NumPy, and a planted fault for each of the simulator's reports."""

import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import write_nvvm
from onnxcc.backends.llvm.simulated import write_simulated
from onnxcc.backends.targets.gpus import SM_80
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import TARGETS, find_target
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import Pointer, for_range, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from tests.cuda.hand_built import Bodies, Queue, link, module_of, reports, words
from tests.runtime.programs import output_of
from tools.assemble import find_ptxas

BODIES = Bodies()
RANDOM = np.random.default_rng(0)
LANE = np.arange(32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return link(module_of(BODIES), find_target(), tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def gpu(library):
    with closing(Queue(library, BODIES)) as queue:
        yield queue


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def real(dim):
    return integer(dim).cast(DType.F32)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_ptxas_takes_every_kernel(architecture, tmp_path):
    (source := tmp_path / "kernels.ptx").write_text(
        machine.to_ptx(write_nvvm(module_of(BODIES), SM_80), SM_80)
    )
    ptxas = find_ptxas() or pytest.skip("ptxas is not installed")
    output_of(ptxas, f"-arch={architecture}", source, "-o", tmp_path / "kernels.cubin")
    assert (tmp_path / "kernels.cubin").stat().st_size


def test_a_target_without_float16_says_so():
    def widens(at, y, x, *_):
        y.store(x.holding(DType.I16).load().bitcast(DType.F16).cast(DType.F32))

    with pytest.raises(CompileError, match="sse2 cannot simulate a GPU's float16"):
        write_simulated(module_of({"widens": widens}), TARGETS["sse2"])


# Global memory


@BODIES.add
def places(at, y, *_):
    row = kernels.shuffle([real(at.block), real(at.thread), real(grids.block_count())], range(3))
    y.store(row, 3 * (at.block * at.n + at.thread))


@pytest.mark.parametrize("threads", [1, 40, 1024])
def test_each_thread_knows_its_place(gpu, threads):
    found = gpu.run(places, (3, threads, 3), n=threads, blocks=3, threads=threads)
    assert found.tolist() == [[[b, t, 3] for t in range(threads)] for b in range(3)]


@BODIES.add
def shifted(at, y, x, *_):
    y.store(x.load(at.thread + at.n), at.thread)


@BODIES.add
def claims_alignment(at, y, x, *_):
    moved = Pointer((x + at.n).address, DType.F32, 16)
    y.store(moved.load(4 * at.thread, 4), 4 * at.thread)


@BODIES.add
def masked(at, y, x, *_):
    on = kernels.iota(4) + integer(4 * at.thread) < integer(at.n)
    y.store(x.load(4 * at.thread, 4, on) + 1, 4 * at.thread, on)


@BODIES.add
def permuted(at, y, x, sources, targets):
    source, target = (each.holding(DType.I32).load(0, 4) for each in (sources, targets))
    y.store(x.load(source.index(), mask=source >= 0), target.index(), target >= 0)


@pytest.mark.parametrize(("shift", "thread", "offset"), [(1, 31, 128), (-1, 0, -4)])
def test_a_load_beside_a_buffer(gpu, shift, thread, offset):
    place = f"kernel shifted, block 0, thread {thread}"
    with reports(f"{place}: out-of-bounds load of 4 bytes at offset {offset} of 128 .* global"):
        gpu.run(shifted, 32, counting(32), n=shift)
    assert np.array_equal(gpu.run(shifted, 32, counting(32)), counting(32))


def test_a_store_past_a_buffer(gpu):
    with reports("block 2, thread 31: out-of-bounds store of 12 bytes at offset 1140 of 1148"):
        gpu.run(places, 3 * 32 * 3 - 1, n=32, blocks=3)


def test_an_alignment_that_is_claimed_must_hold(gpu):
    assert np.array_equal(gpu.run(claims_alignment, 128, counting(132), n=4), counting(132)[4:])
    with reports("thread 0: misaligned load at offset 8 of global memory.* multiple of 16"):
        gpu.run(claims_alignment, 128, counting(132), n=2)


def test_only_the_lanes_that_are_on_count(gpu):
    assert np.array_equal(gpu.run(masked, 10, counting(10), n=10), counting(10) + 1)
    with reports("thread 2: out-of-bounds load of 4 bytes at offset 40"):
        gpu.run(masked, 11, counting(10), n=11)
    with reports("thread 2: out-of-bounds store of 4 bytes at offset 40"):
        gpu.run(masked, 10, counting(11), n=11)


def test_gathers_and_scatters(gpu):
    def run(sources, targets):
        return gpu.run(permuted, 3, counting(5) + 1, np.int32(sources), np.int32(targets))

    assert run([4, -9, 1, 0], [2, 0, 1, -9]).tolist() == [0, 2, 5]
    with reports("out-of-bounds load of 4 bytes at offset 20"):
        run([0, 0, 5, 0], [0, 0, 0, 0])
    with reports("out-of-bounds store of 4 bytes at offset 12"):
        run([0, 0, 0, 0], [0, 3, 0, 0])


def test_fresh_memory_is_poisoned(gpu):
    assert np.isnan(gpu.download(gpu.allocate(64), 16)).all()


def test_freed_memory_is_gone(gpu):
    gpu.call("free", gpu.module, freed := gpu.get("allocate", gpu.module, 128))
    with reports("load of 4 bytes in memory that is not allocated"):
        gpu.launch(shifted, gpu.allocate(128), freed)


def test_the_device_cannot_touch_the_host(gpu):
    host, device = counting(32), gpu.allocate(128)
    with reports("load of 4 bytes at 0x.*, which is not in global memory"):
        gpu.launch(shifted, device, host.ctypes.data)
    with reports("copy of 128 bytes at 0x.*, which is not in global memory"):
        gpu.do("copy", device, host.ctypes.data, 128)
    with reports("upload with 0x.* for the host's memory, which is the device's"):
        gpu.do("upload", device, gpu.allocate(128), 128)


def test_the_host_cannot_touch_the_device(library):
    script = "import ctypes, resource, sys; from tests.cuda.hand_built import Queue\n"
    script += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    script += "ctypes.string_at(Queue(sys.argv[1], ()).allocate(16), 16)"
    ended = subprocess.run([sys.executable, "-c", script, library], check=False)
    assert -ended.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_copies_are_checked(gpu):
    address = gpu.upload(counting(8))
    with reports("out-of-bounds download of 36 bytes"):
        gpu.download(address, 9)
    with reports("overlaps"):
        gpu.do("copy", address + 4, address, 8)
    with reports("out of memory"):
        gpu.allocate(2**50)


# Shared memory and barriers


@BODIES.variants("block", "warp", "none")
def mirrored(barrier, at, y, x, *_):
    """Reverses each `n` elements."""
    at.shared.store(x.load(at.thread), at.thread)
    if barrier != "none":
        grids.barrier(barrier)
    other = (integer(at.thread) ^ integer(at.n - 1)).index()
    y.store(at.shared.load(other), at.block * 64 + at.thread)


@pytest.mark.parametrize(("barrier", "n"), [("block", 64), ("warp", 32), ("none", 1)])
def test_a_barrier_makes_stores_visible(gpu, barrier, n):
    found = gpu.run(mirrored[barrier], (2, 64), counting(64), n=n, blocks=2, threads=64, shared=256)
    assert (found == counting(64 // n, n)[:, ::-1].ravel()).all()


@pytest.mark.parametrize(("barrier", "n", "thread"), [("warp", 64, 32), ("none", 2, 1)])
def test_a_missing_barrier(gpu, barrier, n, thread):
    with reports(f"thread {thread}: race: store .* which thread \\d+ read with no barrier since"):
        gpu.run(mirrored[barrier], 64, counting(64), n=n, threads=64, shared=256)


@BODIES.variants("load", "store", "same", "neighbour")
def after_thread_0(use, at, y, *_):
    halves = at.shared.holding(DType.I16)
    with when(equal(integer(at.thread), 0)):
        halves.store(Scalar.literal(7, DType.I16))
    with otherwise():
        if use == "load":
            y.store(at.shared.load())
        else:
            value = Scalar.literal(7 if use == "same" else 8, DType.I16)
            halves.store(value, int(use == "neighbour"))


@pytest.mark.parametrize("use", ["load", "store"])
def test_a_race_with_a_store(gpu, use):
    with reports(f"thread 1: race: {use} at offset 0 .* which thread 0 wrote"):
        gpu.run(after_thread_0[use], 1, shared=4)


@pytest.mark.parametrize("use", ["same", "neighbour"])
def test_stores_that_cannot_change_the_result_do_not_race(gpu, use):
    assert np.isnan(gpu.run(after_thread_0[use], 1, shared=4))


@BODIES.add
def leaves_a_trace(at, y, *_):
    cell = Pointer((at.shared.holding(DType.U8) + at.n).address, DType.F32, 4)
    y.store(cell.load(), at.block)
    cell.store(real(1))


def test_each_block_finds_shared_memory_poisoned(gpu):
    assert np.isnan(gpu.run(leaves_a_trace, 3, blocks=3, threads=1, shared=4)).all()


@pytest.mark.parametrize(
    ("n", "report"),
    [(8, "out-of-bounds load of 4 bytes at offset 8 of 8"), (2, "misaligned load at offset 2")],
)
def test_shared_memory_is_checked(gpu, n, report):
    with reports(f"{report} .*of shared memory"):
        gpu.run(leaves_a_trace, 1, n=n, threads=1, shared=8)


@BODIES.add
def last_writer(at, y, *_):
    y.store(real(at.thread), at.block)


def test_odd_blocks_run_their_warps_backwards(gpu):
    assert gpu.run(last_writer, 3, blocks=3, threads=96).tolist() == [95, 31, 95]


@BODIES.variants("leaves", "elsewhere", "shuffles")
def diverges(other, at, y, *_):
    with when(integer(at.thread) < integer(at.n)):
        grids.barrier()
    with otherwise():
        if other == "elsewhere":
            grids.barrier()
        if other == "shuffles":
            y.store(grids.warp_shuffle("xor", real(1), 1))


@pytest.mark.parametrize(
    ("other", "n", "report"),
    [
        ("leaves", 5, "at the kernel's end, but thread 0 is at a block's barrier"),
        ("leaves", 32, "at the kernel's end, but thread 0 is at a block's barrier"),
        ("elsewhere", 32, "at a block's barrier, but thread 0 is at a block's barrier elsewhere"),
        ("shuffles", 7, "at a shuffle, but thread 0 is at a block's barrier"),
    ],
)
def test_divergent_barriers(gpu, other, n, report):
    with reports(f"block 0, thread {n}: divergent barrier: it is {report}"):
        gpu.run(diverges[other], 1, n=n, threads=64)
    gpu.run(diverges[other], 1, n=64, threads=64)


@BODIES.add
def fails(at, record, *_):
    with when(integer(at.thread) >= integer(at.n)):
        kernels.fail(record.address, kernels.text("too far"), [integer(at.thread), integer(-5)])
    grids.barrier()


def test_a_failed_check_is_no_divergent_barrier(gpu):
    record = gpu.upload(np.zeros(16, np.int64))
    for n in 40, 3:
        gpu.launch(fails, record, n=n, blocks=2, threads=64)
    message, *values = gpu.download(record, 3, np.int64).tolist()
    assert (ctypes.string_at(message), values) == (b"too far", [40, -5])


# Warps


@BODIES.variants("xor", "up", "index")
def exchanged(kind, at, y, x, lanes, _):
    lane = lanes.holding(DType.I64).load(at.thread).index()
    value = grids.warp_shuffle(kind, x.holding(DType.F64).load(at.thread), lane)
    y.holding(DType.F64).store(value, at.thread)


@pytest.mark.parametrize("kind", exchanged)
def test_shuffles(gpu, kind):
    x, n = RANDOM.normal(size=(2, 32)), RANDOM.integers(32, size=(2, 32))
    source = {"xor": LANE ^ n, "up": np.where(n <= LANE, LANE - n, LANE), "index": n}[kind]
    found = gpu.run(exchanged[kind], x.shape, x, n, dtype=x.dtype, threads=64)
    assert np.array_equal(found, np.take_along_axis(x, source, 1))


def test_a_shuffle_needs_a_whole_warp(gpu):
    with reports("thread 32: .* fewer than 32 threads"):
        gpu.run(exchanged["xor"], 80, np.zeros(40), np.zeros(40, np.int64), threads=40)


@BODIES.variants(4, 8, 16)
def staged(size, at, y, x, *_):
    """Starts two groups of copies, waits for the first, and reads group `n`."""
    lanes = size // 4
    for group in range(2):
        place = (group * 32 + at.thread) * lanes
        grids.copy_async(at.shared + place, (x + place).address, size, integer(at.thread) < 30)
        grids.commit()
    grids.wait(1)
    grids.barrier()
    y.store(at.shared.load((at.n * 32 + 31 - at.thread) * lanes, lanes), at.thread * lanes)
    grids.wait(0)


@pytest.mark.parametrize("size", staged)
def test_a_copy_lands_at_its_wait(gpu, size):
    x = counting(62, size // 4) + 1
    found = gpu.run(staged[size], (32, size // 4), x, shared=64 * size, blocks=2)
    assert np.array_equal(found[::-1], x[:32] * (LANE < 30)[:, None])
    with reports("load at offset .* before the wait for the copy to it"):
        gpu.run(staged[size], (32, size // 4), x, n=1, shared=64 * size)


def test_asynchronous_copies_are_checked(gpu):
    y, x = gpu.allocate(512), gpu.allocate(1024)
    with reports("thread 29: out-of-bounds copy of 16 bytes at offset 1024 .* global"):
        gpu.launch(staged[16], y, x + 48, shared=1024)
    with reports("thread 31: out-of-bounds copy of 16 bytes at offset 1008 .* shared"):
        gpu.launch(staged[16], y, x, shared=1008)
    with reports("misaligned copy at offset 8 of global"):
        gpu.launch(staged[16], y, x + 8, shared=1024)


@BODIES.variants(False, True)
def loads_matrices(transposed, at, y, x, *_):
    at.shared.store(x.load(4 * at.thread, 4), 4 * at.thread)
    grids.barrier("warp")
    words = grids.load_matrices(at.shared + (4 * (31 - at.thread) + at.n), transposed)
    y.holding(DType.I32).store(words, 4 * at.thread)


@pytest.mark.parametrize("transposed", loads_matrices)
def test_ldmatrix(gpu, transposed):
    x = counting(32, 8, dtype=np.int16)
    found = gpu.run(loads_matrices[transposed], (32, 4, 2), x, dtype=x.dtype, shared=512)
    matrices = x[::-1].reshape(4, 8, 8)
    expected = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(4, 32, 2)
    assert np.array_equal(found.swapaxes(0, 1), expected)
    with reports("misaligned load of a matrix"):
        gpu.run(loads_matrices[transposed], 128, x, n=1, shared=1024)


@BODIES.variants("f16", "bf16", "tf32")
def multiplies(kind, at, d, a, b, c):
    left = a.holding(DType.I32).load(4 * at.thread, 4)
    right = b.holding(DType.I32).load(2 * at.thread, 2)
    d.store(grids.mma(kind, left, right, c.load(4 * at.thread, 4)), 4 * at.thread)


def layouts(kind):
    """Rows and columns of each thread's elements of A, B and C, by the PTX manual's formulas."""
    group, thread, i = LANE[:, None] >> 2, LANE[:, None] % 4, np.arange(8)
    c = group + 8 * (i[:4] >= 2), thread * 2 + (i[:4] & 1)
    if kind == "tf32":
        a = group + np.array([0, 8, 0, 8]), thread + np.array([0, 0, 4, 4])
        return a, (thread + np.array([0, 4]), group), c
    a = group + 8 * np.isin(i, (2, 3, 6, 7)), thread * 2 + (i & 1) + 8 * (i >= 4)
    return a, (thread * 2 + (i[:4] & 1) + 8 * (i[:4] >= 2), group), c


def product(gpu, kind, *matrices):
    fragments = [matrix[layout] for matrix, layout in zip(matrices, layouts(kind), strict=True)]
    result = np.empty((16, 8), np.float32)
    result[layouts(kind)[2]] = gpu.run(multiplies[kind], (32, 4), *fragments)
    return result


@pytest.mark.parametrize("name", [f"mma.{kind}" for kind in multiplies])
def test_mma(gpu, name):
    row = GPU_INSTRUCTIONS[name]
    (m, n, k), kind, dtype = row.mnk, name.removeprefix("mma."), row.types[0].numpy
    a, b, c = (RANDOM.integers(-99, 99, shape) / 8 for shape in ((m, k), (k, n), (m, n)))
    a[0] *= 2.0**-20  # subnormal in float16
    a[1, 2], a[3, 1] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.float32((a[:, :, None] * b).sum(1) + c)
    found = product(gpu, kind, a.astype(dtype), b.astype(dtype), np.float32(c))
    np.testing.assert_array_equal(found, expected)


def test_tf32_rounds_ties_away_from_zero(gpu):
    a, step = np.zeros((16, 8), np.float32), 2.0**-10
    a[0, :4] = 1 + step / 2, -1 - step / 2, 1 + step * 0.49, 1 + step * 1.5
    found = product(gpu, "tf32", a, np.eye(8, dtype=np.float32), np.zeros((16, 8), np.float32))
    assert found[0, :4].tolist() == [1 + step, -1 - step, 1, 1 + 2 * step]


# Launches, graphs and host threads


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ({"threads": 1025}, "1025 threads in a block, but a GPU takes 1 to 1024"),
        ({"blocks": 0}, "0 blocks"),
        ({"blocks": 2**31}, "2147483648 blocks"),
        ({"shared": 99 * 1024 + 1}, "101377 bytes of shared memory"),
        ({"parameters": 513}, "4104 bytes of parameters"),
    ],
)
def test_the_limits_of_a_launch(gpu, launch, report):
    with reports(f"kernel last_writer: launched with {report}"):
        gpu.run(last_writer, 1, **launch)
    assert gpu.run(last_writer, 1, threads=1024, shared=99 * 1024, parameters=512) == 1023


def test_a_graph_runs_only_when_it_is_replayed(gpu):
    x, y = gpu.upload(counting(8)), gpu.allocate(32)
    launch, copy = (0, *gpu.fields(masked, y, x, n=8), 0, 0, 0), (1, *[0] * 8, x, y, 32)
    graph = gpu.get("build_graph", gpu.handle, words(*launch, *copy), 2)
    gpu.fields(masked, n=0)  # the graph has its own copy of the parameters
    for replays in range(3):
        assert np.array_equal(gpu.download(x, 8), counting(8) + replays)
        gpu.do("replay", graph)
    gpu.do("free_graph", graph)


@BODIES.add
def rotates(at, y, x, *_):
    value = kernels.Cell.holding(x.load(at.thread))
    with for_range(0, at.n):
        at.shared.store(value.get(), at.thread)
        grids.barrier()
        value.set(at.shared.load((at.thread + 1) % 256))
        grids.barrier()
    y.store(value.get(), at.thread)


def test_several_host_threads_at_once(library):
    def rotated(n):
        with closing(Queue(library, BODIES)) as gpu:
            return gpu.run(rotates, 256, counting(256), n=n, threads=256, shared=1024)

    with ThreadPoolExecutor(4) as pool:
        for n, found in zip(range(200, 208), pool.map(rotated, range(200, 208)), strict=True):
            assert np.array_equal(found, np.roll(counting(256), -n))


# Single instructions on floats


@BODIES.add
def rounds_pairs(at, y, x, *_):
    pair = x.load(2 * at.thread, 2)
    for number, dtype in enumerate((DType.F16, DType.BF16)):
        y.holding(DType.I32).store(grids.pack_halves(pair, dtype), number * at.n + at.thread)


def test_pairs_are_rounded_to_even(gpu):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    x = np.float32([*ties, -0.0, 6.1e-5, 65519, -65520, 3.4e38, np.inf])
    y = gpu.run(rounds_pairs, (2, 12), x, dtype=np.uint16, threads=6, n=6)
    for found, dtype in zip(y, (DType.F16, DType.BF16), strict=True):
        np.testing.assert_array_equal(found, dtype.convert(x).view(np.uint16))
