"""Compiles MiniLM from Hugging Face into minilm.so, and compares sentences with it.

pip install huggingface_hub tokenizers
python examples/minilm.py ["A sentence." "Another one." ...]
"""

import itertools
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxcc

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "The compiler fuses loops.",
    "An optimiser merges two loops into one.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1 on
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(sentences)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    longest = mask.sum(axis=1).max()  # the tokenizer pads further, and the library takes any length
    ids, mask = ids[:, :longest], mask[:, :longest]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embed(model: onnxcc.Model, sentences: list[str]) -> np.ndarray:
    """For each sentence, the mean of its tokens' states, scaled to length 1."""
    tokens = tokenize(sentences)
    states = model.run(tokens)["last_hidden_state"]
    sums = (states * tokens["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    model = onnxcc.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), "minilm.so")
    vectors = embed(model, sentences)
    for i, j in itertools.combinations(range(len(sentences)), 2):
        print(f"{vectors[i] @ vectors[j]:6.3f}  {sentences[i]} | {sentences[j]}")


if __name__ == "__main__":
    main()
