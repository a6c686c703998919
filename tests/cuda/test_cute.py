"""NVIDIA's CuTe as the oracle for the layouts of the tensor cores.

A misreading of the manual that the kernels and the simulator shared would pass every other test.
Here each is compared with CuTe alone. The probes use nothing of `layouts.py`: they move raw bytes,
which CuTe's tables have arranged.
"""

import functools
import importlib.util
import json
import os
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxcc.backends.cuda import layouts
from onnxcc.backends.cuda.layouts import SWIZZLE_CODES, SwizzledTile
from onnxcc.backends.targets.gpus import SM_90A
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import find_target
from onnxcc.dialects.builders import grids, hopper
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import for_range, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import MmaOp
from onnxcc.dialects.hopper import WgmmaOp
from tests.cuda.hand_built import Bodies, Queue, accumulator_position, assembled, link, module_of
from tests.runtime.programs import output_of, tool

pytestmark = pytest.mark.slow

BODIES = Bodies()
RANDOM = np.random.default_rng(0)
I32, I64 = DType.I32, DType.I64
ELEMENTS = {1: DType.U8, 2: DType.F16, 4: DType.F32}
TILE_BYTES = 32 << 10

# Each has an element's bytes, the contiguous axis, the swizzle, the extent and kc.
K_MAJOR = [(1, "K", 128, 128, 256), (4, "K", 128, 128, 64), (2, "K", 128, 128, 128)]
K_MAJOR += [(2, "K", 64, 128, 96), (2, "K", 32, 128, 48)]
MN_MAJOR = [(2, "MN", swizzle, 128, 48) for swizzle in (128, 64, 32)]
OURS = [*K_MAJOR, MN_MAJOR[0], (2, "MN", 64, 96, 48), (2, "MN", 32, 48, 48)]
"""The tiles whose swizzle is the one that `SwizzledTile` chooses."""


def package_folders(name):
    spec = importlib.util.find_spec(name)
    return [Path(root) for root in spec.submodule_search_locations] if spec else []


def include_folder(header, package, places):
    found = (place for place in places if (place / header).is_file())
    return next(found, None) or pytest.skip(f"{header} is missing: pip install --no-deps {package}")


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """CuTe's tables, by the name of an instruction or the tuple of a tile."""
    sources = [root / "source/include" for root in package_folders("cutlass_library")]
    cutlass = include_folder("cute/layout.hpp", "nvidia-cutlass", sources)
    places = [each for root in package_folders("nvidia") for each in root.glob("*/include")]
    places.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    cuda = include_folder("cccl/cuda/std/tuple", "nvidia-cuda-cccl nvidia-cuda-crt", places)
    program = tmp_path_factory.mktemp("cute") / "cute_layouts"
    includes = (f"-I{folder}" for folder in (cutlass, cuda, cuda / "cccl"))
    source = Path(__file__).with_name("cute_layouts.cpp")
    output_of(tool("c++"), "-std=c++17", "-w", *includes, source, "-o", program)
    tables = {}
    for record in map(json.loads, output_of(program).splitlines()):
        name, *tile = record.pop("name").split()
        arrays = {key: np.array(x, np.uint64).view(np.int64) for key, x in record.items()}
        tables[tuple(int(x) if x.isdigit() else x for x in tile) or name] = SimpleNamespace(
            **arrays
        )
    return tables


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    library = link(module_of(BODIES), find_target(), tmp_path_factory.mktemp("probes"), SM_90A)
    with closing(Queue(library, BODIES)) as queue:
        yield queue


def tabulated(position, table, rows):
    """Our position of each value of each thread, as CuTe numbers them: column by column."""
    places = [position(thread, value) for thread, value in np.ndindex(table.shape)]
    return np.reshape([row + rows * column for row, column in places], table.shape)


def spread(matrix, table):
    return matrix.ravel("F")[table]


def laid_out(matrix, tile):
    """The bytes of shared memory that hold a matrix of [extent, kc]."""
    memory = np.zeros(TILE_BYTES // matrix.itemsize, matrix.dtype)
    memory[tile.positions] = matrix
    return memory


def loaded_by_ldmatrix(lines, table):
    """The 16-bit elements that each thread gets, if thread i points at `lines[i]`."""
    matrices = np.empty(lines.size, lines.dtype)
    matrices[table.source[:, ::16] // 16] = lines
    return matrices[table.destination[:, ::16] // 16]


def operands(row, *shapes):
    """An lhs and an rhs of exact values, with every bit pattern for a byte."""
    highs = (256 if dtype.bytes == 1 else 16 for dtype in row.types)
    triples = zip(row.types, highs, shapes, strict=False)
    return [(RANDOM.integers(high, size=shape) - 7).astype(x.numpy) for x, high, shape in triples]


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


# The kernels' layouts


@pytest.mark.parametrize("name", GPU_INSTRUCTIONS)
def test_our_fragments(cute, name):
    row, table = GPU_INSTRUCTIONS[name], cute[name]
    lhs_position = functools.partial(layouts.lhs_position, row.types[0])
    assert table.lhs.size == row.m * row.k
    assert np.array_equal(tabulated(lhs_position, table.lhs, row.m), table.lhs)
    assert np.array_equal(
        tabulated(accumulator_position, table.accumulator, row.m), table.accumulator
    )


@pytest.mark.parametrize(
    ("kind", "is_k_major"), [("f16", True), ("f16", False), ("s8", True), ("tf32", True)]
)
def test_our_addresses_for_ldmatrix(cute, kind, is_k_major):
    row, table = GPU_INSTRUCTIONS[f"mma.{kind}"], cute[f"mma.{kind}"]
    dtype = row.types[0]
    matrix = RANDOM.integers(256, size=(16, 32), dtype=np.uint8).view(f"u{dtype.bytes}")
    corners = [layouts.ldmatrix_position(dtype, lane, is_k_major) for lane in range(32)]
    lines = [
        matrix[i, k : k + row.k // 2] if is_k_major else matrix[i : i + 8, k] for i, k in corners
    ]
    instruction = cute["ldmatrix" if is_k_major else "ldmatrix.trans"]
    loaded = loaded_by_ldmatrix(np.array(lines).view(np.uint16), instruction)
    words = np.ascontiguousarray(loaded).view(matrix.dtype).reshape(32, 4, -1)
    assert np.array_equal(words.reshape(32, -1), spread(matrix, table.lhs))
    for half, columns in enumerate(np.split(matrix, 2)):
        assert np.array_equal(words[:, half::2].reshape(32, -1), spread(columns, table.rhs))


def our_tile(key):
    size, major, swizzle, extent, kc = key
    tile = SwizzledTile(ELEMENTS[size], extent, kc, major == "K")
    assert tile.swizzle == swizzle and tile.panels > 1
    return tile


@pytest.mark.parametrize("key", OURS, ids=str)
def test_our_swizzles(cute, key):
    tile, theirs = our_tile(key), cute[key].positions
    assert [tile.position(*at) for at in np.ndindex(theirs.shape)] == theirs.ravel().tolist()


@pytest.mark.parametrize("key", OURS, ids=str)
def test_our_descriptors(cute, key):
    tile, step = our_tile(key), 32 // key[0]
    for theirs in (getattr(cute[key], name, np.empty((0, 0))) for name in ("whole", "halves")):
        for (part, k), descriptor in np.ndenumerate(theirs.view(np.uint64)):
            rows = tile.extent // len(theirs)
            ours = tile.descriptor_bits(part * rows, k * step) | SWIZZLE_CODES[tile.swizzle] << 62
            # An operand that lies within one panel never takes the step to the next.
            unused = 0x3FFF << 16 if not tile.is_k_major and rows == tile.box[0] else 0
            assert hex(ours & ~unused) == hex(int(descriptor) & ~unused)


# The simulator


def fill_shared(at, source, size, threads):
    with for_range(4 * at.thread, size // 4, 4 * threads) as place:
        at.shared.store(source.load(place, 4), place)


@BODIES.variants(*MmaOp.KINDS)
def probes_mma(kind, at, d, a, b, c):
    dtype = GPU_INSTRUCTIONS[f"mma.{kind}"].accumulator
    left, right = a.holding(I32).load(4 * at.thread, 4), b.holding(I32).load(2 * at.thread, 2)
    sums = grids.mma(kind, left, right, c.holding(dtype).load(4 * at.thread, 4))
    d.holding(dtype).store(sums, 4 * at.thread)


@pytest.mark.parametrize("kind", probes_mma)
def test_the_simulated_mma(cute, gpu, kind):
    row, table = GPU_INSTRUCTIONS[f"mma.{kind}"], cute[f"mma.{kind}"]
    a, b = operands(row, (16, row.k), (8, row.k))
    c = RANDOM.integers(-99, 99, (16, 8)).astype(row.accumulator.numpy)
    given = spread(a, table.lhs), spread(b, table.rhs), spread(c, table.accumulator)
    found = gpu.run(probes_mma[kind], (32, 4), *given, dtype=c.dtype)
    assert np.array_equal(found, spread(product(a, b) + c, table.accumulator))


@BODIES.variants("ldmatrix", "ldmatrix.trans")
def probes_ldmatrix(name, at, y, x, *_):
    fill_shared(at, x, 512, 32)
    grids.barrier()
    words = grids.load_matrices(at.shared + 4 * at.thread, name.endswith("trans"))
    y.holding(I32).store(words, 4 * at.thread)


@pytest.mark.parametrize("name", probes_ldmatrix)
def test_the_simulated_ldmatrix(cute, gpu, name):
    lines = np.arange(256, dtype=np.uint16).reshape(32, 8)
    found = gpu.run(probes_ldmatrix[name], (32, 8), lines, dtype=np.uint16, shared=512)
    assert np.array_equal(found, loaded_by_ldmatrix(lines, cute[name]))


FORMS = [(kind, lhs, "K") for kind in WgmmaOp.KINDS for lhs in ("registers", "K")]
FORMS += [("f16", "registers", "MN"), ("f16", "MN", "K"), ("bf16", "K", "MN"), ("f16", "MN", "MN")]


@BODIES.variants(*FORMS)
def probes_wgmma(form, at, d, memory, descriptors, a):
    """One product of 64 by 128, with descriptors that count from the start of shared memory."""
    kind, lhs, rhs = form
    fill_shared(at, memory, 2 * TILE_BYTES, 128)
    hopper.fence_proxy_async()
    grids.barrier()
    start = hopper.shared_address(at.shared).cast(I64) >> 4
    left, right = (
        hopper.Descriptor(descriptors.holding(I64).load(i) + start, major == "K")
        for i, major in enumerate((lhs, rhs))
    )
    if lhs == "registers":
        left = hopper.Registers(I32)
        left.set(a.holding(I32).load(4 * at.thread, 4))
    sums = hopper.Registers(GPU_INSTRUCTIONS[f"wgmma.{kind}"].accumulator, 16)
    hopper.wgmma_fence()
    hopper.wgmma(kind, sums, left, right, accumulates=False)
    hopper.wgmma_commit()
    hopper.wgmma_wait(0)
    for piece in range(16):
        d.holding(sums.dtype).store(sums.get(piece), 64 * at.thread + 4 * piece)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_simulated_wgmma(cute, gpu, form):
    kind, lhs, rhs = form
    row, table = GPU_INSTRUCTIONS[f"wgmma.{kind}"], cute[f"wgmma.{kind}"]
    lefts, rights = (
        [key for key in K_MAJOR + MN_MAJOR if key[:2] == (row.types[0].bytes, major)]
        for major in (rhs if lhs == "registers" else lhs, rhs)
    )
    assert lefts and len(lefts) == len(rights)
    for left, right in zip(map(cute.get, lefts), map(cute.get, rights[::-1]), strict=True):
        a, b = operands(row, left.positions.shape, right.positions.shape)
        memory = np.concatenate([laid_out(a, left).view("u1"), laid_out(b, right).view("u1")])
        for half, step in np.ndindex(2, min(a.shape[1], b.shape[1]) // row.k):
            k = slice(step * row.k, (step + 1) * row.k)
            rows = a[64 * half :][:64, k]
            descriptors = left.halves[half, step], right.whole[0, step] + TILE_BYTES // 16
            given = memory, descriptors, spread(rows, table.lhs)
            launch = {"dtype": row.accumulator.numpy, "threads": 128, "shared": 2 * TILE_BYTES}
            found = gpu.run(probes_wgmma[form], (128, 64), *given, **launch)
            assert np.array_equal(found, spread(product(rows, b[:, k]), table.accumulator))


@BODIES.add
def probes_tma(at, y, maps, record, sizes):
    """Copies `n` boxes that lie side by side, and writes out shared memory as it is."""
    width, box_bytes = (sizes.holding(I64).load(i).index() for i in range(2))
    shared = at.shared.holding(DType.U8)
    barrier = hopper.Mbarrier(shared + TILE_BYTES, record.address)
    with when(equal(integer(at.thread), 0)):
        barrier.init(1)
        hopper.fence_mbarrier_init()
        barrier.arrive(at.n * box_bytes)
        with for_range(0, at.n) as box:
            hopper.copy_tensor(shared + box * box_bytes, maps.address, [box * width, 0], barrier)
    grids.barrier()
    barrier.wait(0)
    with for_range(at.thread, TILE_BYTES // 4, 32) as place:
        y.store(at.shared.load(place), place)


@pytest.mark.parametrize("key", K_MAJOR + MN_MAJOR, ids=str)
def test_the_simulated_swizzles_of_tma(cute, gpu, key):
    size, major, swizzle, *shape = key
    matrix = RANDOM.integers(256**size, size=shape, dtype=f"u{size}")
    stored = np.ascontiguousarray(matrix if major == "K" else matrix.T)
    maps = gpu.upload_maps((stored, (swizzle // size, len(stored)), swizzle))
    given = gpu.upload(np.zeros(16, np.int64)), gpu.upload([swizzle // size, swizzle * len(stored)])
    y, boxes = gpu.allocate(TILE_BYTES), stored.strides[0] // swizzle
    gpu.launch(probes_tma, y, maps, *given, n=boxes, shared=TILE_BYTES + 8)
    found = gpu.download(y, TILE_BYTES // size, matrix.dtype)
    assert np.array_equal(found[cute[key].positions], matrix)


# The emitter


def test_ptxas_reads_each_form_of_wgmma_as_it_is_meant(tmp_path):
    """The simulator never sees the inline assembly, so NVIDIA's disassembler is its oracle."""
    sass = assembled({body.__name__: body for body in probes_wgmma.values()}, 128, tmp_path)
    suffixes = {"f16": "16.F32", "bf16": "16.F32.BF16", "tf32": "8.F32.TF32"}
    suffixes |= {"s8": "32.S8.S8", "u8": "32.U8.U8"}
    for (kind, lhs, rhs), body in probes_wgmma.items():
        code = sass.partition(f".text.{body.__name__}:")[2]
        suffix, arguments = re.search(r"[HI]GMMA\.64x128x(\S+) R\d+, (.*);", code).groups()
        assert suffix == suffixes[kind]
        assert arguments.startswith("R") == (lhs == "registers")
        assert ("tnspA" in arguments, "tnspB" in arguments) == (lhs == "MN", rhs == "MN")
