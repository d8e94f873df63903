"""Describes a checkpoint to the native engine, packing its weights on the way."""

from collections import Counter
from collections.abc import Iterable
from ctypes import Array

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.head import OutputHead, read_table
from quantui.backends.kernels import Kernels
from quantui.backends.library import Layer, LoadExpert, Matrix, Mlp, Network, Table
from quantui.backends.positions import attention_window, rope_frequencies
from quantui.core.progress import OnStep
from quantui.formats.reader import Checkpoint
from quantui.models.layout import ATTENTION, EMBEDDING, FINAL_NORM, MLP, Experts, block_name
from quantui.models.registry import model_spec
from quantui.models.tensors import head_name, read_bias, read_linear, read_tensor, row_reader


class NetworkReader:
    """A network keeps its reader, which loads any expert that was left for its first use."""

    def __init__(self, checkpoint: Checkpoint, packer: CachedPacker) -> None:
        self.failure: BaseException | None = None
        self._checkpoint, self._packer = checkpoint, packer
        self._config = checkpoint.model_config()
        self._shape = model_spec(checkpoint.source)
        self._linear_shapes = self._shape.linear_shapes()
        self._weights_by_bits = Counter[int]()
        self._experts: dict[int, Array[Mlp]] = {}
        table = self._shape.vocab, self._shape.hidden
        self.embed = row_reader(checkpoint, EMBEDDING, table) if checkpoint.encodes(f"{EMBEDDING}.weight") else None
        """Gives the rows of a quantized table, which the kernels cannot read for themselves."""

    def read(self, context: int, kernels: Kernels, on_step: OnStep) -> tuple[Network, OutputHead]:
        shape, experts = self._shape, self._shape.experts
        frequencies, rope_scale = rope_frequencies(self._config, shape.head_dim, context)
        layers = (Layer * shape.blocks)()
        for index in range(shape.blocks):
            layers[index] = self._layer(index)
            on_step(index + 1, shape.blocks + 1)
        table = shape.vocab, shape.hidden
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
            embeddings=Table() if self.embed else read_table(self._checkpoint, self._packer, EMBEDDING, table),
            load_expert=LoadExpert(self._load_in_pass),
        )
        bits = self._weights_by_bits.most_common(1)[0][0] if self._weights_by_bits else None
        norm = read_tensor(self._checkpoint, f"{FINAL_NORM}.weight", (shape.hidden,))
        head = OutputHead(self._checkpoint, self._packer, kernels, head_name(self._checkpoint), table, bits, norm)
        on_step(shape.blocks + 1, shape.blocks + 1)
        return network, head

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
        for matrix in (layer.q, layer.k, layer.v, layer.o, layer.mlp.gate, layer.mlp.up, layer.mlp.down):
            self._count(matrix)
        return layer

    def _add_experts(self, layer: Layer, index: int, experts: Experts) -> None:
        names, hidden = experts.names, self._shape.hidden
        layer.router = self._linear(names.router(index), (experts.count, hidden))
        layer.experts = self._experts[index] = (Mlp * experts.count)()
        for number in range(experts.count if self._packer.fits else 1):
            self._load_expert(index, number)
        self._count(self._experts[index][0].up, 3 * experts.count)
        if experts.shared_width:
            layer.mlp = self._mlp(names.shared_expert(index))
            layer.shared_gate = self._linear(names.shared_gate(index), (1, hidden))

    def _load_expert(self, index: int, number: int) -> None:
        assert self._shape.experts
        self._experts[index][number] = self._mlp(self._shape.experts.names.expert(index, number))

    def _load_in_pass(self, index: int, number: int) -> None:
        try:
            self._load_expert(index, number)
        except BaseException as error:  # It cannot cross native code, which gives up the pass instead.
            self.failure = error

    def _mlp(self, names: Iterable[str]) -> Mlp:
        return Mlp(*map(self._linear, names))

    def _linear(self, name: str, shape: tuple[int, int] | None = None) -> Matrix:
        checkpoint, size = self._checkpoint, shape or self._linear_shapes[name]
        return self._packer.named(
            name, size, lambda: (read_linear(checkpoint, name, size), read_bias(checkpoint, name, size[0]))
        )

    def _count(self, matrix: Matrix, copies: int = 1) -> None:
        if matrix.bits:
            self._weights_by_bits[matrix.bits] += copies * matrix.rows * matrix.columns

    def _norm(self, module: str, size: int) -> int:
        return self._packer.floats(read_tensor(self._checkpoint, f"{module}.weight", (size,)))
