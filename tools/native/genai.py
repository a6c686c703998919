"""Times greedy generation by onnxruntime-genai, on whichever libonnxruntime that finds.

    python genai.py FOLDER [--prompt TOKENS] [--new TOKENS] [LOGITS_FILE [THREADS]]

It prints one JSON object: the seconds of prefill and of decoding after a warm-up, and the tokens.
"""

import argparse
import json
import time

import onnxruntime_genai as genai

TEXT = "The river rises in the hills, and flows south through {} villages before it meets the sea. "
WARM_UP_TOKENS = 4


def open_model(folder, threads):
    config = genai.Config(folder)
    if threads:
        options = {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def prompt_of(model, length):
    text = "".join(TEXT.format(number) for number in range(length // 8 + 1))
    return genai.Tokenizer(model).encode(text)[:length]


def now():
    return {"wall": time.perf_counter(), "cpu": time.process_time()}


def since(start):
    return {clock: seconds - start[clock] for clock, seconds in now().items()}


def generate(model, prompt, count):
    """The report, and the logits after the prompt. Prefill includes making the KV cache."""
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, min_length=len(prompt) + count + 1)
    start = now()
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    logits = generator.get_logits()
    generator.generate_next_token()
    prefill, start = since(start), now()
    for _ in range(count):
        generator.generate_next_token()
    report = {"prefill": prefill, "decoding": since(start)}
    return report | {"tokens": generator.get_sequence(0)[len(prompt) :].tolist()}, logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="an export of onnxruntime-genai's builder")
    parser.add_argument("logits", nargs="?", help="a file for the logits after the prompt")
    parser.add_argument(
        "threads", nargs="?", type=int, help="by default, genai takes half the CPUs"
    )
    parser.add_argument("--prompt", type=int, default=64, help="the prompt's length")
    parser.add_argument("--new", type=int, default=64, help="how many tokens to decode")
    args = parser.parse_intermixed_args()
    model = open_model(args.folder, args.threads)
    prompt = prompt_of(model, args.prompt)
    generate(model, prompt[:WARM_UP_TOKENS], WARM_UP_TOKENS)
    report, logits = generate(model, prompt, args.new)
    if args.logits:
        logits.tofile(args.logits)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
