"""A model's weight files, in a folder or on the Hub: which they are, what they hold, and fetching them."""

import re
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from pathlib import PurePosixPath
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.sources import hub, pickled
from quantui.sources.dcp import distributed_tensors
from quantui.sources.folders import Folder
from quantui.sources.headers import INDEX_FILE, SAFETENSORS, SINGLE_FILE, TensorInfo, read_json_object

_MODEL_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order of transformers' own preference."""
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MAX_SHARDS = 4_096
_INDEX = ".index.json"
_PORTABLE_NAME = re.compile(r"[^\\:\x00-\x1f\ud800-\udfff]{1,160}")
_HEADER_THREADS, _DOWNLOAD_THREADS = 16, 4
_REPORT_SECONDS = 0.2


def model_tensors(folder: Folder, config: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """From the files that transformers would choose. Empty if there are none."""
    if not folder.revision and (tensors := distributed_tensors(folder)):
        return tensors
    if (named := config.get("transformers_weights")) is None:
        return _first_of(folder, _MODEL_FILES)
    file = _inside(named, (SAFETENSORS, SAFETENSORS + _INDEX))
    if not file or not folder.has(file):
        raise folder.missing_error(
            f"The config of {folder.name} gives transformers_weights as {named!r:.200}, which is no safetensors file "
            "or index in its folder. Mend that setting, or remove it."
        )
    return _first_of(folder, [file])


def has_model(folder: Folder, config: Mapping[str, Any]) -> bool:
    return "transformers_weights" in config or any(map(folder.has, _MODEL_FILES))


def adapter_tensors(folder: Folder) -> dict[str, TensorInfo]:
    return _first_of(folder, _ADAPTER_FILES)


def download(files: Mapping[hub.HubFile, int], on_step: OnStep) -> None:
    """Takes the bytes still missing of each file."""
    total, arrived, stop = sum(files.values()), dict.fromkeys(files, 0), threading.Event()

    def fetch(file: hub.HubFile) -> None:
        def advance(count: int) -> None:
            arrived[file] += count

        hub.download_weights(file, advance, stop)

    pool = ThreadPoolExecutor(_DOWNLOAD_THREADS)
    try:
        running = {pool.submit(copy_context().run, fetch, file) for file in files}
        while running:
            done, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
            for task in done:
                task.result()
            on_step(min(sum(arrived.values()), total) if running else total, total)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _first_of(folder: Folder, candidates: Iterable[str]) -> dict[str, TensorInfo]:
    """As in transformers, an index only names the shards. Where two hold a tensor, the later one's counts."""
    first = next(filter(folder.has, candidates), None)
    if first is None:
        return {}
    shards = _indexed(folder, first) if first.endswith(_INDEX) else [first]
    if missing := [shard for shard in shards if not folder.has(shard)]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise folder.missing_error(
            f"{folder.name} lacks {missing[0]}{others} of its {len(shards)} weight files. "
            "Finish the download or copy, or choose another copy."
        )
    pool = ThreadPoolExecutor(_HEADER_THREADS if folder.revision else 1)
    try:
        tasks = [pool.submit(copy_context().run, folder.contents, shard) for shard in shards]
        return {name: info for task in tasks for name, info in task.result().items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _indexed(folder: Folder, index: str) -> list[str]:
    path, suffixes = folder.json_file(index), (SAFETENSORS, *pickled.SUFFIXES)
    places = read_json_object(path).get("weight_map")
    named = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    shards = [shard for name in named if (shard := _inside(name, suffixes))]
    if not 0 < len(shards) == len(named) <= MAX_SHARDS:
        raise QuantUIError(
            f"{path} must list 1 to {MAX_SHARDS:,} safetensors or PyTorch files within its own folder. "
            "Download the model again."
        )
    return shards


def _inside(name: object, endings: tuple[str, ...]) -> str | None:
    """The plain spelling of a file's name, unless it leaves the folder or ends otherwise."""
    if not (isinstance(name, str) and _PORTABLE_NAME.fullmatch(name) and name.endswith(endings)):
        return None
    path = PurePosixPath(name)
    return None if path.is_absolute() or ".." in path.parts else str(path)
