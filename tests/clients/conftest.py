import site
import venv
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def python_without_onnxruntime(tmp_path_factory):
    """A Python with all of this one's packages but ONNX Runtime."""
    venv.create(folder := tmp_path_factory.mktemp("without"), symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not entry.name.startswith("onnxruntime"):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"
