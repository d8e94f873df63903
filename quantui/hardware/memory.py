"""RAM and disk that this process may really use."""

import ctypes
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from quantui.core import paths
from quantui.hardware import cgroups


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    available_bytes: int
    """Free RAM plus file cache that the system would give up."""
    disk_free_bytes: int
    """On the disk that holds QUANTUI_HOME."""


class Budget(NamedTuple):
    ram_bytes: int
    vram_bytes: int


def probe_memory(root: Path = Path("/")) -> Memory:
    return Memory(*_tightest_limits(root), free_disk(paths.home()))


def available_memory() -> int:
    return _tightest_limits(Path("/"))[1]


def trim_heap() -> None:
    """Give the system the gaps that freed arrays left between live ones, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_disk(path: str | Path) -> int:
    """Free bytes on the disk where `path` is, or would be once made."""
    path = Path(path).resolve()
    # Unlike Path.exists, os.path.exists does not raise inside a folder that we may not enter.
    nearest = next((folder for folder in (path, *path.parents) if os.path.exists(folder)), None)  # noqa: PTH110
    return shutil.disk_usage(nearest).free if nearest else 0  # none on a Windows drive that is not there


def _tightest_limits(root: Path) -> tuple[int, int]:
    """On the total, and on what is available."""
    host = psutil.virtual_memory()
    totals, available = zip((host.total, host.available), *cgroups.memory_limits(root), strict=True)
    return min(totals), min(available)
