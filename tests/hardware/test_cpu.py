import ctypes
import json
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from quantui.hardware.cpu import Feature, probe_cpu

HASWELL = "fpu sse2 avx fma f16c avx2"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512vl"
SAPPHIRE_RAPIDS = f"{SKYLAKE} avx_vnni avx512_vnni avx512_bf16 amx_bf16 amx_tile amx_int8"


def permitted(cpu):
    return {name for name, feature in cpu.features.items() if feature.permitted}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """The probe of a described CPU, and the system calls that it made."""

    def run(cpuinfo, grant=0):
        calls = []

        def syscall(*arguments):
            calls.append([argument.value for argument in arguments])
            return grant

        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(syscall=syscall))
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\n{cpuinfo}\n\n")
        return probe_cpu(tmp_path), calls

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("sse2 avx", set()),
        ("sse2 avx avx2", set()),  # a virtual machine that hides FMA
        (HASWELL, {"avx2"}),
        (f"{HASWELL} avx_vnni", {"avx2", "avx_vnni"}),
        (f"{HASWELL} avx512f avx512er", {"avx2"}),  # Xeon Phi
        (f"{SKYLAKE} avx512_vnni", {"avx2", "avx512", "avx512_vnni"}),
    ],
)
def test_a_set_needs_all_its_flags(linux, flags, expected):
    cpu, calls = linux(f"model name\t: Some CPU @ 2.0GHz\nflags\t\t: {flags}")
    assert (cpu.model, permitted(cpu), calls) == ("Some CPU @ 2.0GHz", expected, [])


@pytest.mark.parametrize(("grant", "allowed"), [(0, True), (-1, False)])
def test_amx_is_asked_for(linux, grant, allowed):
    cpu, calls = linux(f"flags\t\t: {SAPPHIRE_RAPIDS}", grant)
    assert calls == [[158, 0x1023, 18]]
    assert cpu.features["amx"] == Feature(present=True, permitted=allowed)
    assert permitted(cpu) - {"amx"} == {"avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16"}


def test_arm_has_a_name_and_no_x86_sets(linux, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    cpu, _ = linux("Features\t: fp asimd asimddp")
    assert (cpu.model, permitted(cpu)) == ("aarch64", set())


def test_macos(monkeypatch):
    answer = "machdep.cpu.brand_string: Intel i9\nhw.optional.fma: 1\nhw.optional.f16c: 1\nhw.optional.avx2_0: 1\n"
    answer += "hw.optional.avx512f: 0\nhw.optional.avx512bw: 0\nhw.optional.avx512vl: 0\n"
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=answer))
    cpu = probe_cpu()
    assert (cpu.model, permitted(cpu)) == ("Intel i9", {"avx2"})


def test_windows_says_what_it_cannot_see(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(platform, "processor", lambda: "AMD64 Family 25")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(IsProcessorFeaturePresent=lambda code: code == 40))
    cpu = probe_cpu()
    assert (cpu.model, permitted(cpu)) == ("AMD64 Family 25", {"avx2"})
    assert "may be present" in cpu.note


def test_the_real_probe_agrees_with_torch_without_importing_it():
    script = (
        "import dataclasses, json, sys; from quantui.hardware.machine import probe_machine;"
        "print(json.dumps(dataclasses.asdict(probe_machine()))); assert 'torch' not in sys.modules"
    )
    machine = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    features = machine["cpu"]["features"]
    widest = "AVX512" if features["avx512"]["permitted"] else "AVX2" if features["avx2"]["permitted"] else None
    capability = torch.backends.cpu.get_cpu_capability()
    assert widest == (capability if capability.startswith("AVX") else None)
    assert 0 < machine["memory"]["available_bytes"] <= machine["memory"]["total_bytes"]
    assert [gpu["name"] for gpu in machine["gpus"]] == [
        torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())
    ]
    assert bool(machine["gpu_note"]) != bool(machine["gpus"])
