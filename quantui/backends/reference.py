"""The `torch` backend: transformers' own model in float32, with each weight widened only while it is in use."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from quantui.backends.decoder import Logits, Step
from quantui.backends.positions import rope_frequencies
from quantui.core.progress import OnStep
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.layout import EMBEDDING, block_name
from quantui.models.spec import model_spec
from quantui.models.tensors import head_name, read_bias, read_linear, read_tensor
from quantui.sources.model_classes import empty_model

_SLAB_WEIGHTS = 1 << 19  # Widened at a time: few enough to stay in the CPU's cache.


class SlabLinear(nn.Module):
    def __init__(self, weight: QuantizedWeight | Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._rows, columns = weight.shape
        self._step = max(16, _SLAB_WEIGHTS // columns)
        self._bias = bias
        self._weight = _Codes(weight) if isinstance(weight, QuantizedWeight) else weight

    def forward(self, inputs: Tensor) -> Tensor:
        slabs = (self._weight[row : row + self._step].float() for row in range(0, self._rows, self._step))
        outputs = torch.cat([nn.functional.linear(inputs, slab) for slab in slabs], dim=-1)
        return outputs if self._bias is None else outputs + self._bias


class _Codes:
    """A quantized weight that widens quickly: narrow codes lie with a group's two halves in a byte's two nibbles."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self._scheme, self._scales, self._zeros = weight.int_scheme, weight.scales[..., None], weight.zeros
        self._bytes = weight.codes().unflatten(1, (-1, weight.scheme.group_size))
        if weight.scheme.bits <= 4:
            low, high = self._bytes.chunk(2, dim=-1)
            self._bytes = low | high << 4

    def __getitem__(self, rows: slice) -> Tensor:
        stored = self._bytes[rows]
        codes = torch.cat([stored & 15, stored >> 4], dim=-1) if self._scheme.bits <= 4 else stored
        zeros = self._scheme.mid_code if self._zeros is None else self._zeros[rows, :, None].float()
        return codes.float().sub_(zeros).mul_(self._scales[rows]).flatten(1)


class _SlabExperts(nn.Module):
    """Stands in for transformers' fused experts, and reads each from its own linears."""

    def __init__(self, experts: list[list[SlabLinear]], activation: nn.Module) -> None:
        super().__init__()
        self._experts, self._activation = experts, activation

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            (tokens, ranks), (gate, up, down) = torch.where(chosen == number), self._experts[number]
            inner = self._activation(gate(hidden[tokens])) * up(hidden[tokens])
            mixed[tokens] += down(inner) * shares[tokens, ranks, None]
        return mixed


class _Rotary(nn.Module):
    def __init__(self, frequencies: Tensor, scale: float) -> None:
        super().__init__()
        self._frequencies, self._scale = frequencies.repeat(2), scale

    def forward(self, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[..., None] * self._frequencies
        return angles.cos() * self._scale, angles.sin() * self._scale


class TorchDecoder:
    def __init__(self, checkpoint: Checkpoint, context: int, threads: int, on_step: OnStep) -> None:
        torch.set_num_threads(threads)
        config, shape = checkpoint.model_config(), model_spec(checkpoint.source)
        self._body = empty_model(checkpoint.source).model
        table_shape = (config.vocab_size, config.hidden_size)
        self._embeddings = read_tensor(checkpoint, f"{EMBEDDING}.weight", table_shape)
        self._head = SlabLinear(read_linear(checkpoint, head_name(checkpoint), table_shape), None)
        self._body.embed_tokens = None
        self._body.rotary_emb = _Rotary(*rope_frequencies(config, shape.head_dim, context))

        def linear(name: str, size: Sequence[int]) -> SlabLinear:
            return SlabLinear(read_linear(checkpoint, name, size), read_bias(checkpoint, name, size[0]))

        shapes, experts = shape.linear_shapes(), shape.experts
        for index, block in enumerate(self._body.layers):
            for name, module in list(block.named_modules()):
                if isinstance(module, nn.Linear):
                    block.set_submodule(name, linear(f"{block_name(index)}.{name}", module.weight.shape))
            if experts and index in experts.blocks:
                names = (experts.names.expert(index, number) for number in range(experts.count))
                linears = [[linear(name, shapes[name]) for name in own] for own in names]
                block.mlp.experts = _SlabExperts(linears, block.mlp.experts.act_fn)
                router = read_linear(checkpoint, experts.names.router(index), block.mlp.gate.weight.shape)
                dense = router.dequantize() if isinstance(router, QuantizedWeight) else router.float()
                block.mlp.gate.weight = nn.Parameter(dense)
            on_step(index + 1, shape.blocks)
        norms = {
            name: read_tensor(checkpoint, f"model.{name}", parameter.shape).float()
            for name, parameter in self._body.named_parameters()
            if parameter.is_meta
        }
        self._body.load_state_dict(norms, assign=True, strict=False)
        # Given no config, a cache keeps what a window has passed, so it can be cut anywhere.
        self._caches: defaultdict[int, DynamicCache] = defaultdict(DynamicCache)

    def forward(self, steps: Sequence[Step]) -> Logits:
        return np.concatenate([self._run(*step) for step in steps])

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    @torch.inference_mode()
    def _run(self, slot: int, position: int, tokens: Sequence[int], outputs: int) -> Logits:
        cache = self._caches[slot]
        # One by one, since an interrupted pass leaves the layers at different lengths.
        for layer in cast(list[DynamicLayer], cache.layers):
            layer.crop(position - layer.get_seq_length())
        embedded = self._embeddings[torch.tensor([tokens])].float()
        hidden = self._body(inputs_embeds=embedded, cache=cache, use_cache=True).last_hidden_state[0]
        return self._head(hidden[len(tokens) - outputs :]).numpy()
