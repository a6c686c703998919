"""Keeps each GPU kernel that is generated, if ONNXCC_DUMP_KERNELS names a folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.llvm.modules import write_nvvm
from onnxcc.backends.targets.gpus import GPUS
from onnxcc.lowering.host.images import images_of

VARIABLE = "ONNXCC_DUMP_KERNELS"


def dump_kernels(module: ModuleOp) -> None:
    """Each becomes an LLVM module that is named by its content and image: DIGEST.sm_80.ll."""
    if not (folder := os.environ.get(VARIABLE)):
        return
    for image, names in images_of(module).items():
        for name in names:
            text = write_nvvm(module, GPUS[image], only=[name]).text
            digest = hashlib.sha256(text.replace(f"@{name}(", "@(").encode()).hexdigest()
            if not (path := Path(folder, f"{digest[:24]}.{image}.ll")).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
