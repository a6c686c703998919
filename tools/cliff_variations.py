"""More cases for `cliffs.py`: the operators of real exports, at other sizes, axes and types."""

from __future__ import annotations

import numpy as np
from cliff_cases import IMAGE, QUANT, TOKENS, Case, between, ints

MS = "com.microsoft"
SMALL_IMAGE, POSITIVE = "float[N,512,7,7] x", between(0.5, 2)


def unary(call: str, x: str = TOKENS, tolerance: float = 1e-4, /, **fills: object) -> Case:
    return Case(x, f"y = {call} (x)", tolerance, **{"N": 1, "T": 256, **fills})


def binary(op: str, a: str, b: str, kind: str = "float", /, **fills: object) -> Case:
    sizes = {"N": 2, "T": 256, "A": 100_000}
    return Case(f"{kind}[{a}] a, {kind}[{b}] b", f"y = {op} (a, b)", 2e-3, **sizes | fills)


def cast(source: str, to: int) -> Case:
    return Case(f"{source}[N,T,768] x", f"y = Cast <to = {to}> (x)", N=1, T=512, x=between(0, 99))


def reduce(op: str, x: str, /, *axes: int, **sizes: int) -> Case:
    return Case(f"{x}, {ints('a', *axes)}", f"y = {op} (x, a)", 2e-3, **sizes)


def norm(call: str, width: int, rows: int, kind: str = "float") -> Case:
    inputs = f"{kind}[T,{width}] x, {kind}[{width}] w"
    return Case(inputs, f"y = {call} (x, w)", 2e-3, T=rows)


def einsum(equation: str, a: str, b: str, **sizes: int) -> Case:
    call = f'y = Einsum <equation = "{equation}"> (a, b)'
    return Case(f"float[{a}] a, float[{b}] b", call, **sizes)


def dequantized(call: str, inputs: str, **sizes: int) -> Case:
    """An operator between DequantizeLinear and QuantizeLinear, as a quantiser writes it."""
    body = f"d = DequantizeLinear(x, s, p) r = {call} y = QuantizeLinear(r, s, p)"
    return Case(f"{inputs}, {QUANT}", body, 2e-2, **sizes)


# fmt: off
# ruff: noqa: E501
VARIATIONS: dict[str, Case] = {
    **{name.lower(): unary(name) for name in ("Relu", "Sigmoid", "Erf", "Softplus", "Mish", "HardSwish", "Elu", "Gelu", "Round", "Atan")},
    "sigmoid-float16": unary("Sigmoid", "float16[N,T,768] x", 2e-3),
    "exp-float64": unary("Exp", "double[N,T,768] x"),
    "add-same": binary("Add", "N,T,768", "N,T,768"),
    "add-row": binary("Add", "N,T,768", "768"),
    "mul-column": binary("Mul", "N,T,768", "N,T,1"),
    "mul-channel-small": binary("Mul", "N,2048,7,7", "N,2048,1,1"),
    "add-short-rows": binary("Add", "A,3", "3"),
    "mul-short-column": binary("Mul", "A,4", "A,1"),
    "sub-outer": binary("Sub", "T,1,3", "1,T,3"),
    "add-open-short-rows": binary("Add", "A,C", "C", C=2),
    "div-int64": binary("Div", "N,T,768", "768", "int64", b=between(1, 100)),
    "mod-int32": binary("Mod", "N,T,768", "768", "int32", b=between(1, 100)),
    "equal-int64": binary("Equal", "N,T,768", "N,T,768", "int64"),
    "and-masks": binary("And", "N,1,T,T", "N,1,1,T", "bool", T=512, a=lambda r, s: r.random(s) < 0.5, b=lambda r, s: r.random(s) < 0.5),
    "add-float16": binary("Add", "N,T,768", "768", "float16"),
    "max-uint8": binary("Max", "N,T,768", "N,T,768", "uint8"),
    "prelu": Case(f"{IMAGE}, float[64,1,1] w", "y = PRelu(x, w)", N=1),
    "cast-to-float16": cast("float", 10),
    "cast-from-float16": cast("float16", 1),
    "cast-int64-to-float": cast("int64", 1),
    "cast-to-int64": cast("float", 7),
    "cast-to-uint8": cast("float", 2),
    "cast-to-bool": cast("int64", 9),
    "quantize": Case(f"{TOKENS}, {QUANT}", "y = QuantizeLinear(x, s, p)", 1e-2, N=1, T=512),
    "dequantize": Case(f"uint8[N,T,768] x, {QUANT}", "y = DequantizeLinear(x, s, p)", N=1, T=512),
    "dynamic-quantize": Case(TOKENS, "y, z, p = DynamicQuantizeLinear(x)", 1e-2, N=1, T=512),
    "qdq-sigmoid": dequantized("Sigmoid(d)", "uint8[N,64,56,56] x", N=1),
    "qdq-add": dequantized("Add(d, d)", "uint8[N,64,56,56] x", N=1),
    "qdq-softmax": dequantized("Softmax(d)", "uint8[N,12,128,128] x", N=1),
    "qdq-global-pool": dequantized("GlobalAveragePool(d)", "uint8[N,2048,7,7] x", N=1),
    "layer-norm": norm("LayerNormalization", 768, 512),
    "layer-norm-short": norm("LayerNormalization", 24, 20000),
    "layer-norm-float16": norm("LayerNormalization", 768, 512, "float16"),
    "layer-norm-one-row": norm("LayerNormalization", 4096, 1),
    "rms-norm": norm("SimplifiedLayerNormalization", 2048, 256),
    "skip-layer-norm": Case(f"{TOKENS}, float[N,T,768] s, float[768] w, float[768] wb", f"y = {MS}.SkipLayerNormalization(x, s, w, wb)", N=1, T=512),
    "bias-gelu": Case("float[T,3072] x, float[3072] w", f"y = {MS}.BiasGelu(x, w)", T=128),
    "batch-norm-small": Case(f"{SMALL_IMAGE}, float[512] w, float[512] wv", "y = BatchNormalization(x, w, w, w, wv)", N=8, wv=POSITIVE),
    "instance-norm-1d": Case("float[N,512,T] x, float[512] w", "y = InstanceNormalization(x, w, w)", N=1, T=301),
    "lp-norm": unary("LpNormalization", "float[T,384] x", T=2000),
    "rotary": Case("float[1,T,2048] x, int64[1,T] i, float[512,32] wc, float[512,32] ws", f"y = {MS}.RotaryEmbedding(x, i, wc, ws)", T=256),
    "rotary-interleaved": Case("float[1,T,2048] x, int64[1,T] i, float[512,32] wc, float[512,32] ws", f"y = {MS}.RotaryEmbedding <interleaved = 1> (x, i, wc, ws)", T=256),
    "softmax-10": unary("Softmax", "float[T,10] x", T=20000),
    "softmax-49": unary("Softmax", "float[T,49] x", T=8000),
    "logsoftmax-40": unary("LogSoftmax", "float[T,40] x", T=8000),
    "softmax-open-rows": unary("Softmax", "float[T,C] x", T=20000, C=5),
    "softmax-one-row": unary("Softmax", "float[T,151936] x", T=1),
    "reduce-sum-short-rows": reduce("ReduceSum", "float[N,4] x", 1, N=100000),
    "reduce-max-rows": reduce("ReduceMax", "float[N,80] x", 1, N=8400),
    "reduce-mean-spatial": reduce("ReduceMean", "float[N,96,14,14] x", 2, 3, N=8),
    "reduce-l2": reduce("ReduceL2", "float[N,384] x", 1, N=2000),
    "reduce-sum-int64": reduce("ReduceSum", "int64[N,512] x", 1, N=512),
    "reduce-sum-thin-columns": reduce("ReduceSum", "float[N,3] x", 0, N=100000),
    "reduce-max-points": reduce("ReduceMax", "float[N,T,4] x", 1, N=4, T=50000),
    "reduce-logsumexp": reduce("ReduceLogSumExp", "float[N,1000] x", 1, N=256),
    "cumsum-int64": Case("int64[N,T] x, int64 a = {1}", "y = CumSum(x, a)", N=32, T=512),
    "expand": Case(f"float[N,8,1,T,64] x, {ints('s', 1, 1, 4, 1, 1)}", "y = Expand(x, s)", N=1, T=512),
    "expand-last-axis": Case(f"float[N,1] x, {ints('s', 1, 3)}", "y = Expand(x, s)", N=100000),
    "stack-last-axis": Case("float[N,1] a, float[N,1] b, float[N,1] c, float[N,1] d", "y = Concat <axis = 1> (a, b, c, d)", N=50000),
    "concat-channels": Case(f"{IMAGE}, float[N,32,112,112] b", "y = Concat <axis = 1> (x, b)", N=1),
    "concat-cache": Case("float[1,8,P,64] a, float[1,8,T,64] b", "y = Concat <axis = 2> (a, b)", P=1000, T=1),
    "concat-bytes": Case("uint8[N,300] a, uint8[N,500] b", "y = Concat <axis = 1> (a, b)", N=2000),
    "slice-columns": Case(f"float[N,85] x, {ints('b', 0)}, {ints('e', 4)}, {ints('a', 1)}", "y = Slice(x, b, e, a)", N=25200),
    "gather-scalar-index": Case("float[N,T,768] x, int64 i = {0}", "y = Gather <axis = 1> (x, i)", N=256, T=16),
    "gather-short-rows": Case("float[N,4] x, int64[K] i", "y = Gather(x, i)", N=25200, K=20000, i=between(0, 25200)),
    "pad-fed-channels-last": Case("float[N,224,224,3] x, int64[8] p", "y = Pad(x, p)", N=4, p=lambda r, s: np.tile([0, 3, 3, 0], 2)),
    "identity": unary("Identity", T=512),
    "range": Case("int64 n, int64 a = {0}, int64 d = {1}", "y = Range(a, n, d)", n=between(200000, 200000)),
    "constant-of-shape": Case(TOKENS, "s = Shape(x) y = ConstantOfShape <value = float[1] {1}> (s)", N=1, T=512),
    "einsum-outer": einsum("bi,bj->bij", "N,64", "N,64", N=128),
    "einsum-dots": einsum("bd,bd->b", "N,384", "N,384", N=2000),
    "einsum-relative": einsum("bhwc,hkc->bhwk", "N,14,14,64", "14,14,64", N=100),
    "matmul-batched-row": binary("MatMul", "N,12,1,64", "N,12,64,T", T=1000),
    "matmul-int32": binary("MatMul", "T,256", "256,256", "int32"),
    "multi-head-attention": Case(f"{TOKENS}, float[N,T,768] k, float[N,T,768] v", f"y = {MS}.MultiHeadAttention <num_heads = 12> (x, k, v)", N=8, T=64),
    "scaler": Case("float[N,3] x", "y = ai.onnx.ml.Scaler <offset = [1.0, 2.0, 3.0], scale = [2.0, 3.0, 4.0]> (x)", N=100000),
    "normalizer": unary('ai.onnx.ml.Normalizer <norm = "L1">', "float[T,10] x", T=20000),
}
# fmt: on
