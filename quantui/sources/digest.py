"""Tells a model's weights by their content, wherever they lie and however they are split into files."""

import json

import torch
import xxhash

from quantui.sources.headers import read_range
from quantui.sources.source import Source
from quantui.sources.stored import StoredTensors

_ADAPTER_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")


def weights_digest(source: Source) -> str:
    digest = xxhash.xxh3_128()
    for each in source.stored():
        files = StoredTensors(each)
        digest.update(json.dumps([each.config.get(key) for key in _ADAPTER_SCALES], sort_keys=True).encode())
        for name, info in sorted(each.tensors.items()):
            digest.update(json.dumps([name, info.dtype, info.shape]).encode())
            if place := files.place(name):
                for chunk in read_range(*place, info.nbytes):
                    digest.update(chunk)
            else:
                digest.update(files.read(name).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
