import fnmatch
import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest

import onnxcc
from tests.cli.conftest import command  # noqa: F401 (a fixture)
from tests.llm.chat_models import text_files, write_files
from tests.llm.decoders import Decoder
from tests.runtime.programs import build_c, output_of

DECODER = Decoder(layers=1, vocabulary=280, context=400)
PROMPT = [(7 * i * i + 11) % 280 for i in range(300)]
QUESTION = [{"role": "user", "content": "the café"}]
EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.c"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = DECODER.write(tmp_path_factory.mktemp("export") / "tiny-0.1B")
    config = json.loads((folder / "genai_config.json").read_text())
    config["search"] = {"do_sample": True, "top_k": 5}
    return write_files(folder, text_files() | {"genai_config.json": json.dumps(config).encode()})


@pytest.fixture(scope="module")
def model(folder):
    return onnxcc.LanguageModel(folder, threads=2)


def test_greedy_ids_are_the_decoders(model):
    reply = model.generate_ids(PROMPT, max_tokens=6, temperature=0, stop_ids=())
    assert (list(reply), reply.finish_reason) == (DECODER.greedy(PROMPT, 6), "length")
    assert (model.context_length, model.vocabulary_size, model.stop_ids) == (400, 280, (2,))


def test_a_filter_turns_sampling_on(model):
    def reply(**settings):
        return list(model.generate_ids([9], 30, stop_ids=(), seed=4, **settings))

    assert reply(top_k=50) == reply(top_k=50, temperature=1) != reply() == reply(top_k=1)


def test_a_conversation_reuses_its_prefix(model):
    first = model.generate(QUESTION, 5)
    text, prompt = "".join(first), model.tokenizer.encode_chat(QUESTION)
    assert first.tokens.ids == DECODER.greedy(prompt, 5)
    assert text == first.text == model.tokenizer.decode(first.tokens.ids)
    second = model.generate([*QUESTION, {"role": "assistant", "content": text}, *QUESTION])
    assert second.tokens.cached_tokens >= len(prompt)


def test_a_shorter_context_fills_sooner_and_a_closed_model_says_so(folder):
    with onnxcc.LanguageModel(folder, context_length=12) as model:
        reply = model.generate_ids(PROMPT[:10], stop_ids=())
    assert (len(list(reply)), reply.finish_reason) == (2, "context")
    with pytest.raises(onnxcc.RunError, match="closed"):
        model.generate_ids([1])


@pytest.mark.slow
def test_a_warm_start_for_ids_imports_no_compiler_and_no_extra(folder, model):
    script = """import onnxcc, sys
next(onnxcc.LanguageModel(sys.argv[1]).generate_ids([1], stop_ids=()))
heavy = {"onnx", "xdsl", "llvmlite", "tokenizers", "jinja2", "huggingface_hub", "rich"}
print(*heavy & set(sys.modules))"""
    assert output_of(sys.executable, "-c", script, folder) == "\n"


@pytest.mark.parametrize("package", ["tokenizers", "jinja2", "huggingface_hub"])
def test_a_missing_package_names_the_extra(package, folder, command, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, package, None)
    for name in ("tokenizer", "templates"):
        monkeypatch.delitem(sys.modules, f"onnxcc.llm.text.{name}", raising=False)
    status, _, said = command("generate someone/model Hello")
    assert status == 1 and f"needs {package}: " in said and "pip install 'onnxcc[llm]'" in said


def test_a_compiled_folder_stands_alone(folder, model, command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, folder.name)
    assert command(f"compile {folder.name} -o {folder.name}/tokenizer.json")[0] == 1
    assert "Wrote tiny-0.1B.so and tiny-0.1B.h" in command(f"compile {folder.name}")[1]
    shutil.rmtree(folder.name)
    Path("tiny-0.1B.h").rename("model.h")
    library = Path("tiny-0.1B.so").rename(tmp_path / "model.so")

    printed = output_of(build_c(EXAMPLE, library), "9", "10", env={})
    assert printed == " ".join(map(str, DECODER.greedy([9, 10], 20))) + " (max_tokens)\n"
    alone = onnxcc.LanguageModel(library)
    assert "".join(alone.generate(QUESTION, 9)) == "".join(model.generate(QUESTION, 9))
    assert (
        alone.recommended_sampling == model.recommended_sampling == {"temperature": 1, "top_k": 5}
    )
    with pytest.raises(onnxcc.InputError, match="compiled already"):
        onnxcc.LanguageModel(library, providers=["cuda"])


@pytest.mark.slow
def test_other_commands_take_the_folder(folder, command, tmp_path, monkeypatch):  # noqa: F811
    status, printed, said = command(f"inspect {folder}")
    assert status == 0 and "attention_mask" in printed and "model.onnx" in said
    assert "no .onnx file" in command(f"bench {tmp_path}")[2]
    with pytest.raises(onnxcc.CompileError, match=r"is a folder.*LanguageModel"):
        onnxcc.compile(folder)
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path))
    assert command(f"cache fill {folder}")[0] == 0
    assert "cache hit" in command(f"generate {folder} Hello --max-tokens 1 -v")[2]


@pytest.mark.slow
def test_the_cuda_provider_gives_the_same_ids(folder):
    model = onnxcc.LanguageModel(folder, providers=[("cuda", {"simulate": True})])
    for prompt in (PROMPT[:3], PROMPT):
        assert list(model.generate_ids(prompt, 4, stop_ids=())) == DECODER.greedy(prompt, 4)


@pytest.mark.slow
def test_quantize_reaches_the_compiler(folder, command):  # noqa: F811
    status, _, said = command(f"generate {folder} Hello --max-tokens 2 --quantize int8 -v")
    assert status == 0 and "cache miss" in said
    with pytest.raises(onnxcc.InputError, match="quantize must be"):
        onnxcc.LanguageModel(folder, quantize="int3")


class Hub:
    """Stands in for the two functions of huggingface_hub that onnxcc calls."""

    def __init__(self, files, snapshot):
        self.files, self.snapshot, self.is_online = files, snapshot, True

    def list_repo_files(self, name):
        if not self.is_online:
            raise RuntimeError("no route to host")
        return list(self.files)

    def snapshot_download(self, name, allow_patterns, local_files_only=False):
        if local_files_only and not self.snapshot.exists():
            raise FileNotFoundError
        for name in () if local_files_only else self.files:
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                write_files((self.snapshot / name).parent, {Path(name).name: self.files[name]})
        return str(self.snapshot)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    config = json.dumps({"max_position_embeddings": 400, "eos_token_id": 2}).encode()
    files = text_files() | {"config.json": config, "model.safetensors": b"", "onnx/model.onnx": b""}
    files["onnx/model_q4.onnx"] = (folder / "model.onnx").read_bytes()
    hub = Hub(files, tmp_path / "snapshot")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.slow
def test_a_name_downloads_one_variant_which_then_works_offline(hub, model):
    expected = "".join(model.generate(QUESTION, 5))
    for hub.is_online in (True, False):
        assert "".join(onnxcc.LanguageModel("someone/tiny").generate(QUESTION, 5)) == expected
    fetched = {path.name for path in hub.snapshot.rglob("*.*")}
    assert fetched == {"model_q4.onnx", "config.json", *text_files()}


def test_a_name_that_cannot_be_used_says_why(hub):
    with pytest.raises(onnxcc.Error, match="no variant 'fp16' among"):
        onnxcc.LanguageModel("someone/tiny", variant="fp16")
    hub.files = {"model.safetensors": b""}
    with pytest.raises(onnxcc.Error, match=r"has no ONNX files. Export it with"):
        onnxcc.LanguageModel("someone/tiny")
    hub.is_online = False
    with pytest.raises(onnxcc.Error, match=r"is no folder, and cannot be downloaded .*no route"):
        onnxcc.LanguageModel("someone/tiny")
    with pytest.raises(onnxcc.Error, match="does not exist"):
        onnxcc.LanguageModel("./someone/tiny")
