"""Writes the files of this folder, which stand for those that users of a release have kept.

    git worktree add ../release 4d9093e
    PYTHONPATH=../release python tests/released/make.py

Never run it with a later onnxcc: the tests would then prove nothing.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxcc
from onnxcc.compiler import write_library
from onnxcc.options import Options
from onnxcc.training import AdamW, CrossEntropy, Trainer

FOLDER = Path(__file__).parent
LIBRARY, CHECKPOINT = FOLDER / "layer.so", FOLDER / "checkpoint.safetensors"
WORDS = FOLDER / "words.so"
TRAINED = FOLDER / "trained.npz"
"""The weights in the checkpoint, and the `losses` of the steps that followed it."""
STEPS = 3


def pattern(*shape):
    """Multiples of 1/8 between -1 and 1, so that small sums of their products are exact."""
    return np.float32(np.arange(np.prod(shape)) * 7 % 17 - 8).reshape(shape) / 8


WEIGHTS, BIAS = pattern(8, 4), pattern(4)
BATCH = {"x": pattern(6, 8), "labels": np.arange(6) % 4}


def _model(graph):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
    for name, array in (("w", WEIGHTS), ("bias", BIAS)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def layer():
    """A model with a dynamic size, and with an input that has a default."""
    return _model(
        """(float[n, 8] x, float[4] bias) => (float[n, 4] y) {
            product = MatMul(x, w)
            scores = Add(product, bias)
            y = Relu(scores)
        }"""
    )


def words():
    """A model with strings, maps and calls into Python, whose library only a session saves."""
    return onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
        g (string[n] x, map(string, float) counts)
            => (string[n] joined, int64[n] code, seq(map(string, float)) named) {
            mark = Constant<value_string = "!">()
            joined = StringConcat(x, mark)
            code = ai.onnx.ml.LabelEncoder<keys_strings = ["é!"], values_int64s = [7]>(joined)
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
            named = ai.onnx.ml.ZipMap<classlabels_strings = ["p", "q"]>(row)
        }"""
    )


def write_words():
    """What `optimized_model_filepath` saves, but for any x86-64 processor."""
    with tempfile.TemporaryDirectory() as folder:
        options = Options(("python", "cpu"), target="x86_64-linux")
        write_library(words(), library := Path(folder, WORDS.name), options)
        shutil.copy(library, WORDS)


def trainer(seed):
    """Its losses depend on all that a checkpoint holds: weights, moments, seed and step count."""
    classifier = _model(
        """(float[n, 8] x) => (float[n, 4] logits) {
            ratio = Constant<value = float {0.25}>()
            kept = Dropout(x, ratio)
            logits = Gemm(kept, w, bias)
        }"""
    )
    return Trainer(classifier, CrossEntropy("logits"), AdamW(0.1), ["w", "bias"], seed=seed)


def main():
    onnxcc.compile(layer(), LIBRARY, target="x86_64-linux")
    write_words()
    training = trainer(seed=7)
    for _ in range(STEPS):
        training.step(BATCH)
    training.save(CHECKPOINT)
    weights = training.parameters()
    np.savez(TRAINED, losses=[training.step(BATCH) for _ in range(3)], **weights)


if __name__ == "__main__":
    main()
