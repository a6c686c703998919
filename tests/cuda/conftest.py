import pytest

from tests.cuda.devices import HAS_GPU


@pytest.fixture(autouse=HAS_GPU)
def no_kernel_gives_way(capfd):
    """On a GPU the plain kernel would hide a faulty one's wrong answer."""
    yield
    assert "gives way to the plain kernel" not in capfd.readouterr().err
