"""The library to test each path in: the real one where this CPU has the path, else its source through SIMDe."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from quantui import paths
from quantui.runtime import build
from quantui.runtime.library import native_library, open_library

HERE = Path(__file__).parent


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def library_for(path):
    library = native_library()
    if isinstance(library, str):
        unavailable(library)
    if b"does not offer" not in library.quantui_path_problem(path.encode()):
        return library
    if b"does not offer" in library.quantui_path_problem(b"avx2"):
        unavailable("This CPU has no AVX2.")
    return _emulating_library()


@functools.cache
def _emulating_library():
    probe = [*build.find_compiler(), "-E", "-x", "c++", "-"]
    if subprocess.run(probe, input=b"#include <simde/simde-common.h>", capture_output=True).returncode:
        unavailable("Emulating AVX-512 needs SIMDe (libsimde-dev).")
    avx2 = build.PATH_FLAGS["avx2.cpp"]
    path_flags = {
        "avx2.cpp": avx2,
        "avx512.cpp": (*avx2, "-Wno-psabi", "-include", str(HERE / "emulate_avx512.h")),
        "api.cpp": ("-D__builtin_cpu_supports(feature)=true",),
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, build.library_name())
        build.build_library(paths.bundled("kernels"), file, flags=(*build.FLAGS, "-O0"), path_flags=path_flags)
        return open_library(file)
