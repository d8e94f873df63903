"""Tells a model's weights by their content, wherever they lie and however they are split into files."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile

import torch
import xxhash

from quantui.sources.headers import read_range
from quantui.sources.source import Source
from quantui.sources.stored import StoredTensors

_ADAPTER_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")


def weights_digest(source: Source) -> str:
    return _digest(_chunks(source))


@contextmanager
def digest_meanwhile(source: Source) -> Iterator[Callable[[], str]]:
    """Works it out in another thread, until the block ends. What it yields waits for the result."""
    ended = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(_digest, takewhile(lambda _: not ended.is_set(), _chunks(source))).result
        finally:
            ended.set()


def _digest(chunks: Iterator[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _chunks(source: Source) -> Iterator[bytes | memoryview]:
    for each in source.stored():
        files = StoredTensors(each)
        yield json.dumps([each.config.get(key) for key in _ADAPTER_SCALES], sort_keys=True).encode()
        for name, info in sorted(each.tensors.items()):
            yield json.dumps([name, info.dtype, info.shape]).encode()
            if place := files.place(name):
                yield from read_range(*place, info.nbytes)
            else:
                yield files.read(name).reshape(-1).view(torch.uint8).numpy().data
