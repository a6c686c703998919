"""Generates in every way that onnxruntime-genai has, and prints the results as JSON.

    python genai_program.py FOLDER...

It knows nothing of onnxcc. Each folder is an export with a vocabulary of at least 160.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

PAD, LENGTH = 0, 40
PROMPT, QUESTION = [5, 90, 17, 33, 151, 8, 64, 120, 77, 21, 99], [42, 7, 133]


class Scenarios:
    def __init__(self, model, shares_buffer):
        self.model, self.shares_buffer = model, shares_buffer

    def _start(self, prompt, **search):
        parameters = genai.GeneratorParams(self.model)
        search = {"max_length": LENGTH, "min_length": LENGTH, "do_sample": False} | search
        parameters.set_search_options(past_present_share_buffer=self.shares_buffer, **search)
        generator = genai.Generator(self.model, parameters)
        generator.append_tokens(np.array(prompt, np.int32))
        return generator

    def _reply(self, generator, count=LENGTH, sequences=1):
        for _ in range(count):
            if not generator.is_done():
                generator.generate_next_token()
        return [generator.get_sequence(i).tolist() for i in range(sequences)]

    def greedy(self):
        return self._reply(self._start(PROMPT))

    def one_token_prompt(self):
        return self._reply(self._start(PROMPT[:1]))

    def sampled(self):
        search = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8}
        return self._reply(self._start(PROMPT, random_seed=7, repetition_penalty=1.2, **search))

    def padded_batch(self):
        prompts = [PROMPT, PROMPT[:4] + [PAD] * 7, QUESTION + [PAD] * 8]
        return self._reply(self._start(prompts, batch_size=3), sequences=3)

    def beams(self):
        return self._reply(self._start(PROMPT, num_beams=3, num_return_sequences=2), sequences=2)

    def conversation(self):
        generator = self._start(PROMPT)
        self._reply(generator, 5)
        if not self.shares_buffer:  # genai would skip the last token, which only a buffer allows
            generator.get_logits()
        generator.append_tokens(QUESTION)
        return self._reply(generator)

    def rewound(self):
        generator, replies = self._start(PROMPT), []
        for length in len(PROMPT) + 2, 3, 0:
            replies += self._reply(generator, 8)
            generator.rewind_to(length)
            generator.append_tokens(QUESTION)
        return replies + self._reply(generator)

    def interleaved(self):
        generators = self._start(PROMPT), self._start(QUESTION)
        return [self._reply(generator, 1) for _ in range(6) for generator in generators][-2:]

    def terminated(self):
        generator = self._start(PROMPT)
        before = self._reply(generator, 2)
        generator.set_runtime_option("terminate_session", "1")
        try:
            generator.generate_next_token()
        except RuntimeError:
            generator.set_runtime_option("terminate_session", "0")
            return before + self._reply(generator)
        return "it was not stopped"


def results_of(folder):
    model = genai.Model(folder)
    search = json.loads(Path(folder, "genai_config.json").read_text())["search"]
    may_share = search["past_present_share_buffer"]
    names = [name for name in vars(Scenarios) if not name.startswith("_")]
    tokens = {
        f"{name}, {'shared' if shares else 'growing'} cache": getattr(scenarios, name)()
        for shares in {may_share, False}
        for scenarios in [Scenarios(model, shares)]
        for name in names
    }
    logits = Scenarios(model, may_share)._start(PROMPT).get_output("logits")
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return {"tokens": tokens, "logits": logits.tolist(), "mapped": sorted(mapped)}


if __name__ == "__main__":
    print(json.dumps({Path(folder).name: results_of(folder) for folder in sys.argv[1:]}))
