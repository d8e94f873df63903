"""Cores and memory under cgroups, on mock /proc and /sys trees."""

import os
import shutil
from types import SimpleNamespace

import psutil
import pytest

from quantui.core.errors import QuantUIError
from quantui.hardware.cpu import choose_threads, usable_cores
from quantui.hardware.memory import free_disk, probe_memory

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1_mounts(group="/"):
    return (
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"37 36 0:33 {group} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"40 36 0:36 {group} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    )


def v2_group(folder, cpu="max 100000", limit="max", used=0, cache=0):
    return {
        f"{folder}/cpu.max": cpu,
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": used,
        f"{folder}/memory.stat": f"anon 5\nactive_file 7\ninactive_file {cache}",
    }


def v1_group(folder, quota=-1, limit=V1_UNLIMITED, used=0, cache=0):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": used,
        f"memory/{folder}/memory.stat": f"inactive_file 1\ntotal_inactive_file {cache}",
    }


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """(cores, total GiB, available GiB) on a host with 64 cores and 100 of 128 GiB free."""

    def run(membership, mounts, files, affinity=64):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(affinity)), raising=False)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * GIB, available=100 * GIB))
        tree = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
        if membership:
            tree |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        memory = probe_memory(tmp_path)
        return usable_cores(tmp_path), memory.total_bytes / GIB, memory.available_bytes / GIB

    return run


@pytest.mark.parametrize("group", ["/", "/system.slice/docker-1.scope", "/../../elsewhere"])
def test_v2_container_counts_its_cache_as_free(probe, group):
    files = v2_group(".", "200000 100000", limit=2 * GIB, used=2 * GIB, cache=3 * GIB // 2)
    assert probe(f"0::{group}\n", V2_MOUNT, files) == (2, 2, 1.5)


@pytest.mark.parametrize(("mounted", "folder"), [("/", "docker/1"), ("/docker/1", "."), ("/docker", "1")])
def test_hybrid_host_keeps_its_limits_in_v1(probe, mounted, folder):
    files = v1_group(folder, quota=200000, limit=2 * GIB, used=2 * GIB, cache=3 * GIB // 2)
    membership = "4:memory:/docker/1\n3:cpuset:/other\n1:cpu,cpuacct:/docker/1\n0::/\n"
    assert probe(membership, v1_mounts(mounted), files) == (2, 2, 1.5)


def test_each_figure_is_the_tightest_from_the_group_up(probe):
    files = (
        v2_group("pod", "300000 100000", limit=8 * GIB, used=7 * GIB)
        | v2_group("pod/job", "800000 100000", limit=4 * GIB, used=GIB)
        | v2_group("pod/neighbour", "100000 100000", limit=GIB)
    )
    assert probe("0::/pod/job\n", V2_MOUNT, files) == (3, 4, 1)


def test_without_limits_the_host_decides(probe):
    assert probe("", "", {}) == (64, 128, 100)
    assert probe("0::/job\n", V2_MOUNT, v2_group("job", used=GIB)) == (64, 128, 100)
    assert probe("4:memory:/\n1:cpu,cpuacct:/\n", v1_mounts(), v1_group(".", used=GIB)) == (64, 128, 100)


@pytest.mark.parametrize(
    ("quota", "affinity", "cores"), [(50000, 64, 1), (250000, 64, 2), (800000, 3, 3), (10**7, 64, 64)]
)
def test_cores_are_the_tightest_of_quota_affinity_and_host(probe, quota, affinity, cores):
    assert probe("0::/\n", V2_MOUNT, v2_group(".", f"{quota} 100000"), affinity)[0] == cores


@pytest.mark.parametrize(
    ("physical", "setting", "threads"),
    [(4, "", 4), (32, "", 8), (None, "", 8), (4, "2", 2), (4, "64", 4), (4, " 3,1", 3), (4, "0", 4), (4, "all", 4)],
)
def test_threads_default_to_the_usable_physical_cores(monkeypatch, physical, setting, threads):
    monkeypatch.setattr("quantui.hardware.cpu.usable_cores", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64 if logical else physical)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert (choose_threads(None), choose_threads(24)) == (threads, 24)


@pytest.mark.parametrize("threads", [0, 1025, 1.5])
def test_an_impossible_number_of_threads_is_refused(threads):
    with pytest.raises(QuantUIError, match="from 1 to 1,024"):
        choose_threads(threads)


def test_a_group_over_its_limit_has_nothing_available(probe):
    assert probe("0::/\n", V2_MOUNT, v2_group(".", limit=GIB, used=2 * GIB))[2] == 0


def test_disk_is_read_at_the_nearest_folder_that_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free={tmp_path.resolve(): 123}[path]))
    monkeypatch.setenv("QUANTUI_HOME", str(tmp_path / "not" / "yet"))
    assert free_disk(tmp_path / "new") == probe_memory().disk_free_bytes == 123
    assert not list(tmp_path.iterdir())
