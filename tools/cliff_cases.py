"""The operators and short patterns that `cliffs.py` times."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

Feeds = dict[str, np.ndarray]
Fill = Callable[[np.random.Generator, list[int]], np.ndarray]
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "ai.onnx.ml": 3]>'


class Case:
    """A graph in ONNX's text syntax, whose outputs are `y` and, if it assigns one, `z`.

    Inputs with a value, or whose name starts with `w`, are constants. Each keyword gives the size
    of a dimension, or the way to fill an input.
    """

    def __init__(self, inputs: str, body: str, tolerance: float = 1e-4, **given: int | Fill):
        self.inputs, self.body, self.tolerance = inputs, body, tolerance
        self.sizes = {name: size for name, size in given.items() if isinstance(size, int)}
        self.fills = {name: fill for name, fill in given.items() if callable(fill)}

    def build(self) -> tuple[bytes, Feeds]:
        model = parser.parse_model(f"{HEADER} g ({self.inputs}) => (y) {{ {self.body} }}")
        graph, rng, feeds = model.graph, np.random.default_rng(0), {}
        if any("z" in node.output for node in graph.node):
            graph.output.add(name="z")
        for port in list(graph.input):
            if all(port.name != tensor.name for tensor in graph.initializer):
                kind = port.type.tensor_type
                shape = [dim.dim_value or self.sizes[dim.dim_param] for dim in kind.shape.dim]
                dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
                fill = self.fills.get(port.name, between(0, 100) if dtype.kind in "iu" else normal)
                value = np.asarray(fill(rng, shape)).astype(dtype)
                if not port.name.startswith("w"):
                    feeds[port.name] = value
                    continue
                graph.initializer.append(numpy_helper.from_array(value, port.name))
            graph.input.remove(port)
        return onnx.shape_inference.infer_shapes(model).SerializeToString(), feeds


def normal(rng: np.random.Generator, shape: list[int]) -> np.ndarray:
    return rng.standard_normal(shape)


def between(low: float, high: float) -> Fill:
    return lambda rng, shape: rng.uniform(low, high, shape)


def distinct(rng: np.random.Generator, shape: list[int]) -> np.ndarray:
    return rng.permutation(np.prod(shape)).reshape(shape)


def boxes(rng: np.random.Generator, shape: list[int]) -> np.ndarray:
    corner = rng.uniform(0, 40, [*shape[:-1], 2])
    return np.concatenate([corner, corner + rng.uniform(2, 10, corner.shape)], -1)


def ints(name: str, *values: int) -> str:
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


def forest(trees: int, depth: int, features: int) -> str:
    """A regressor of full binary trees."""
    rng, size, inner = np.random.default_rng(0), 2 ** (depth + 1) - 1, 2**depth - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    leaf = node >= inner
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": rng.integers(features, size=node.size),
        "nodes_values": rng.standard_normal(node.size).round(3),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": 0 * node[leaf],
        "target_weights": rng.standard_normal(leaf.sum()).round(3),
    }
    text = ", ".join(f"{k} = {v.tolist()}" for k, v in attributes.items()).replace("'", '"')
    return f"y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, {text}> (x)"


def conv(x: str, w: str, attributes: str, op: str = "Conv") -> Case:
    return Case(f"float[N,{x}] x, float[{w}] w", f"y = {op} <{attributes}> (x, w)", N=1)


def resize(mode: str, scale: float, x: str) -> Case:
    inputs = f"float[N,{x}] x, float[4] s = {{1, 1, {scale}, {scale}}}"
    return Case(inputs, f'y = Resize <mode = "{mode}"> (x, "", s)', N=1)


def recurrent(op: str, gates: int, batch: int, attributes: str = "", ways: int = 1) -> Case:
    inputs = (
        f"float[T,N,128] x, float[{ways},{gates * 128},128] w, float[{ways},{gates * 128},128] wr"
    )
    body, small = f"y = {op} <hidden_size = 128{attributes}> (x, w, wr)", between(-0.1, 0.1)
    return Case(inputs, body, T=100, N=batch, w=small, wr=small)


def grouped_attention(new: int, past: int, heads: int = 32, groups: int = 8) -> Case:
    total, cache = past + new, f"float[1,{groups},P,64]"
    inputs = f"float[1,T,{heads * 64}] q, float[1,T,{groups * 64}] k, float[1,T,{groups * 64}] v"
    op = f"com.microsoft.GroupQueryAttention <num_heads = {heads}, kv_num_heads = {groups}>"
    return Case(
        f"{inputs}, {cache} pk, {cache} pv, int32[1] last, int32 total",
        f"y, z, values = {op} (q, k, v, pk, pv, last, total)",
        T=new, P=past, last=between(total - 1, total - 1), total=between(total, total),
    )  # fmt: skip


IMAGE, TOKENS, LOGITS = "float[N,64,112,112] x", "float[N,T,768] x", "float[N,50257] x"
QUANT = "float s = {0.02}, float t = {4.0}, uint8 p = {128}, int8 q = {0}"
MATMUL, PAD1 = "y = MatMul(x, w)", "pads = [1,1,1,1]"
NBITS = "y = com.microsoft.MatMulNBits <K = 2048, N = 2048, bits = 4, block_size = 32> (x, w, ws)"
NBITS_INPUTS = "float[T,2048] x, uint8[2048,64,16] w, float[131072] ws"

# fmt: off
# ruff: noqa: E501
CASES: dict[str, Case] = {
    "topk-vocabulary": Case(f"{LOGITS}, {ints('k', 50)}", "y, z = TopK(x, k)", N=8),
    "topk-detections": Case(f"float[N,A] x, {ints('k', 1000)}", "y, z = TopK(x, k)", N=1, A=200000),
    "topk-full-sort": Case(f"{LOGITS}, {ints('k', 50257)}", "y, z = TopK(x, k)", N=1),
    "topk-experts": Case(f"float[T,64] x, {ints('k', 4)}", "y, z = TopK(x, k)", T=2048),
    "argmax-vocabulary": Case(LOGITS, "y = ArgMax <axis = -1> (x)", N=32),
    "argmax-channels": Case("float[N,21,256,256] x", "y = ArgMax <axis = 1> (x)", N=1),
    "softmax-channels": Case("float[N,21,256,256] x", "y = Softmax <axis = 1> (x)", N=1),
    "softmax-short-rows": Case("float[N,A,2] x", "y = Softmax(x)", N=1, A=100000),
    "logsoftmax-vocabulary": Case(LOGITS, "y = LogSoftmax(x)", N=16),
    "gather-embedding": Case("float[8000,768] w, int64[N,T] i", "y = Gather(w, i)", N=4, T=512, i=between(0, 8000)),
    "gather-last-axis": Case("float[N,4096] x, int64[K] i", "y = Gather <axis = 1> (x, i)", N=256, K=2048, i=between(0, 4096)),
    "gather-nd": Case("float[N,100,256] x, int64[K,2] i", "y = GatherND(x, i)", N=100, K=4000),
    "gather-elements": Case("float[N,512,512] x, int64[N,512,512] i", "y = GatherElements <axis = 2> (x, i)", N=4, i=between(0, 512)),
    "scatter-nd": Case("float[N,256] x, int64[K,1] i, float[K,256] u", "y = ScatterND(x, i, u)", N=8000, K=2000, i=distinct),
    "scatter-elements-add": Case("float[N,64] x, int64[K,64] i, float[K,64] u", 'y = ScatterElements <reduction = "add"> (x, i, u)', N=2000, K=10000, i=between(0, 2000)),
    "nonzero": Case("float[N,512,512] x, float t = {1.5}", "m = Greater(x, t) y = NonZero(m)", N=4),
    "compress": Case("float[N,85] x, float[N] s, float t = {0.0}", "m = Greater(s, t) y = Compress <axis = 0> (x, m)", N=25200),
    "nms": Case(f"float[1,A,4] b, float[1,1,A] s, {ints('k', 300)}, float o = {{0.5}}, float t = {{0.0}}", "y = NonMaxSuppression(b, s, k, o, t)", A=8400, b=boxes),
    "nms-80-classes": Case(f"float[1,A,4] b, float[1,80,A] s, {ints('k', 100)}, float o = {{0.5}}, float t = {{2.5}}", "y = NonMaxSuppression(b, s, k, o, t)", A=8400, b=boxes),
    "roi-align": Case("float[N,256,50,50] x, float[R,4] r, int64[R] i", "y = RoiAlign <output_height = 7, output_width = 7, sampling_ratio = 2> (x, r, i)", N=1, R=50, r=boxes, i=between(0, 1)),
    "grid-sample": Case("float[N,32,128,128] x, float[N,128,128,2] g", "y = GridSample(x, g)", N=1, g=between(-1, 1)),
    "resize-nearest": resize("nearest", 2, "128,40,40"),
    "resize-linear": resize("linear", 2, "64,64,64"),
    "resize-cubic": resize("cubic", 2, "3,128,128"),
    "resize-antialias": Case(f"float[N,3,H,W] x, {ints('s', 1, 3, 224, 224)}", 'y = Resize <mode = "linear", antialias = 1> (x, "", "", s)', N=1, H=720, W=1280),
    "conv-transpose-2d": conv("128,32,32", "128,64,4,4", f"strides = [2,2], {PAD1}", "ConvTranspose"),
    "conv-transpose-1d": conv("256,200", "256,128,16", "strides = [8], pads = [4,4]", "ConvTranspose"),
    "conv-1d": conv("128,1000", "128,128,7", "pads = [3,3]"),
    "conv-1d-waveform": conv("1,16000", "512,1,10", "strides = [5]"),
    "conv-1d-depthwise": conv("256,500", "256,1,31", "group = 256, pads = [15,15]"),
    "conv-3d": conv("16,16,32,32", "32,16,3,3,3", "pads = [1,1,1,1,1,1]"),
    "conv-dilated": conv("128,33,33", "128,128,3,3", "dilations = [6,6], pads = [6,6,6,6]"),
    "conv-grouped": conv("128,56,56", "128,4,3,3", f"group = 32, {PAD1}"),
    "conv-depthwise-7x7": conv("96,56,56", "96,1,7,7", "group = 96, pads = [3,3,3,3]"),
    "conv-to-3-channels": conv("64,128,128", "3,64,3,3", PAD1),
    "conv-fed-weights": Case("float[N,64,56,56] x, float[64,64,3,3] k", f"y = Conv <{PAD1}> (x, k)", N=1),
    "conv-open-size": Case("float[N,64,H,W] x, float[64,64,3,3] w", f"y = Conv <{PAD1}> (x, w)", N=1, H=56, W=56),
    "conv-depthwise-open-size": Case("float[N,144,H,W] x, float[144,1,3,3] w", f"y = Conv <group = 144, strides = [2,2], {PAD1}> (x, w)", N=1, H=56, W=56),
    "maxpool-2x2": Case(IMAGE, "y = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x)", N=1),
    "maxpool-5x5": Case("float[N,256,20,20] x", "y = MaxPool <kernel_shape = [5,5], pads = [2,2,2,2]> (x)", N=1),
    "maxpool": Case(IMAGE, f"y = MaxPool <kernel_shape = [3,3], strides = [2,2], {PAD1}> (x)", N=1),
    "maxpool-13x13": Case("float[N,256,20,20] x", "y = MaxPool <kernel_shape = [13,13], pads = [6,6,6,6]> (x)", N=1),
    "averagepool": Case(IMAGE, f"y = AveragePool <kernel_shape = [3,3], {PAD1}> (x)", N=1),
    "global-averagepool": Case("float[N,2048,7,7] x", "y = GlobalAveragePool(x)", N=16),
    "instance-norm": Case(f"{IMAGE}, float[64] w, float[64] wb", "y = InstanceNormalization(x, w, wb)", N=1),
    "group-norm": Case(f"{IMAGE}, float[64] w, float[64] wb", "y = GroupNormalization <num_groups = 8> (x, w, wb)", N=1),
    "lrn": Case("float[N,96,27,27] x", "y = LRN <size = 5> (x)", N=1),
    "lstm": recurrent("LSTM", 4, 1),
    "lstm-bidirectional": recurrent("LSTM", 4, 8, ', direction = "bidirectional"', 2),
    "gru": recurrent("GRU", 3, 4, ", linear_before_reset = 1"),
    "einsum-heads": Case("float[N,T,8,64] a, float[N,T,8,64] b", 'y = Einsum <equation = "bqhd,bkhd->bhqk"> (a, b)', N=1, T=256),
    "matmul-both-fed": Case("float[M,K] a, float[K,N] b", "y = MatMul(a, b)", M=512, K=512, N=512),
    "matmul-odd": Case("float[M,K] a, float[K,N] b", "y = MatMul(a, b)", M=197, K=333, N=401),
    "matmul-fed-vector": Case("float[M,K] a, float[K] b", "y = MatMul(a, b)", M=10000, K=384),
    "matmul-fed-row": Case("float[M,K] a, float[N,K] b", "y = Gemm <transB = 1> (a, b)", M=1, K=384, N=10000),
    "matmul-thin": Case("float[N,768] x, float[768,2] w", MATMUL, N=2048),
    "matmul-deep": Case("float[8,K] a, float[K,8] b", "y = MatMul(a, b)", K=100000),
    "matmul-many-4x4": Case("float[N,4,4] a, float[N,4,4] b", "y = MatMul(a, b)", N=20000),
    "matmul-float64": Case("double[N,512] x, double[512,512] w", MATMUL, N=128),
    "matmul-float16": Case("float16[N,768] x, float16[768,768] w", MATMUL, 1e-2, N=128),
    "matmul-integer": Case("uint8[N,768] x, int8[768,768] w, uint8 p = {3}", "y = MatMulInteger(x, w, p)", N=128),
    "matmul-qlinear": Case(f"uint8[N,768] x, int8[768,768] w, {QUANT}", "y = QLinearMatMul(x, s, p, w, s, q, t, p)", 1e-2, N=128),
    "conv-integer": Case("uint8[N,64,56,56] x, uint8[64,64,3,3] w, uint8 p = {3}", f"y = ConvInteger <{PAD1}> (x, w, p)", N=1),
    "conv-qlinear-depthwise": Case(f"uint8[N,144,56,56] x, int8[144,1,3,3] w, {QUANT}", f"y = QLinearConv <group = 144, {PAD1}> (x, s, p, w, s, q, t, p)", 1e-2, N=1),
    "nbits-decode": Case(NBITS_INPUTS, NBITS, T=1),
    "nbits-prompt": Case(NBITS_INPUTS, NBITS, T=64),
    "transpose-2d": Case("float[M,N] x", "y = Transpose(x)", M=1024, N=1024),
    "transpose-to-nhwc": Case(IMAGE, "y = Transpose <perm = [0,2,3,1]> (x)", N=1),
    "transpose-uint8-image": Case("uint8[N,H,W,3] x", "t = Transpose <perm = [0,3,1,2]> (x) y = Cast <to = 1> (t)", N=1, H=640, W=640),
    "depth-to-space": Case(IMAGE, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', N=1),
    "concat-last-axis": Case("float[N,4] a, float[N,1] b, float[N,80] c", "y = Concat <axis = 1> (a, b, c)", N=25200),
    "split": Case(TOKENS, "y, z = Split <axis = 2, num_outputs = 2> (x)", N=4, T=512),
    "slice-strided": Case(f"{IMAGE}, {ints('b', 0, 1)}, {ints('e', 999, 999)}, {ints('a', 2, 3)}, {ints('s', 2, 2)}", "y = Slice(x, b, e, a, s)", N=4),
    "pad-constant": Case(f"{IMAGE}, {ints('p', 0, 0, 1, 1, 0, 0, 1, 1)}", "y = Pad(x, p)", N=2),
    "pad-reflect": Case(f"{IMAGE}, {ints('p', 0, 0, 3, 3, 0, 0, 3, 3)}", 'y = Pad <mode = "reflect"> (x, p)', N=2),
    "tile": Case(f"float[N,T,D] x, {ints('r', 2, 2, 4)}", "y = Tile(x, r)", N=4, T=256, D=100),
    "cumsum-last-axis": Case(f"{LOGITS}, int64 a = {{1}}", "y = CumSum(x, a)", N=8),
    "cumsum-first-axis": Case("float[T,768] x, int64 a = {0}", "y = CumSum(x, a)", T=1024),
    "reduce-sum-first-axis": Case(f"float[N,1024] x, {ints('a', 0)}", "y = ReduceSum(x, a)", N=4096),
    "reduce-max-middle-axis": Case(f"{TOKENS}, {ints('a', 1)}", "y = ReduceMax(x, a)", N=8, T=512),
    "reduce-mean-all": Case(TOKENS, "y = ReduceMean(x)", 1e-3, N=8, T=512),
    "pow": Case(f"{TOKENS}, float e = {{2.2}}", "y = Pow(x, e)", N=1, T=512, x=between(0, 1)),
    "exp-log": Case(TOKENS, "e = Exp(x) y = Log(e)", N=1, T=512),
    "sin-cos": Case(TOKENS, "y = Sin(x) z = Cos(x)", N=1, T=512, x=between(0, 2000)),
    "tanh-float64": Case("double[N,768] x", "y = Tanh(x)", N=512),
    "where": Case("float[N,12,T,T] x, float[N,1,T,T] m, float t = {0.0}", "c = Less(m, t) y = Where(c, x, t)", N=1, T=256),
    "one-hot": Case("int64[N] i, int64 d = {1000}, float[2] v = {0, 1}", "y = OneHot(i, d, v)", N=1024),
    "dft-1024": Case("float[N,1024,1] x", "y = DFT(x)", N=64),
    "stft-400": Case("float[N,T,1] x, int64 h = {160}, float[400] w", "y = STFT(x, h, w)", 1e-3, N=1, T=16000),
    "unique": Case("int64[N] x", 'y, "", z = Unique(x)', N=50000, x=between(0, 5000)),
    "forest-one-row": Case("float[N,30] x", forest(500, 7, 30), N=1),
    "forest-batch": Case("float[N,30] x", forest(100, 8, 30), N=1000),
    "causal-attention": Case(
        "float[1,4,T,64] q, float[1,4,T,64] k, float[1,4,T,64] v, float c = {0.125}, int64 u = {1}",
        """t = Transpose <perm = [0,1,3,2]> (k) a = MatMul(q, t) b = Mul(a, c) n = Shape <start = 2> (a)
        f = ConstantOfShape <value = float[1] {-1e9}> (n) m = Trilu(f, u) s = Add(b, m)
        p = Softmax(s) y = MatMul(p, v)""", T=1024),
    "attention-reshaped-scores": Case(
        f"float[8,T,64] q, float[8,64,T] k, float[8,T,64] v, float[1,1,T,T] m, {ints('lead', 1, 8)}",
        """a = MatMul(q, k) flat = Shape(a) rest = Shape <start = 1> (a) full = Concat <axis = 0> (lead, rest)
        b = Reshape(a, full) c = Add(b, m) s = Reshape(c, flat) p = Softmax(s) y = MatMul(p, v)""", T=768),
    "grouped-attention-decode": grouped_attention(1, 4095),
    "grouped-attention-prompt": grouped_attention(512, 0),
    "matmul-dequantized": Case("float[N,2048] x, int8[2048,2048] w, float[64,2048] ws", "d = DequantizeLinear <axis = 0, block_size = 32> (w, ws) y = MatMul(x, d)", 2e-2, N=1),
    "matmul-constant-left": Case("float[2048,2048] w, float[2048,N] x", "y = MatMul(w, x)", N=1),
    "conv-depthwise-doubling": conv("96,56,56", "192,1,3,3", f"group = 96, {PAD1}"),
    "loop-many-steps": Case(
        "float[N,16] x, float[16,16] w, int64 n",
        """y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,16] h) => (bool d, float[N,16] o) {
        d = Identity(c) m = MatMul(h, w) o = Tanh(m) }>""", N=1, n=between(2000, 2000), w=between(-0.4, 0.4)),
    "loop-sequence-append": Case(
        "float[T,1024] x, int64 n",
        """e = SequenceEmpty()
        s = Loop(n, "", e) <body = b (int64 i, bool c, seq(float[1024]) h) => (bool d, seq(float[1024]) o) {
        d = Identity(c) r = Gather(x, i) o = SequenceInsert(h, r) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (s)""", T=500, n=between(500, 500)),
    "loop-scatter-row": Case(
        f"float[T,512] x, int64 n, {ints('a', 0, 1)}",
        """y = Loop(n, "", x) <body = b (int64 i, bool c, float[T,512] h) => (bool d, float[T,512] o) {
        d = Identity(c) j = Unsqueeze(i, a) r = GatherND(h, j) u = Neg(r) o = ScatterND(h, j, u) }>""",
        T=200, n=between(200, 200)),
}
# fmt: on
