"""What a survey finds out about a model: where its parts are, in transformers' modules and on disk."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

Shape = tuple[int, ...]


class Fused(NamedTuple):
    """An expert's place in a tensor that holds them all."""

    tensor: str
    number: int
    rows: range


class Stored(NamedTuple):
    """A linear that is quantized."""

    module: str
    """Its name in a result and, unless it is `fused`, in the source."""
    shape: tuple[int, int]
    transposed: bool = False
    """Whether its floats lie as [columns, rows]."""
    fused: Fused | None = None


class Converted(NamedTuple):
    """A parameter that one of transformers' converters makes from other tensors."""

    converter: int
    target: str
    sources: tuple[tuple[str, str], ...]
    """Each tensor's name, and the pattern that it matched."""


class Stage(NamedTuple):
    """Linears that read the same input, or one module of experts. Paths are relative to the block."""

    paths: tuple[str, ...]
    norm: str | None = None
    """The module whose output they read, if it has a weight for each channel."""


class Caching(Enum):
    """What a model's cache can take once it holds something."""

    ANY_LENGTH = 1
    ONE_TOKEN = 2
    NOTHING = 3


@dataclass(frozen=True, kw_only=True)
class Structure:
    """A path is a name in transformers' model, which may differ from the name on disk."""

    blocks: str
    """The path of the list of blocks."""
    stages: tuple[tuple[Stage, ...], ...]
    """Each block's, in the order in which they run."""
    linears: dict[str, Stored]
    experts: dict[str, list[tuple[Stored, ...]]]
    """By the path of their module: each expert's gate, up and down, or up and down."""
    experts_per_token: int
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
    fused_floats: tuple[Stored, ...]
    """Where each expert's linears lie in floats, if the source or transformers keeps them together."""

    @property
    def head_module(self) -> str:
        """The head's name on disk."""
        return str(self.tensors[f"{self.head}.weight"]).removesuffix(".weight")

    def block_linears(self, index: int) -> list[list[Stored]]:
        """For each stage that is not of experts."""
        stages = ([f"{self.blocks}.{index}.{path}" for path in stage.paths] for stage in self.stages[index])
        return [[self.linears[path] for path in paths] for paths in stages if paths[0] in self.linears]

    def block_experts(self, index: int) -> list[tuple[Stored, ...]]:
        paths = (f"{self.blocks}.{index}.{stage.paths[0]}" for stage in self.stages[index])
        return [expert for path in paths for expert in self.experts.get(path, ())]

    def all_linears(self) -> list[Stored]:
        blocks = (self.block_linears(index) + self.block_experts(index) for index in range(len(self.stages)))
        return [stored for block in blocks for group in block for stored in group]
