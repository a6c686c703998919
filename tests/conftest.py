import os
import re
import tempfile

import hypothesis
import pytest

from tests.browsers import browser  # noqa: F401 (a fixture)
from tests.runtime.sanitizers import sanitizer  # noqa: F401

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Most tests give their models as bytes, and many the same ones. test_privacy.py has the default.
os.environ["ONNXCC_CACHE_BYTES"] = "1"

HARDWARE = re.compile(r"^this machine|\b(GPU|CPU|x86|AVX|NEON|processor|instructions?)\b")
"""The reasons to skip that no download or program would remove."""

hypothesis.settings.register_profile(
    "onnxcc",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("onnxcc")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXCC_CACHE", folder)
        yield


@pytest.fixture
def without_kernel_cache(monkeypatch):
    """For tests that plant a fault in a schedule: a cached kernel would hide it, or spread it."""
    from onnxcc.cache.packs import Packs

    monkeypatch.setattr(Packs, "_unread", {})
    monkeypatch.setattr(Packs, "write", lambda self: None)


@pytest.fixture
def without_kernel_dumps(monkeypatch):
    """CI dumps kernels for ptxas, which turns templates off and allows no spilled register."""
    monkeypatch.delenv("ONNXCC_DUMP_KERNELS", raising=False)


@pytest.fixture
def without_direct_convolutions(monkeypatch):
    """For tests of GEMMs and of Winograd's algorithm, whose small models would not reach them."""
    from onnxcc.backends.cpu.direct import choice

    monkeypatch.setattr(choice._Costs, "along_filters", lambda self: 0)


def forbid_skipping(report):
    """With ONNXCC_TEST_NO_SKIPS, as under .ci/run, a skip fails unless it is for `HARDWARE`."""
    if report.skipped and not hasattr(report, "wasxfail") and os.getenv("ONNXCC_TEST_NO_SKIPS"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not HARDWARE.search(reason):
            report.outcome, report.longrepr = "failed", f"the test must not skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return forbid_skipping((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return forbid_skipping((yield))
