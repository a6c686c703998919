"""Programs that use optimum and sentence-transformers, and know nothing of onnxcc.

    python optimum_programs.py FOLDER NAME...

A case's tiny checkpoint and its export are made in FOLDER/NAME, unless they are there already. Its
results go to RUNTIME.npz there.
"""

import sys
import traceback
from pathlib import Path

import numpy as np
import onnxruntime
import optimum.onnxruntime as optimum
import torch
import transformers

RUNTIME = onnxruntime.InferenceSession.__module__.partition(".")[0]
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a ferry clock river leaves rose at nine ."
TEXTS = ["The ferry leaves at nine.", "A clock.", "The river rose."]
TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = TOKENS | {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.2,
}
SEQ2SEQ = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
T5 = SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
BART = SEQ2SEQ | {"init_std": 0.2}
for side in "encoder", "decoder":
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
WHISPER = BART | {"max_source_positions": 1500, "begin_suppress_tokens": None}


def batch(rows, length, padded="right"):
    ids = torch.randint(3, 96, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    mask = mask if padded == "right" else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def classify(model):
    return [model(**batch(*shape))[0] for shape in [(3, 9), (1, 1)]]


def generated(model, inputs):
    """The tokens of greedy search and of beam search, and the logits of each step."""
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    outputs = [model.generate(**inputs, num_beams=beams, **settings) for beams in (1, 3)]
    return [part for each in outputs for part in (each.sequences, torch.stack(each.logits))]


def translate(model):
    return generated(model, batch(2, 7))


def complete(model):
    return generated(model, batch(2, 7, padded="left"))


def transcribe(model):
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    return generated(model, {"input_features": features})


def checkpoint(folder, architecture, settings):
    if not (path := folder / "checkpoint").exists():
        torch.manual_seed(0)
        kind = getattr(transformers, architecture)
        kind(kind.config_class(**settings)).save_pretrained(path)
    return path


def with_optimum(task, architecture, settings, work, **export):
    def case(folder):
        kind = getattr(optimum, f"ORTModelFor{task}")
        if not (folder / "onnx").exists():
            source = checkpoint(folder, architecture, settings)
            kind.from_pretrained(source, export=True, **export).save_pretrained(folder / "onnx")
        model, results = kind.from_pretrained(folder / "onnx", **export), []
        for model.use_io_binding in False, True:
            results += work(model)
        return results

    return case


def with_sentence_transformers(folder):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    path = checkpoint(folder, "BertForSequenceClassification", ENCODER | {"num_labels": 1})
    (path / "vocab.txt").write_text(WORDS.replace(" ", "\n"))
    transformers.BertTokenizerFast(path / "vocab.txt").save_pretrained(path)
    return [
        SentenceTransformer(str(path), backend="onnx").encode(TEXTS, batch_size=2),
        CrossEncoder(str(path), backend="onnx").predict([(TEXTS[0], text) for text in TEXTS]),
    ]


CASES = {
    "features": with_optimum("FeatureExtraction", "MPNetModel", ENCODER, classify),
    "classes": with_optimum(
        "SequenceClassification", "RobertaForSequenceClassification", ENCODER, classify
    ),
    "t5": with_optimum("Seq2SeqLM", "T5ForConditionalGeneration", T5, translate, use_merged=False),
    "t5-merged": with_optimum(
        "Seq2SeqLM", "T5ForConditionalGeneration", T5, translate, use_merged=True
    ),
    "bart-merged": with_optimum(
        "Seq2SeqLM", "BartForConditionalGeneration", BART, translate, use_merged=True
    ),
    "whisper": with_optimum(
        "SpeechSeq2Seq", "WhisperForConditionalGeneration", WHISPER, transcribe, use_merged=True
    ),
    "gpt2": with_optimum("CausalLM", "GPT2LMHeadModel", ENCODER, complete),
    "llama": with_optimum(
        "CausalLM", "LlamaForCausalLM", ENCODER | {"num_key_value_heads": 2}, complete
    ),
    "sentence-transformers": with_sentence_transformers,
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        try:
            np.savez(folder / f"{RUNTIME}.npz", *CASES[name](folder))
        except Exception:  # the other cases still run
            (folder / f"{RUNTIME}.txt").write_text(traceback.format_exc())
