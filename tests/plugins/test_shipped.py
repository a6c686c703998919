import importlib.util
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.ort.session.environment import get_available_providers
from onnxcc.plugins import bridge
from onnxcc.runtime.python.engines import partitions_of
from tests.models import model, random
from tests.plugins.test_engines import CPU, DIAMOND, X, checked, places

OPENVINO = "OpenVINOExecutionProvider"
needs_openvino = pytest.mark.skipif(
    not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed"
)


@needs_openvino
@pytest.mark.filterwarnings("error::UserWarning")
def test_openvino_takes_all_or_what_it_is_told():
    limited = OPENVINO, {"op_types": ["MatMul", "Add"]}
    assert OPENVINO in get_available_providers()
    assert set(places(DIAMOND, OPENVINO).values()) == {(OPENVINO,)}
    found = places(DIAMOND, limited)
    assert [name for name in found if found[name] == (OPENVINO,)] == ["MatMul", "Add"]
    checked(DIAMOND, [limited], X, {"x": random(0, 40)}, {"x": random(70, 40)})
    with pytest.raises(onnxcc.InputError, match="no precision 'FP7'"):
        checked(DIAMOND, [(OPENVINO, {"precision": "FP7"})])
    with pytest.warns(UserWarning, match="(?s)is not available.*ABACUS"):
        checked(DIAMOND, [(OPENVINO, {"device_type": "ABACUS"})], X)


@needs_openvino
@pytest.mark.filterwarnings("error::UserWarning")
def test_openvino_gets_no_type_that_it_would_narrow_and_keeps_its_ports_apart():
    proto = model(
        """(int64[n] i, double[n] d, float[n] f, float s) => (int64 j, double e, float g, float h,
                                                           float t, bool b, int64 top) {
            j = Add(i, i)  e = Mul(d, d)  g = Identity(f)  h = Identity(g)  t = Neg(s)
            b = Less(f, s)  top = ArgMax(f)
        }"""
    )
    feed = {"i": np.int64([2**40, 1]), "d": np.array([1e100, 1]), "f": random(2), "s": random()}
    checked(proto, [OPENVINO], feed)


@needs_openvino
def test_openvino_gets_no_position_that_may_be_out_of_range():
    proto = model("(int64[n] i) => (float y) { g = Gather(w, i)  y = Neg(g) }", w=random(4, 3))
    session = checked(proto, [OPENVINO], {"i": np.int64([3, -4])})
    for position in (4, 2**32):
        with pytest.raises(onnxcc.RunError, match="out of range"):
            session.run(None, {"i": np.int64([position])})


@needs_openvino
def test_openvino_is_imported_without_its_telemetry():
    program = """if True:
        import sys
        from onnxcc.plugins.openvino import OpenVinoProvider
        OpenVinoProvider({})
        print("openvino" in sys.modules, [n for n in sys.modules if "telemetry" in n or "ovc" in n])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True []\n"


@pytest.mark.slow
@needs_openvino
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("settings", [{"op_types": "MatMul"}, {}], ids=["products", "most"])
def test_minilm_split_between_openvino_and_the_cpu(settings):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"cannot download MiniLM: {error}")
    feeds = []
    for shape in (1, 16), (3, 41):
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = np.int64(np.broadcast_to(np.arange(shape[1]) < 13, shape))
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    proto = onnx.load(path)
    library = checked(proto, [(OPENVINO, settings)], *feeds)._variants.general._library
    claimed = {name for partition, _ in partitions_of(library) for name in partition.tensors}
    assert claimed >= {node.output[0] for node in proto.graph.node if node.op_type == "MatMul"}
    softmaxes = {node.output[0] for node in proto.graph.node if node.op_type == "Softmax"}
    assert len(softmaxes - claimed) == (6 if settings else 0)


def test_the_bridge_offers_the_installed_vendors_but_not_the_cpu():
    import onnxruntime

    assert {*bridge.vendors(), CPU} == set(onnxruntime.get_available_providers())
    assert CPU not in bridge.vendors()
    assert set(bridge.vendors()) < set(get_available_providers())


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_bridge_runs_what_the_vendor_takes():
    provider = "Bridged", {"vendor": CPU}
    checked(DIAMOND, [provider], X)
    proto = model("(bfloat16[n] x) => (float y) { t = Tan(x)  y = Cast<to = 1>(t) }", opset=22)
    refused = "cpu", "Bridged: it does not take the node"
    assert places(proto, provider) == {"Tan": refused, "Cast": ("Bridged",)}


def test_onnxruntimes_cpu_never_stands_in_for_a_vendor():
    provider = "Bridged", {"vendor": "AbacusExecutionProvider"}
    with pytest.warns(UserWarning, match="could not start it"):
        assert set(places(DIAMOND, provider).values()) == {("cpu",)}


@pytest.mark.slow
def test_the_bridge_works_where_onnxcc_stands_in(tmp_path):
    onnx.save(DIAMOND, tmp_path / "model.onnx")
    (tmp_path / "guests.py").write_text("from tests.plugins.guests import Bridged")
    program = f"""if True:
        import numpy as np, onnxcc, onnxruntime as ort
        x, path = {{"x": np.ones((2, 40), "f")}}, {str(tmp_path / "model.onnx")!r}
        session = ort.InferenceSession(path, providers=[("Bridged", {{"vendor": "{CPU}"}})])
        assert session.get_providers()[0] == "Bridged" and session._uses_python
        assert np.allclose(session.run(None, x), ort.InferenceSession(path).run(None, x), atol=1e-4)
        from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession
        assert InferenceSession is onnxcc.InferenceSession
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "onnxcc", "exec", "-c", program]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
