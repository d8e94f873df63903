"""The `torch` backend: transformers' own model in float32, with each weight widened only while it is in use."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, DynamicLayer

from quantui.checkpoint.reader import Checkpoint
from quantui.families.layout import EMBEDDING
from quantui.progress import OnStep
from quantui.runtime.decoder import Logits
from quantui.runtime.tensors import head_name, read_linear, read_tensor, rotary_embedding
from quantui.weights import QuantizedWeight

_SLAB_WEIGHTS = 1 << 19  # Widened at a time: few enough to stay in the CPU's cache.


class _SlabLinear(nn.Module):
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
        self._scheme, self._scales, self._zeros = weight.scheme, weight.scales[..., None], weight.zeros
        self._bytes = weight.codes().unflatten(1, (-1, weight.scheme.group_size))
        if weight.scheme.bits <= 4:
            low, high = self._bytes.chunk(2, dim=-1)
            self._bytes = low | high << 4

    def __getitem__(self, rows: slice) -> Tensor:
        stored = self._bytes[rows]
        codes = torch.cat([stored & 15, stored >> 4], dim=-1) if self._scheme.bits <= 4 else stored
        zeros = self._scheme.mid_code if self._zeros is None else self._zeros[rows, :, None].float()
        return codes.float().sub_(zeros).mul_(self._scales[rows]).flatten(1)


class TorchDecoder:
    def __init__(self, checkpoint: Checkpoint, threads: int, on_step: OnStep) -> None:
        torch.set_num_threads(threads)
        config = checkpoint.model_config()
        with torch.device("meta"):
            self._body = AutoModelForCausalLM.from_config(config, dtype=torch.float32).model.eval()
        table_shape = (config.vocab_size, config.hidden_size)
        self._embeddings = read_tensor(checkpoint, f"{EMBEDDING}.weight", table_shape)
        self._head = _SlabLinear(read_linear(checkpoint, head_name(checkpoint), table_shape), None)
        self._body.embed_tokens = None
        self._body.rotary_emb = rotary_embedding(config)
        linears = [(name, module) for name, module in self._body.named_modules() if isinstance(module, nn.Linear)]
        for done, (name, module) in enumerate(linears, start=1):
            weight = read_linear(checkpoint, f"model.{name}", (module.out_features, module.in_features))
            bias = None if module.bias is None else read_tensor(checkpoint, f"model.{name}.bias", module.bias.shape)
            self._body.set_submodule(name, _SlabLinear(weight, bias))
            on_step(done, len(linears))
        norms = {
            name: read_tensor(checkpoint, f"model.{name}", parameter.shape).float()
            for name, parameter in self._body.named_parameters()
        }
        self._body.load_state_dict(norms, assign=True)
        self._cache = DynamicCache()  # Given no config it keeps what a window has passed, so it can be cut anywhere.

    @torch.inference_mode()
    def forward(self, tokens: Sequence[int], position: int, outputs: int) -> Logits:
        # One by one, since an interrupted pass leaves the layers at different lengths.
        for layer in cast(list[DynamicLayer], self._cache.layers):
            layer.crop(position - layer.get_seq_length())
        embedded = self._embeddings[torch.tensor([tokens])].float()
        hidden = self._body(inputs_embeds=embedded, cache=self._cache, use_cache=True).last_hidden_state[0]
        return self._head(hidden[len(tokens) - outputs :]).numpy()
