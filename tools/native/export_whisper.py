"""Exports openai/whisper-tiny in sherpa-onnx's format.

    python export_whisper.py FOLDER

The encoder gives every layer's keys and values for cross-attention. The decoder takes caches of a
fixed length and an offset. As in the files that sherpa publishes, it writes the caches by assigning
to slices, which become ScatterND, and it multiplies the embedding by the transposed states.
"""

from __future__ import annotations

import base64
import json
import sys
from pathlib import Path
from typing import Any

import onnx
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

REPOSITORY = "openai/whisper-tiny"
LAYERS, HEADS, WIDTH, CONTEXT, MELS = 4, 6, 384, 448, 80


class Half(torch.nn.Module):
    """What the encoder and the decoder share. Layers go by the names in the checkpoint."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_buffer(name.removeprefix("model.").replace(".", "/"), weight)

    def layer(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, f"{name}/weight"), getattr(self, f"{name}/bias", None)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self.layer(name))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, [WIDTH], *self.layer(name))

    def keys_and_values(self, name: str, x: Tensor) -> list[Tensor]:
        return [self.linear(f"{name}/{part}_proj", x) for part in "kv"]

    def attend(self, name: str, x: Tensor, k: Tensor, v: Tensor, mask: Any = None) -> Tensor:
        q, scale = self.linear(f"{name}/q_proj", x), (WIDTH // HEADS) ** -0.25
        q, k, v = (each.view(*each.shape[:2], HEADS, -1).transpose(1, 2) for each in (q, k, v))
        scores = (q * scale) @ (k * scale).transpose(2, 3)
        if mask is not None:
            scores = scores + mask[: x.shape[1], : x.shape[1]]
        return self.linear(f"{name}/out_proj", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def feed_forward(self, block: str, x: Tensor) -> Tensor:
        hidden = self.linear(f"{block}/fc1", self.norm(f"{block}/final_layer_norm", x))
        return self.linear(f"{block}/fc2", functional.gelu(hidden))


class Encoder(Half):
    def forward(self, mel: Tensor) -> tuple[Tensor, ...]:
        x = functional.gelu(functional.conv1d(mel, *self.layer("encoder/conv1"), 1, 1))
        x = functional.gelu(functional.conv1d(x, *self.layer("encoder/conv2"), 2, 1))
        x = x.transpose(1, 2) + self.layer("encoder/embed_positions")[0][: x.shape[2]]
        for block in (f"encoder/layers/{index}" for index in range(LAYERS)):
            name, normed = f"{block}/self_attn", self.norm(f"{block}/self_attn_layer_norm", x)
            x = x + self.attend(name, normed, *self.keys_and_values(name, normed))
            x = x + self.feed_forward(block, x)
        x = self.norm("encoder/layer_norm", x)
        pairs = [self.keys_and_values(f"decoder/layers/{i}/encoder_attn", x) for i in range(LAYERS)]
        return tuple(torch.stack(each) for each in zip(*pairs, strict=True))


class Decoder(Half):
    def forward(self, tokens: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *caches, cross_k, cross_v, offset = rest
        count, embedding = tokens.shape[1], self.layer("decoder/embed_tokens")[0]
        end, positions = offset[0] + count, self.layer("decoder/embed_positions")[0]
        x = functional.embedding(tokens, embedding) + positions[offset[0] : end]
        for index in range(LAYERS):
            block = f"decoder/layers/{index}"
            name, normed = f"{block}/self_attn", self.norm(f"{block}/self_attn_layer_norm", x)
            used = [cache[index, :, :end, :] for cache in caches]
            for rows, new in zip(used, self.keys_and_values(name, normed), strict=True):
                rows[:, -new.shape[1] :, :] = new
            x = x + self.attend(name, normed, *used, self.mask)
            normed = self.norm(f"{block}/encoder_attn_layer_norm", x)
            x = x + self.attend(f"{block}/encoder_attn", normed, cross_k[index], cross_v[index])
            x = x + self.feed_forward(block, x)
            for cache, rows in zip(caches, used, strict=True):
                cache[index, :, :end, :] = rows
        states = self.norm("decoder/layer_norm", x).transpose(1, 2)
        return (embedding @ states).transpose(1, 2), *caches


def export(half: Half, path: Path, inputs: dict[str, Tensor], axes: dict[str, Any]) -> None:
    """`axes` names the free axes of the inputs, and then of the outputs."""
    names = {"input_names": [*inputs], "output_names": [x for x in axes if x not in inputs]}
    examples = tuple(inputs.values())
    torch.onnx.export(
        half, examples, path, **names, dynamic_axes=axes, opset_version=13, dynamo=False
    )


def read_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())


def metadata(vocabulary: int) -> dict[str, object]:
    config = read_json("generation_config.json")
    start, languages, tasks = map(
        config.get, ["decoder_start_token_id", "lang_to_id", "task_to_id"]
    )
    return tasks | {
        "model_type": "whisper-tiny",
        "n_mels": MELS,
        "n_text_layer": LAYERS,
        "n_text_ctx": CONTEXT,
        "n_text_state": WIDTH,
        "n_vocab": vocabulary,
        "sot": start,
        "eot": config["eos_token_id"],
        "blank_id": config["begin_suppress_tokens"][0],
        "no_timestamps": config["no_timestamps_token_id"],
        "no_speech": config["no_timestamps_token_id"] - 1,
        "sot_sequence": f"{start},{languages['<|en|>']},{tasks['transcribe']}",
        "is_multilingual": 1,
        "all_language_tokens": ",".join(map(str, languages.values())),
        "all_language_codes": ",".join(code.strip("<|>") for code in languages),
    }


def token_lines() -> str:
    """Each token's bytes in base64. vocab.json spells unprintable bytes as U+0100 and onwards."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted({*range(256)} - {*printable})
    byte_of = {chr(x): x for x in printable} | {chr(256 + i): x for i, x in enumerate(others)}
    return "".join(
        f"{base64.b64encode(bytes(map(byte_of.get, text))).decode()} {token}\n"
        for text, token in read_json("vocab.json").items()
        if text
    )


@torch.no_grad()
def main(folder: Path) -> None:
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    audio, text = {1: "n_audio", 2: "T"}, {1: "n_audio"}
    cross_axes = {"n_layer_cross_k": audio, "n_layer_cross_v": audio}
    path, mel = folder / "whisper-encoder.onnx", torch.zeros(1, MELS, 20)
    export(Encoder(weights), path, {"mel": mel}, {"mel": {0: "n_audio", 2: "T"}, **cross_axes})
    encoder, properties = (
        onnx.load(path),
        metadata(len(weights["model.decoder.embed_tokens.weight"])),
    )
    onnx.helper.set_model_props(encoder, {key: str(value) for key, value in properties.items()})
    onnx.save(encoder, path)

    caches = [f"n_layer_self_{part}_cache" for part in "kv"]
    inputs = {
        "tokens": torch.zeros(1, 1, dtype=torch.int64),
        **{f"in_{name}": torch.zeros(LAYERS, 1, CONTEXT, WIDTH) for name in caches},
        **{name: torch.zeros(LAYERS, 1, 10, WIDTH) for name in cross_axes},
        "offset": torch.tensor([3]),
    }
    axes = {name: {0: "n_audio", 1: "n_tokens"} for name in ("tokens", "logits")} | cross_axes
    axes |= {f"{side}_{name}": text for side in ("in", "out") for name in caches}
    decoder = Decoder(weights | {"mask": torch.full((CONTEXT, CONTEXT), -torch.inf).triu(1)})
    export(decoder, folder / "whisper-decoder.onnx", inputs, axes)
    (folder / "whisper-tokens.txt").write_text(token_lines(), "ascii")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
