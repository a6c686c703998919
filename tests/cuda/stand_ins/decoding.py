"""How a generation uses CUDA graphs. `test_graphs.py` prepares its folder."""

import json
from pathlib import Path

from harness import counting, main

import onnxcc

PROMPT, REPLY = json.loads(Path("ids.json").read_text())
NAMES = "cuGraphInstantiateWithFlags", "cuGraphLaunch", "launches", "refusals"


def a_step_is_one_launch_of_one_graph():
    for device_id in (0, 3):
        with onnxcc.LanguageModel("model.so", 1, device_id=device_id) as model:
            reply, steps = model.generate_ids(PROMPT, len(REPLY), stop_ids=()), []
            for expected in REPLY:
                with counting(*NAMES) as counts:
                    assert next(reply) == expected
                steps.append(tuple(counts.values()))
        built, replayed, launched, refused = zip(*steps, strict=True)
        # The prompt has its own kernels, and a softmax changes its schedule at some length.
        assert sum(built) <= 2 and sum(map(bool, launched)) <= 3 and not any(refused), steps
        assert all(n == (not others) for n, others in zip(replayed, launched, strict=True)), steps


if __name__ == "__main__":
    main(globals())
