"""Streams a model of Llama's layout a branch at a time, in transformers' own modules."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.hardware.devices import moved
from quantui.models.gpu_attention import GPU_ATTENTION
from quantui.models.layout import ATTENTION, EMBEDDING, FINAL_NORM, Branch, block_name
from quantui.models.spec import model_spec
from quantui.models.tensors import head_name
from quantui.sources.model_classes import empty_model

Arguments = Callable[[int], dict[str, Any]]
"""What attention is given beside its input, for windows of some length."""


class LoadedBranch:
    """One residual branch in float32, cut before its writer so that each linear's input is at hand."""

    def __init__(self, name: str, layout: Branch, block: nn.Module, arguments: Arguments, head_size: int) -> None:
        self.name = name
        self.layout = layout
        self.norm: Any = block.get_submodule(layout.norm)
        self.readers: list[Any] = [block.get_submodule(reader) for reader in layout.readers]
        self.writer: Any = block.get_submodule(layout.writer)
        block.set_submodule(layout.writer, nn.Identity())
        self._module = block.get_submodule(layout.module)
        self._arguments = arguments
        carrier, writer = (linear.get_parameter("weight") for linear in (self.readers[-1], self.writer))
        rows, columns = len(carrier), writer.shape[1]
        self.owners = torch.arange(rows, device=writer.device)
        """For each column of the writer, the carrier's row that feeds it. Grouped queries share rows."""
        if columns > rows:
            self.owners = self.owners.view(-1, head_size).repeat_interleave(columns // rows, 0).flatten()

    def mix(self, normed: Tensor) -> Tensor:
        """The writer's input."""
        if self.layout is ATTENTION:
            return self._module(hidden_states=normed, **self._arguments(normed.shape[1]))[0]
        return self._module(normed)

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden + self.writer(self.mix(self.norm(hidden)))

    def linears(self) -> dict[str, nn.Linear]:
        modules = (*self.readers, self.writer)
        return {f"{self.name}.{name}": module for name, module in zip(self.layout.linears, modules, strict=True)}

    def install(self, name: str, weight: QuantizedWeight, folder: Path) -> None:
        """Give a linear its quantized values. Only a `LoadedBlock` has a use for `folder`."""
        weight.dequantize(out=self.linears()[name].weight.data)

    def stages(self) -> tuple[dict[str, nn.Linear], dict[str, nn.Linear]]:
        """The readers, then the writer: the sets of linears that share an input."""
        *readers, writer = self.linears().items()
        return dict(readers), dict([writer])

    def parameters(self) -> dict[str, Tensor]:
        """The branch's tensors by checkpoint name; those in the branch's module that are not linears included."""
        parts = ((self.layout.norm, self.norm), (self.layout.module, self._module), (self.layout.writer, self.writer))
        return {
            name: tensor for part, module in parts for name, tensor in module.named_parameters(f"{self.name}.{part}")
        }


class Branches:
    def __init__(self, checkpoint: Checkpoint, length: int, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.head_module = head_name(checkpoint)
        self._head_size = model_spec(checkpoint.source).head_dim
        decoder = empty_model(checkpoint.source, "sdpa" if device.type == "cpu" else GPU_ATTENTION).model
        self._blocks, self._final_norm = decoder.layers, decoder.norm
        # A job that is resumed on or off a cluster brings a probe of another length.
        self._arguments = functools.cache(functools.partial(_block_arguments, decoder, device))
        self._arguments(length)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.checkpoint.rows(EMBEDDING, tokens).to(self.device).float()

    def load(self, index: int, layout: Branch) -> LoadedBranch:
        block, known = copy.deepcopy(self._blocks[index]), self._arguments
        for part in (layout.norm, layout.module):
            self._fill(block.get_submodule(part), f"{block_name(index)}.{part}")
        return LoadedBranch(block_name(index), layout, block, lambda length: known(length)[index], self._head_size)

    def final_norm(self) -> Callable[[Tensor], Tensor]:
        return self._fill(copy.deepcopy(self._final_norm), FINAL_NORM)

    def after_head(self, raw: Tensor) -> Tensor:
        return raw

    def _fill(self, module: nn.Module, prefix: str) -> nn.Module:
        state = {}
        for name, empty in module.named_parameters():
            owner, _, leaf = f"{prefix}.{name}".rpartition(".")
            if leaf == "weight":
                tensor = self._dense(owner)
            else:
                tensor = self.checkpoint.tensor(f"{owner}.{leaf}").to(torch.float32, copy=True)
            if tensor.shape != empty.shape or not tensor.sum().isfinite():
                fault = "holds NaN or infinite values" if tensor.shape == empty.shape else "has the wrong shape"
                raise QuantUIError(f"{owner}.{leaf} {fault}. {self.checkpoint.name} is damaged: download it again.")
            state[name] = tensor.to(self.device)
        module.load_state_dict(state, assign=True)
        return module

    def _dense(self, module: str) -> Tensor:
        if self.device.type == "cpu":
            return self.checkpoint.dense(module)
        weight = moved(self.checkpoint.linear(module), self.device)
        return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()


class _Recorder(nn.Module):
    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments = arguments
        return hidden


def _block_arguments(decoder: Any, device: torch.device, length: int) -> list[dict[str, Any]]:
    """The masks and rotary tables that the model's own forward pass hands each block."""
    recorders = [_Recorder() for _ in decoder.layers]
    decoder.layers, decoder.norm = nn.ModuleList(recorders), nn.Identity()
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(device)
    decoder(inputs_embeds=torch.zeros(1, length, 1, device=device), use_cache=False)
    return [recorder.arguments for recorder in recorders]
