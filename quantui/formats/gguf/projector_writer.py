"""Writes an `mmproj` file a tensor at a time. It appears whole or not at all."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGUFValueType
from torch import Tensor

from quantui.core.atomic_files import atomic_replace
from quantui.core.errors import QuantUIError
from quantui.formats.gguf.projector import Projector, data_bytes
from quantui.formats.gguf.towers import TowerTensor
from quantui.formats.writer import require_finite
from quantui.sources.dtypes import DTYPES


def write_projector(
    folder: Path, projector: Projector, model: Mapping[str, Any], read: Callable[[str], Tensor]
) -> None:
    """`model` has the language model's keys, and `read` gives a tensor of the source."""
    writer, draft = gguf.GGUFWriter(None, "clip"), folder / f"{projector.file}.new"
    keys = {key: value for key, value in model.items() if key.startswith("general.") and ".sampling." not in key}
    keys |= {"general.type": gguf.GGUFType.MMPROJ, "general.quantization_version": gguf.GGML_QUANT_VERSION}
    keys["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{projector.kind}"])
    for key, value in (keys | {f"clip.{key}": value for key, value in projector.tower.keys.items()}).items():
        writer.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    for name, tensor in projector.tower.tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(name, tensor.stored_shape, np.dtype(np.float32), data_bytes(tensor), kind)
    try:
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in projector.tower.tensors.values():
            writer.write_tensor_data(_converted(tensor, read(tensor.source)).flatten().view(torch.uint8).numpy())
    finally:
        writer.close()
    atomic_replace(draft, folder / projector.file)


def _converted(tensor: TowerTensor, values: Tensor) -> Tensor:
    if values.shape != tensor.shape:
        raise QuantUIError(
            f"{tensor.source} is {list(values.shape)} but the config says {list(tensor.shape)}. "
            "Download the model again, or choose another copy of it."
        )
    values = (tensor.change(values.float()) if tensor.change else values).to(DTYPES[tensor.kind])
    if tensor.shape:  # A bound to clip at may be infinite.
        require_finite(tensor.source, values)
    return values.contiguous()
