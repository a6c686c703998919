"""Mixtures of experts and 4-bit float weights, against ONNX Runtime or their formulas."""

import ml_dtypes
import numpy as np
import pytest

from onnxcc.dialects import module as modules
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.gguf import GGML_TYPES
from tests.cuda.devices import agree
from tests.frontend.ops.test_microsoft import contrib
from tests.frontend.ops.test_quantization import codes
from tests.models import check, lowered, onnxruntime_outputs, ops_of, random

EXPERTS, HIDDEN, INNER = 5, 32, 64
SWIGLU = """activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.702,
    activation_beta = 1.0, swiglu_limit = 1.5"""


def routed(nodes, kind="float", **initializers):
    """A model with an output for each node. `{}` stands for the tokens and their logits."""
    outputs = ", ".join(f"{kind} y{i}" for i in range(len(nodes)))
    body = "\n".join(f"y{i} = ms.{node.format('x, logits')}" for i, node in enumerate(nodes))
    inputs = f"{kind}[b, s, {HIDDEN}] x, {kind}[t, {EXPERTS}] logits, {kind}[t, {EXPERTS}] shares"
    return contrib(f"({inputs}) => ({outputs}) {{ {body} }}", **initializers)


def tokens(b, s, dtype=np.float32):
    logits = random(b * s, EXPERTS, dtype=dtype)
    logits[1:2] = 0  # a tie
    shares = abs(random(b * s, EXPERTS, dtype=dtype, seed=1))
    return {"x": random(b, s, HIDDEN, dtype=dtype), "logits": logits, "shares": shares}


FLOATS = {
    "up": random(EXPERTS, INNER, HIDDEN) / 4,
    "both": random(EXPERTS, 2 * INNER, HIDDEN) / 4,
    "down": random(EXPERTS, HIDDEN, INNER) / 8,
    "b1": random(EXPERTS, INNER),
    "b2": random(EXPERTS, HIDDEN),
}


def test_float_experts():
    proto = routed(
        [
            "MoE <k = 2> ({}, up, b1, down, b2)",
            'MoE <k = 1, activation_type = "gelu"> ({}, up, "", down)',
            'MoE <k = 5, activation_type = "silu"> ({}, up, b1, down)',
            f'MoE <k = 3, normalize_routing_weights = 1, {SWIGLU}> ({{}}, both, "", down, b2)',
        ],
        **FLOATS,
    )
    check(proto, tokens(2, 9), tokens(1, 1))


def test_each_layout_of_the_gate_gives_the_same():
    both = FLOATS["both"]
    gate, linear = both[:, ::2].copy(), both[:, 1::2].copy()
    plain = 'MoE <k = 2, activation_type = "swiglu", swiglu_fusion = 1> ({}, both, "", down)'
    proto = routed(
        [
            'MoE <k = 2, activation_type = "swiglu", swiglu_fusion = 2> ({}, halves, "", down)',
            'MoE <k = 2, activation_type = "swiglu"> ({}, both, "", down)',
            'MoE <k = 2, activation_type = "swiglu"> ({}, gate, "", down, "", linear)',
            'MoE <k = 2, activation_type = "silu"> ({}, gate, "", down, "", linear)',
        ],
        gate=gate,
        linear=linear,
        halves=np.concatenate([gate, linear], 1),
        **FLOATS,
    )
    interleaved = routed([plain] * 4, **FLOATS)
    check(proto, tokens(1, 4), oracle=lambda _, feed: onnxruntime_outputs(interleaved, feed))


def best_expert(feed, activate, *layers):
    """MoE with k = 1 and normalised weights. `layers` are fc2 and then those before it."""
    chosen = feed["logits"].argmax(1)
    x = feed["x"].reshape(-1, HIDDEN)
    down, *ups = (weights[chosen] for weights in layers)
    inner = activate(*(np.einsum("tnk,tk->tn", weights, x) for weights in ups))
    return np.einsum("tnk,tk->tn", down, inner).reshape(feed["x"].shape).astype(np.float32)


def untied_tokens():
    return tokens(2, 3) | {"logits": random(6, EXPERTS)}


def test_activations_that_only_onnxruntimes_cuda_kernel_has():
    """The formulas are those of ONNX Runtime's operator docs. SwiGLU's numbers leave GEGLU be."""

    def geglu(gate, linear):
        return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * linear

    def late_limit(gate, linear):
        return np.minimum(gate / (1 + np.exp(-1.702 * gate)), 1.5) * (linear.clip(-1.5, 1.5) + 1)

    up, both, down = (FLOATS[name] for name in ("up", "both", "down"))
    interleaved, consecutive = (both[:, ::2], both[:, 1::2]), np.split(both, 2, 1)
    cases = {
        'activation_type = "relu2"': ("up", lambda x: np.maximum(x, 0) ** 2, [up]),
        SWIGLU.replace('"swiglu"', '"geglu"'): ("both", geglu, interleaved),
        'activation_type = "geglu", swiglu_fusion = 2': ("both", geglu, consecutive),
        f"{SWIGLU}, swiglu_limit_after_activation = 1": ("both", late_limit, interleaved),
    }
    nodes = [
        f'MoE <normalize_routing_weights = 1, {attributes}> ({{}}, {fc1}, "", down)'
        for attributes, (fc1, _, _) in cases.items()
    ]

    def oracle(_, feed):
        return [best_expert(feed, activate, down, *ups) for _, activate, ups in cases.values()]

    check(routed(nodes, **FLOATS), untied_tokens(), oracle=oracle)


def quantized(bits, block, dtype=np.float32):
    """Weights, scales and zero points for SwiGLU, with a scale for each output if `block` is 0."""
    arrays = {}
    for i, (n, k) in enumerate([(2 * INNER, HIDDEN), (HIDDEN, INNER)], 1):
        *outer, last = shape = (EXPERTS, n, k // block) if block else (EXPERTS, n)
        arrays[f"w{i}"] = codes(EXPERTS, n, k * bits // 8)
        arrays[f"s{i}"] = (abs(random(*shape)) / 2 ** (bits + 1)).astype(dtype)
        arrays[f"z{i}"] = codes(*outer, -(-last * bits // 8))
        arrays[f"b{i}"] = random(EXPERTS, n, dtype=dtype)
    return arrays


def fields(x, bits):
    return (x[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(*x.shape[:2], -1)


def qmoe(bits, block, attributes="", inputs=""):
    attributes += f", block_size = {block}" * bool(block)
    return f"""QMoE <k = 2, expert_weight_bits = {bits}, {SWIGLU} {attributes}>
        ({{}}, w1, s1, b1, w2, s2, b2 {inputs})"""


@pytest.mark.parametrize(("bits", "block"), [(4, 0), (8, 0), (4, 16)])
def test_quantized_experts(bits, block):
    nodes = [
        qmoe(bits, block, inputs=', "", "", "", z1, z2'),
        qmoe(bits, block, ", normalize_routing_weights = 1", ', ""' * 6 + ", shares"),
    ]
    check(routed(nodes, **quantized(bits, block)), tokens(2, 9), tokens(1, 1))


@pytest.mark.parametrize("bits", [2, 8])
def test_blocks_equal_their_dequantized_weights(bits):
    """For these, ONNX Runtime rounds the activations too."""
    arrays = quantized(bits, 16)

    def dequantized(i):
        w, scales = fields(arrays[f"w{i}"], bits), arrays[f"s{i}"].repeat(16, 2)
        zeros = fields(arrays[f"z{i}"], bits).repeat(16, 2)[..., : w.shape[2]]
        return (w - zeros).astype(np.float32) * scales

    node = f"MoE <k = 2, normalize_routing_weights = 1, {SWIGLU}> ({{}}, up, b1, down, b2)"
    floats = routed([node], up=dequantized(1), down=dequantized(2), **arrays)
    proto = routed([qmoe(bits, 16, inputs=', "", "", "", z1, z2')], **arrays)
    check(proto, tokens(1, 5), oracle=lambda _, feed: onnxruntime_outputs(floats, feed))


def test_quantized_experts_with_a_separate_gate():
    """ONNX Runtime's CPU kernel refuses fc3. Each layer here has its own number of bits."""
    layers = {1: (INNER, HIDDEN, 4), 2: (HIDDEN, INNER, 8), 3: (INNER, HIDDEN, 2)}
    arrays, weights = {}, {}
    for i, (n, k, bits) in layers.items():
        w, z = codes(EXPERTS, n, k * bits // 8), codes(EXPERTS, n, -(-k // 16 * bits // 8))
        scales = abs(random(EXPERTS, n, k // 16, seed=i)) / 2 ** (bits + 1)
        arrays |= {f"w{i}": w, f"s{i}": scales, f"z{i}": z}
        zeros = fields(z, bits).repeat(16, 2)[..., :k]
        weights[i] = (fields(w, bits) - zeros) * scales.repeat(16, 2)
    node = """QMoE <activation_type = "silu", block_size = 16, fc2_expert_weight_bits = 8,
        fc3_expert_weight_bits = 2> ({}, w1, s1, "", w2, s2, "", w3, s3, b3, z1, z2, z3)"""
    bias, feed = random(EXPERTS, INNER), untied_tokens()

    def activate(gate, linear):
        return gate / (1 + np.exp(-gate)) * (linear + bias[feed["logits"].argmax(1)])

    expected = best_expert(feed, activate, weights[2], weights[1], weights[3])
    check(routed([node], b3=bias, **arrays), feed, oracle=lambda *_: [expected])


@pytest.mark.parametrize("bits", [3, 4])
def test_quantized_experts_in_float16(bits):
    node = qmoe(bits, 32, ", weights_prepacked = 0, accuracy_level = 1")
    proto = routed([node], "float16", **quantized(bits, 32, np.float16))
    check(proto, tokens(1, 5, np.float16), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "block", "dtype"),
    [("fp4", 32, ml_dtypes.float8_e8m0fnu), ("nvfp4", 16, ml_dtypes.float8_e4m3fn)],
)
def test_experts_of_4_bit_floats(name, block, dtype):
    arrays = quantized(4, block)
    arrays |= {x: (arrays[x] * 8 + 0.1).astype(dtype) for x in ("s1", "s2")}
    whole = abs(random(EXPERTS)) / 4

    def dequantized(i):
        values = fields(arrays[f"w{i}"], 4).astype(np.uint8).view(ml_dtypes.float4_e2m1fn)
        scales = arrays[f"s{i}"].astype(np.float32).repeat(block, 2) * whole[:, None, None]
        return values.astype(np.float32) * scales

    node = f"MoE <k = 2, {SWIGLU}> ({{}}, up, b1, down, b2)"
    floats = routed(
        [node], up=dequantized(1), down=dequantized(2), b1=arrays["b1"], b2=arrays["b2"]
    )
    if name == "nvfp4":  # its shapes are those of the transposed matrices
        arrays |= {x: arrays[x].reshape(EXPERTS, 2 * arrays[x].shape[2], -1) for x in ("w1", "w2")}
    attributes = f', quant_type = "{name}", weights_prepacked = 1'
    node = qmoe(4, block, attributes, ', ""' * 7 + ", whole, whole")
    proto, feed = (
        routed([node], whole=whole, **arrays),
        tokens(1, 5) | {"logits": random(5, EXPERTS)},
    )
    [exact] = onnxruntime_outputs(floats, feed)
    check(proto, feed, oracle=lambda *_: [exact])
    [rounded] = onnxruntime_outputs(proto, feed)  # with activations of 8 bits
    assert np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


MIXED = routed(
    ["MoE <k = 2> ({}, up, b1, down)", qmoe(4, 16).replace("b1", '""')], **quantized(4, 16) | FLOATS
)


def test_only_the_chosen_experts_are_read_and_none_is_copied():
    """Each matmul is in the loop over the experts in use, on weights packed by the compiler."""
    assert ops_of(MIXED, "partitioned", "graph.pack") == []
    matmuls = ops_of(MIXED, "partitioned", "graph.matmul")
    assert [op.parent_op().parent_op().name for op in matmuls] == ["graph.while"] * 4
    assert len(ops_of(MIXED, "partitioned", "graph.dequantize")) == 2


def test_experts_on_a_gpu():
    agree(MIXED, tokens(1, 5), tokens(1, 0))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('MoE <k = 6> ({}, up, "", down)', "cannot choose 6 of 5 experts"),
        ('MoE <activation_type = "tanh"> ({}, up, "", down)', "no activation 'tanh'"),
        ('MoE <activation_type = "geglu"> ({}, both, "", down)', "needs fc3, or a swiglu_fusion"),
        ('QMoE <weights_prepacked = 1> ({}, up, b1, "", down, b2)', "laid out for CUDA"),
    ],
)
def test_refuses(node, message):
    with pytest.raises(CompileError, match=message):
        lowered(routed([node], **FLOATS), "graph")


def test_group_router():
    proto = contrib(
        """(float[b, s, 12] logits) => (float grouped, float plain, float scores, float weights) {
            grouped = ms.MoEGroupRouter <top_k = 3, n_group = 4, topk_group = 2> (logits, bias)
            plain = ms.MoEGroupRouter <top_k = 2, router_sentinel = -50.0> (logits, even)
            "", scores, weights = ms.MoEGroupRouter <top_k = 2> (logits, bias)
        }""",
        bias=random(12) / 4,
        even=np.zeros(12, np.float32),
    )
    check(proto, {"logits": random(2, 5, 12)}, {"logits": np.zeros((1, 1, 12), np.float32)})


def bnb4(k, n, block):
    node = f"ms.MatMulBnb4 <K = {k}, N = {n}, block_size = {block}"
    return contrib(
        f"""(float[m, {k}] x, float[m, {n}] back) => (float fp4, float nf4, float transposed) {{
            fp4 = {node}, quant_type = 0> (x, w, absmax)
            nf4 = {node}, quant_type = 1> (x, w, absmax)
            transposed = {node}, quant_type = 1, transB = 0> (back, w, absmax)
        }}""",
        w=codes(-(-k * n // 2)),
        absmax=abs(random(-(-k * n // block))),
    )


@pytest.mark.parametrize(("k", "n", "block"), [(64, 35, 32), (24, 6, 64), (13, 5, 16)])
def test_matmul_on_bitsandbytes_weights(k, n, block):
    def oracle(_, feed):
        """ONNX Runtime's CPU kernel reads out of bounds for transB = 0."""
        forward = bnb4(k, n, block)
        del forward.graph.output[2], forward.graph.node[2]
        _, matrix = onnxruntime_outputs(forward, feed | {"x": np.eye(k, dtype=np.float32)})
        return [*onnxruntime_outputs(forward, feed), feed["back"] @ matrix.T]

    feeds = ({"x": random(m, k), "back": random(m, n)} for m in (7, 1))
    check(bnb4(k, n, block), *feeds, oracle=oracle)


def test_bitsandbytes_weights_stay_quantized():
    proto = bnb4(64, 35, 32)
    del proto.graph.output[2]
    assert ops_of(proto, "partitioned", "graph.pack") == []
    assert len(ops_of(proto, "partitioned", "graph.dequantize")) == 2
    text = modules.to_text(lowered(proto, "graph"))
    assert modules.to_text(modules.parse(text)) == text
    agree(proto, {"x": random(3, 64), "back": random(3, 35)})


def test_gather_from_gguf_blocks():
    """Bytes below 64 make every scale finite."""
    sizes = {number: 256 // form.elements * form.bytes for number, form in GGML_TYPES.items()}
    nodes = (
        f"y{i} = ms.GatherPacked <K = 256, packed_type = {i}, output_dtype = 1> (table{i}, ids)"
        for i in sizes
    )
    proto = contrib(
        f"(int64[b, s] ids) => ({', '.join(f'float y{i}' for i in sizes)}) {{ {' '.join(nodes)} }}",
        **{f"table{i}": codes(3, size) % 64 for i, size in sizes.items()},
    )
    check(proto, {"ids": np.array([[2, -1], [3, 1]])})
