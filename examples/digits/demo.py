"""Compiles the digit classifier, and runs it on digits that it did not see in training."""

import tempfile
import time
from pathlib import Path

import numpy as np

import onnxcc

HERE = Path(__file__).parent
SHADES = " .:-=+*#@"  # for ink from 0 to 16, in steps of 2
PER_ROW, WIDTH = 5, 16


def draw(image: np.ndarray, label: int, probabilities: np.ndarray) -> list[str]:
    guess = probabilities.argmax()
    picture = ["".join(SHADES[int(ink) // 2] * 2 for ink in row) for row in image]
    verdict = f"{guess} ({probabilities[guess]:.0%})" + ("" if guess == label else f", is {label}")
    return [*picture, verdict.center(WIDTH)]


def main() -> None:
    rows = np.loadtxt(HERE / "held_out.txt", dtype=np.float32)  # a label, then 64 pixels
    labels, images = rows[:, 0].astype(int), rows[:, 1:].reshape(-1, 8, 8)

    with tempfile.TemporaryDirectory() as folder:
        library, start = Path(folder, "digits.so"), time.perf_counter()
        model = onnxcc.compile(HERE / "digits.onnx", library)
        seconds, kilobytes = time.perf_counter() - start, library.stat().st_size / 1000
    print(f"Compiled digits.onnx into a standalone library: {kilobytes:.0f} kB, {seconds:.1f} s\n")

    probabilities = model.run({"images": images})["probabilities"]

    cards = [draw(*digit) for digit in zip(images, labels, probabilities, strict=True)]
    for first in range(0, len(cards), PER_ROW):
        for line in zip(*cards[first : first + PER_ROW], strict=True):
            print("".join(line).rstrip())
        print()
    right = np.count_nonzero(probabilities.argmax(axis=1) == labels)
    print(f"{right} of {len(labels)} held-out digits are right.")


if __name__ == "__main__":
    main()
