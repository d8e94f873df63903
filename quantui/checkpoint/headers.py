"""A checkpoint folder's config and safetensors headers, read without touching the weights."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantui.errors import QuantUIError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: str

    @property
    def in_blocks(self) -> bool:
        """Whether it is one of GGUF's quantized types, which keep scales and codes in one tensor."""
        return self.file.endswith(".gguf") and self.dtype not in ("BF16", "F16", "F32")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise QuantUIError(f"{path} cannot be read as JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise QuantUIError(f"{path} does not hold a JSON object. Mend it, or download it again.")
    return content


def read_header(path: Path) -> tuple[dict[str, dict[str, Any]], int]:
    """The entries of one safetensors file, and the offset at which their data starts."""
    damaged = f"{path} is damaged or cut short. Download or copy it again."
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > _MAX_HEADER_BYTES:
                raise QuantUIError(f"{damaged} If it came from a git clone, run `git lfs pull` there.")
            entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        whole = 8 + length + end == path.stat().st_size
    except OSError as error:
        raise QuantUIError(f"{path} cannot be read ({error.strerror}). Download or copy it again.") from error
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise QuantUIError(damaged) from error
    if not whole:
        raise QuantUIError(damaged)
    return entries, 8 + length


def shard_names(folder: Path) -> list[str]:
    """The weight files that the folder should hold; none if it has neither a single file nor an index."""
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        return []
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise QuantUIError(f"{folder / INDEX_FILE} must list files in its own folder. Download the model again.")
    return sorted(set(weight_map.values()))


def read_headers(folder: Path) -> dict[str, TensorInfo]:
    tensors = {}
    for shard in shard_names(folder):
        for name, entry in read_header(folder / shard)[0].items():
            start, end = entry["data_offsets"]
            tensors[name] = TensorInfo(entry.get("dtype", ""), tuple(entry.get("shape", ())), end - start, shard)
    return tensors
