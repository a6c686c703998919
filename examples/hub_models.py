"""Writes SmolLM2 and ResNet-50 as ONNX, from the weights on Hugging Face, without PyTorch.

`generate.py` and `classify_image.py` call it when their model's file is missing.
"""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

SMOLLM2, RESNET = "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"


def config_of(repository: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())


def weights_of(repository: str) -> dict[str, np.ndarray]:
    """A safetensors file is the length of a JSON table, the table, and the tensors' bytes."""
    file = np.memmap(hf_hub_download(repository, "model.safetensors"), mode="r")
    start = 8 + int.from_bytes(file[:8], "little")
    types = {"F32": np.float32, "BF16": ml_dtypes.bfloat16}
    return {
        name: file[start:][slice(*entry["data_offsets"])]
        .view(types[entry["dtype"]])
        .reshape(entry["shape"])
        .astype(np.float32)
        for name, entry in json.loads(bytes(file[8:start])).items()
        if entry.get("dtype") in types
    }


class Graph:
    def __init__(self) -> None:
        self.model = helper.make_model_gen_version(
            onnx.GraphProto(name="model"), opset_imports=[helper.make_opsetid("", 23)]
        )
        self.graph = self.model.graph

    def input(self, name: str, shape: list, element: int = TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name: str, shape: list) -> str:
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def value(self, value: str | np.ndarray) -> str:
        if isinstance(value, str):
            return value
        name = f"weight{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def __call__(self, operator: str, *inputs, out: str = "", extra=(), **attributes) -> str:
        """Adds a node, and gives the name of its first output."""
        outputs = [out or f"{operator}{len(self.graph.node)}", *extra]
        names = [self.value(value) for value in inputs]
        self.graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs[0]


def smollm2() -> onnx.ModelProto:
    config, weights, op = config_of(SMOLLM2), weights_of(SMOLLM2), Graph()
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    width = config["hidden_size"] // heads
    rates = config["rope_theta"] ** (-np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    turns = [op.value(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
    ids = op.input("input_ids", ["batch", "new"], TensorProto.INT64)
    positions = op.input("position_ids", ["batch", "new"], TensorProto.INT64)

    def dense(x: str, name: str) -> str:
        return op("MatMul", x, weights[f"model.{name}.weight"].T)

    def norm(x: str, name: str) -> str:
        scale = weights[f"model.{name}.weight"]
        return op("RMSNormalization", x, scale, epsilon=config["rms_norm_eps"])

    def attend(x: str, layer: int) -> str:
        q, k, v = (dense(x, f"layers.{layer}.self_attn.{part}_proj") for part in "qkv")
        q = op("RotaryEmbedding", q, *turns, positions, num_heads=heads)
        k = op("RotaryEmbedding", k, *turns, positions, num_heads=groups)
        slots = f"{layer}.key", f"{layer}.value"
        past = [op.input(f"past_key_values.{s}", ["batch", groups, "past", width]) for s in slots]
        present = [op.output(f"present.{s}", ["batch", groups, "all", width]) for s in slots]
        sizes = {"q_num_heads": heads, "kv_num_heads": groups}
        mixed = op("Attention", q, k, v, "", *past, extra=present, is_causal=1, **sizes)
        return dense(mixed, f"layers.{layer}.self_attn.o_proj")

    logits = op.output("logits", ["batch", "new", config["vocab_size"]])
    x = op("Gather", weights["model.embed_tokens.weight"], ids)
    for layer in range(config["num_hidden_layers"]):
        x = op("Add", x, attend(norm(x, f"layers.{layer}.input_layernorm"), layer))
        y = norm(x, f"layers.{layer}.post_attention_layernorm")
        gate, up = (dense(y, f"layers.{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        y = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, dense(y, f"layers.{layer}.mlp.down_proj"))
    op("MatMul", norm(x, "norm"), weights["model.embed_tokens.weight"].T, out=logits)
    return op.model


def write_smollm2(folder: Path) -> None:
    """A folder for `onnxcc.LanguageModel`: the decoder, its configuration and its tokenizer."""
    folder.mkdir(exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM2, name), folder / name)
    onnx.save(smollm2(), folder / "model.onnx")


def resnet50() -> onnx.ModelProto:
    config, weights, op = config_of(RESNET), weights_of(RESNET), Graph()

    def convolve(x: str, name: str, stride: int = 1) -> str:
        kernel = weights[f"resnet.{name}.convolution.weight"]
        x = op("Conv", x, kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)
        parts = "weight", "bias", "running_mean", "running_var"
        statistics = (weights[f"resnet.{name}.normalization.{part}"] for part in parts)
        return op("BatchNormalization", x, *statistics)

    x = op.input("pixel_values", ["batch", 3, 224, 224])
    x = op("Relu", convolve(x, "embedder.embedder", 2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(config["depths"]):
        for block in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = op("Relu", convolve(x, f"{name}.layer.0"))
            y = op("Relu", convolve(y, f"{name}.layer.1", stride))
            shortcut = x if block else convolve(x, f"{name}.shortcut", stride)
            x = op("Relu", op("Add", convolve(y, f"{name}.layer.2"), shortcut))
    x = op("Flatten", op("GlobalAveragePool", x))
    classifier = weights["classifier.1.weight"], weights["classifier.1.bias"]
    op("Gemm", x, *classifier, transB=1, out=op.output("logits", ["batch", 1000]))
    return op.model
