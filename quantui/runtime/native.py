"""The native backends: describes a checkpoint to the engine, which then runs whole decoder steps."""

import ctypes
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedConfig

from quantui.checkpoint.reader import Checkpoint
from quantui.errors import QuantUIError
from quantui.families.architecture import describe
from quantui.families.layout import EMBEDDING, FINAL_NORM, block_name
from quantui.progress import OnStep
from quantui.runtime.decoder import Logits
from quantui.runtime.engine import Engine
from quantui.runtime.library import Cache, Element, Layer, Network, native_library
from quantui.runtime.tensors import head_name, read_linear, read_tensor, rotary_embedding
from quantui.scheme import Scheme
from quantui.weights import QuantizedWeight

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MAX_HEAD_DIM = 256  # kMaxHeadDim in kernels/types.h.
HEAD_GROUP = 32


def native_obstacle(config: PreTrainedConfig) -> str:
    """Why the engine cannot run this model, or an empty string."""
    if config.model_type not in _FAMILIES:
        return f"The engine does not know the {config.model_type} family."
    if (rope_type := config.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        return f"The engine does not have {rope_type} RoPE scaling."
    if config.hidden_act not in ("silu", "swish"):
        return f"The engine does not have the {config.hidden_act} activation."
    head_dim = describe(config.to_dict()).head_dim
    if head_dim > _MAX_HEAD_DIM or head_dim % 2:
        return f"The engine needs attention heads of an even width up to {_MAX_HEAD_DIM}, not {head_dim}."
    return ""


class NativeDecoder:
    def __init__(self, checkpoint: Checkpoint, path: str, context: int, threads: int, on_step: OnStep) -> None:
        library = native_library()
        if isinstance(library, str):
            raise QuantUIError(library)
        self._engine = Engine(library, path, threads)
        self._network = _NetworkReader(checkpoint, self._engine).read(on_step)
        self._cache = Cache(self._engine.reserve(library.quantui_cache_bytes(self._network, context)), context)

    def forward(self, tokens: Sequence[int], position: int, outputs: int) -> Logits:
        vocab = self._network.head.rows
        if not (0 <= position <= self._cache.capacity - len(tokens) and 0 <= outputs <= len(tokens)):
            raise ValueError(f"{len(tokens)} tokens and {outputs} outputs at position {position} do not fit.")
        if min(tokens) < 0 or max(tokens) >= vocab:
            raise ValueError("A token lies outside the vocabulary.")
        ids = (ctypes.c_int * len(tokens))(*tokens)
        logits = np.empty((outputs, vocab), np.float32)
        self._engine.call("decode", self._network, self._cache, position, ids, len(ids), logits.ctypes.data, outputs)
        return logits


class _NetworkReader:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._checkpoint, self._engine = checkpoint, engine
        self._config = checkpoint.model_config()
        self._shape = describe(checkpoint.config)
        self._linear_shapes = self._shape.linear_shapes()

    def read(self, on_step: OnStep) -> Network:
        shape, rotary = self._shape, rotary_embedding(self._config)
        if rotary.inv_freq.shape != (shape.head_dim // 2,):
            raise QuantUIError("The attention settings in config.json contradict each other. Restore the original.")
        layers = (Layer * shape.blocks)()
        for index in range(shape.blocks):
            layers[index] = self._layer(index)
            on_step(index + 1, shape.blocks + 1)
        embeddings = read_tensor(self._checkpoint, f"{EMBEDDING}.weight", (shape.vocab, shape.hidden))
        network = Network(
            layers=layers,
            blocks=shape.blocks,
            hidden=shape.hidden,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            norm_epsilon=self._config.rms_norm_eps,
            rope_scale=rotary.attention_scaling,
            rope_frequencies=self._engine.floats(rotary.get_buffer("inv_freq")),
            final_norm=self._vector(FINAL_NORM, shape.hidden),
            embeddings=self._engine.table(embeddings),
        )
        self._add_head(network, Element(min(layer.down_proj.element for layer in layers)))
        on_step(shape.blocks + 1, shape.blocks + 1)
        return network

    def _layer(self, index: int) -> Layer:
        prefix, shape = f"{block_name(index)}.", self._shape
        layer = Layer(
            attention_norm=self._vector(prefix + "input_layernorm", shape.hidden),
            mlp_norm=self._vector(prefix + "post_attention_layernorm", shape.hidden),
            window=self._window(index),
        )
        if shape.model_type == "qwen3":
            layer.q_norm = self._vector(prefix + "self_attn.q_norm", shape.head_dim)
            layer.k_norm = self._vector(prefix + "self_attn.k_norm", shape.head_dim)
        for name, (rows, columns) in self._linear_shapes.items():
            if name.startswith(prefix):
                weight = read_linear(self._checkpoint, name, (rows, columns))
                has_bias = f"{name}.bias" in self._checkpoint.tensors
                bias = read_tensor(self._checkpoint, f"{name}.bias", (rows,)) if has_bias else None
                setattr(layer, name.rpartition(".")[2], self._engine.pack(weight, bias))
        return layer

    def _window(self, index: int) -> int:
        config = self._config
        if config.model_type == "llama":
            return 0
        slides = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
        return min(config.sliding_window or 0, self._shape.max_positions) if slides else 0

    def _add_head(self, network: Network, narrowest: Element) -> None:
        """A quantized model gets a head as narrow as its blocks, and keeps the exact rows for rescoring."""
        shape = self._shape
        head = read_linear(self._checkpoint, head_name(self._checkpoint), (shape.vocab, shape.hidden))
        if isinstance(head, QuantizedWeight) or narrowest > Element.INT8 or shape.hidden % HEAD_GROUP:
            network.head = self._engine.pack(head)
        else:
            network.head = self._engine.pack_rounded(head, Scheme(4 if narrowest == Element.INT4 else 8, HEAD_GROUP))
            network.exact_head = self._engine.table(head)

    def _vector(self, module: str, size: int) -> int:
        return self._engine.floats(read_tensor(self._checkpoint, f"{module}.weight", (size,)))
