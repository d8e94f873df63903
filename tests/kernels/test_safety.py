import subprocess
import sys

import pytest

from quantui import paths
from quantui.runtime import build
from tests.kernels.paths import HERE, library_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Uses the GNU toolchain.")
SOURCES = paths.bundled("kernels")


@pytest.fixture
def compiler():
    library_for("avx2")
    return [*build.find_compiler(), *build.FLAGS, "-O0"]


def test_decoding_is_clean_under_sanitizers(compiler, tmp_path):
    # One translation unit compiles several times faster than nine.
    files = [file for file in SOURCES.glob("*.cpp") if file.stem not in ("api", "avx512")]
    unit = "".join(f'#include "{file}"\n' for file in [*files, HERE / "sanitized_main.cpp"])
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *build.PATH_FLAGS["avx2.cpp"], f"-I{SOURCES}"]
    subprocess.run([*compiler, *flags, "-x", "c++", "-", "-o", tmp_path / "main"], input=unit.encode(), check=True)
    result = subprocess.run([tmp_path / "main"], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.stdout, result.stderr) == ("passed\n", "")


@pytest.mark.parametrize("name", build.PATH_FLAGS)
def test_a_path_shares_no_code_with_other_files(compiler, tmp_path, name):
    """A shared function or a start-up initializer would run this path's instructions on CPUs that lack them."""
    subprocess.run([*compiler, *build.PATH_FLAGS[name], "-c", SOURCES / name, "-o", tmp_path / "path.o"], check=True)
    symbols = [
        line.split()[-2:] for line in subprocess.check_output(["nm", tmp_path / "path.o"], text=True).splitlines()
    ]
    assert any("Path" in symbol for _, symbol in symbols)
    assert [symbol for kind, symbol in symbols if kind in "TW" or "_GLOBAL__sub_I" in symbol] == []
