"""Trains the digit classifier, and writes digits.onnx and held_out.txt beside this file.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository (CC BY 4.0), as scikit-learn bundles it: 1,797 images of 8x8 pixels.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
FULL_INK = 16


def export(classifier: MLPClassifier) -> onnx.ModelProto:
    (w1, w2), (b1, b2) = classifier.coefs_, classifier.intercepts_
    weights = {"scale": 1 / FULL_INK, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["images"], ["pixels"]),
            helper.make_node("Mul", ["pixels", "scale"], ["ink"]),
            helper.make_node("Gemm", ["ink", "w1", "b1"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["features"]),
            helper.make_node("Gemm", ["features", "w2", "b2"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["probabilities"]),
        ],
        "digits",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 8, 8])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(np.asarray(w, np.float32), name) for name, w in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_pixels, test_pixels, train_labels, test_labels = train_test_split(
        pixels, labels, test_size=0.2, stratify=labels, random_state=0
    )
    classifier = MLPClassifier(hidden_layer_sizes=[64], max_iter=1000, random_state=0)
    classifier.fit(train_pixels / FULL_INK, train_labels)
    accuracy = classifier.score(test_pixels / FULL_INK, test_labels)
    print(f"{accuracy:.1%} right on {len(test_labels)} held-out digits")

    model = export(classifier)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, HERE / "digits.onnx")
    _, first_of_each = np.unique(test_labels, return_index=True)
    rows = np.column_stack([test_labels, test_pixels])[first_of_each]
    np.savetxt(HERE / "held_out.txt", rows, fmt="%d")


if __name__ == "__main__":
    main()
