"""Each hint that a command prints is tested by doing what it says."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import onnxcc
from onnxcc.cli.main import app, main
from tests.cli.test_check import write_folder
from tests.cli.test_measuring import briefly_in_a_copy  # noqa: F401 (a fixture)
from tests.llm.chat_models import text_files, write_files, write_scripted
from tests.llm.decoders import Decoder
from tests.models import model, random

ROOT = Path(__file__).parents[2]
MODELS = {
    "net": "(float[n, 4] x) => (float y) { [hidden] p = MatMul(x, w) y = Softmax(p) }",
    "pair": "(float[n] x, int64[n] i) => (float y) { t = Cast <to = 1> (i) y = Add(x, t) }",
    "axes": "(float[2] x, int64[1] a) => (float y) { y = Unsqueeze(x, a) }",
    "squeeze": "(float[m, n] x) => (float y) { y = Squeeze(x) }",
    "split": "(float[m, n] x) => (float y) { a = Shape(x) y = Unsqueeze(w, a) }",
    "rankless": "(float[] x) => (float y) { y = Neg(x) }",
    "odd": "(float[m, n] x) => (float y) { y = Reshape(x, s) }",
    "map": """(map(int64, float) m) => (float y) {
        y = ai.onnx.ml.DictVectorizer <int64_vocabulary = [1]> (m)
    }""",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, text in MODELS.items():
        proto = model(text, domains={"ai.onnx.ml": 1}, w=random(4, 16), s=[7, 3])
        onnx.save(proto, folder / f"{name}.onnx")
    onnxcc.compile(folder / "net.onnx", folder / "net.so")
    np.savez(folder / "in.npz", x=np.ones((3, 4)))
    np.save(folder / "x.npy", np.ones(2))
    (folder / "mine.h").write_text("int mine;")
    return folder


@pytest.fixture
def shell(capsys, monkeypatch):
    """Runs a line, split as a shell would. Gives its status and all that it printed."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["onnxcc", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def follow(shell):
    def run(line, hint, remedy):
        """Run `line`, which must print `hint`, and then `remedy` with the hint's groups."""
        *preparations, line = line.split(" && ")
        assert all(shell(each)[0] == 0 for each in preparations)
        found = re.search(hint, printed := shell(line)[1])
        assert found, printed
        for each in remedy.format(*found.groups(), line=line).split(" && "):
            status, printed = shell(each)
            assert status == 0 and not re.search(hint, printed), f"{each}\n{printed}"
        return printed

    return run


def agreeing(ids, mask, step="Concat <axis = 0> (ids, mask)"):
    return f"(float[{ids}] ids, float[{mask}] mask) => (float y) {{ y = {step} }}"


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        (agreeing("batch, seq", "batch, seq"), "2x7"),
        (agreeing("?, ?", "?, ?"), "2x7"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (agreeing("a, b", "c, d", "Concat <axis = 1> (ids, mask)"), "2x7"),
                (agreeing("a, b", "c, 5", "MatMul(ids, mask)"), "7x5"),
                (agreeing("a, b", "3, c, 5", "MatMul(ids, mask)"), "3x7x5"),
                (agreeing("a, b", "c, a", "MatMul(ids, mask)"), "7x2"),
                ("(float[a, b] ids, float mask) => (float y) { y = Add(ids, mask) }", ""),
            ]
        ),
    ],
    ids=lambda text: text[:42],
)
def test_a_missing_input_gets_sizes_that_agree_with_the_others(follow, text, sizes):
    onnx.save(model(text), "m.onnx")
    np.savez("ids.npz", ids=np.ones((2, 7)))
    follow("run m.onnx ids.npz", f"(--shape mask={sizes})\n", "{line} {0}")


@pytest.mark.slow
def test_a_missing_input_of_any_name_or_kind(follow, shell):
    proto = model("(float[n] x, float[n] z) => (float y) { y = Add(x, z) }")
    proto.graph.input[1].name = proto.graph.node[0].input[1] = "it's $a *"
    onnxcc.compile(proto, "m.so")
    follow("run m.so x=[1,2,3]", r"(--shape .*=3')\n", "{line} {0}")
    text = "(seq(float[n]) s) => (float y) { y = ConcatFromSequence <axis = 0> (s) }"
    onnx.save(model(text), "m.onnx")
    follow("run m.onnx", r"(--shape .*)\n", "{line} {0}")
    status, printed = shell("run odd.onnx")  # no made-up shape suits it
    assert status == 1 and "'x' is missing" in printed and "--shape" not in printed


EMIT = "compile net.onnx -o ir.mlir --emit"
HINTS = [
    # Inputs
    ("run net.so", r"(--shape \S+)", "{line} {0}"),
    ("run pair.onnx", r"(--shape \S+)", "{line} {0}"),
    ("run pair.onnx x.npy i=[1,2]", r"NAME=(\S+); .* are '(\w+)'", "run pair.onnx {1}={0} i=[1,2]"),
    ("run pair.onnx x=x.npy i=i.csv", r"JSON such as (\S+),", "run pair.onnx x=x.npy i={0}"),
    ("run net.so net.h", "give inputs as an .npz", "run net.so in.npz"),
    ("run net.so z=[1]", r"its inputs are '(\w+)'", "run net.so {0}=[[1,2,3,4]]"),
    ("bench map.onnx", "give it as JSON", """run map.onnx 'm={{"1":2}}'"""),
    ("bench odd.onnx --rounds 1", "give inputs or --shape", "{line} --shape x=3x7"),
    ("run net.so --shape m=2", r"there are \['(\w+)'", "run net.so --shape {0}=2"),
    ("run net.so --shape x=3,a", r"a shape is like (\d+x\d+)", "run squeeze.onnx --shape x={0}"),
    ("compile axes.onnx --bind a=one", r"such as \[(0)", "compile axes.onnx --bind a=[{0}]"),
    # Specialising
    ("compile axes.onnx", r"with (--bind a=)VALUE", "{line} {0}[0]"),
    ("compile split.onnx", r"with (--shape x=)SIZExSIZE", "{line} {0}1x3"),
    ("compile rankless.onnx", r"with (--shape \S+)", "{line} {0}"),
    ("inspect axes.onnx", r"with (--bind a=)VALUE", "{line} {0}[0]"),
    ("explore axes.onnx", r"with (--bind a=)VALUE", "{line} {0}[0]"),
    ("cache fill axes.onnx", r"^[^-]*`onnxcc (run)` with such", "{0} axes.onnx x=x.npy a=[0]"),
    # Libraries
    (
        "run net.so --bind x=[[1,2,3,4]]",
        "give --bind to `onnxcc (compile)`",
        "{0} net.onnx --bind x=[[1,2,3,4]] && run net.so",
    ),
    (
        "run net.so in.npz --quantize int8",
        r"give (\S+) to `onnxcc (compile)`",
        "{1} net.onnx {0} int8 && run net.so in.npz",
    ),
    ("run net.so in.npz --fetch p", "give the .onnx file", "run net.onnx in.npz --fetch p"),
    (
        "run net.so in.npz --provider cuda:simulate=1",
        "leave out --provider, or give the .onnx",
        "run net.so in.npz && run net.onnx in.npz --provider cuda:simulate=1",
    ),
    ("inspect net.so --shape n=1", "give the .onnx file", "inspect net.onnx --shape n=1"),
    ("explore net.so", "give the .onnx file", "explore net.onnx"),
    ("check net.so", r"give (--model) FILE.onnx", "{line} {0} net.onnx"),
    ("check net.so --quantize int8", "needs the .onnx file", "check net.onnx --quantize int8"),
    (
        "compile net.onnx -o net.h",
        r"ends in (\S+) or (\S+)",
        "compile net.onnx -o m{0} && compile net.onnx -o m{1}",
    ),
    ("compile net.onnx -o mine.so", "name another output", "compile net.onnx -o other.so"),
    # Fetching
    (
        "run net.onnx in.npz --fetch hidden",
        r"a node, which gives '(\w+)'",
        "run net.onnx in.npz --fetch {0}",
    ),
    ("run net.onnx in.npz --fetch P", r"did you mean '(\w+)'", "run net.onnx in.npz --fetch {0}"),
    ("run net.onnx in.npz --fetch zzz", "`onnxcc (compile) MODEL (.*)`", "{0} net.onnx {1}"),
    # Options
    (
        "compile net.onnx --emit ptx",
        r"add (.*), or see why with `onnxcc (\w+) MODEL (.*)`",
        "{line} {0} && {1} net.onnx {2}",
    ),
    ("compile net.onnx --precision float16", "needs the (cuda) provider", "{line} --provider {0}"),
    (
        "compile net.onnx --provider cuda --target wasm32",
        "leave out cuda|the CPU alone",
        "compile net.onnx --target wasm32 --emit asm",
    ),
    ("profile net.so --rows 1", r"which (--rows 0) shows", "profile net.so {0}"),
    (
        "compile net.onnx --tune in.npz --tune-seconds 0",
        r"Wrote (\S+): use it again with (\S+)",
        "compile net.onnx {1} {0}",
    ),
    ("run", "`onnxcc (run --help)`", "{0}"),
    ("rum", "`onnxcc (--help)`", "{0}"),
    # IR
    ("opt net.onnx", "`onnxcc (compile) MODEL (.*)`", "{0} net.onnx {1} -o ir.mlir && opt ir.mlir"),
    (
        f"{EMIT} graph && opt ir.mlir -p cs",
        "try '(.*)', or see `onnxcc (.*)`",
        "opt ir.mlir -p {0} && {1}",
    ),
    (f"{EMIT} graph && opt ir.mlir -p fuse", r"put (\S+) before it", "opt ir.mlir -p {0},fuse"),
    (
        f"{EMIT} graph && opt ir.mlir -p schedule",
        r"put (\S+) before it",
        "opt ir.mlir -p {0},schedule",
    ),
    (
        f"{EMIT} partitioned && opt ir.mlir -p schedule",
        r"put (\S+) before it",
        "opt ir.mlir -p {0},schedule",
    ),
    (f"{EMIT} partitioned && opt ir.mlir -p split-scans", r"add (--provider \w+)", "{line} {0}"),
    (
        f"{EMIT} scheduled && opt ir.mlir --run in.npz",
        r"with (--model) FILE",
        "{line} {0} net.onnx",
    ),
    (
        f"{EMIT} kernel && opt ir.mlir -o m.so",
        r"use `--emit (\w+)`",
        f"{EMIT} {{0}} && {{line}} --model net.onnx",
    ),
    (
        f"{EMIT} graph && opt ir.mlir --model net.onnx",
        r"`--emit (\w+)` or `--emit (\w+)`",
        f"{EMIT} {{0}} && {{line}} && {EMIT} {{1}} && {{line}}",
    ),
    (
        f"{EMIT} loop --shape n=2 && opt ir.mlir --model net.onnx",
        "the options with which",
        "{line} --shape n=2",
    ),
    (
        f"{EMIT} loop && opt ir.mlir --model net.onnx --run in.npz -o m.a",
        r"name a (\S+) file",
        "opt ir.mlir --model net.onnx --run in.npz -o m{0}",
    ),
    (
        f"{EMIT} loop --target wasm32 && opt ir.mlir --model net.onnx --target wasm32 --run in.npz",
        "leave out --run, and give (-o)",
        "opt ir.mlir --model net.onnx --target wasm32 {0} m.mlir",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("line", "hint", "remedy"), HINTS, ids=[each[0][-50:] for each in HINTS])
def test_following_a_hint_succeeds(follow, line, hint, remedy):
    follow(line, hint, remedy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag", ["--target ", "--provider ", "--disable ", "--enable ", "--provider cuda:images="]
)
def test_every_choice_that_is_offered_is_taken(shell, flag):
    line = f"compile net.onnx --emit graph {flag}"
    choices = re.search("choose from (.*)", shell(f"{line}zzz")[1])[1].split(", ")
    endings = {each: shell(line + each) for each in choices}
    # An engine is a provider of sessions only, and says so.
    assert not [x for x in endings.values() if x[0] and "to an InferenceSession" not in x[1]]


@pytest.mark.slow
def test_hints_about_folders_of_test_data(follow, shell):
    write_folder([random(2, 4)], [np.zeros((2, 16), np.float32)])
    for number in (0, 1):
        shutil.copytree("data", f"sets/test_data_set_{number}")
    follow("run net.so sets", r"give one, such as (\S+)", "run net.so {0}")
    flag = re.search(r"name the library's model with (--model)", shell("check net.so data")[1])[1]
    assert (
        "the expected outputs come from another" in shell(f"check net.so data {flag} net.onnx")[1]
    )


@pytest.mark.slow
def test_hints_of_the_doctor_and_the_cache(shell, monkeypatch):
    cache = onnxcc.cache.places.root()
    monkeypatch.setenv("ONNXCC_CACHE", "in.npz/cache")
    report = " ".join(shell("doctor")[1].split())
    monkeypatch.setenv(re.search(r"set (\w+) to another folder", report)[1], str(cache))
    flag = re.search(r"--provider cuda\S*", report)[0]
    assert shell(f"run net.onnx in.npz {flag}")[0] == 0 and "net.onnx" in shell("cache")[1]
    monkeypatch.setenv("ONNXCC_CACHE_SIZE", "much")
    name, *sizes = re.search(
        r"(\w+) must be a size such as (\w+) or (\w+)", shell("cache")[1]
    ).groups()
    for size in sizes:
        monkeypatch.setenv(name, size)
        assert shell("cache")[0] == 0


@pytest.mark.slow
def test_hints_about_language_models(follow):
    write_scripted(Path("scripted.so"))
    follow(
        "generate scripted.so Well? --system a --raw",
        "omit --raw",
        "generate scripted.so Well? --system a",
    )
    follow("generate scripted.so Well? --max-tokens 2", "reached (--max-tokens)", "{line}0")
    folder = Decoder(layers=1, vocabulary=280, context=400).write(Path("export"))
    write_files(folder, text_files(template=None))
    follow("chat export", "`onnxcc (generate)` continues", "{0} export a --max-tokens 1")
    remedy = "{0} export -o lm.so && generate lm.so a --max-tokens 1"
    follow("generate net.so a", "give `onnxcc (compile)` the model's folder", remedy)


@pytest.mark.slow
def test_inspect_lists_the_other_ports_as_it_says(follow):
    inputs = ", ".join(f"float[1] x{number}" for number in range(40))
    onnx.save(model(f"({inputs}) => (float y) {{ y = Neg(x0) }}"), "m.onnx")
    assert (
        len(json.loads(follow("inspect m.onnx", "which (--json) lists", "{line} {0}"))["inputs"])
        == 40
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "run pair.onnx loose.npz",
        "check pair.onnx loose.npz",
        "bench pair.onnx loose.npz --rounds 1",
        "profile pair.onnx loose.npz",
        "explore pair.onnx loose.npz",
        "compile pair.onnx --tune loose.npz --tune-seconds 0",
        "compile pair.onnx --emit loop -o ir.mlir && opt ir.mlir --run loose.npz",
        "run pair.onnx x=x.npy --bind i=loose.npz",
        "check pair.onnx x=x.npy --bind i=loose.npz",
    ],
)
def test_every_command_converts_inputs_or_names_the_value(shell, line):
    np.savez("loose.npz", x=np.array([1, 2], ">f8"), i=np.array([3.0, 4]))
    assert all(shell(each)[0] == 0 for each in line.split(" && "))
    np.savez("loose.npz", x=np.array([1, 2], ">f8"), i=np.array([3.0, 4.5]))
    status, printed = shell(line.split(" && ")[-1])
    assert status == 1 and "element [1] is 4.5" in printed


@pytest.mark.slow
def test_messages_name_only_commands_flags_and_extras_that_exist():
    commands = typer.main.get_command(app).commands
    flags = {name: {x for each in c.params for x in each.opts} for name, c in commands.items()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for path in (ROOT / "onnxcc").rglob("*.py"):
        source = path.read_text()
        for name, rest in re.findall(r"`onnxcc (\w+)([^`\n]*)`", source):
            assert set(re.findall(r"(?<= )--[\w-]+", rest)) <= flags[name] | {"--help"}, path
        assert set(re.findall(r"onnxcc\[(\w+)\]", source)) <= extras.keys(), path
