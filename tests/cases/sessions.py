"""Runs small models through `InferenceSession`, against answers that the tests work out."""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

import onnxcc
from tests.models import assert_same, model


def session(proto):
    return onnxcc.InferenceSession(proto.SerializeToString())


def assert_runs(proto, *runs):
    """Each run is its feeds and its outputs by name. All share one session.

    Nothing is compared until the last has ended, to catch a run that writes into an earlier one's
    results. An answer worked out in float64 stands for float32, unless a feed is float64.
    """
    opened = session(proto)
    originals = [{name: value.copy() for name, value in feeds.items()} for feeds, _ in runs]
    results = [opened.run(None, feeds) for feeds, _ in runs]
    for (feeds, expected), original, outputs in zip(runs, originals, results, strict=True):
        assert {output.name for output in proto.graph.output} == set(expected)
        for output, got in zip(proto.graph.output, outputs, strict=True):
            assert isinstance(got, np.ndarray)
            assert_same(got, _as_computed(expected[output.name], feeds))
        for name, value in original.items():
            np.testing.assert_array_equal(feeds[name], value)


def _as_computed(answer, feeds):
    answer = np.asarray(answer)
    is_double = any(feed.dtype == np.float64 for feed in feeds.values())
    return answer.astype(np.float32) if answer.dtype == np.float64 and not is_double else answer


def model_for(nodes, feeds, outputs, *, symbolic, opset=21, **weights):
    """The nodes, with ports for these feeds and answers. A Python float is a float32 weight."""
    weights = {k: np.float32(v) if isinstance(v, float) else v for k, v in weights.items()}
    proto = model(f"() => () {{ {nodes} }}", opset, **weights)
    for name, feed in feeds.items():
        shape = [f"{name}_{axis}" for axis in range(feed.ndim)] if symbolic else feed.shape
        proto.graph.input.append(_port(name, feed, shape))
    for name, answer in outputs.items():
        proto.graph.output.append(_port(name, _as_computed(answer, feeds), None))
    return proto


def _port(name, value, shape):
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_value_info(name, element, shape)


def relu(x):
    return np.maximum(x, 0)


def softmax(x, axis=-1):
    powers = np.exp(x.astype(float) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def standardized(x, axis=-1):
    centered = x.astype(float) - x.mean(axis, float, keepdims=True)
    return centered / np.sqrt((centered**2).mean(axis, keepdims=True) + 1e-5)


def padded(images, before, after=None, value=0):
    sides = before, before if after is None else after
    return np.pad(images, [(0, 0), (0, 0), sides, sides], constant_values=value)


def windows(images, size, stride=1):
    """[image, channel, y, x, row in the window, column in the window]"""
    return sliding_window_view(images, (size, size), (2, 3))[:, :, ::stride, ::stride]


def pointwise(images, weights):
    """A convolution with a 1x1 kernel."""
    return np.einsum("nchw,mc->nmhw", images, weights[:, :, 0, 0])
