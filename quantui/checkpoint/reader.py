"""Lazy access to the tensors of a float or quantized checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from quantui.checkpoint import compressed_tensors
from quantui.checkpoint.dtypes import DTYPES
from quantui.checkpoint.headers import read_header
from quantui.checkpoint.source import Source, fetch, inspect_source
from quantui.errors import QuantUIError
from quantui.progress import OnStep, ignore_steps
from quantui.weights import QuantizedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class Checkpoint:
    def __init__(self, source: Source) -> None:
        """A view of the source's folder. Tensors can be read once `fetch` has run."""
        if source.quantized:
            compressed_tensors.check_config(source.config["quantization_config"])
        self.name = source.name
        self.folder = source.folder
        self.config = source.config
        self.tensors = source.tensors
        self._offsets: dict[str, int] = {}

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None, on_step: OnStep = ignore_steps) -> Checkpoint:
        source = inspect_source(model, revision)
        checkpoint = cls(source)
        fetch(source, on_step)
        return checkpoint

    def tensor(self, name: str) -> Tensor:
        """One tensor as stored. Each has its own mapping of the file, so dropping it gives the memory back."""
        path, offset = self.place(name)
        info = self.tensors[name]
        try:
            # safetensors would parse the whole header again for each tensor, and a shard can hold thousands.
            mapped = torch.from_file(str(path), shared=False, size=offset + info.nbytes, dtype=torch.uint8)[offset:]
            dtype = DTYPES[info.dtype]
            return (mapped.clone() if offset % dtype.itemsize else mapped).view(dtype).view(info.shape)
        except (KeyError, RuntimeError, TypeError) as error:
            raise QuantUIError(f"{name} cannot be read from {path} ({error}). Download or copy it again.") from error

    def place(self, name: str) -> tuple[Path, int]:
        """The file that holds a tensor, and where in it the tensor starts."""
        if name not in self.tensors:
            raise QuantUIError(f"{self.name} lacks the tensor {name}. Download or copy the model again.")
        path = self.folder / self.tensors[name].file
        if name not in self._offsets:
            entries, start = read_header(path)
            self._offsets |= {key: start + entry["data_offsets"][0] for key, entry in entries.items()}
        return path, self._offsets[name]

    def linear(self, module: str) -> QuantizedWeight | Tensor:
        if f"{module}.weight_packed" not in self.tensors:
            return self.tensor(f"{module}.weight")
        scheme = compressed_tensors.scheme_of(module, self.config.get("quantization_config") or {})
        return compressed_tensors.from_tensors(module, scheme, self.tensor)

    def dense(self, module: str) -> Tensor:
        """A module's weight in float32, which the caller may change."""
        weight = self.linear(module)
        return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.to(torch.float32, copy=True)

    def model_config(self) -> PreTrainedConfig:
        """The config of the same model in floats."""
        from transformers import AutoConfig

        settings = {key: value for key, value in self.config.items() if key != "quantization_config"}
        try:
            return AutoConfig.for_model(**settings)
        except Exception as error:  # Each config class validates in its own way.
            raise QuantUIError(f"transformers refuses the config of {self.name}: {error} Mend config.json.") from error

    def tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        remedy = "Put the original model's tokenizer files beside its weights."
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise QuantUIError(f"{self.name} has no tokenizer. {remedy}")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise QuantUIError(f"The tokenizer of {self.name} cannot be loaded: {error} {remedy}") from error
