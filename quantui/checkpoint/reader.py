"""Lazy access to the tensors of a float or quantized checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from quantui.checkpoint import awq, compressed_tensors, fp8, gptq, model_classes
from quantui.checkpoint.dtypes import DTYPES
from quantui.checkpoint.encoding import encoded_modules, encoding_of, float_type, plain_tensors
from quantui.checkpoint.gguf import blocks
from quantui.checkpoint.gguf.header import read_gguf_header
from quantui.checkpoint.gguf.names import is_interleaved
from quantui.checkpoint.headers import read_header
from quantui.checkpoint.parts import Parts
from quantui.checkpoint.source import Source, fetch, inspect_source
from quantui.errors import QuantUIError
from quantui.progress import OnStep, ignore_steps
from quantui.weights import QuantizedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Decoder = Callable[[Parts], QuantizedWeight | Tensor]
_DECODERS: dict[str, Callable[..., Decoder]] = {
    "compressed-tensors": compressed_tensors.Decoder,
    "gptq": gptq.Decoder,
    "awq": awq.Decoder,
    "fp8": fp8.Decoder,
    "gguf": blocks.Decoder,
}


class Checkpoint:
    def __init__(self, source: Source) -> None:
        """A view of the source's folder. Tensors can be read once `fetch` has run."""
        encoding, settings = encoding_of(source)
        self._decode = _DECODERS[encoding](settings) if encoding in _DECODERS else None
        self._encoded = encoded_modules(source.tensors)
        self.source = source
        self.dtype = DTYPES[float_type(source)]
        self.name = source.name
        self.folder = source.folder
        self.config = source.config
        self.tensors = source.tensors
        self._gguf = read_gguf_header(source.gguf) if source.gguf else None
        self._offsets = self._gguf.offsets if self._gguf else {}
        self._latest: tuple[str, QuantizedWeight] | None = None

    @classmethod
    def open(
        cls,
        model: str | Path,
        revision: str | None = None,
        on_step: OnStep = ignore_steps,
        *,
        trust_remote_code: bool = False,
    ) -> Checkpoint:
        source = inspect_source(model, revision, trust_remote_code=trust_remote_code)
        checkpoint = cls(source)
        fetch(source, on_step)
        return checkpoint

    def float_names(self) -> list[str]:
        """The names of the same model's tensors in floats."""
        return [*plain_tensors(self.tensors), *(f"{module}.weight" for module in sorted(self._encoded))]

    def encodes(self, name: str) -> bool:
        """Whether this tensor of the float model is stored in a quantized format."""
        return name.endswith(".weight") and name.removesuffix(".weight") in self._encoded

    def tensor(self, name: str) -> Tensor:
        """One tensor as stored, or in float32 if it is encoded."""
        return self.dense(name.removesuffix(".weight")) if self.encodes(name) else self._stored(name)

    def _stored(self, name: str) -> Tensor:
        """Each tensor has its own mapping of the file, so dropping it gives the memory back."""
        path, offset = self._locate(name)
        info = self.tensors[name]
        try:
            # safetensors would parse the whole header again for each tensor, and a shard can hold thousands.
            mapped = torch.from_file(str(path), shared=False, size=offset + info.nbytes, dtype=torch.uint8)[offset:]
            dtype, shape = (torch.uint8, (info.shape[0], -1)) if info.in_blocks else (DTYPES[info.dtype], info.shape)
            tensor = (mapped.clone() if offset % dtype.itemsize else mapped).view(dtype).view(shape)
            if self._gguf and is_interleaved(name, self._gguf.architecture):
                return blocks.deinterleave(tensor, self._gguf.head_size)
            return tensor
        except (KeyError, RuntimeError, TypeError) as error:
            raise QuantUIError(f"{name} cannot be read from {path} ({error}). Download or copy it again.") from error

    def place(self, name: str) -> tuple[Path, int] | None:
        """The file that holds a tensor and where in it the tensor starts, unless it is encoded."""
        return None if self.encodes(name) else self._locate(name)

    def _locate(self, name: str) -> tuple[Path, int]:
        if name not in self.tensors:
            raise QuantUIError(f"{self.name} lacks the tensor {name}. Download or copy the model again.")
        path = self.folder / self.tensors[name].file
        if name not in self._offsets:
            entries, start = read_header(path)
            self._offsets |= {key: start + entry["data_offsets"][0] for key, entry in entries.items()}
        return path, self._offsets[name]

    def linear(self, module: str) -> QuantizedWeight | Tensor:
        """Dense if it is stored as floats, or if no `Scheme` describes it."""
        if module not in self._encoded:
            return self._stored(f"{module}.weight")
        if self._decode is None:
            raise QuantUIError(
                f"{module} is quantized, but the config of {self.name} has no quantization_config to say how. "
                "Put that back in config.json: it may be in quantize_config.json."
            )
        # Scoring asks for the head once for each slice of its rows.
        if self._latest and self._latest[0] == module:
            return self._latest[1]
        self._latest = None
        weight = self._decode(Parts(module, self.tensors, self._stored))
        if isinstance(weight, QuantizedWeight):
            self._latest = module, weight
        return weight

    def dense(self, module: str) -> Tensor:
        """A module's weight in float32, which the caller may change."""
        weight = self.linear(module)
        if isinstance(weight, QuantizedWeight):
            return weight.dequantize()
        return weight.to(torch.float32, copy=module not in self._encoded)

    def rows(self, module: str, rows: Tensor) -> Tensor:
        """Some rows of a table in float32, for indices of any shape. The others stay packed."""
        table = self.linear(module)
        if isinstance(table, QuantizedWeight):
            return table.take_rows(rows.flatten()).dequantize().unflatten(0, rows.shape)
        return table[rows].float()

    def model_config(self) -> PreTrainedConfig:
        """The config of the same model in floats."""
        return model_classes.model_config(self.source)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return model_classes.tokenizer(self.source)
