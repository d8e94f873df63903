import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantui import paths
from quantui.errors import QuantUIError
from quantui.runtime import backends, build, library
from quantui.runtime.library import open_library
from quantui.runtime.model import load
from tests.kernels.paths import library_for


def test_without_a_compiler_torch_runs_and_the_others_say_why(tmp_path):
    library_for("avx2")
    code = (
        "import sys; from quantui.runtime import backends, footprint, reply;"
        "print(backends.choose_backend('auto'), 'torch' in sys.modules, backends.list_backends()[2].reason)"
    )
    environment = os.environ | {"PATH": str(tmp_path), "CXX": "", "QUANTUI_KERNEL_CACHE": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=paths.bundled("kernels").parent)
    assert output.startswith(b"torch False No C++ compiler")


@pytest.mark.parametrize(("name", "cause"), [("cuda", "no CUDA backend"), ("fast", "Choose one of auto")])
def test_an_unusable_backend_is_refused_before_the_model_is_looked_for(tmp_path, name, cause):
    with pytest.raises(QuantUIError, match=cause):
        load(tmp_path / "absent", backend=name)


def test_a_miscompiled_path_fails_its_self_test(tmp_path, monkeypatch):
    library_for("avx2")
    fault = tmp_path / "fault.h"
    fault.write_text("#include <immintrin.h>\n#define _mm256_abs_epi8(v) (v)\n")
    flags = {**build.PATH_FLAGS, "avx2.cpp": (*build.PATH_FLAGS["avx2.cpp"], "-include", str(fault))}
    build.build_library(paths.bundled("kernels"), tmp_path / "faulty", flags=(*build.FLAGS, "-O0"), path_flags=flags)
    monkeypatch.setattr(backends, "native_library", lambda: open_library(tmp_path / "faulty"))
    monkeypatch.setattr(backends, "_problem", backends._problem.__wrapped__)
    assert backends.choose_backend("auto") != "avx2"
    with pytest.raises(QuantUIError, match="integer matrix product kernel failed the self-test"):
        backends.choose_backend("avx2")


def test_another_processor_gets_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(build.BuildError, match="this one is arm64"):
        build.build_library(tmp_path, tmp_path / "library")


def test_builds_may_race_and_leave_nothing_partial(tmp_path):
    library_for("avx2")
    source, target = tmp_path / "one.cpp", tmp_path / "built" / "library"
    source.write_text("int broken(")
    before = build.fingerprint(tmp_path)
    with pytest.raises(build.BuildError, match="error"):
        build.build_library(tmp_path, target)
    assert list(target.parent.iterdir()) == []
    source.write_text("int mended;")
    assert build.fingerprint(tmp_path) != before
    with ThreadPoolExecutor() as pool:
        list(pool.map(build.build_library, [tmp_path] * 2, [target] * 2))
    assert list(target.parent.iterdir()) == [target]


def test_callers_that_arrive_together_share_one_build(tmp_path, monkeypatch):
    built = []

    def slow_build(sources, target):
        built.append(target)
        time.sleep(0.2)
        target.touch()

    monkeypatch.setenv("QUANTUI_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "build_library", slow_build)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: library._library_file(), range(3)))
    assert found == built * 3
