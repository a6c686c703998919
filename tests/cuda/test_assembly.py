"""The check that CI makes of every kernel that the tests generate."""

import numpy as np
import pytest

from onnxcc.backends.llvm import dump
from tests.cuda.devices import gpu_module, ptx_of
from tests.models import model, random
from tools import assemble

pytestmark = pytest.mark.skipif(
    not all(map(assemble.find_tool, ("ptxas", "nvdisasm"))), reason="needs ptxas and nvdisasm"
)

PRODUCT = model(
    "(float16[32768, 64] x) => (float16 y) { y = MatMul(x, w) }", w=random(64, 64, dtype=np.float16)
)


def test_equal_kernels_are_kept_once_and_assemble(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv(dump.VARIABLE, str(tmp_path / "kernels"))
    renamed = model("(float[n] a) => (float b) { [other] b = Relu(a) }")
    for proto in PRODUCT, model("(float[n] x) => (float y) { y = Relu(x) }"), renamed:
        gpu_module(proto, "kernel", images=("sm_80", "sm_90a"))
    assert assemble.main([str(tmp_path / "kernels")]) == 0
    # Hopper's GEMM comes with the plain one that it may give way to.
    assert capfd.readouterr().out == "2 kernels for sm_80, 3 kernels for sm_90a: 0 faults\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("mma.sync", "mma.sink", "error"), (".minnctapersm 1", ".minnctapersm 8", "spills")],
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_planted_fault_is_found_in_a_batch(tmp_path, old, new, message, position):
    ptx, paths = (
        ptx_of(PRODUCT, images=("sm_80",)),
        [tmp_path / "first.ptx", tmp_path / "second.ptx"],
    )
    paths[1 - position].write_text(ptx)
    paths[position].write_text(ptx.replace(old, new))
    faults = assemble.faults_of(paths)
    places = [f"{paths[position].stem}, {name}" for name in ("sm_80", "sm_90")]
    assert [fault.partition(":")[0] for fault in faults] == places
    assert all(message in fault for fault in faults)


def test_an_empty_folder_does_not_pass(tmp_path, capfd):
    with pytest.raises(SystemExit):
        assemble.main([str(tmp_path)])
    assert "holds no kernels" in capfd.readouterr().err
