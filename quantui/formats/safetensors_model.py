"""Writes a model as safetensors shards and a config, in any of the formats that use them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.formats import awq, compressed_tensors, gptq
from quantui.formats.encoding import float_type
from quantui.formats.fused_experts import FusedExperts
from quantui.formats.module_names import float_matrices, name_floats
from quantui.formats.parts import narrowest_exact
from quantui.formats.writer import CheckpointWriter, write_json
from quantui.models.structure import Stored
from quantui.sources.dtypes import DTYPES
from quantui.sources.headers import read_header
from quantui.sources.saved_config import saved_config
from quantui.sources.source import Source


@dataclass(frozen=True)
class Linears:
    """What the tensors do not show about a model's linears. Keys are their names on disk."""

    blocks: str = "model.layers"
    """The path of the list of blocks in transformers' model."""
    floats: Sequence[str] = ()
    """The paths there of those that are never quantized."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The path of a quantizable one, where it differs."""
    transposed: Collection[str] = ()
    """Those whose floats are stored as [columns, rows]."""
    fused: Mapping[str, Stored] = field(default_factory=dict)
    """Experts whose floats are stored together."""


class SafetensorsModel:
    def __init__(self, folder: Path, format: str, source: Source, linears: Linears) -> None:
        self._folder, self._format, self._linears = folder, format, linears
        self._source, self._dtype = source, DTYPES[float_type(source)]
        self._shards = CheckpointWriter(folder)
        self._schemes: dict[str, IntScheme] = {}
        self._fused = linears.fused if format == "float" else {}
        self._experts = FusedExperts(folder, self._fused, self._dtype)

    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        stored: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if module in self._fused:
                stored |= self._experts.add(module, tensor if isinstance(tensor, Tensor) else tensor.dequantize())
            elif isinstance(tensor, QuantizedWeight):
                self._schemes[module] = tensor.scheme
                stored |= self._encode(module, tensor)
            else:
                stored[name] = tensor
        self._shards.add(stored)

    def commit(self) -> dict[str, Any]:
        schemes = {module: astuple(scheme) for module, scheme in self._schemes.items()}
        return {"parts": self._shards.commit(), "schemes": schemes, "fuses": bool(self._fused)}

    def rewind(self, state: Mapping[str, Any]) -> None:
        self._shards.rewind(state["parts"])
        self._schemes = {module: IntScheme(*scheme) for module, scheme in state["schemes"].items()}
        if not state.get("fuses"):  # A job begun with its experts apart must end so.
            self._fused = {}
        self._experts = FusedExperts(self._folder, self._fused, self._dtype)

    def finish(self) -> None:
        self._shards.finish()
        config = saved_config(self._source)
        if self._format != "float":
            config["quantization_config"] = self._quantization_config()
        if self._format == "gptq":
            write_json(self._folder / "quantize_config.json", config["quantization_config"])
        write_json(self._folder / "config.json", config)

    def _quantization_config(self) -> dict[str, Any]:
        aliases = self._linears.aliases
        schemes = self._schemes | {aliases[name]: own for name, own in self._schemes.items() if name in aliases}
        headers = (read_header(shard)[0] for shard in self._folder.glob("*.safetensors"))
        written = float_matrices({name: entry["shape"] for header in headers for name, entry in header.items()})
        floats = name_floats([*written, *filter(None, map(aliases.get, written)), *self._linears.floats], schemes)
        if self._format == "gptq":
            return gptq.to_config(schemes, floats, self._linears.blocks)
        return (awq if self._format == "awq" else compressed_tensors).to_config(schemes, floats)

    def _encode(self, module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        if self._format == "float":
            floats = narrowest_exact(weight.dequantize(), self._dtype)
            return {f"{module}.weight": floats.T if module in self._linears.transposed else floats}
        if self._format == "compressed-tensors":
            return compressed_tensors.to_tensors(module, weight, self._dtype)
        return (gptq if self._format == "gptq" else awq).to_tensors(module, weight)
