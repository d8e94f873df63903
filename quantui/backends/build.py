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
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mprfchw")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vnni")
# By processor, each path's flags, fastest path first. Only a path's own file may hold its instructions.
PATHS: Mapping[str, Mapping[str, Sequence[str]]] = {
    "x86-64": {
        "amx": (*_AVX512, "-mamx-tile", "-mamx-int8"),
        "avx512": _AVX512,
        "avx-vnni": (*_AVX2, "-mavxvnni"),
        "avx2": _AVX2,
    },
    "64-bit Arm": {"neon": ("-march=armv8.2-a+dotprod",)},
}
_PROCESSORS = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "64-bit Arm", "arm64": "64-bit Arm"}


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


def library_name() -> str:
    return "libquantui.dylib" if sys.platform == "darwin" else "libquantui.so"


def own_paths() -> Mapping[str, Sequence[str]]:
    """The paths for this kind of processor."""
    return PATHS.get(_PROCESSORS.get(platform.machine().lower(), ""), {})


def path_source(sources: Path, path: str) -> Path:
    return sources / "paths" / f"{path.replace('-', '_')}.cpp"


def fingerprint(sources: Path, paths: Sequence[str]) -> str:
    """Changes whenever a build from `sources` would."""
    recipe = _flags(), PATHS, list(paths), sys.platform, platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr(recipe).encode())
    for file in sorted([*sources.rglob("*.cpp"), *sources.rglob("*.h")]):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def build_library(sources: Path, target: Path, wanted: Sequence[str] | None = None) -> None:
    """Compile `sources` into `target`: the baseline path, and those wanted (by default all) that the compiler knows."""
    if not own_paths():
        raise BuildError(f"The native kernels need an x86-64 or 64-bit Arm CPU, and this one is {platform.machine()}.")
    if sys.platform == "win32":
        raise BuildError("The native kernels do not build on Windows. Run QuantUI under WSL to use them.")
    compiler = [*find_compiler(), *_flags()]
    files: dict[Path, Sequence[str]] = dict.fromkeys(sorted(sources.glob("*.cpp")), ())
    if not files:
        raise BuildError(f"There are no kernel sources in {sources}. Install QuantUI again.")
    *newer, baseline = own_paths()
    newer = [path for path in newer if wanted is None or path in wanted]
    paths = [*(path for path in newer if _accepts([*compiler, *own_paths()[path]])), baseline]
    files = {path_source(sources, path): own_paths()[path] for path in paths} | files
    compile_and_link([*compiler, *map(path_macro, paths)], files, ["-shared"], target)


def path_macro(path: str) -> str:
    return f"-DQUANTUI_WITH_{path.replace('-', '_').upper()}"


def compile_and_link(
    compiler: Sequence[str], files: Mapping[Path, Sequence[str]], link_flags: Sequence[str], target: Path
) -> None:
    """Each file is compiled with its own flags. `target` appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build-") as scratch:

        def compile_file(file: Path) -> str:
            output = str(Path(scratch, file.stem + ".o"))
            _run([*compiler, *files[file], "-c", str(file), "-o", output])
            return output

        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_file, files))
        linked = Path(scratch, target.name)
        _run([*compiler, *link_flags, *objects, "-o", str(linked)])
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


def _flags() -> list[str]:
    return [*FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _accepts(command: Sequence[str]) -> bool:
    return not subprocess.run([*command, "-E", "-x", "c++", os.devnull], capture_output=True, check=False).returncode


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line] or result.stderr.splitlines()
        raise BuildError(
            f"{command[0]} could not build the kernels ({' '.join(errors[:2]) or f'exit status {result.returncode}'}). "
            "Set CXX to a recent g++ or clang++."
        )
