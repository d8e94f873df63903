"""Finds or builds the native library, and mirrors the C interface of kernels/types.h and kernels/api.cpp."""

import ctypes
import functools
import logging
import os
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

from filelock import FileLock

from quantui import paths
from quantui.runtime.build import BuildError, build_library, fingerprint, library_name

log = logging.getLogger(__name__)


class Element(IntEnum):
    INT4 = 0
    INT8 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT32 = 4


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bias", c_void_p),
        *((name, c_int) for name in ("element", "rows", "columns", "group")),
        ("has_zeros", c_bool),
        ("wide_scales", c_bool),
    )


class Table(Structure):
    _fields_ = (("data", c_void_p), ("element", c_int))


class Layer(Structure):
    _fields_ = (
        *((name, Matrix) for name in ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "q_norm", "k_norm")),
        ("window", c_int),
    )


class Network(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *((name, c_int) for name in ("blocks", "hidden", "heads", "kv_heads", "head_dim")),
        ("norm_epsilon", c_float),
        ("rope_scale", c_float),
        ("rope_frequencies", c_void_p),
        ("final_norm", c_void_p),
        ("embeddings", Table),
        ("exact_head", Table),
        ("head", Matrix),
    )


class Cache(Structure):
    _fields_ = (("data", c_void_p), ("capacity", c_int))


class Sweep(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("targets", "lower", "pivots", "scales", "zeros", "steps", "best")),
        *((name, c_int) for name in ("size", "lanes", "grids", "max_code")),
    )


_SIGNATURES = {
    "quantui_sweep": (c_bool, c_void_p, POINTER(Sweep)),
    "quantui_path_problem": (c_char_p, c_char_p),
    "quantui_open": (c_void_p, c_char_p, c_int),
    "quantui_close": (None, c_void_p),
    "quantui_matrix_bytes": (c_int64, POINTER(Matrix)),
    "quantui_cache_bytes": (c_int64, POINTER(Network), c_int),
    "quantui_pack_codes": (c_bool, c_void_p, POINTER(Matrix), c_void_p, c_int, c_void_p, c_void_p),
    "quantui_pack_floats": (c_bool, c_void_p, POINTER(Matrix), POINTER(Table)),
    "quantui_linear": (c_bool, c_void_p, POINTER(Matrix), c_void_p, c_int, c_void_p),
    "quantui_decode": (c_bool, c_void_p, POINTER(Network), POINTER(Cache), c_int, c_void_p, c_int, c_void_p, c_int),
}


def open_library(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def native_library() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    try:
        return open_library(_library_file())
    except BuildError as error:
        return str(error)
    except OSError as error:
        return f"The kernels could not be built or loaded ({error}). Set QUANTUI_KERNEL_CACHE to a new folder."


def _library_file() -> Path:
    sources = paths.bundled("kernels")
    if (prebuilt := sources / library_name()).is_file():
        return prebuilt
    cache = paths.typed_path(os.environ.get("QUANTUI_KERNEL_CACHE") or paths.home() / "kernels").resolve()
    file = cache / fingerprint(sources) / library_name()
    if not file.is_file():
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name("build.lock")):  # The app's threads and its chat processes may all ask at once.
            if not file.is_file():
                log.info("Building the native kernels. This happens once.")
                build_library(sources, file)
    return file
