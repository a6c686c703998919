import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lief
import numpy as np
import pytest

import onnxcc
from onnxcc.backends.targets.platforms import PLATFORMS
from onnxcc.runtime.generation import GenerateOptions, Generator
from tests.backends.test_webassembly import in_module
from tests.runtime.programs import STRICT, build_c, output_of, tool
from tests.runtime.toy_decoders import (
    CONTEXT,
    STOP_ID,
    VOCABULARY,
    checksum_reply,
    write_checksum,
    write_constant,
)

PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=700).tolist()
WIDE = 1003
LIKELY = {1002: 0.4, 0: 0.25, 517: 0.15, 16: 0.1, 255: 0.06, 256: 0.04}
SPARSE, DENSE, FLAT, SIGNED, WITH_NAN, IMPOSSIBLE, CERTAIN = range(7)
TABLE = np.full((7, WIDE), -np.inf)
TABLE[SPARSE, list(LIKELY)] = np.log(list(LIKELY.values())) + 30
TABLE[DENSE] = np.random.default_rng(1).normal(0, 2, WIDE)
TABLE[FLAT] = TABLE[WITH_NAN] = TABLE[CERTAIN] = 0
TABLE[SIGNED, [10, 11, 12, SIGNED]] = 4, 3, -1.5, -1
TABLE[WITH_NAN, [0, -1]] = 5, np.nan
TABLE[CERTAIN, 77] = np.inf


@pytest.fixture(scope="module")
def checksum_library(tmp_path_factory):
    return write_checksum(tmp_path_factory.mktemp("checksum") / "model.so")


@pytest.fixture
def checksum(checksum_library):
    return opened(checksum_library)


@pytest.fixture(scope="module")
def constant(tmp_path_factory):
    return opened(write_constant(tmp_path_factory.mktemp("constant") / "model.so", TABLE))


def opened(library):
    return Generator(onnxcc.load(library, threads=1), "the toy")


def start(generator, prompt, stop_ids=(), **settings):
    return generator.start(prompt, GenerateOptions.of(stop_ids, **settings))


@pytest.mark.parametrize("chunk", [None, 1, 7, 700, 10**9])
def test_any_chunks_give_the_same_reply(checksum, chunk):
    reply = start(checksum, PROMPT, max_tokens=9, prefill_chunk=chunk)
    assert (list(reply), reply.finish_reason) == (checksum_reply(PROMPT, 9), "length")


def test_the_cache_grows_until_the_context_is_full(checksum):
    reply = start(checksum, [1, 2])
    assert (list(reply), reply.finish_reason) == (checksum_reply([1, 2], CONTEXT - 2), "context")
    full = start(checksum, PROMPT[:10], context_length=10)
    assert (list(full), full.finish_reason) == ([], "context")
    with pytest.raises(onnxcc.InputError, match="has 2001 tokens, but the context holds 2000"):
        start(checksum, [0] * (CONTEXT + 1), context_length=10**6)


@pytest.mark.slow
def test_the_cache_grows_on_a_gpu(tmp_path):
    options = {"providers": ("cuda", "cpu"), "simulates": True, "prefix": "toy"}
    generator = opened(write_checksum(tmp_path / "model.so", **options))
    assert generator.model.simulated
    for prompt in (PROMPT[:5], PROMPT):
        assert list(start(generator, prompt, max_tokens=4)) == checksum_reply(prompt, 4)
    generator.model.release_workspace()
    assert generator.model.workspace_bytes == 0


def test_a_stop_id_ends_the_reply_and_is_no_part_of_it(checksum):
    expected = checksum_reply([1], 200)
    reply = start(checksum, [1], checksum.stop_ids)
    assert (list(reply), reply.finish_reason) == (expected[: expected.index(STOP_ID)], "stop")
    assert list(reply) == [] and list(start(checksum, [1], max_tokens=0)) == []


def test_the_longest_cached_prefix_is_reused(checksum):
    answer = list(start(checksum, PROMPT, max_tokens=5))
    longer, changed = [*PROMPT, *answer, 1, 2], [*PROMPT[:300], PROMPT[300] ^ 1, 3]
    for prompt, cached in [(longer, 704), (longer, 706), (changed, 300), (PROMPT[:1], 0)]:
        reply = start(checksum, prompt, max_tokens=5)
        assert (list(reply), reply.cached_tokens) == (checksum_reply(prompt, 5), cached)


def test_replies_that_overlap_have_a_cache_each_and_find_it_again(checksum):
    prompts = PROMPT[:50], PROMPT[50:90]
    replies = [start(checksum, prompt, max_tokens=6) for prompt in prompts]
    expected = zip(*(checksum_reply(prompt, 6) for prompt in prompts), strict=True)
    assert list(zip(*replies, strict=True)) == list(expected)
    assert [start(checksum, each).cached_tokens for each in prompts[::-1] * 2] == [39, 49] * 2


def test_an_abandoned_reply_returns_its_cache(checksum):
    for _ in range(3):
        list(itertools.islice(start(checksum, PROMPT), 2))
        start(checksum, PROMPT)
    assert len(checksum.model._contexts) == 1


def test_a_reply_outlives_its_model(checksum_library):
    reply = start(generator := opened(checksum_library), [3], max_tokens=4)
    generator.model.close()
    del generator
    assert list(reply) == checksum_reply([3], 4)


def test_threads_generate_at_once(checksum):
    prompts = [PROMPT[first : first + 30] for first in range(24)]
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda each: list(start(checksum, each, max_tokens=40)), prompts)
    assert list(replies) == [checksum_reply(each, 40) for each in prompts]


def test_another_thread_closes_a_reply(constant):
    reply = start(constant, [FLAT])
    next(reply)
    (closer := threading.Thread(target=reply.close)).start()
    list(reply)
    closer.join()
    assert reply.finish_reason == "cancelled"


def test_a_signal_stops_the_prefill_and_what_it_computed_is_kept(constant):
    def interrupt(*_):
        raise KeyboardInterrupt

    prompt = [FLAT] * 500_000
    reply, before = (
        start(constant, prompt, prefill_chunk=1),
        signal.signal(signal.SIGALRM, interrupt),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            list(reply)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert reply.finish_reason == "cancelled"
    assert 0 < start(constant, prompt).cached_tokens < len(prompt) - 1


def probabilities(logits, temperature=1, top_k=WIDE, top_p=1, min_p=0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    is_kept = (np.cumsum(weights) - weights <= top_p * weights.sum()) & (weights >= min_p)
    result = np.zeros(WIDE)
    result[order] = weights * is_kept
    return result / result.sum()


@pytest.mark.parametrize("row", [SPARSE, DENSE])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"top_k": 1},
        {"top_k": 3},
        {"top_k": 40, "temperature": 3},
        {"top_k": 5000},
        {"top_p": 0},
        {"top_p": 0.7},
        {"top_p": 0.95, "temperature": 2},
        {"min_p": 0.2},
        {"min_p": 1},
        {"top_k": 20, "top_p": 0.85, "min_p": 0.05, "temperature": 1.5},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_probabilities(constant, row, settings):
    draws, expected = 3000, probabilities(TABLE[row], **settings)
    reply = start(constant, [row], max_tokens=draws, seed=1, **{"temperature": 1, **settings})
    shares = np.bincount(list(reply), minlength=WIDE) / draws
    assert not shares[expected == 0].any() and shares[expected > 0.004].all()
    order = np.argsort(expected)
    assert np.abs(np.cumsum((shares - expected)[order])).max() < 0.035  # Kolmogorov's, at 0.1%


def test_a_seed_repeats_a_reply(constant):
    replies = [
        tuple(start(constant, [FLAT], max_tokens=8, temperature=1, seed=seed))
        for seed in (0, 0, 1, None, None)
    ]
    assert replies[0] == replies[1] and len(set(replies)) == 4


def test_greedy_takes_the_first_of_equals_and_infinity_is_certain(constant):
    assert next(start(constant, [FLAT])) == 0
    assert next(start(constant, [CERTAIN], temperature=1)) == 77


def test_the_penalty_applies_once_to_each_token_of_the_prompt_and_the_reply(constant):
    assert list(start(constant, [SIGNED], max_tokens=5, repetition_penalty=2)) == [
        10,
        11,
        10,
        10,
        10,
    ]
    reply = start(constant, [SIGNED], max_tokens=3000, repetition_penalty=3, temperature=1, seed=0)
    counts = np.bincount(list(reply))
    assert counts[[10, 11, 12, SIGNED]] / 3000 == pytest.approx(
        [0.578, 0.413, 0.002, 0.008], abs=0.03
    )
    assert counts[SIGNED] < 50


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("row", "cause"), [(WITH_NAN, "hold NaN"), (IMPOSSIBLE, "minus infinity")])
def test_logits_without_a_choice_are_an_error(constant, row, cause, temperature):
    reply = start(constant, [row], temperature=temperature)
    with pytest.raises(onnxcc.RunError, match=f"logits after 1 tokens .*{cause}"):
        next(reply)
    assert reply.finish_reason == "error" and next(start(constant, [FLAT])) == 0


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "prompt is empty"),
        ([1, VOCABULARY], {}, "token 1 of the prompt is 37, not an id from 0 to 36"),
        ([-1], {}, "not -1"),
        ([2**64], {}, "whole number"),
        ([1.0], {}, "whole number"),
        ([[1]], {}, "whole number"),
        ("text", {}, "list of token ids"),
        ([1], {"stop_ids": 2}, "list of token ids"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"seed": 1.5}, "seed"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "1"}, "temperature"),
        ([1], {"top_p": 1.1}, "top_p"),
        ([1], {"min_p": -1}, "min_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_bad_arguments_are_named(checksum, prompt, settings, message):
    with pytest.raises(onnxcc.InputError, match=message):
        start(checksum, prompt, **settings)
    assert list(start(checksum, np.array([4], np.int32), max_tokens=2)) == checksum_reply([4], 2)
    assert len(checksum.model._contexts) == 1


def test_another_library_is_refused(library):
    with pytest.raises(onnxcc.LoadError, match="not the library of a language model"):
        opened(library)


def test_from_c(checksum_library):
    assert (
        output_of(build_c(Path(__file__).with_name("generation.c"), checksum_library)) == "passed\n"
    )


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_is_standard(checksum_library, compiler, standard):
    source = (
        '#include "model.h"\n' * 2 + "onnxcc_generate_options o = ONNXCC_GENERATE_OPTIONS_INIT;"
    )
    flags = (f"-std={standard}", "-x", standard.rstrip("19"), "-fsyntax-only", *STRICT)
    assert (
        output_of(tool(compiler), *flags, f"-I{checksum_library.parent}", "-", input=source) == ""
    )


@pytest.mark.slow
def test_two_static_libraries_link_into_one_program(tmp_path):
    libraries = [write_checksum(tmp_path / f"{name}.a", prefix=name) for name in ("one", "two")]
    source = """#include "one.h"
        #include "two.h"
        int main(void) {
          onnxcc_context *context;
          onnxcc_finish finish;
          return two_context_create(0, &context) ||
                 two_generate(context, &(int64_t){1}, 1, 0, 0, 0, &finish) ||
                 finish != ONNXCC_FINISH_STOP || one_context_length() != 2000;
        }"""
    (tmp_path / "main.c").write_text(source)
    output_of(tool("cc"), *STRICT, "main.c", *libraries, "-lm", "-lpthread", cwd=tmp_path)
    assert output_of(tmp_path / "a.out") == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["aarch64-linux", "aarch64-macos", "x86_64-windows", "aarch64-android"]
)
def test_the_loop_links_for_other_systems(target, tmp_path):
    library = write_checksum(tmp_path / f"model{PLATFORMS[target].suffix}", target=target)
    assert any(
        each.name.endswith("onnxcc_generate") for each in lief.parse(library).exported_functions
    )


@pytest.mark.slow
def test_the_loop_runs_in_webassembly(tmp_path):
    script = """
        const [cell, prompt] = [exports.malloc(16), exports.malloc(8)], reply = [];
        const memory = () => new DataView(exports.memory.buffer);
        exports.onnxcc_context_create(0, cell);
        const context = memory().getUint32(cell, true);
        memory().setBigInt64(prompt, 1n, true);
        exports.onnxcc_generate_start(context, prompt, 1, 0);
        while (!exports.onnxcc_generate_next(context, cell, cell + 8) && reply.at(-1) !== -1)
            reply.push(memory().getInt32(cell, true));
        return reply;"""
    expected = checksum_reply([1], 200)
    reply = in_module(write_checksum(tmp_path / "model.wasm", target="wasm32"), script)
    assert reply == [*expected[: expected.index(STOP_ID)], -1]
