"""The one description of a model: its sizes, each block's sublayers, and its graph of operations."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantui.models.graph import Graph
from quantui.models.layout import ATTENTION, MLP, Experts
from quantui.models.rope import steady_positions, stretched
from quantui.models.structure import Structure
from quantui.models.sublayers import StoredLinear, Sublayer

GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
MAX_BLOCKS = 1024
MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    stated_positions: int
    """The config's maximum, which RoPE scaling may stretch."""
    tied: bool
    rope: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """As transformers' `config.rope_parameters`."""
    sublayers: tuple[tuple[Sublayer, ...], ...] = ()
    """Each block's, in the order in which they run. Only a traced one has their folds and skips."""
    experts_per_token: int = 0
    graph: Graph | str = field(default="It is not described.", hash=False, compare=False)
    """What QuantUI's own decoders run, or why they cannot."""
    like_llama: bool = False
    """Whether its parts are where `layout` says."""
    experts: Experts | None = None
    """If it is like Llama."""
    routers: tuple[str, ...] = ()
    """Their paths in transformers' model, if it was not traced."""
    prediction_layer: Graph | None = field(default=None, hash=False, compare=False)
    """Its multi-token-prediction layer, if the checkpoint holds one that the native decoder can run."""
    structure: Structure | None = None
    """If it was traced."""

    @functools.cached_property
    def unfused(self) -> Mapping[str, str]:
        """Each tensor that holds many experts, and the first of the weights that a result has in its place."""
        linears = self.all_linears()
        return {own.fused.tensor: f"{own.module}.weight" for own in linears if own.fused and own.fused.number == 0}

    @property
    def max_positions(self) -> int:
        return stretched(self.stated_positions, self.rope)

    @property
    def steady_positions(self) -> int | None:
        return steady_positions(self.stated_positions, self.rope)

    @property
    def has_experts(self) -> bool:
        return any(each.experts for block in self.sublayers for each in block)

    def all_linears(self) -> list[StoredLinear]:
        return [stored for block in self.sublayers for each in block for stored in each.all_linears()]

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of each linear in one dense block of a family like Llama."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = [(queries, self.hidden), (keys, self.hidden), (keys, self.hidden), (self.hidden, queries)]
        mlp = [(self.intermediate, self.hidden)] * 2 + [(self.hidden, self.intermediate)]
        return dict(zip((*ATTENTION.linears, *MLP.linears), attention + mlp, strict=True))

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of every linear in the blocks, by full name. Routers and their like are left out."""
        return {stored.module: stored.shape for stored in self.all_linears()}
