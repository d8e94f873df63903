"""A result in safetensors, planned or written, as a runtime's rules see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantui.core.scheme import IntScheme
from quantui.models.structure import Structure


@dataclass(frozen=True)
class Export:
    format: str
    config: Mapping[str, Any]
    structure: Structure | None
    """Of a family that the engine does not know."""
    packed: Mapping[str, IntScheme]
    """By each linear's name on disk."""
    schemes: set[IntScheme]
    """Those in use. A plan with a size target has all that may be, and the first for every linear."""
    floats: Sequence[str] | None = None
    """The other matrices, once it is written. Only then does `config` describe its quantization."""

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config.get("quantization_config") or {}

    @property
    def mixed(self) -> bool:
        return len(self.schemes) > 1

    @property
    def float_experts_apart(self) -> bool:
        return any(".experts.0." in module for module in self.floats or ())
