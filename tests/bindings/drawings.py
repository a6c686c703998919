"""Model-made drawings of digits, for the page's pad of 320 by 320.

They share no outline and no distortion with examples/digits/strokes.py, which the model learnt
from. A test of accuracy means something only while that stays so.
"""

import itertools

import numpy as np

PAD = 320


def arc(x, y, width, height, start, end):
    """Part of an ellipse. Angles are in degrees, anticlockwise from the right."""
    angles = np.radians(np.linspace(start, end, 2 + abs(end - start) // 35))
    return list(zip(x + width * np.cos(angles), y - height * np.sin(angles), strict=True))


STYLES = {
    0: [
        [arc(30, 50, 30, 50, 90, 450)],
        [arc(30, 50, 28, 50, 70, 405)],
        [[(42, 12), *arc(30, 50, 30, 50, 100, 470)]],
    ],
    1: [
        [[(30, 0), (31, 100)]],
        [[(14, 22), (36, 0), (35, 100)]],
        [[(15, 14), (32, 0), (32, 100)], [(10, 100), (54, 99)]],
    ],
    2: [
        [[*arc(30, 26, 27, 26, 170, -35), (2, 100), (62, 100)]],
        [[*arc(26, 30, 24, 30, 150, -20), *arc(15, 86, 15, 14, -40, -300), (62, 98)]],
        [[*arc(28, 20, 26, 20, 140, -60), *arc(32, 100, 30, 50, 115, 180), (58, 96)]],
    ],
    3: [
        [[*arc(28, 24, 26, 24, 150, -90), *arc(28, 74, 31, 26, 90, -150)]],
        [[(4, 2), (54, 0), *arc(27, 69, 31, 31, 100, -140)]],
        [[*arc(14, 22, 38, 22, 105, -85), *arc(12, 72, 46, 28, 80, -105)]],
    ],
    4: [
        [[(48, 100), (46, 0), (0, 70), (66, 69)]],
        [[(10, 2), (4, 56), (62, 54)], [(48, 4), (47, 100)]],
        [[(30, 0), (2, 66), (64, 63)], [(46, 36), (42, 100)]],
    ],
    5: [
        [[(54, 0), (12, 1), *arc(28, 68, 30, 32, 130, -145)]],
        [[(13, 3), *arc(24, 72, 32, 28, 120, -135)], [(15, 4), (62, 0)]],
        [[(56, 2), *arc(30, 23, 24, 22, 100, 260), *arc(28, 73, 29, 27, 70, -155)]],
    ],
    6: [
        [[*arc(44, 66, 42, 66, 82, 180), *arc(30, 73, 28, 27, 190, 530)]],
        [[(40, 0), *arc(27, 77, 26, 23, 160, 510)]],
        [[*arc(32, 50, 31, 50, 50, 215), *arc(32, 70, 28, 30, 240, 530)]],
    ],
    7: [
        [[(0, 3), (60, 0), (24, 100)]],
        [[(2, 1), (52, 2), (49, 100)]],
        [[(2, 2), (56, 0), (32, 100)], [(20, 54), (64, 52)]],
    ],
    8: [
        [[*arc(30, 23, 23, 23, 20, 270), *arc(30, 73, 28, 27, 90, -270), (50, 20)]],
        [arc(30, 22, 22, 22, 270, 630), arc(30, 72, 29, 28, 90, 450)],
        [[*arc(28, 19, 24, 19, 40, 215), *arc(29, 79, 26, 21, 40, -220), (56, 10)]],
    ],
    9: [
        [[*arc(28, 25, 27, 25, 15, 375), (52, 100)]],
        [[*arc(29, 28, 28, 28, 0, 360), *arc(24, 55, 33, 45, 0, -125)]],
        [[*arc(30, 22, 28, 22, 40, 365), (30, 100)]],
    ],
}
"""For each digit, three ways to write it, in a box of 60 by 100."""
WIDTHS, SLANTS = (0.45, 0.8, 1.25), (-0.2, 0, 0.2, 0.45)


def placed(strokes, width=1.0, slant=0.0, height=200, seed=0):
    """The strokes in whole pixels, with some tremor, at a random place on the pad."""
    random = np.random.default_rng(seed)
    lines = [np.array(each) + random.normal(0, 1.5, (len(each), 2)) for each in strokes]
    lines = [line @ [[width, 0], [-slant, 1]] for line in lines]
    low, size = np.concatenate(lines).min(axis=0), np.ptp(np.concatenate(lines), axis=0)
    scale = min(height / size[1], (PAD - 20) / size[0])
    corner = random.uniform(5, PAD - 5 - size * scale)
    return [((line - low) * scale + corner).astype(int).tolist() for line in lines]


def drawings():
    """360 digits with their strokes: every style in every width and slant, 50 to 290 high."""
    random = np.random.default_rng(0)
    for digit, styles in STYLES.items():
        for strokes, width, slant in itertools.product(styles, WIDTHS, SLANTS):
            height, seed = random.integers(50, 290), random.integers(1 << 30)
            yield digit, placed(strokes, width, slant, height, seed)
