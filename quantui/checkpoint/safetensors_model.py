"""Writes a model as safetensors shards and a config, in any of the formats that use them."""

from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor

from quantui.checkpoint import awq, compressed_tensors, gptq
from quantui.checkpoint.dtypes import DTYPES
from quantui.checkpoint.encoding import float_type
from quantui.checkpoint.parts import narrowest_exact
from quantui.checkpoint.source import Source
from quantui.checkpoint.writer import CheckpointWriter, write_json
from quantui.scheme import Scheme
from quantui.weights import QuantizedWeight

_CONFIGS = {"compressed-tensors": compressed_tensors.to_config, "gptq": gptq.to_config, "awq": awq.to_config}


class SafetensorsModel:
    def __init__(self, folder: Path, format: str, source: Source, blocks: str) -> None:
        """`blocks` is how the names of the tensors in the model's blocks begin."""
        self._folder, self._format, self._blocks = folder, format, blocks
        self._config, self._dtype = source.float_config(), DTYPES[float_type(source)]
        self._shards = CheckpointWriter(folder)
        self._schemes: dict[str, Scheme] = {}
        self._floats: list[str] = []

    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        stored: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if isinstance(tensor, QuantizedWeight):
                self._schemes[module] = tensor.scheme
                stored |= self._encode(module, tensor)
            else:
                stored[name] = tensor
                if tensor.ndim == 2 and name.startswith(self._blocks) and name.endswith(".weight"):
                    self._floats.append(module)
        self._shards.add(stored)

    def commit(self) -> dict[str, Any]:
        schemes = {module: astuple(scheme) for module, scheme in self._schemes.items()}
        return {"parts": self._shards.commit(), "schemes": schemes, "floats": list(self._floats)}

    def rewind(self, state: Mapping[str, Any]) -> None:
        self._shards.rewind(state["parts"])
        self._schemes = {module: Scheme(*scheme) for module, scheme in state["schemes"].items()}
        self._floats = list(state["floats"])

    def finish(self) -> None:
        self._shards.finish()
        if self._format != "float":
            self._config["quantization_config"] = _CONFIGS[self._format](self._schemes, self._floats)
        if self._format == "gptq":
            write_json(self._folder / "quantize_config.json", self._config["quantization_config"])
        write_json(self._folder / "config.json", self._config)

    def _encode(self, module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        if self._format == "float":
            return {f"{module}.weight": narrowest_exact(weight.dequantize(), self._dtype)}
        if self._format == "compressed-tensors":
            return compressed_tensors.to_tensors(module, weight, self._dtype)
        return (gptq if self._format == "gptq" else awq).to_tensors(module, weight)
