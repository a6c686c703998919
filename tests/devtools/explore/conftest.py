import onnx
import pytest

from onnxcc.devtools.explore import report
from onnxcc.devtools.profile import kernels
from onnxcc.devtools.profile.limits import Limits
from onnxcc.options import Options


@pytest.fixture
def gathered(tmp_path, monkeypatch):
    """Gathers a model's report, without the seconds that steady times and the limits take."""
    monkeypatch.setattr(kernels, "SECONDS", 0)
    monkeypatch.setattr(report, "measure_limits", lambda threads: Limits(1e11, 1e10))

    def gather(proto, sources=(), name="model.onnx", **options):
        onnx.save(proto, tmp_path / name)
        return report.gather(tmp_path / name, list(map(str, sources)), Options(**options), 1)

    return gather
