"""A model that takes a target through most of its code generator."""

import numpy as np

from tests.models import model, random

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


def random_bytes(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8).view(dtype)


def broad_model():
    """Every kind of schedule, and every type that has instructions of its own."""
    text = """(float[n, 70] x, float[1, 17, 13, 13] image, float[1, 2, n, 12] heads,
               double[n, 9] precise, uint8[n, 72] bytes, uint8 zero, int8[1, 8, 5, 5] pixels)
        => (float normed, float narrow, float tiled, float strided, float attended, float waves,
            float16 half, double product, int32 sums, int32 filtered) {
        hidden = MatMul(x, w)
        normed = LayerNormalization(hidden, scale)
        narrow = MatMul(x, eighths)
        tiled = Conv <pads = [1, 1, 1, 1]> (image, filters)
        strided = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, filters)
        attended = Attention <is_causal = 1> (heads, heads, heads)
        a = Erf(x)
        b = Exp(a)
        c = Log(b)
        d = Sin(c)
        waves = Tanh(d)
        h = Cast <to = 10> (x)
        half = Abs(h)
        product = MatMul(precise, doubles)
        sums = MatMulInteger(bytes, quantized, zero)
        filtered = ConvInteger <pads = [1, 1, 1, 1]> (pixels, quantized_filters)
    }"""
    return model(
        text,
        opset=23,
        w=random(70, 45) / 8,
        scale=random(45),
        eighths=np.round(random(70, 300) * 8) / 8,
        filters=random(19, 17, 3, 3) / 12,
        doubles=random(9, 7, dtype=np.float64),
        quantized=random_bytes(72, 37),
        quantized_filters=random_bytes(5, 8, 3, 3),
    )


def feeds():
    for n in (1, 23):
        yield {
            "x": random(n, 70),
            "image": random(1, 17, 13, 13, seed=n),
            "heads": random(1, 2, n, 12),
            "precise": random(n, 9, dtype=np.float64),
            "bytes": random_bytes(n, 72, dtype=np.uint8),
            "zero": np.array(11 * n, np.uint8),
            "pixels": random_bytes(1, 8, 5, 5),
        }
