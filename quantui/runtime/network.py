"""Describes a checkpoint to the native engine, packing its weights on the way."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from quantui.checkpoint.reader import Checkpoint
from quantui.families.architecture import Experts, architecture_of
from quantui.families.layout import ATTENTION, EMBEDDING, FINAL_NORM, MLP, block_name
from quantui.families.tensors import head_name, read_bias, read_linear, read_tensor
from quantui.progress import OnStep
from quantui.runtime.footprint import head_scheme
from quantui.runtime.library import Head, Layer, Matrix, Mlp, Network, Table
from quantui.runtime.packing import Packer
from quantui.runtime.positions import attention_window, rope_frequencies
from quantui.weights import QuantizedWeight

_SAMPLE_RUNS, _SAMPLE_ROWS = 8, 64
_LARGEST_SPREAD = 4.0


class NetworkReader:
    def __init__(self, checkpoint: Checkpoint, packer: Packer) -> None:
        self._checkpoint, self._packer = checkpoint, packer
        self._config = checkpoint.model_config()
        self._shape = architecture_of(checkpoint.source)
        self._linear_shapes = self._shape.linear_shapes()
        self._weights_by_bits = Counter[int]()

    def read(self, context: int, on_step: OnStep) -> Network:
        shape, experts = self._shape, self._shape.experts
        frequencies, rope_scale = rope_frequencies(self._config, shape.head_dim, context)
        layers = (Layer * shape.blocks)()
        for index in range(shape.blocks):
            layers[index] = self._layer(index)
            on_step(index + 1, shape.blocks + 1)
        network = Network(
            layers=layers,
            blocks=shape.blocks,
            hidden=shape.hidden,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            experts_per_token=experts.per_token if experts else 0,
            normalize_shares=bool(experts and experts.normalized),
            norm_epsilon=self._config.rms_norm_eps,
            rope_scale=rope_scale,
            rope_frequencies=self._packer.floats(frequencies),
            final_norm=self._norm(FINAL_NORM, shape.hidden),
            embeddings=self._table(EMBEDDING),
            head=self._head(),
        )
        on_step(shape.blocks + 1, shape.blocks + 1)
        return network

    def _layer(self, index: int) -> Layer:
        block, shape = block_name(index), self._shape
        layer = Layer(
            *(self._linear(f"{block}.{name}") for name in ATTENTION.linears),
            attention_norm=self._norm(f"{block}.{ATTENTION.norm}", shape.hidden),
            mlp_norm=self._norm(f"{block}.{MLP.norm}", shape.hidden),
            window=attention_window(self._config, index),
        )
        if shape.model_type.startswith("qwen3"):
            layer.q_norm = self._norm(f"{block}.{ATTENTION.module}.q_norm", shape.head_dim)
            layer.k_norm = self._norm(f"{block}.{ATTENTION.module}.k_norm", shape.head_dim)
        if shape.experts and index in shape.experts.blocks:
            self._add_experts(layer, index, shape.experts)
        else:
            layer.mlp = self._mlp(f"{block}.{name}" for name in MLP.linears)
        return layer

    def _add_experts(self, layer: Layer, index: int, experts: Experts) -> None:
        names, hidden = experts.names, self._shape.hidden
        layer.router = self._linear(names.router(index), (experts.count, hidden))
        layer.experts = (Mlp * experts.count)(*(self._mlp(names.expert(index, each)) for each in range(experts.count)))
        if experts.shared_width:
            layer.mlp = self._mlp(names.shared_expert(index))
            layer.shared_gate = self._linear(names.shared_gate(index), (1, hidden))

    def _mlp(self, names: Iterable[str]) -> Mlp:
        return Mlp(*map(self._linear, names))

    def _linear(self, name: str, shape: tuple[int, int] | None = None) -> Matrix:
        rows, columns = shape or self._linear_shapes[name]
        weight = read_linear(self._checkpoint, name, (rows, columns))
        if isinstance(weight, QuantizedWeight):
            self._weights_by_bits[weight.scheme.bits] += rows * columns
        return self._packer.matrix(weight, read_bias(self._checkpoint, name, rows))

    def _head(self) -> Head:
        """A quantized model gets a rounded head, and keeps the exact rows for rescoring."""
        shape, name = self._shape, head_name(self._checkpoint)
        head = read_linear(self._checkpoint, name, (shape.vocab, shape.hidden))
        scheme = head_scheme(self._weights_by_bits.most_common(1)[0][0]) if self._weights_by_bits else None
        if isinstance(head, QuantizedWeight) or scheme is None or shape.hidden % scheme.group_size:
            return Head(self._packer.matrix(head))
        norm = read_tensor(self._checkpoint, f"{FINAL_NORM}.weight", (shape.hidden,))
        return self._packer.rounded_head(self._table(name), shape.vocab, scheme, *_head_basis(head, norm))

    def _table(self, module: str) -> Table:
        rows = read_tensor(self._checkpoint, f"{module}.weight", (self._shape.vocab, self._shape.hidden))
        return self._packer.table(rows, self._checkpoint.place(f"{module}.weight"))

    def _norm(self, module: str, size: int) -> int:
        return self._packer.floats(read_tensor(self._checkpoint, f"{module}.weight", (size,)))


def _head_basis(head: Tensor, final_norm: Tensor) -> tuple[Tensor, Tensor]:
    """What all rows share, and column scales that give finer steps to the channels that the final norm amplifies."""
    runs = head.tensor_split(_SAMPLE_RUNS)  # Scattered rows would bring most of a mapped file into memory.
    sample = torch.cat([run[len(run) // 2 :][:_SAMPLE_ROWS] for run in runs]).float()
    centre = sample.mean(0)
    spread = (final_norm.float().abs() / (sample - centre).square().mean(0).sqrt()).sqrt()
    return centre, (spread / spread.nanmedian()).nan_to_num(1.0).clamp(1 / _LARGEST_SPREAD, _LARGEST_SPREAD)
