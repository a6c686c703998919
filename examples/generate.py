"""Holds a short conversation with a language model, and prints each reply as it comes.

pip install "onnxcc[llm]"
python examples/generate.py [FOLDER or Hugging Face name]

Without an argument, the first run writes SmolLM2-135M into the folder smollm2.
"""

import sys
from pathlib import Path

import hub_models

import onnxcc

FOLDER = Path("smollm2")
QUESTIONS = ["What is the capital of France?", "And of Italy?"]


def main() -> None:
    if len(sys.argv) == 1 and not (FOLDER / "model.onnx").exists():
        hub_models.write_smollm2(FOLDER)
    model = onnxcc.LanguageModel(sys.argv[1] if len(sys.argv) > 1 else FOLDER)
    messages = []
    for question in QUESTIONS:
        print(">", question)
        messages.append({"role": "user", "content": question})
        reply = model.generate(messages, max_tokens=100)
        for piece in reply:
            print(piece, end="", flush=True)
        print(f"\n({reply.tokens.cached_tokens} tokens of the prompt were in the KV cache)")
        messages.append({"role": "assistant", "content": reply.text})


if __name__ == "__main__":
    main()
