"""A dense model's weights as the checkpoint has them, gathered the way that a stage runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.backends.placement import Demand, demand, shared_scheme
from quantui.backends.positions import attention_window, rope_frequencies
from quantui.core.ggml_types import GgmlScheme
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.layout import ATTENTION, BRANCHES, EMBEDDING, FINAL_NORM, MLP, block_name
from quantui.models.registry import model_spec
from quantui.models.running_types import BLOCKS_RUN_AS
from quantui.models.tensors import head_name, read_bias, read_linear, read_tensor, row_reader


@dataclass(frozen=True)
class Stack:
    """Linears that share an input, and so run as one."""

    parts: Sequence[QuantizedWeight | Tensor]
    biases: Sequence[Tensor | None]
    gated: bool = False
    """Whether the output is `silu(first) * second`."""


@dataclass(frozen=True)
class Block:
    attention_norm: Tensor
    qkv: Stack
    head_norms: Tensor | None
    """[2, head size]: of queries, then of keys."""
    window: int
    """The positions that a token sees, its own included."""
    output: Stack
    mlp_norm: Tensor
    gate_up: Stack
    down: Stack


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rotations: Tensor
    """[context, head size]: each position's cosines, then its sines."""

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return blocks, 2, self.kv_heads, len(self.rotations), self.head_dim


def scheme_of(weight: QuantizedWeight | Tensor) -> IntScheme | None:
    if isinstance(weight, Tensor):
        return None
    return BLOCKS_RUN_AS if isinstance(weight.scheme, GgmlScheme) else weight.int_scheme


class BlockReader:
    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        self._checkpoint, self._context, self._config = checkpoint, context, checkpoint.model_config()
        self.shape = model_spec(checkpoint.source)

    def geometry(self) -> Geometry:
        shape = self.shape
        frequencies, scale = rope_frequencies(self._config, shape.head_dim, self._context)
        angles = torch.arange(self._context)[:, None] * frequencies
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * scale
        return Geometry(shape.heads, shape.kv_heads, shape.head_dim, self._config.rms_norm_eps, rotations)

    def demand(self) -> Demand:
        """By the widths that the linears really have, which a size target makes differ."""
        schemes: dict[str, IntScheme | None] = {}
        for block in map(block_name, range(self.shape.blocks)):
            for names in (names for branch in BRANCHES for names in (branch.in_projs, (branch.out_proj,))):
                scheme = shared_scheme([scheme_of(self._checkpoint.linear(f"{block}.{name}")) for name in names])
                schemes |= {f"{block}.{name}": scheme for name in names}
        return demand(self.shape, schemes, self._context)

    def block(self, index: int) -> Block:
        block, shape, shapes = block_name(index), self.shape, self.shape.block_shapes()

        def stack(names: Sequence[str], gated: bool = False) -> Stack:
            parts = [read_linear(self._checkpoint, f"{block}.{name}", shapes[name]) for name in names]
            return Stack(
                parts, [read_bias(self._checkpoint, f"{block}.{name}", shapes[name][0]) for name in names], gated
            )

        head_norms = (self._norm(f"{block}.{ATTENTION.module}.{kind}_norm", shape.head_dim) for kind in "qk")
        return Block(
            attention_norm=self._norm(f"{block}.{ATTENTION.norm}", shape.hidden),
            qkv=stack(ATTENTION.in_projs),
            head_norms=torch.stack(list(head_norms)) if shape.model_type == "qwen3" else None,
            window=attention_window(self._config, index) or self._context,
            output=stack([ATTENTION.out_proj]),
            mlp_norm=self._norm(f"{block}.{MLP.norm}", shape.hidden),
            gate_up=stack(MLP.in_projs, gated=True),
            down=stack([MLP.out_proj]),
        )

    def embeddings(self) -> Callable[[list[int]], Tensor]:
        return row_reader(self._checkpoint, EMBEDDING, (self.shape.vocab, self.shape.hidden))

    def final_norm(self) -> Tensor:
        return self._norm(FINAL_NORM, self.shape.hidden)

    def head(self) -> Stack:
        size = self.shape.vocab, self.shape.hidden
        return Stack([read_linear(self._checkpoint, head_name(self._checkpoint), size)], [None])

    def _norm(self, module: str, size: int) -> Tensor:
        return read_tensor(self._checkpoint, f"{module}.weight", (size,)).float()
