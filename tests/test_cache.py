import errno
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxcc
from onnxcc import cache, compiler
from onnxcc.backends.link import elf, header, linker
from onnxcc.cache import digests, files, locks, snapshots, upkeep, workspaces
from onnxcc.cli.main import app
from onnxcc.options import PYTHON, Options, with_providers
from onnxcc.ort.session.variants import general_options
from onnxcc.system import processes
from tests.children import Child
from tests.models import model
from tests.runtime.programs import compiler_imports, output_of, tool

MARK = 1234.5


def save(path, number, **options):
    proto = model("(float[n, 2] x) => (float y) { y = Add(x, w) }", w=np.float32([number, 0]))
    onnx.save(proto, path, **options)
    return path


def answer(source):
    return onnxcc.InferenceSession(source).run(None, {"x": [[0, 0]]})[0][0, 0]


def entry_of(source, **options):
    return cache.Entry(cache.Snapshot(source), Options(**options))


def stored(folder, source, size=4, **options):
    """An entry whose library is so many zeros."""
    entry, library = entry_of(source, **options), folder / "library"
    library.write_bytes(bytes(size))
    entry.keep(library, [], {})
    library.unlink()
    time.sleep(0.015)  # for the file system's clock to tick
    return entry


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def command(*arguments):
    result = CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout.splitlines()


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


@pytest.fixture
def bare_root(root):
    """A cache to evict from. It shares no file with other tests."""
    (root / "toolchain").unlink()
    return root


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache, but for the toolchain's files, which take a while to make."""
    root = tmp_path / "cache"
    root.mkdir(0o700)
    (root / "toolchain").symlink_to(cache.folder("toolchain"))
    monkeypatch.setenv("ONNXCC_CACHE", str(root))
    return root


@pytest.fixture
def builds(monkeypatch):
    """Grows by one with each compilation."""
    seen, build = [], compiler.build_library
    monkeypatch.setattr(compiler, "build_library", lambda *a: seen.append(a) or build(*a))
    return seen


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx", MARK)


def test_equal_contents_compile_once(path, builds):
    copy = shutil.copy(path, path.with_name("copy.onnx"))
    assert [answer(source) for source in (path, str(path), copy, path.read_bytes())] == [MARK] * 4
    assert len(builds) == 1


def test_a_cached_model_imports_no_compiler(path):
    script = "import sys, onnxcc; onnxcc.InferenceSession(sys.argv[1]).run(None, {'x': [[0, 0]]})"
    assert compiler_imports(script, path) == ["llvmlite", "onnx", "xdsl"]
    assert compiler_imports(script, path) == []


def test_a_model_changed_with_its_size_and_time_kept_is_compiled_again(path):
    assert answer(path) == MARK
    before = path.stat()
    os.utime(save(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(path) == 2


def test_a_hit_reads_neither_the_model_nor_its_data_nor_the_library(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(snapshots, "MEMORY_BYTES", 0)
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w", size_threshold=0)
    assert answer(path) == 1
    monkeypatch.delattr(files, "read_digest")
    assert (answer(path), len(builds)) == (1, 1)


def test_data_that_changes_during_a_compilation_spoils_no_entry(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w", size_threshold=0)
    link = linker.link
    with monkeypatch.context() as patch:
        patch.setattr(linker, "link", lambda *a: link(*a) or np.float32([2, 0]).tofile(data))
        data = tmp_path / "w"
        assert answer(path) == 1
    assert answer(path) == 2


def test_external_data_is_part_of_the_key(tmp_path, builds):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w", size_threshold=0)
    for number in (1, 2, 1):
        np.float32([number, 0]).tofile(tmp_path / "w")
        assert answer(path) == number
    assert len(builds) == 2


def test_the_options_the_cpu_and_the_code_are_part_of_the_key(tmp_path, monkeypatch):
    (code := tmp_path / "package/runtime/pool.c").parent.mkdir(parents=True)
    code.write_text("old")
    (cpu := tmp_path / "cpuinfo").write_text("flags: avx2")
    monkeypatch.setattr(digests, "PACKAGE", tmp_path / "package")
    monkeypatch.setattr(processes, "CPU_INFO", cpu)
    monkeypatch.setattr(digests, "environment", digests.environment.__wrapped__)
    monkeypatch.setattr(digests, "code_digest", digests.code_digest.__wrapped__)
    stored(tmp_path, b"model")
    assert not entry_of(b"model", target="sse2").find()
    for file in (code, cpu):
        assert entry_of(b"model").find()
        file.write_text((before := file.read_text()) + " new")
        assert not entry_of(b"model").find()
        file.write_text(before)


def test_the_code_in_the_key_is_the_whole_package():
    assert Path(onnxcc.__file__).parent == digests.PACKAGE


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.so", lambda data: data[: len(data) // 2]),
        ("*.so", lambda data: data.replace(np.float32(MARK).tobytes(), bytes(4))),
        ("*.json", lambda data: b"\xff{"),
        ("*.json", lambda data: b"[7]"),
        ("*.seal", lambda data: b""),
        ("*.report", lambda data: b"{}"),
    ],
    ids=["truncated", "wrong-weight", "not-json", "wrong-json", "empty-seal", "report"],
)
def test_a_damaged_entry_is_replaced(path, root, builds, pattern, damage):
    answer(path)
    [file] = (root / "models").glob(pattern)
    damaged = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(damaged)
    assert [answer(path), answer(path)] == [MARK, MARK]
    assert len(builds) == 2


def test_a_copied_cache_serves(path, root, builds, monkeypatch):
    answer(path)
    copy = shutil.copytree(root, root.with_name("copy"), symlinks=True, copy_function=shutil.copy)
    monkeypatch.setenv("ONNXCC_CACHE", str(copy))
    assert (answer(path), len(builds)) == (MARK, 1)


def test_a_read_only_cache_serves_what_it_has_and_gains_nothing(path, root, builds, monkeypatch):
    answer(path)
    before = set((root / "models").iterdir())
    # File modes do not bind the superuser, who runs the tests in most containers.
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)
    assert (answer(path), len(builds)) == (MARK, 1)
    assert answer(save(path, 2)) == 2
    assert set((root / "models").iterdir()) == before


def test_a_session_finds_what_the_command_has_filled_in(path, tmp_path, builds):
    other = save(tmp_path / "other.onnx", 7)
    assert command("fill", str(path), str(other)) == [f"Cached {path}", f"Cached {other}"]
    command("fill", str(path))
    assert (answer(path), answer(other), len(builds)) == (MARK, 7, 2)


def test_filling_for_a_gpu_needs_none(path, builds):
    command("fill", str(path), "--provider", "cuda")
    options = general_options(with_providers(Options((PYTHON,)), ["CUDAExecutionProvider"]))
    assert cache.Entry(cache.Snapshot(path), options).find()


def test_filling_fails_if_the_cache_keeps_nothing(path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE_SIZE", "0")
    with pytest.raises(onnxcc.CompileError, match="did not keep"):
        command("fill", str(path))


def test_filling_fails_for_a_model_whose_inputs_decide_its_code(tmp_path):
    text = "(float[2, 3] x, int64[n] axes) => (float y) { y = Unsqueeze(x, axes) }"
    onnx.save(model(text), tmp_path / "fed.onnx")
    with pytest.raises(onnxcc.Error, match=r"depends on its inputs.*`onnxcc run`"):
        command("fill", str(tmp_path / "fed.onnx"))


def test_a_cache_that_cannot_be_made_is_done_without(path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE", str(path / "below-a-file"))
    assert answer(path) == MARK


def test_the_default_place_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder("models") == tmp_path / "onnxcc" / "models"
    assert (tmp_path / "onnxcc").stat().st_mode & 0o777 == 0o700


def test_a_damaged_runtime_object_is_compiled_again(path, root):
    answer(path)
    for file in (root / "toolchain").glob("runtime-*.o"):
        file.write_bytes(file.read_bytes()[:100])
    assert answer(save(path, 2)) == 2


@pytest.mark.slow
def test_damage_to_the_files_of_zig_is_mended(path, bare_root):
    answer(path)
    for file in (bare_root / "toolchain").glob("*.zig/o/*/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert answer(save(path, 2)) == 2


def test_processes_that_start_together_compile_once(path, tmp_path, monkeypatch):
    build, log = compiler.build_library, tmp_path / "log"

    def logged(*arguments):
        with log.open("a") as file:
            file.write("build ")
        time.sleep(0.3)  # for all the others to miss too
        return build(*arguments)

    monkeypatch.setattr(compiler, "build_library", logged)
    children = [Child(lambda: answer(path)) for _ in range(4)]
    assert [child.result() for child in children] == [MARK] * 4
    assert log.read_text() == "build "


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_during_a_write_blocks_nobody_and_leaves_nothing(path, root, temporary, renames):
    def killed():
        steps = iter([os.replace] * renames + [die])
        rename = os.replace
        Path.replace = lambda a, b: (next(steps) if b.parent.name == "models" else rename)(a, b)
        answer(path)

    assert Child(killed).result() == signal.SIGKILL
    assert list(root.glob("models/*.lock")) and list(root.glob("models/.*"))
    assert list(temporary.iterdir())
    assert answer(path) == MARK
    suffixes = sorted(file.suffix for file in (root / "models").iterdir())
    assert (suffixes, list(temporary.iterdir())) == ([".json", ".report", ".seal", ".so"], [])


def test_a_forked_child_does_not_hold_the_lock_of_its_parent(tmp_path):
    with locks.attempt(tmp_path):
        child = Child(lambda: (tmp_path / "started").touch() or time.sleep(60))
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
    with locks.attempt(tmp_path) as is_held:
        os.kill(child.id, signal.SIGKILL)
        assert (is_held, child.result()) == (True, signal.SIGKILL)


def test_a_holder_that_never_finishes_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.1)
    with locks.turn(tmp_path / "lock"):
        with locks.turn(tmp_path / "lock"):
            pass
        assert (tmp_path / "lock").exists()


def test_a_workspace_in_use_is_not_taken_for_a_leftover(tmp_path):
    with workspaces.workspace(tmp_path) as folder:
        workspaces.remove_abandoned(tmp_path)
        assert folder.is_dir()


def test_a_cache_that_takes_no_more_is_done_without(path, root, monkeypatch):
    monkeypatch.setattr(os, "fsync", no_space)
    assert answer(path) == MARK
    assert list((root / "models").iterdir()) == []


def test_a_temporary_folder_that_takes_no_more_is_done_without(path, temporary, monkeypatch):
    write = elf.write_weights
    monkeypatch.setattr(
        elf, "write_weights", lambda *a: (no_space if temporary in a[0].parents else write)(*a)
    )
    assert answer(path) == onnxcc.compile(path).run({"x": [[0, 0]]})["y"][0, 0] == MARK
    monkeypatch.setattr(elf, "write_weights", no_space)
    with pytest.raises(onnxcc.CompileError, match=r"cannot write .*: No space left"):
        answer(save(path, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "mount"),
    [
        (["ONNXCC_CACHE"], "size=16k"),
        (["TMPDIR"], "size=24k"),
        (["ONNXCC_CACHE", "TMPDIR"], "size=24k"),
        (["HOME"], "ro"),
        (["ONNXCC_CACHE", "TMPDIR"], "noexec"),
    ],
)
def test_on_a_real_disk_that_is_full_or_restricted(path, tmp_path, variables, mount):
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o "$1",mode=700 none "$2" && shift 2 && exec "$@"'
    mounted = [tool("unshare"), "-rm", "sh", "-c", script, "sh", mount, disk]
    try:
        output_of(*mounted, "true")
    except AssertionError:
        pytest.skip("this machine does not let the user mount a file system in a namespace")
    hidden = ("ONNXCC_CACHE", "XDG_CACHE_HOME") if "HOME" in variables else ()
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= dict.fromkeys(variables, str(disk))
    run = "onnxcc.InferenceSession(sys.argv[1]).run(None, {'x': [[0, 0]]})[0][0, 0]"
    program = [sys.executable, "-c", f"import sys, onnxcc; print({run})", path]
    assert float(output_of(*mounted, *program, env=environment)) == MARK


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("this machine runs the tests as a user who cannot give a file away")
    os.chown(path, 12345, 12345)


@pytest.mark.parametrize("folder", ["", "models"])
@pytest.mark.parametrize("expose", [lambda path: path.chmod(0o777), give_away])
def test_a_folder_that_others_can_write_is_not_used(path, root, builds, folder, expose):
    answer(path)
    before = {file: file.stat().st_mtime_ns for file in (root / "models").iterdir()}
    expose(root / folder)
    with pytest.warns(UserWarning, match="another user owns it or can write to it"):
        assert (answer(path), len(builds)) == (MARK, 2)
    assert {file: file.stat().st_mtime_ns for file in (root / "models").iterdir()} == before


@pytest.mark.parametrize("expose", [lambda path: path.chmod(0o777), give_away])
def test_a_library_that_others_can_write_is_not_found(tmp_path, expose):
    entry = stored(tmp_path, b"model")
    expose(entry.find())
    assert entry.find() is None


def test_the_least_recently_used_make_room(tmp_path, bare_root, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE_SIZE", "3.5M")
    entries = [stored(tmp_path, name, 10**6) for name in (b"a", b"b", b"c")]
    assert entries[0].recall() == {}
    entries.append(stored(tmp_path, b"d", 10**6))
    entries.append(stored(tmp_path, b"larger than the cache", 4 * 10**6))
    assert [bool(entry.find()) for entry in entries] == [True, False, True, True, False]
    assert sum(file.stat().st_size for file in bare_root.rglob("*")) <= 3.5e6


def test_a_model_has_a_bounded_number_of_entries(root, tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "MAX_ENTRIES_PER_MODEL", 3)
    other = stored(tmp_path, b"another model")
    entries = [stored(tmp_path, b"model", probe=str(number)) for number in range(6)]
    assert len(list((root / "models").iterdir())) == 4 * (3 + 1)
    assert other.find() and entries[-1].find()


def test_a_size_that_is_none_is_refused(path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE_SIZE", "plenty")
    with pytest.raises(onnxcc.InputError, match="ONNXCC_CACHE_SIZE must be a size"):
        answer(path)


def test_the_command_lists_and_clears_only_its_own_and_breaks_no_session(tmp_path, bare_root):
    assert ": 0 libraries" in command()[0]
    session = onnxcc.InferenceSession(save(tmp_path / "odd\x1bname.onnx", MARK))
    [library] = bare_root.glob("models/*.so")
    os.utime(library, (0, 0))
    summary, _, row = command("list")
    assert summary.startswith(f"{bare_root}: 1 library, ") and summary.endswith("10.0 GB")
    day, minute, size, unit, name = row.split()
    assert abs(time.mktime(time.strptime(day + minute, "%Y-%m-%d%H:%M")) - time.time()) < 600
    assert unit == "kB" and 0 < float(size) * 1000 - library.stat().st_size < 10_000
    assert name == f"{tmp_path}/odd\\x1bname.onnx"
    others = {bare_root / name for name in ("notes", "models/mine.so", "toolchain/main.o")}
    for file in others:
        file.write_text("mine")
    assert command("clear")[0].startswith("Removed 1 library")
    assert {file for file in bare_root.rglob("*") if file.is_file()} == others
    assert session.run(None, {"x": [[0, 0]]})[0][0, 0] == MARK


@pytest.mark.parametrize("failure", ["model", "link", "library", "header"])
def test_a_failed_compile_leaves_the_output_as_it_was(path, tmp_path, monkeypatch, failure):
    (folder := tmp_path / "output").mkdir()
    before = {folder / "m.so": b"library", folder / "m.h": header.MARK.encode()}
    for file, content in before.items():
        file.write_bytes(content)
    if failure == "model":
        path.write_bytes(b"no model")
    elif failure == "link":
        monkeypatch.setattr(linker, "link", no_space)
    else:
        name = "m.so" if failure == "library" else "m.h"
        monkeypatch.setattr(
            os, "fsync", lambda n: os.readlink(f"/proc/self/fd/{n}").endswith(name) and no_space()
        )
    with pytest.raises(onnxcc.CompileError):
        onnxcc.compile(path, folder / "m.so")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_warm_start_imports_no_slow_module_that_it_can_do_without(path):
    answer(path)
    script = f"""import sys, numpy
before = set(sys.modules)
import onnxcc
onnxcc.InferenceSession({str(path)!r})
print(*sorted({{"logging", "shutil", "tempfile", "subprocess"}} & (set(sys.modules) - before)))"""
    output_of(sys.executable, "-c", script)  # notes the digest of the package
    assert output_of(sys.executable, "-c", script).split() == []


def test_a_session_lists_the_cache_and_prepares_the_toolchain_once(path, bare_root, monkeypatch):
    calls, listing, turn = [], upkeep._own_files, linker.workspace
    monkeypatch.setattr(upkeep, "_own_files", lambda: calls.append("list") or listing())
    monkeypatch.setattr(linker, "workspace", lambda store: calls.append("prepare") or turn(store))
    answer(path)
    assert list(bare_root.glob("kernels/*.pack")) and list(bare_root.glob("models/*.so"))
    assert sorted(calls) == ["list", "prepare"]
