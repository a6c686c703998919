"""Exports tiny models of transformers, with random weights, by the real exporters.

    python exporters.py FOLDER EXPORTER-FAMILY[-PRECISION-PROVIDER]...

Each gets a folder of that name, whose expected.npz has a prompt, the tokens that transformers
chooses greedily after it, and the logits of each choice.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY, PROMPT_LENGTH, NEW_TOKENS, WINDOW, ROPE_SWITCH = 160, 19, 10, 6, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GEMMA = {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 16}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    # onnxruntime-genai's builder ignores the epsilon of this family, and uses 1e-6.
    "phi": ("phi", {"num_key_value_heads": 4, "layer_norm_eps": 1e-6}),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": ROPE_SWITCH, "rope_scaling": LONG_ROPE},
    ),
    "gpt2": ("gpt2", {}),
}


def save_tokenizer(folder):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def save_greedy(model, folder):
    """Each token comes from the whole sequence, so that no cache of transformers plays a part."""
    ids, logits = np.random.default_rng(0).integers(3, VOCABULARY, PROMPT_LENGTH).tolist(), []
    for _ in range(NEW_TOKENS):
        logits.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].numpy())
        ids.append(int(logits[-1].argmax()))
    prompt, reply = ids[:PROMPT_LENGTH], ids[PROMPT_LENGTH:]
    np.savez(folder / "expected.npz", prompt=prompt, reply=reply, logits=logits)


def by_genai(model, source, folder, precision="fp32", provider="cpu"):
    import onnxruntime_genai.models

    sys.path[:0] = onnxruntime_genai.models.__path__
    sys.argv[1:] = map(str, ["-i", source, "-o", folder, "-c", source / "cache", "-p", precision])
    sys.argv += ["-e", provider, "--extra_options", "hf_token=false"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def by_optimum(model, source, folder):
    from optimum.exporters.onnx import main_export

    main_export(str(source), folder, task="text-generation-with-past", do_validation=False)


class WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.model(input_ids, past_key_values=cache, **inputs).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def by_torch(model, source, folder):
    """From opset 23 on, torch.onnx writes the standard's Attention."""
    config, free = model.config, torch.export.Dim.DYNAMIC
    parts = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, 16) for _ in parts]
    ids, mask = torch.arange(5, 8)[None], torch.ones(1, 8, dtype=torch.int64)
    torch.onnx.export(
        WithPast(model).eval(),
        (ids, mask, ids.clone(), past),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{x}" for x in parts)],
        output_names=["logits", *(f"present.{x}" for x in parts)],
        dynamic_shapes=({1: free}, {1: free}, {1: free}, [{2: free}] * len(parts)),
        opset_version=23,
    )
    config.save_pretrained(folder)


def export(folder):
    exporter, family, *settings = folder.name.split("-")
    kind, changes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for vector in (x for x in model.parameters() if x.ndim == 1):  # they start as ones and zeros
        vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(source := folder / "source")
    save_tokenizer(source)
    save_greedy(model, folder)
    {"genai": by_genai, "optimum": by_optimum, "torch": by_torch}[exporter](
        model, source, folder, *settings
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    root, *names = sys.argv[1:]
    for name in names:
        export(Path(root, name))
