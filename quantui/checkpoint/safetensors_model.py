"""Writes a model as safetensors shards and a config, in any of the formats that use them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field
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


@dataclass(frozen=True)
class Linears:
    """What a config must tell a loader about a model's linears, by their names on disk."""

    quantizable: Collection[str]
    floats: Sequence[str] = ()
    """Those that are never quantized, also under any other name that a loader gives them."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A loader's name for a quantizable one, where it differs."""
    transposed: Collection[str] = ()
    """Those whose floats are stored as [columns, rows]."""


class SafetensorsModel:
    def __init__(self, folder: Path, format: str, source: Source, linears: Linears) -> None:
        self._folder, self._format, self._linears = folder, format, linears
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
                if name.endswith(".weight") and module in self._linears.quantizable:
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
            aliases = self._linears.aliases
            schemes = self._schemes | {aliases[name]: own for name, own in self._schemes.items() if name in aliases}
            floats = [*self._linears.floats, *self._floats, *filter(None, map(aliases.get, self._floats))]
            self._config["quantization_config"] = _CONFIGS[self._format](schemes, floats)
        if self._format == "gptq":
            write_json(self._folder / "quantize_config.json", self._config["quantization_config"])
        write_json(self._folder / "config.json", self._config)

    def _encode(self, module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        if self._format == "float":
            floats = narrowest_exact(weight.dequantize(), self._dtype)
            return {f"{module}.weight": floats.T if module in self._linears.transposed else floats}
        if self._format == "compressed-tensors":
            return compressed_tensors.to_tensors(module, weight, self._dtype)
        return (gptq if self._format == "gptq" else awq).to_tensors(module, weight)
