"""The borders of convolutions, pools and resized images."""

import numpy as np

from tests.cases.sessions import padded, windows
from tests.models import random

ONE_ALL_ROUND = [0, 0, 1, 1, 0, 0, 1, 1]
WINDOW = 4, 5


def test_an_overhanging_window_does_not_count_what_lies_past_the_padding(expect):
    x = random(1, 2, 6, 6)
    cells = windows(padded(padded(x, 1), 0, 1, np.nan), 3, stride=2)
    expect(
        """y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,
        count_include_pad=1>(x)""",
        {"x": x},
        {"y": np.nanmean(cells, WINDOW)},
    )


def test_a_window_that_would_start_in_the_end_padding_is_left_out(expect):
    x = random(1, 2, 5, 5)
    expect(
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        {"x": x},
        {"y": windows(padded(x, 1, 0, -np.inf), 2, stride=2).max(WINDOW)},
        opset=22,
    )


def test_an_average_counts_explicit_zeros_but_not_its_own_padding(expect):
    x = random(1, 2, 5, 5)
    expect(
        """p = Pad(a, pads)  y = AveragePool<kernel_shape=[3, 3]>(p)
        q = Pad(b, pads)  z = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(q)""",
        {"a": x, "b": x},
        {
            "y": windows(padded(x, 1), 3).mean(WINDOW),
            "z": np.nanmean(windows(padded(padded(x, 1), 1, value=np.nan), 3), WINDOW),
        },
        pads=ONE_ALL_ROUND,
    )


def test_explicit_zeros_win_a_maximum_of_negative_values(expect):
    x = -1 - abs(random(1, 2, 5, 5))
    expect(
        "p = Pad(x, pads)  y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(p)",
        {"x": x},
        {"y": windows(padded(x, 1), 3, stride=2).max(WINDOW)},
        pads=ONE_ALL_ROUND,
    )


def test_same_padding_covers_the_dilated_kernel(expect):
    x, w = random(1, 2, 7, 6), random(2, 2, 3, 3)
    taps = windows(padded(x, 2), 5)[..., ::2, ::2]
    expect(
        'y = Conv<auto_pad="SAME_UPPER", dilations=[2, 2]>(x, w)',
        {"x": x},
        {"y": np.einsum("ncyxij,mcij->nmyx", taps, w)},
        w=w,
    )


def test_same_padding_crops_a_transposed_convolution_at_one_end(expect):
    x, w = random(1, 2, 3, 4), random(2, 3, 3, 3)
    full = np.zeros((1, 3, 7, 9))
    for i, j in np.ndindex(3, 3):
        full[..., i : i + 6 : 2, j : j + 8 : 2] += np.einsum("ncyx,cm->nmyx", x, w[..., i, j])
    expect(
        """upper = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)
        lower = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)""",
        {"x": x},
        {"upper": full[..., :-1, :-1], "lower": full[..., 1:, 1:]},
        w=w,
    )


def test_each_coordinate_mode_samples_its_own_positions(expect):
    # On a plane, linear interpolation gives back the position that it samples.
    plane = np.float32(10 * np.arange(4)[:, None] + np.arange(8))[None, None]
    columns = np.arange(5)
    positions = {
        "half_pixel": (1.5, (columns + 0.5) * 8 / 5 - 0.5),
        "pytorch_half_pixel": (0, (columns + 0.5) * 8 / 5 - 0.5),
        "align_corners": (0, columns * 7 / 4),
        "asymmetric": (0, columns * 8 / 5),
    }
    nodes = " ".join(
        f'{mode} = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , , sizes)'
        for mode in positions
    )
    outputs = {mode: [[[10 * y + x]]] for mode, (y, x) in positions.items()}
    expect(nodes, {"x": plane}, outputs, sizes=[1, 1, 1, 5])


def test_nearest_mode_decides_exact_halves(expect):
    x = random(1, 2, 4, 8)
    expect(
        """down = Resize<nearest_mode="round_prefer_floor">(x, , , halved)
        up = Resize<nearest_mode="round_prefer_ceil">(x, , , halved)
        wide = Resize<nearest_mode="round_prefer_ceil",
            coordinate_transformation_mode="asymmetric">(x, , , taller)""",
        {"x": x},
        {
            "down": x[..., ::2, ::2],
            "up": x[..., 1::2, 1::2],
            "wide": x[:, :, [0, 1, 1, 2, 2, 3, 3, 3]],
        },
        halved=[1, 2, 2, 4],
        taller=[1, 2, 8, 8],
    )
