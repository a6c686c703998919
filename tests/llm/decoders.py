"""Tiny decoders in the form of each exporter, and one NumPy model that they all compute."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from tests.models import IR_VERSION

MICROSOFT = {"domain": "com.microsoft"}
KINDS = ("gqa", "rotary-gqa", "mha", "optimum", "merged", "attention", "scatter", "fixed-scatter")
"""The first three are onnxruntime-genai's, and the last three use the standard's Attention."""


@dataclass(frozen=True)
class Decoder:
    """A model of Llama's kind with random weights."""

    kind: str = "gqa"
    layers: int = 2
    vocabulary: int = 96
    context: int = 64
    window: int | None = None
    rope_switch: int | None = None
    """With more tokens than this, the rotary angles are halved."""
    dtype: type = np.float32
    heads, groups, size = 4, 2, 8

    @cached_property
    def weights(self):
        rng, width, narrow = (
            np.random.default_rng(0),
            self.heads * self.size,
            self.groups * self.size,
        )
        columns = {"q": width, "k": narrow, "v": narrow, "o": width, "gate": width, "up": width}
        shapes = {f"{x}{i}": (width, n) for i in range(self.layers) for x, n in columns.items()}
        weights = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
        weights["embedding"] = rng.normal(0, 1, (self.vocabulary, width))
        weights["head"] = rng.normal(0, 0.5, (width, self.vocabulary))
        weights["gamma"] = rng.normal(1, 0.1, width)
        angles = np.outer(np.arange(self.context), 100.0 ** -np.linspace(0, 1, self.size // 2))
        for name, scaled in ("", angles), ("long_", angles / 2):
            weights[f"{name}cos"], weights[f"{name}sin"] = np.cos(scaled), np.sin(scaled)
        return {name: values.astype(self.dtype) for name, values in weights.items()}

    def logits(self, ids):
        """The logits of every token of a whole sequence, in float64."""
        w, n = {name: x.astype(float) for name, x in self.weights.items()}, len(ids)
        prefix = "long_" if self.rope_switch and n > self.rope_switch else ""
        cos, sin = w[f"{prefix}cos"][:n], w[f"{prefix}sin"][:n]
        distance = np.arange(n)[:, None] - np.arange(n)
        visible = (distance >= 0) & (distance < (self.window or n))

        def norm(x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["gamma"]

        def by_head(x):
            x = x.reshape(n, -1, self.size).swapaxes(0, 1)
            return x.repeat(self.heads // len(x), 0)

        def rotate(x):
            a, b = np.split(x, 2, -1)
            return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

        x = w["embedding"][list(ids)]
        for i in range(self.layers):
            q, k, v = (by_head(norm(x) @ w[f"{name}{i}"]) for name in "qkv")
            scores = np.where(visible, rotate(q) @ rotate(k).mT / self.size**0.5, -np.inf)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = shares / shares.sum(-1, keepdims=True) @ v
            x = x + mixed.swapaxes(0, 1).reshape(n, -1) @ w[f"o{i}"]
            x = x + norm(x) @ w[f"up{i}"] / (1 + np.exp(-norm(x) @ w[f"gate{i}"]))
        return norm(x) @ w["head"]

    def greedy(self, ids, count):
        """The next `count` tokens."""
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[len(ids) - count :]

    def proto(self):
        return _Writer(self).model()

    def write(self, folder, stop_ids=(2,)):
        """Write the model and its configs, without a tokenizer, as its exporter would."""
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.proto(), folder / "model.onnx")
        config = {"eos_token_id": list(stop_ids), "bos_token_id": 1, "vocab_size": self.vocabulary}
        if self.kind in KINDS[:3]:
            config |= {"context_length": self.context, "decoder": {"filename": "model.onnx"}}
            (folder / "genai_config.json").write_text(json.dumps({"model": config}))
        else:
            config["max_position_embeddings"] = self.context
            (folder / "config.json").write_text(json.dumps(config))
        return folder


class _Writer:
    def __init__(self, decoder):
        self.decoder, self.kind = decoder, decoder.kind
        self.nodes, self.inputs, self.outputs = [], {}, []
        self.constants, self.count = dict(decoder.weights), 0
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(decoder.dtype))

    def node(self, operator, *inputs, outputs=1, **attributes):
        """Operands are names, or the values of constants."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [self.fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results if outputs > 1 else results[0]

    def fresh(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, value):
        is_float = np.asarray(value).dtype.kind == "f"
        self.constants[name := self.fresh()] = np.asarray(
            value, self.decoder.dtype if is_float else None
        )
        return name

    def input(self, name, *shape, type_=onnx.TensorProto.INT64):
        self.inputs[name] = helper.make_tensor_value_info(name, type_, shape)
        return name

    def output(self, name, value):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, self.type, None))

    def mask(self):
        return self.input("attention_mask", "batch", "total")

    def positions(self):
        return self.input("position_ids", "batch", "length")

    def length(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def past(self, layer, part):
        d, name = self.decoder, f"past_key_values.{layer}.{part}"
        rows = d.context if self.kind == "fixed-scatter" else "past"
        size = "kv_cache_dim" if self.kind in KINDS[:3] else d.size
        return self.input(name, "batch", d.groups, rows, size, type_=self.type)

    def norm(self, x):
        return self.node("RMSNormalization", x, "gamma", epsilon=1e-5)

    def model(self):
        d, node = self.decoder, self.node
        x = node("Gather", "embedding", self.input("input_ids", "batch", "length"))
        self.tables = self.angle_tables()
        for i in range(d.layers):
            projected = [node("MatMul", self.norm(x), f"{name}{i}") for name in "qkv"]
            attend = self.grouped if "gqa" in self.kind else self.ungrouped
            mixed, *presents = attend(*projected, self.past(i, "key"), self.past(i, "value"))
            for part, present in zip(("key", "value"), presents, strict=True):
                self.output(f"present.{i}.{part}", present)
            x = node("Add", x, node("MatMul", mixed, f"o{i}"))
            up, gate = (node("MatMul", self.norm(x), f"{name}{i}") for name in ("up", "gate"))
            x = node("Add", x, node("Mul", up, node("Sigmoid", gate)))
        self.output("logits", node("MatMul", self.norm(x), "head"))
        self.outputs.insert(0, self.outputs.pop())
        if self.kind == "merged":
            self.merge()
        weights = [onnx.numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        graph = helper.make_graph(self.nodes, "g", [*self.inputs.values()], self.outputs, weights)
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def branch(self, names, nodes=()):
        copies = [helper.make_node("Identity", [name], [self.fresh()]) for name in names]
        results = [helper.make_tensor_value_info(x.output[0], self.type, None) for x in copies]
        return helper.make_graph([*nodes, *copies], self.fresh(), [], results)

    def merge(self):
        """The branch without a past is never taken, so it need not compute anything."""
        flag = self.input("use_cache_branch", 1, type_=onnx.TensorProto.BOOL)
        names = [value.name for value in self.outputs]
        copies = {node.output[0]: node for node in self.nodes if node.output[0] in names}
        nodes = [node for node in self.nodes if node.output[0] not in names]
        cached = self.branch([copies[name].input[0] for name in names], nodes)
        other = self.branch(["gamma"] * len(names))
        self.nodes = [helper.make_node("If", [flag], names, then_branch=cached, else_branch=other)]

    def angle_tables(self):
        if (switch := self.decoder.rope_switch) is None:
            return "cos", "sin"
        for name in ("cos", "sin"):
            self.constants[name] = self.constants[name][:switch]
        long, short = (self.branch([f"{x}cos", f"{x}sin"]) for x in ("long_", ""))
        is_long = self.node("Greater", self.length(self.mask(), 1), switch)
        return self.node("If", is_long, outputs=2, then_branch=long, else_branch=short)

    def rotated(self, x, heads):
        return self.node("RotaryEmbedding", x, *self.tables, self.positions(), num_heads=heads)

    def grouped(self, q, k, v, past_key, past_value):
        d, node = self.decoder, self.node
        ends = node("Sub", node("ReduceSum", self.mask(), [1], keepdims=0), [1])
        lengths = [node("Cast", x, to=6) for x in (ends, self.length(self.mask(), 1))]
        settings = {"num_heads": d.heads, "kv_num_heads": d.groups, **MICROSOFT}
        if d.window:
            settings |= {"local_window_size": d.window, "sliding_window_cache": 1}
        if self.kind == "gqa":
            operands = q, k, v, past_key, past_value, *lengths, *self.tables
            return node("GroupQueryAttention", *operands, outputs=3, do_rotary=1, **settings)
        operands = self.rotated(q, d.heads), self.rotated(k, d.groups), v, past_key, past_value
        return node("GroupQueryAttention", *operands, *lengths, outputs=3, **settings)

    def by_head(self, x):
        rows = self.node("Reshape", x, [0, 0, -1, self.decoder.size])
        return self.node("Transpose", rows, perm=[0, 2, 1, 3])

    def merged_heads(self, x):
        return self.node("Reshape", self.node("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def repeated(self, x):
        d, node = self.decoder, self.node
        copies = node("Expand", node("Unsqueeze", x, [2]), [1, 1, d.heads // d.groups, 1, 1])
        return node("Reshape", copies, [0, d.heads, -1, d.size])

    def visible(self, keys):
        d, node = self.decoder, self.node
        queries = node("Unsqueeze", self.positions(), [1, 3])
        columns = node("Range", 0, keys, 1)
        visible = node("LessOrEqual", columns, queries)
        if d.window:
            visible = node("And", visible, node("Greater", columns, node("Sub", queries, d.window)))
        return node("And", visible, node("Cast", node("Unsqueeze", self.mask(), [1, 2]), to=9))

    def ungrouped(self, q, k, v, past_key, past_value):
        d, node = self.decoder, self.node
        q, k, v = map(self.by_head, (self.rotated(q, d.heads), self.rotated(k, d.groups), v))
        pairs = (past_key, k), (past_value, v)
        if self.kind == "attention":
            visible = self.visible(self.length(self.mask(), 1))
            y, keys, values = node("Attention", q, k, v, visible, past_key, past_value, outputs=3)
        elif "scatter" in self.kind:
            start = self.input("write_indices", "batch")
            keys, values = (node("TensorScatter", *pair, start) for pair in pairs)
            if self.kind == "scatter":
                end = self.input("nonpad_kv_seqlen", "batch")
                y = node("Attention", q, keys, values, "", "", "", end, is_causal=1)
            else:
                y = node("Attention", q, keys, values, self.visible(d.context))
        else:
            keys, values = (node("Concat", *pair, axis=2) for pair in pairs)
            lowest = float(np.finfo(d.dtype).min)
            bias = node("Where", self.visible(self.length(keys, 2)), 0.0, lowest)
            y = self.attended(q, self.repeated(keys), self.repeated(values), bias)
        return self.merged_heads(y), keys, values

    def attended(self, q, k, v, bias):
        d, node = self.decoder, self.node
        if self.kind == "mha":
            operands = *map(self.merged_heads, (q, k, v)), "", "", bias
            return self.by_head(
                node("MultiHeadAttention", *operands, num_heads=d.heads, **MICROSOFT)
            )
        k = node("Transpose", k, perm=[0, 1, 3, 2])
        scores = node("MatMul", *(node("Mul", x, d.size**-0.25) for x in (q, k)))
        return node("MatMul", node("Softmax", node("Add", scores, bias)), v)


class Steps:
    """Runs a step model in place, on caches that start as garbage."""

    def __init__(self, model, capacity):
        self.model, self.ports = model, model.inputs[2:]
        shapes = [[n if isinstance(n, int) else capacity for n in x.shape] for x in self.ports]
        self.caches = [np.full(n, np.nan, x.dtype) for n, x in zip(shapes, self.ports, strict=True)]

    def feeds(self, ids, position):
        caches = {port.name: x for port, x in zip(self.ports, self.caches, strict=True)}
        return {"input_ids": np.array(ids, np.int64), "position": np.array([position]), **caches}

    def run(self, ids, position):
        names = (port.name for port in self.model.outputs[1:])
        buffers = dict(zip(names, self.caches, strict=True))
        return self.model._run_in_order(self.feeds(ids, position), buffers=buffers)[0]
