"""Models as ONNX Runtime's quantisers and its transformer optimiser write them."""

import numpy as np
import onnx
import pytest

from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, random

pytestmark = pytest.mark.slow


def convolutional():
    return model(
        """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
            first = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            leaky = LeakyRelu(first)
            second = Conv <group = 8, pads = [1, 1, 1, 1]> (leaky, w2)
            gate = Sigmoid(second)
            gated = Mul(second, gate)
            residual = Add(gated, leaky)
            both = Concat <axis = 1> (residual, leaky)
            pooled = AveragePool <kernel_shape = [3, 3], strides = [2, 2]> (both)
            means = GlobalAveragePool(pooled)
            flat = Flatten(means)
            hidden = MatMul(flat, w3)
            scores = Gemm <transB = 1> (hidden, w4, b4)
            y = Softmax(scores)
        }""",
        w1=random(8, 3, 3, 3) / 5,
        b1=random(8),
        w2=random(8, 1, 3, 3) / 3,
        w3=random(16, 12) / 4,
        w4=random(5, 12) / 3,
        b4=random(5),
    )


def encoder():
    """A BERT layer, as PyTorch exports it."""

    def dense(name, source):
        return f"{name}0 = MatMul({source}, {name}_w)  {name} = Add({name}_b, {name}0)"

    def heads(name, perm):
        return f"""{dense(name, "x")}
            {name}1 = Reshape({name}, split)  {name}2 = Transpose <perm = {perm}> ({name}1)"""

    names = ["q", "k", "v", "out", "up", "down"]
    return model(
        f"""(int64[b, s] ids, int64[b, s] mask) => (float[b, s, 32] y) {{
            words = Gather(table, ids)
            x = LayerNormalization(words, gamma, beta)
            mask1 = Unsqueeze(mask, first)  mask2 = Unsqueeze(mask1, second)
            mask3 = Cast <to = 1> (mask2)  mask4 = Sub(one, mask3)  padding = Mul(mask4, far)
            {heads("q", [0, 2, 1, 3])}  {heads("k", [0, 2, 3, 1])}  {heads("v", [0, 2, 1, 3])}
            scores = MatMul(q2, k2)  scaled = Div(scores, four)  masked = Add(scaled, padding)
            weights = Softmax <axis = 3> (masked)
            mixed = MatMul(weights, v2)  back = Transpose <perm = [0, 2, 1, 3]> (mixed)
            merged = Reshape(back, merge)
            {dense("out", "merged")}
            sum1 = Add(out, x)  middle = LayerNormalization(sum1, gamma, beta)
            {dense("up", "middle")}
            g1 = Div(up, root2)  g2 = Erf(g1)  g3 = Add(g2, one)  g4 = Mul(up, g3)
            activated = Mul(g4, half)
            {dense("down", "activated")}
            sum2 = Add(down, middle)  y = LayerNormalization(sum2, gamma, beta)
        }}""",
        **{f"{name}_w": random(32, 32, seed=i) / 6 for i, name in enumerate(names)},
        **{f"{name}_b": random(32, seed=i) / 6 for i, name in enumerate(names)},
        **dict(
            zip(
                ["one", "far", "four", "root2", "half"],
                np.float32([1, -1e4, 4, 2**0.5, 0.5]),
                strict=True,
            )
        ),
        table=random(20, 32),
        gamma=random(32, seed=8),
        beta=random(32, seed=9),
        split=[0, 0, 2, 16],
        merge=[0, 0, 32],
        first=[1],
        second=[2],
    )


IMAGES = [{"x": random(n, 3, 8, 8)} for n in (4, 1)]
TOKENS = [{"ids": np.array([[3, 19, 0], [7, 1, 1]]), "mask": np.array([[1, 1, 1], [1, 1, 0]])}]


def operators(proto):
    return {node.op_type for node in proto.graph.node}


def optimized():
    from onnxruntime.transformers.optimizer import optimize_model

    source = encoder()
    source.opset_import.add(domain="com.microsoft", version=1)
    return optimize_model(source, "bert", num_heads=2, hidden_size=32, opt_level=0).model


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("QDQ", {"QuantizeLinear", "DequantizeLinear"}),
        ("QOperator", {"QLinearConv", "QLinearAdd", "QLinearMatMul", "QGemm", "QLinearSoftmax"}),
    ],
)
def test_static_quantization(form, expected, tmp_path):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        feeds = iter(IMAGES)

        def get_next(self):
            return next(self.feeds, None)

    unsigned = quantization.QuantType.QUInt8  # ONNX Runtime's signed products saturate on AVX2
    onnx.save(convolutional(), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "int8.onnx",
        Images(),
        quantization.QuantFormat[form],
        activation_type=unsigned,
        weight_type=unsigned,
    )
    proto = onnx.load(tmp_path / "int8.onnx")
    assert operators(proto) >= expected
    check(proto, *IMAGES)


@pytest.mark.parametrize(
    ("source", "feeds", "expected"),
    [
        (convolutional, IMAGES, {"ConvInteger", "MatMulInteger"}),
        (optimized, TOKENS, {"QAttention", "MatMulInteger"}),
    ],
)
def test_dynamic_quantization(source, feeds, expected, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    path = tmp_path / "int8.onnx"
    quantize_dynamic(source(), path, per_channel=True, reduce_range=True, extra_options=extra)
    proto = onnx.load(path)
    assert operators(proto) >= expected
    check(proto, *feeds)


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, False)])
def test_block_quantization(bits, symmetric):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    kinds = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    quantizer = MatMulNBitsQuantizer(
        encoder(), bits=bits, block_size=16, is_symmetric=symmetric, op_types_to_quantize=kinds
    )
    quantizer.process()
    proto = quantizer.model.model
    assert operators(proto) >= set(["MatMulNBits", "GatherBlockQuantized"][: len(kinds)])
    check(proto, *TOKENS)


def test_transformer_optimizer():
    proto = optimized()
    assert operators(proto) >= {"Attention", "SkipLayerNormalization", "BiasGelu"}
    check(proto, *TOKENS)
    assert_same(compiled(proto).run(TOKENS[0])["y"], onnxruntime_outputs(encoder(), TOKENS[0])[0])
