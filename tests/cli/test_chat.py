import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest

import onnxcc
from onnxcc.devtools.inputs.subjects import open_subject
from onnxcc.options import Options
from tests.llm.chat_models import write_scripted

GREETING = "Hé\\x1bc\\x9b!"
"""The scripted model's answer to a question, with its control codes spelt out."""


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "model.so")


@pytest.fixture
def typing(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("settings", "pieces", "reason"),
    [
        ({}, ["H", "é", "\x1b", "c", "\x9b", "!"], "stop"),
        ({"max_tokens": 2}, ["H", "\ufffd"], "length"),
        ({"stop": "é\x1bc"}, ["H"], "stop"),
        ({"stop": ["é\x1bd", "!?"]}, ["H", "é\x1bc", "\x9b", "!"], "stop"),
    ],
)
def test_text_is_streamed_in_whole_characters(scripted, settings, pieces, reason):
    reply = onnxcc.LanguageModel(scripted).generate("Well?", **settings)
    assert (list(reply), reply.finish_reason) == (pieces, reason)


def test_generate_prints_a_harmless_reply_and_its_speed(scripted, command):
    status, printed, said = command(f"generate {scripted} Well?")
    assert (status, printed) == (0, f"{GREETING}\n")
    rate = r"at [\d.]+ tokens/s\."
    assert re.fullmatch(f"Prompt: 6 tokens {rate} Reply: 8 tokens {rate}\n", said)


def test_generate_reads_standard_input_and_says_why_it_ended(scripted, command, typing):
    typing(b"\xef\xbb\xbfa\r\n")
    status, printed, said = command(f"generate {scripted} --raw --context-length 5")
    assert (status, printed) == (0, "baba\n") and "The context is full. Prompt: 1 token " in said
    assert "--max-tokens" in command(f"generate {scripted} a --max-tokens 3")[2]
    assert command(f"generate {scripted} a --stop aba")[1] == "b\n"
    assert (
        "6 tokens, but the context holds 5"
        in command(f"generate {scripted} Well? --context-length 5")[2]
    )


def test_a_chat_forgets_its_oldest_messages_and_survives_one_too_long(scripted, command, typing):
    typing(b"1?\n\n2?\n" + b"x" * 60 + b"\n3?\n4?\n5?\n/clear\n6?\n/exit\n7?\n")
    status, printed, said = command(f"chat {scripted} --context-length 56 --system S")
    assert (status, printed) == (0, f"{GREETING}\n" * 6)
    assert "not sent: the prompt has 63" in said
    assert said.count("the 6 oldest messages are left out") == 1
    prompts = re.findall(r"Prompt: (\d+) [^,\n]*(?:, after (\d+))?", said)
    assert [int(new) + int(cached or 0) for new, cached in prompts] == [5, 17, 29, 41, 17, 5]


def test_a_wrong_setting_ends_the_chat_at_once(scripted, command):
    status, _, said = command(f"chat {scripted} --repetition-penalty 0")
    assert status == 1 and "repetition_penalty must be" in said


@pytest.mark.slow
def test_ctrl_c_stops_a_reply_and_keeps_the_chat(scripted):
    ours, theirs = pty.openpty()
    script = (
        "import os, signal; os.login_tty(0)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "from onnxcc.__main__ import main; main()"
    )
    line, environment = (
        [sys.executable, "-c", script, "chat", scripted],
        os.environ | {"TERM": "dumb"},
    )
    with subprocess.Popen(
        line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as chat:

        def say(keys, answer):
            os.write(ours, keys)
            shown = b""
            while not re.search(answer, shown, re.DOTALL):
                assert select.select([ours], [], [], 30)[0], shown[-500:]
                shown += os.read(ours, 4096)
            return shown.decode()

        try:
            say(b"", rb"> $")
            say(b"a\n", rb"babababa")
            assert "Interrupted." in say(b"\x03", rb"tokens/s.*> $")
            shown = say(b"Well?\n", rb"tokens/s.*> $")
            assert GREETING in shown and "\x1bc" not in shown and "after 2 cached" in shown
            assert int(re.search(r"Prompt: (\d+)", shown)[1]) >= 15  # the partial reply is in it
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)


def test_bench_times_a_step_with_its_cache_in_place(scripted, command):
    subject = open_subject(scripted, (), Options())
    assert subject.run()["present"] is subject.inputs["past"]
    status, printed, _ = command(f"bench {scripted} --rounds 1")
    assert status == 0 and "past [1, 2, 1024, 1]" in printed
