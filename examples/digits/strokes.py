"""Synthetic pen strokes of the ten digits, for train.py.

The scanned digits that it also learns from are all of one width, and nearly all their sevens are
crossed. The outlines here are model-made, and each drawing distorts one at random.
"""

import numpy as np

BITMAP, BLOCK, WIDEST = 32, 4, 22
USUAL_ASPECT, MOST_SLANT, STEPS_PER_HEIGHT = 0.55, 0.7, 48

OUTLINES = {
    0: [
        "5,0 1,1 0,8 1,16 9,16 10,8 9,1 5,0",
        "5,0 2,2 0,8 2,15 5,17 8,15 10,8 8,2 5,0",
        "4,1 0,5 0,14 5,17 10,13 10,3 6,0 2,1",
        "3,2 0,7 1,16 8,16 10,8 9,1 6,0",
        "6,0 2,2 0,12 3,17 9,14 10,5 6,2 3,3",
        "5,0 0,1 0,16 10,16 10,0 5,0",
    ],
    1: [
        "5,0 5,8 5,16",
        "5,0 5.5,5 4.7,11 5,16",
        "3,2 5,0 5,0 5,16",
        "1,5 6,0 6,0 6,16",
        "0,8 4,4 7,0 7,0 7,16",
        "2,3 5,0 5,0 5,16; 1,16 9,16",
        "1,5 5,0 5,0 5,16; 2,16 8,16",
        "5,0 5,16; 1,16 9,16",
        "6,0 5,3 4.5,13 5,16 6,15.5",
    ],
    2: [
        "0,4 2,0 8,0 10,5 5,11 0,16 0,16 10,16",
        "1,2 5,0 9,2 8,8 1,14 0,16 3,16 10,15",
        "1,3 4,0 8,1 8,9 4,16 0,16 0,12 4,12 10,16",
        "2,1 7,0 8,6 6,13 2,16 0,13 3,10 7,13 11,14",
        "0,1 9,0 9,0 0,16 0,16 10,16",
        "2,5 0,3 3,0 7,1 6,8 1,16 1,16 5,14 11,16",
        "1,1 5,0 6,4 1,11 0,16 6,16 12,14",
        "0,0 10,0 10,8 0,8 0,16 10,16",
        "2,2 7,0 10,4 7,14 1,17 -1,12 4,9 11,12",
        "2,1 8,0 8,7 5,13 0,16 0,16 5,12 12,12",
    ],
    3: [
        "0,2 4,0 9,1 9,6 4,8 4,8 10,9 10,15 4,17 0,14",
        "0,0 9,0 9,0 4,7 4,7 10,8 10,14 5,17 0,15",
        "1,1 7,0 8,3 3,6 3,6 9,7 10,12 6,16 1,16",
        "1,0 9,0 9,7 2,8 2,8 10,9 9,16 0,16",
        "2,2 6,0 9,2 6,7 9,10 8,15 3,17 0,13",
        "1,2 9,0 9,0 2,7 2,7 9,5 10,12 5,17 0,15 1,12",
    ],
    4: [
        "7,0 0,11 0,11 10,11; 7,0 7,16",
        "7,16 7,0 7,0 0,10 0,10 10,10",
        "1,0 0,8 0,8 10,8; 8,0 8,16",
        "4,0 0,10 0,10 10,10; 7,5 7,16",
        "1,0 0,7 4,9 9,7; 9,0 9,16",
        "0,0 0,8 0,8 9,8; 9,0 9,16",
        "3,1 0,9 3,10 11,7; 9,0 7,16",
        "4,0 0,12 0,12 11,12; 7,8 7,16",
        "1,0 0,9 0,9 1,7 9,7; 8,1 9,16",
    ],
    5: [
        "9,0 1,0 1,0 1,7 1,7 7,5 11,11 7,17 0,15",
        "2,0 1,7 1,7 8,6 10,12 6,17 0,14; 2,0 10,0",
        "10,0 3,1 0,5 8,8 9,14 4,17 0,14",
        "2,0 2,8 2,8 7,8 8,15 3,16 0,15; 3,2 12,0",
        "10,0 0,0 0,0 0,7 0,7 10,7 10,16 0,16",
        "9,0 2,0 2,0 1,5 1,5 8,5 10,11 7,16 1,16",
        "12,0 4,1 2,7 2,7 9,7 9,16 0,16 0,12",
    ],
    6: [
        "8,0 3,2 0,9 1,16 8,17 10,11 6,7 0,11",
        "9,2 6,0 1,2 0,10 2,16 9,16 10,9 4,7 0,10",
        "4,0 1,6 0,14 4,17 10,14 9,9 5,10 3,16",
        "6,0 1,8 0,15 6,17 9,13 6,10 1,12",
        "3,0 0,5 0,14 6,17 11,11 8,6 4,9 5,13",
        "9,0 0,0 0,16 10,16 10,8 0,8",
        "7,0 2,6 0,16 0,16 2,10 9,9 9,14 3,16",
    ],
    7: [
        "0,0 10,0 10,0 4,16",
        "0,0 9,0 9,0 9,16",
        "0,1 9,0 9,0 7,7 6,16",
        "0,0 10,0 10,0 4,16; 3,8 11,8",
        "0,0 8,0 8,0 7,16; 3,9 11,8",
        "0,4 0,0 0,0 10,0 10,0 6,16",
        "0,2 5,0 10,0 9,6 5,16",
        "0,0 4,2 10,0 10,0 5,9 3,16",
        "0,6 1,1 1,1 9,1 9,1 9,16",
    ],
    8: [
        "9,2 5,0 0,2 2,7 9,10 9,16 1,16 1,10 8,6 9,2",
        "5,7 1,6 1,0 9,0 9,6 5,7; 5,7 0,8 0,16 10,16 10,8 5,7",
        "7,1 3,0 0,4 6,9 8,14 4,17 1,14 4,8 10,1",
        "5,0 1,1 3,5 10,10 9,16 1,16 0,10 7,5 8,1 5,0",
        "6,0 0,1 1,6 7,11 7,16 2,16 3,11 10,5 9,0 6,0",
    ],
    9: [
        "9,2 5,0 0,2 0,8 6,8 9,2 9,2 9,16",
        "10,4 8,0 1,0 0,7 6,9 10,4 10,4 10,13 6,17 1,15",
        "8,1 3,0 0,4 2,7 7,5 9,1 9,1 6,16",
        "9,7 2,9 0,3 4,0 9,1 10,7 7,13 3,16",
        "7,0 2,2 0,8 4,9 9,4 9,4 8,9 8,16",
        "9,2 4,0 0,3 2,7 9,5 9,1 9,1 9,16 0,16",
        "8,0 1,0 0,4 5,5 8,1 8,1 8,16",
    ],
}
"""Strokes, as points on a grid of 10 by 16. A repeated point is a corner that stays sharp."""


def drawing(digit: int, random: np.random.Generator) -> list[np.ndarray]:
    """One of the digit's outlines, rounded, bent, narrowed or widened, turned and slanted."""
    outline = OUTLINES[digit][random.integers(len(OUTLINES[digit]))]
    frequencies, phases = random.normal(0, 0.25, (2, 4)), random.uniform(0, 2 * np.pi, 4)
    bends = random.normal(0, random.uniform(0.1, 0.8), (4, 2))
    width, turn, slant = random.uniform(0.35, 1.5), random.normal(0, 0.12), random.normal(0, 0.25)
    matrix = np.array([[width, turn * width], [slant - turn, 1]])
    roundings, strokes = random.choice(3, p=[0.1, 0.3, 0.6]), []
    for text in outline.split(";"):
        points = np.array([point.split(",") for point in text.split()], float)
        points[[0, -1]] += random.normal(0, 0.6, (2, 2))  # a pen lands and lifts carelessly
        for _ in range(roundings):  # Chaikin's corner cutting
            cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], 1) / 4
            points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
        strokes.append((points + np.sin(points @ frequencies + phases) @ bends) @ matrix)
    return strokes


def resampled(stroke: np.ndarray, step: float) -> np.ndarray:
    along = np.cumsum([0, *np.hypot(*np.diff(stroke, axis=0).T)])
    places = np.append(np.arange(0, along[-1], step), along[-1])
    return np.column_stack([np.interp(places, along, values) for values in stroke.T])


def pixels(strokes: list[np.ndarray], pen: float) -> np.ndarray:
    """The 8x8 image of a drawing, as pixels.js makes it for the page."""
    height = np.ptp(np.concatenate(strokes)[:, 1])
    x, y = np.concatenate([resampled(each, height / STEPS_PER_HEIGHT) for each in strokes]).T
    x = x - y * np.clip(np.mean(x * (y - y.mean())) / y.var(), -MOST_SLANT, MOST_SLANT)
    width = (WIDEST - pen) * min(np.sqrt(np.ptp(x) / height / USUAL_ASPECT), 1)
    x = (x - (x.min() + x.max()) / 2) * width / (np.ptp(x) or 1)
    y = (y - (y.min() + y.max()) / 2) * (BITMAP - pen) / height
    centres = np.arange(BITMAP) + 0.5 - BITMAP / 2
    across, down = (np.float32(centres - values[:, None]) ** 2 for values in (x, y))
    bitmap = (down[:, :, None] + across[:, None, :] <= (pen / 2) ** 2).any(axis=0)
    return bitmap.reshape(-1, BLOCK, BITMAP // BLOCK, BLOCK).sum(axis=(1, 3), dtype=np.float32)


def synthetic_digits(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Images and their labels."""
    labels = np.arange(count) % 10
    images = [pixels(drawing(digit, random), pen=random.uniform(4.2, 5.8)) for digit in labels]
    return np.stack(images), labels
