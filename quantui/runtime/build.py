"""The one recipe for building the kernels. The wheel's build hook loads this file alone, so it imports no quantui."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Without contraction, a token gets the same bits whichever kernel variant computes it.
FLAGS = ("-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
# Only these files may hold vector instructions; the rest must run on any x86-64 CPU.
PATH_FLAGS: Mapping[str, Sequence[str]] = {
    "avx2.cpp": ("-mavx2", "-mfma", "-mf16c"),
    "avx512.cpp": ("-mavx512f", "-mavx512bw", "-mavx512vnni", "-mfma", "-mf16c"),
}


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


def library_name() -> str:
    return "libquantui.dylib" if sys.platform == "darwin" else "libquantui.so"


def fingerprint(sources: Path) -> str:
    """Changes whenever a build from `sources` would."""
    digest = hashlib.sha256(repr((FLAGS, PATH_FLAGS, sys.platform, platform.machine(), platform.libc_ver())).encode())
    for file in sorted([*sources.rglob("*.cpp"), *sources.rglob("*.h")]):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def build_library(
    sources: Path, target: Path, *, flags: Sequence[str] = FLAGS, path_flags: Mapping[str, Sequence[str]] = PATH_FLAGS
) -> None:
    """Compile `sources` into `target`, which appears whole or not at all."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise BuildError(f"The native kernels need an x86-64 CPU, and this one is {platform.machine()}.")
    if sys.platform == "win32":
        raise BuildError("The native kernels do not build on Windows. Run QuantUI under WSL to use them.")
    command = [*find_compiler(), *flags]
    files = sorted(sources.glob("*.cpp"))
    if not files:
        raise BuildError(f"There are no kernel sources in {sources}. Install QuantUI again.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build-") as scratch:

        def compile_file(file: Path) -> str:
            output = str(Path(scratch, file.stem + ".o"))
            _run([*command, *path_flags.get(file.name, ()), "-c", str(file), "-o", output])
            return output

        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_file, files))
        linked = Path(scratch, target.name)
        _run([*command, "-shared", *objects, "-o", str(linked)])
        linked.replace(target)


def find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise BuildError(f"The C++ compiler {chosen[0]!r} named by CXX was not found. Correct or unset CXX.")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("No C++ compiler was found. Install g++ or clang++, or install QuantUI from a built wheel.")


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line] or result.stderr.splitlines()
        raise BuildError(
            f"{command[0]} could not build the kernels ({' '.join(errors[:2]) or f'exit status {result.returncode}'}). "
            "Set CXX to a recent g++ or clang++."
        )
