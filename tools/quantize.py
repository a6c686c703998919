"""Add quantised models to the zoo: `python tools/quantize.py [NAME...]`.

Each is made from a model that `tools/zoo.py` has built, by ONNX Runtime's own quantisers, and gets
copies of that model's cases.
"""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def four_bit_weights(source: Path, destination: Path) -> None:
    """MatMulNBits, in blocks of 32."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, destination)


class _Cases:
    """Feeds a model's cases to the calibration."""

    def __init__(self, folder: Path) -> None:
        self.feeds = (dict(np.load(path)) for path in sorted(folder.glob("*.npz")))

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def eight_bit_qdq(source: Path, destination: Path) -> None:
    """Static QDQ: uint8 activations, and int8 weights with a scale for each filter."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    quantize_static(
        source,
        destination,
        _Cases(source.parent),
        quant_format=QuantFormat.QDQ,
        per_channel=True,
        reduce_range=True,  # or ONNX Runtime's sums saturate on processors without VNNI
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
    )


MODELS: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "smollm2-int4": ("smollm2", four_bit_weights),
    "resnet50-int8": ("resnet50", eight_bit_qdq),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    zoo = Path(os.environ.get("ONNX_ZOO", "~/.cache/onnx-zoo")).expanduser()
    for name in parser.parse_args().names or MODELS:
        if name not in MODELS:
            parser.error(f"there is no model '{name}': choose from {', '.join(MODELS)}")
        original, quantize = MODELS[name]
        if not (source := zoo / original / "model.onnx").exists():
            parser.error(f"{source} is missing: run `python tools/zoo.py build {original}`")
        (zoo / name).mkdir(exist_ok=True)
        quantize(source, zoo / name / "model.onnx")
        for case in source.parent.glob("*.npz"):
            shutil.copy(case, zoo / name)


if __name__ == "__main__":
    main()
