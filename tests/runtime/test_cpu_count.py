"""The default number of threads follows the affinity mask and the quota of the control groups."""

import os
import platform
from pathlib import Path

import pytest

from onnxcc.runtime import C_SOURCES
from onnxcc.runtime.library import Library
from onnxcc.runtime.pools import shared_pool
from tests.runtime.programs import STRICT, output_of, tool

V2 = "/ {} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "/ {} rw - cgroup cgroup rw,cpu,cpuacct"
IN_CONTAINER = "/docker/1 {} ro - cgroup cgroup rw,cpuacct,cpu"


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}


def built(name, tmp_path_factory):
    program, source = tmp_path_factory.mktemp(name) / name, Path(__file__).with_name(f"{name}.c")
    output_of(tool("cc"), *STRICT, f"-I{C_SOURCES}", source, "-o", program)
    return program


@pytest.fixture(scope="module")
def quota(tmp_path_factory):
    return built("quota", tmp_path_factory)


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    return built("cores", tmp_path_factory)


@pytest.mark.parametrize(
    ("siblings", "allowed", "expected"),
    [
        (["0", "1", "2", "3"], "0123", 4),
        (["0-1", "0-1", "2-3", "2-3"], "0123", 2),
        (["0,2", "1,3", "0,2", "1,3"], "0123", 2),
        (["0,2", "1,3", "0,2", "1,3"], "23", 2),
        (["0,2", "1,3", "0,2", "1,3"], "13", 1),
        (["0-1", "0-1", "2", "3"], "0123", 3),
        (["0-1,4-5", "0-1,4-5", "2", "3", "0-1,4-5", "0-1,4-5"], "2345", 3),
        ([], "012", 3),
        (["nonsense", ""], "01", 2),
    ],
)
def test_threads_of_one_core_count_once(cores, tmp_path, siblings, allowed, expected):
    for number, text in enumerate(siblings):
        (folder := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{text}\n")
    assert int(output_of(cores, tmp_path, *allowed)) == expected


THREE_CLUSTERS = [325] * 4 + [828] * 3 + [1024]


@pytest.mark.parametrize(
    ("capacities", "clocks", "allowed", "expected"),
    [
        ([381] * 4 + [1024] * 2, [], "012345", 2),
        ([1024] * 2 + [381] * 4, [], "012345", 2),
        (THREE_CLUSTERS, [], "01234567", 4),
        (THREE_CLUSTERS, [], "4567", 4),
        (THREE_CLUSTERS, [], "012", 3),
        (THREE_CLUSTERS, [], "0124", 1),
        ([280, 280, 285, 285, 1024], [], "01234", 1),
        ([None, 325, None, 828, 1024], [], "134", 2),
        ([], [1800] * 4 + [2420] * 3 + [2840], "01234567", 4),
        ([], [1800] * 6 + [2000] * 2, "01234567", 2),
        ([1024] * 4, [1400, 1400, 2000, 2000], "0123", 2),
        ([500, 500, 1024], [2000] * 3, "012", 1),
        ([792] * 6 + [1024] * 2, [3530] * 6 + [4320] * 2, "01234567", 8),
        ([], [3350, 3400, 3420], "012", 3),
        ([1024] * 4, [2000] * 4, "0123", 4),
        (["nonsense", "", -1], [], "012", 3),
        ([], [], "012", 3),
    ],
)
def test_efficiency_cores_do_not_count(cores, tmp_path, capacities, clocks, allowed, expected):
    for name, speeds in (("cpu_capacity", capacities), ("cpufreq/cpuinfo_max_freq", clocks)):
        for number, speed in enumerate(speeds):
            (tmp_path / f"cpu{number}/cpufreq").mkdir(parents=True, exist_ok=True)
            if speed is not None:
                (tmp_path / f"cpu{number}" / name).write_text(f"{speed}\n")
    assert int(output_of(cores, tmp_path, *allowed, env={"BIG_LITTLE": "1"})) == expected


@pytest.mark.parametrize(
    ("mount", "groups", "files", "expected"),
    [
        (V2, "0::/", {"cpu.max": "400000 100000"}, 4),
        (V2, "0::/", {"cpu.max": "250000 100000"}, 3),
        (V2, "0::/", {"cpu.max": "1000 100000"}, 1),
        (V2, "0::/", {"cpu.max": "max 100000"}, 64),
        (V2, "0::/", {"cpu.max": "9000000 100000"}, 64),
        (V2, "0::/", {"cpu.max": "100000"}, 64),
        (V2, "0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        (V2, "0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "150000 50000"}, 3),
        (V2, "0::/a:b", {"a:b/cpu.max": "5000 1000", "a/cpu.max": "1000 1000"}, 5),
        (V2, "0::/", {"../cpu.max": "100000 100000"}, 64),
        (V1, "5:cpuset:/c\n4:cpu,cpuacct:/a/b\n0::/c", v1("a", 600000) | v1("c", 1000), 6),
        (V1, "4:cpu,cpuacct:/a/b", v1("a", -1) | v1("a/b", 200000), 2),
        (V1, "4:cpu,cpuacct:/a", v1("a", -1), 64),
        (IN_CONTAINER, "4:cpuacct,cpu:/docker/1", v1(".", 300000), 3),
        (IN_CONTAINER, "4:cpuacct,cpu:/docker/1/a", v1(".", 300000) | v1("a", 200000), 2),
        ("/ {} rw - cgroup cgroup rw,cpuset", "4:cpu:/", v1(".", 100000), 64),
        ("{} - cgroup2", "nonsense", {}, 64),
    ],
)
def test_the_tightest_quota_counts(quota, tmp_path, mount, groups, files, expected):
    folder = tmp_path / "control groups"
    folder.mkdir()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    mount = mount.format(str(folder).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 disk rw\n2 1 0:9 {mount}\n")
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    assert int(output_of(quota, tmp_path)) == expected


def test_the_default_follows_the_affinity_mask(quota, cores, library, monkeypatch):
    if platform.machine() == "aarch64":
        monkeypatch.setenv("BIG_LITTLE", "1")
    allowed, loaded = os.sched_getaffinity(0), Library(library)
    try:
        for count in range(1, min(len(allowed), 4) + 1):
            os.sched_setaffinity(0, sorted(allowed)[:count])
            own = output_of(cores, "/sys/devices/system/cpu", *map(str, sorted(allowed)[:count]))
            limits = map(int, (own, output_of(quota, "/proc/self")))
            assert shared_pool(loaded, 0).threads == min(limits)
    finally:
        os.sched_setaffinity(0, allowed)
