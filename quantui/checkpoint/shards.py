"""A model's weight files, in a folder or on the Hub: which they are, what they hold, and fetching them."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from pathlib import Path

from quantui.checkpoint import hub, pickled
from quantui.checkpoint.headers import (
    INDEX_FILE,
    MAX_JSON_BYTES,
    SINGLE_FILE,
    TensorInfo,
    opened,
    read_json_object,
    safetensors_contents,
)
from quantui.errors import QuantUIError
from quantui.progress import OnStep

MODEL_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order of transformers' own preference."""
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MAX_SHARDS = 4_096
_INDEX = ".index.json"
_PLAIN_NAME = re.compile(r"[^/\\:\x00-\x1f\ud800-\udfff]{1,160}")
_HEADER_THREADS, _DOWNLOAD_THREADS = 16, 4
_REPORT_SECONDS = 0.2


def local_tensors(folder: Path, candidates: Iterable[str]) -> dict[str, TensorInfo]:
    """Empty if the folder has none of the candidates."""
    first = next((name for name in candidates if (folder / name).exists()), None)
    if first is None:
        return {}
    index = _read_index(folder, first)
    shards = _shards(first, index)
    _require_present(str(folder), shards, lambda shard: (folder / shard).exists())
    return _joined(str(folder), index, [_local_contents(folder, shard) for shard in shards])


def hub_tensors(name: str, folder: Path, candidates: tuple[str, ...]) -> dict[str, TensorInfo]:
    """`folder` is the commit's in the cache. The Hub is asked only if that lacks some of the weights."""
    for first in candidates:
        if (folder / first).exists() and all(
            (folder / each).exists() for each in _shards(first, _read_index(folder, first))
        ):
            return local_tensors(folder, [first])
    sizes = hub.list_files(name, folder.name)
    first = next((each for each in candidates if each in sizes), "")
    if not first:
        return {}
    if first.endswith(_INDEX):
        if sizes[first] > MAX_JSON_BYTES:
            raise QuantUIError(f"{first} of {name} is too large for an index. Choose another model.")
        hub.download_small(name, folder.name, first)
    index = _read_index(folder, first)
    shards = _shards(first, index)
    _require_present(name, shards, sizes.__contains__)

    def contents(shard: str) -> dict[str, TensorInfo]:
        if (folder / shard).exists():
            return _local_contents(folder, shard)
        with hub.open_remote(name, folder.name, shard, sizes[shard]) as (file, size):
            return _reader(shard)(file, size, shard, f"{shard} of {name}")

    pool = ThreadPoolExecutor(_HEADER_THREADS)
    try:
        tasks = [pool.submit(copy_context().run, contents, shard) for shard in shards]
        return _joined(name, index, [task.result() for task in tasks])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def download(files: Mapping[tuple[str, Path], int], on_step: OnStep) -> None:
    """Takes the bytes still missing of each file, by its model's name and its path in the cache."""
    total, arrived, stop = sum(files.values()), dict.fromkeys(files, 0), threading.Event()

    def fetch(name: str, path: Path) -> None:
        def advance(count: int) -> None:
            arrived[name, path] += count

        hub.download_weights(name, path.parent, path.name, advance, stop)

    pool = ThreadPoolExecutor(_DOWNLOAD_THREADS)
    try:
        running = {pool.submit(copy_context().run, partial(fetch, *file)) for file in files}
        while running:
            done, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
            for task in done:
                task.result()
            on_step(min(sum(arrived.values()), total) if running else total, total)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _reader(shard: str) -> Callable[..., dict[str, TensorInfo]]:
    return pickled.pickled_contents if shard.endswith(pickled.SUFFIX) else safetensors_contents


def _local_contents(folder: Path, shard: str) -> dict[str, TensorInfo]:
    with opened(folder / shard) as (file, size):
        return _reader(shard)(file, size, shard, str(folder / shard))


def _read_index(folder: Path, first: str) -> dict[str, str]:
    """Each tensor's shard; empty for a single file."""
    if not first.endswith(_INDEX):
        return {}
    index, suffix = read_json_object(folder / first).get("weight_map"), Path(first.removesuffix(_INDEX)).suffix
    if not (
        isinstance(index, dict)
        and all(isinstance(shard, str) for shard in index.values())
        and 0 < len(shards := set(index.values())) <= MAX_SHARDS
        and all(_PLAIN_NAME.fullmatch(shard) and shard.endswith(suffix) for shard in shards)
    ):
        raise QuantUIError(
            f"{folder / first} must list 1 to {MAX_SHARDS:,} {suffix} files in its own folder. "
            "Download the model again."
        )
    return index


def _shards(first: str, index: Mapping[str, str]) -> list[str]:
    return sorted(set(index.values())) or [first]


def _require_present(model: str, shards: list[str], exists: Callable[[str], bool]) -> None:
    if missing := [shard for shard in shards if not exists(shard)]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise QuantUIError(
            f"{model} lacks {missing[0]}{others} of its {len(shards)} weight files. "
            "Finish the download or copy, or choose another copy."
        )


def _joined(model: str, index: Mapping[str, str], shards: list[dict[str, TensorInfo]]) -> dict[str, TensorInfo]:
    """Where two shards hold a tensor, the index decides."""
    tensors: dict[str, TensorInfo] = {}
    for shard in shards:
        tensors |= {name: info for name, info in shard.items() if name not in tensors or index.get(name) == info.file}
    for name, file in index.items():
        if name not in tensors and name != "lm_head.weight":  # A tied head may be listed, yet not stored.
            raise QuantUIError(
                f"{file} of {model} lacks the tensor {name:.200}, which the index puts there. Download the model again."
            )
    return tensors
