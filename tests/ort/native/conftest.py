import shutil

import pytest

from onnxcc.ort.native import deploying
from tests.downloads import conda_package


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """A folder with the library, which no test changes."""
    return deploying.write_library(tmp_path_factory.mktemp("native"), None).parent


@pytest.fixture
def deployed(written, tmp_path):
    """A folder with a copy of the library."""
    return shutil.copytree(written, tmp_path / "deployed", symlinks=True)


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The folder of the real library for C++, with `include` and `lib`."""
    return conda_package(tmp_path_factory.mktemp("onnxruntime"), "onnxruntime-cpp=1.24.2=*cpu")
