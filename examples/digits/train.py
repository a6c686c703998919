"""Trains the digit classifier with onnxcc, and writes digits.onnx and held_out.txt beside it.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository (CC BY 4.0), as scikit-learn bundles it: 1,797 images of 8x8 pixels.
Most of each batch is synthetic instead, from strokes.py, so that the model also reads a pen.
"""

from pathlib import Path

import numpy as np
import onnx
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from strokes import synthetic_digits

from onnxcc.training import AdamW, Cosine, CrossEntropy, Trainer

HERE = Path(__file__).parent
STEPS, BATCH, HIDDEN, FULL_INK = 6000, 256, 64, 16
SCANNED_PER_BATCH, SYNTHETIC = 64, 30_000
NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 8, 8] images) => (float[batch, 10] probabilities) {
    pixels = Flatten(images)
    ink = Mul(pixels, scale)
    hidden = Gemm(ink, w1, b1)
    features = Relu(hidden)
    logits = Gemm(features, w2, b2)
    probabilities = Softmax(logits)
}"""


def untrained(random: np.random.Generator) -> onnx.ModelProto:
    weights = {
        "scale": 1 / FULL_INK,
        "w1": random.normal(0, 0.15, (64, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": random.normal(0, 0.15, (HIDDEN, 10)),
        "b2": np.zeros(10),
    }
    model = onnx.parser.parse_model(NETWORK)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        np.float32(pixels).reshape(-1, 8, 8), digits, test_size=0.2, stratify=digits, random_state=0
    )
    random = np.random.default_rng(0)
    drawn_images, drawn_labels = synthetic_digits(SYNTHETIC, random)
    optimizer = AdamW(Cosine(0.01, STEPS, warmup=100), weight_decay=0.1)
    trainer = Trainer(untrained(random), CrossEntropy("logits"), optimizer, train=["w*", "b*"])

    with Progress() as progress:
        bar = progress.add_task("Training", total=STEPS)
        for _ in range(STEPS):
            scanned = random.choice(len(labels), SCANNED_PER_BATCH, replace=False)
            drawn = random.choice(SYNTHETIC, BATCH - SCANNED_PER_BATCH, replace=False)
            batch = {
                "images": np.concatenate([images[scanned], drawn_images[drawn]]),
                "labels": np.concatenate([labels[scanned], drawn_labels[drawn]]),
            }
            loss = trainer.step(batch)
            progress.update(bar, advance=1, description=f"Training, loss {loss:.3f}")

    _, outputs = trainer.evaluate({"images": test_images, "labels": test_labels})
    accuracy = np.mean(outputs["probabilities"].argmax(axis=1) == test_labels)
    print(f"{accuracy:.1%} right on {len(test_labels)} held-out digits")

    trainer.export(HERE / "digits.onnx")
    _, first_of_each = np.unique(test_labels, return_index=True)
    rows = np.column_stack([test_labels, test_images.reshape(-1, 64)])[first_of_each]
    np.savetxt(HERE / "held_out.txt", rows, fmt="%d")


if __name__ == "__main__":
    main()
