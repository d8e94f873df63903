"""A checkpoint that each process of a training run saved its own share of, with `torch.distributed.checkpoint`."""

import json
import math
from collections import defaultdict

from safetensors import SafetensorError, safe_open

from quantui.core.errors import QuantUIError
from quantui.sources.folders import Folder
from quantui.sources.headers import TensorInfo, TensorSlice, assembled, damaged, is_shape

_FILES = "shard-#-model-#-of-#.safetensors".replace("#", "[0-9]" * 5)


def distributed_tensors(folder: Folder) -> dict[str, TensorInfo]:
    """Empty if the folder holds no such checkpoint."""
    pieces = defaultdict[str, dict[tuple[int, ...], TensorInfo]](dict)
    for path in sorted(folder.path.glob(_FILES)):
        contents = folder.contents(path.name)
        try:
            with safe_open(path, "np") as file:
                places = json.loads((file.metadata() or {})["DCP_SHARDING_INFO"])
            for name, info in contents.items():
                corner = places[name]["saved_offsets"]
                if not is_shape(corner) or len(corner) != len(info.shape):
                    raise ValueError(name)
                pieces[name][tuple(corner)] = info
        except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise damaged(str(path), "it does not say where its share of each tensor belongs") from error
    return {name: _whole(folder, name, [TensorSlice(*each) for each in own.items()]) for name, own in pieces.items()}


def _whole(folder: Folder, name: str, pieces: list[TensorSlice]) -> TensorInfo:
    ends = [[start + side for start, side in zip(corner, info.shape, strict=True)] for corner, info in pieces]
    shape, first = tuple(map(max, zip(*ends, strict=False))), pieces[0].stored
    if {len(end) for end in ends} != {len(shape)} or sum(math.prod(p.stored.shape) for p in pieces) != math.prod(shape):
        raise QuantUIError(f"{folder.name} lacks some of {name}. Gather the shard files of every process there.")
    return first if len(pieces) == 1 else assembled(first, shape, pieces)
