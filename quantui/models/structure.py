"""What tracing finds out about a model: where its parts are, in transformers' modules and on disk."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from quantui.models.sublayers import StoredLinear

Shape = tuple[int, ...]


class Converted(NamedTuple):
    """A parameter that one of transformers' converters makes from other tensors."""

    converter: int
    target: str
    sources: tuple[tuple[str, str], ...]
    """Each tensor's name, and the pattern that it matched."""


class Caching(Enum):
    """What a model's cache can take once it holds something."""

    ANY_LENGTH = 1
    ONE_TOKEN = 2
    NOTHING = 3


@dataclass(frozen=True, kw_only=True)
class Structure:
    """A path is a name in transformers' model, which may differ from the name on disk."""

    text_config: dict[str, Any]
    """The text model's config, with transformers' defaults."""
    blocks: str
    """The path of the list of blocks."""
    direct: bool
    """Whether a block can be called on a batch of hidden states, with no need for the rest of the model."""
    block_arity: int
    """The length of the tuple that a block returns, or 0 for a bare tensor."""
    differentiable: bool
    """Whether it has a backward pass that is quick enough to use."""
    linears: dict[str, StoredLinear]
    experts: dict[str, list[tuple[StoredLinear, ...]]]
    """By the path of their module: each expert's gate, up and down, or up and down."""
    tensors: dict[str, str | Converted]
    """Where every parameter and buffer that text needs comes from, by path."""
    tables: tuple[str, ...]
    """Embeddings, which are read a row at a time."""
    whole_tables: tuple[str, ...]
    """Those of them that the model also reads whole."""
    head: str
    logit_scale: float
    logit_cap: float | None
    carries_more: bool
    """Whether blocks hand on more than one hidden state."""
    stream_width: int
    """Floats that they hand on for each token."""
    caching: Caching
    cache_bytes_per_token: int
    float_weights: int
    """How many weights text needs beside the quantized linears, the tables and the head."""
    float_linears: tuple[str, ...]
    """The path of every other linear and router, the vision part's included."""
    unquantized: tuple[str, ...]
    """Those of them in the blocks that are neither routers nor small."""
    transformers_reads_experts: bool
    """Whether it joins experts that are stored apart."""
    transformers_obstacles: dict[str, str]
    """By format, why it cannot load the linears."""
    fused_floats: tuple[StoredLinear, ...]
    """Where each expert's linears lie in floats, if the source or transformers keeps them together."""

    @property
    def head_module(self) -> str:
        """The head's name on disk."""
        return str(self.tensors[f"{self.head}.weight"]).removesuffix(".weight")
