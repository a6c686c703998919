"""The target wasm32, run in Node."""

import json
import re

import numpy as np
import pytest

import onnxcc
from onnxcc import runtime
from onnxcc.backends.link import wasm
from onnxcc.compiler import Compilation, write_library
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options
from tests.backends.test_other_processors import (  # noqa: F401 (a fixture)
    BYTES,
    FLOATS,
    TOLERANCES,
    broad,
    feeds,
)
from tests.backends.webassembly import InNode
from tests.lowering.programs import differences
from tests.models import lowered, model
from tests.runtime.programs import output_of, tool


def build(proto, folder):
    write_library(proto, folder / "model.wasm", Options(target="wasm32"))
    return folder / "model.wasm"


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    text = """(int64[2] sizes) => (float zeros, float noise) {
        zeros = ConstantOfShape(sizes)
        noise = RandomUniform <shape = [4]> ()
    }"""
    return build(model(text), tmp_path_factory.mktemp("wasm"))


def in_module(module, script):
    """What `script` returns, given the module and its instance's exports."""
    program = f"""
        const module = new WebAssembly.Module(fs.readFileSync(process.argv[1]));
        const {{ exports }} = new WebAssembly.Instance(module);
        console.log(JSON.stringify((() => {{ {script} }})()));"""
    return json.loads(output_of(tool("node"), "--eval", program, module))


@pytest.mark.slow
def test_every_schedule_agrees_with_the_evaluator(broad, tmp_path):  # noqa: F811
    library, graph = InNode(build(broad, tmp_path)), lowered(broad, "graph")
    for feed in feeds():
        assert not differences(library.run(feed), evaluate(graph, feed), **TOLERANCES)


@pytest.mark.parametrize(
    ("proto", "instruction"), [(FLOATS, "f32x4.mul"), (BYTES, "i32x4.dot_i16x8_s")]
)
def test_products_use_simd(proto, instruction):
    assert instruction in Compilation(proto, Options(target="wasm32")).emit("asm")


def test_a_module_imports_nothing_and_exports_the_api(module):
    script = "return [WebAssembly.Module.imports(module), Object.keys(exports)]"
    imports, exports = in_module(module, script)
    api = re.findall(r"^ONNXCC_API .*?(\w+)\(", module.with_suffix(".h").read_text(), re.MULTILINE)
    assert imports == []
    assert {"onnxcc_run", *api, "memory", "malloc", "free", "seed"} <= set(exports)


def test_a_buffer_of_over_4_gib_is_out_of_memory(module):
    library = InNode(module)
    for shape in ([2**15, 2**15], [2**15 + 1, 2**15], [2**30 - 1, 1], [2**31 - 1, 2**31 - 1]):
        with pytest.raises(RunError, match="out of memory"):
            library.run({"sizes": np.int64(shape)})
    assert library.run({"sizes": np.int64([1, 2])})["zeros"].tolist() == [[0, 0]]


def test_each_instance_draws_other_random_numbers(module):
    feed = {"sizes": np.int64([1, 1])}
    first, second = (InNode(module).run(feed)["noise"] for _ in range(2))
    assert not np.array_equal(first, second)


def test_the_heap_keeps_blocks_apart_and_merges_freed_ones(module):
    script = """
        const { malloc, free, memory } = exports, held = [];
        const view = ({ at, size }) => new Uint8Array(memory.buffer, at, size);
        let state = 1, damaged = 0;
        const below = (limit) => (state = (state * 48271) % 2147483647) % limit;
        for (let step = 0; step < 2000; step++) {
            const size = below(1 << below(18));
            held.push({ at: malloc(size), size, mark: step % 256 });
            view(held.at(-1)).fill(step);
            while (held.length > (step < 1999 ? 40 : 0)) {
                const [block] = held.splice(below(held.length), 1);
                damaged += block.at % 64 || view(block).some((byte) => byte !== block.mark);
                free(block.at);
            }
        }
        const GIB = 2 ** 30, fits = (size) => { const at = malloc(size); free(at); return at; };
        return [damaged, [1, 2, 3, 3.98, 3.9999].map((count) => fits(count * GIB))];"""
    damaged, (*places, too_large) = in_module(module, script)
    assert (damaged, too_large) == (0, 0)
    assert places == [places[0]] * 4 and places[0] != 0


def test_the_runtime_formats_only_what_its_own_c_library_can():
    names = re.findall(
        r'"([\w/]+\.c)"',
        (runtime.C_SOURCES / "runtime.c").read_text().split("#ifdef WITH_DEVICE")[0],
    )
    text = "".join((runtime.C_SOURCES / name).read_text() for name in names)
    assert set(re.findall(r'%(?:" PRI\w+|[^\s=a-z]*[lz]*[a-z])', text)) == {
        "%s",
        "%d",
        "%zu",
        '%" PRId64',
    }


def test_weights_that_no_engine_would_load_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wasm, "MAX_MODULE_BYTES", 1000)
    with pytest.raises(CompileError, match="1 GiB or more"):
        build(FLOATS, tmp_path)


def test_a_gpu_is_refused(tmp_path):
    with pytest.raises(CompileError, match="wasm32 cannot use a GPU"):
        onnxcc.compile(FLOATS, tmp_path / "model.wasm", target="wasm32", providers=["cuda"])


@pytest.mark.slow
def test_addresses_above_2_gib_work(tmp_path):
    text = """(int64[1] size, int64[n] at, float[n] x) => (float y) {
        zeros = ConstantOfShape(size)
        written = ScatterElements(zeros, at, x)
        y = Gather(written, at)
    }"""
    feed = {"size": np.int64([2**29 + 99]), "at": np.int64([-1, 5]), "x": np.float32([3, 4])}
    library = InNode(build(model(text), tmp_path))
    assert library.run(feed)["y"].tolist() == [3, 4]
    with pytest.raises(RunError, match="-536871012 is out of range"):
        library.run(feed | {"at": np.int64([0, -(2**29) - 100])})
