"""Streams any surveyed model a block at a time, and a mixture's experts one at a time."""

import copy
import functools
import io
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.dry_checks import LENGTH, finish_logits
from quantui.models.dry_run import DryRun, handovers
from quantui.models.experts import Expert, mix, muted
from quantui.models.loading import Loader
from quantui.models.replay import Call, Handover, Replay, Slot, call_of
from quantui.models.skeleton import build, override, place, plain_linears
from quantui.models.structure import Stage, Stored, Structure
from quantui.sources.source import Source


class LoadedBlock:
    """One block in float32. Its experts stay on disk."""

    def __init__(self, loader: Loader, replay: Replay, index: int) -> None:
        structure = loader.structure
        self._loader, self._replay, self._index = loader, replay, index
        self.name = f"{structure.blocks}.{index}"
        self.stages: Sequence[Stage] = structure.stages[index]
        paths = [path for stage in self.stages for path in stage.paths]
        self.stored = {
            path: structure.linears[at] for path in paths if (at := f"{self.name}.{path}") in structure.linears
        }
        self.experts = {path: structure.experts[f"{self.name}.{path}"] for path in paths if path not in self.stored}
        self._rounded: dict[str, Path] = {}
        self.module = _copied(loader.blocks[index])
        self.reload()

    def reload(self) -> None:
        self._loader.fill_block(self.module, self._index)
        for path, stored in self.stored.items():
            place(self.module, f"{path}.weight", self._loader.dense(stored))
        for path in self.experts:
            override(self.module.get_submodule(path), self._mixer(path))

    def copy(self) -> "LoadedBlock":
        for path in self.experts:
            override(self.module.get_submodule(path), None)
        twin = copy.copy(self)
        twin.module, twin._rounded = _copied(self.module), {}
        for block in (self, twin):
            for path in self.experts:
                override(block.module.get_submodule(path), block._mixer(path))
        return twin

    def __call__(self, batch: Tensor) -> Tensor:
        output = self.unchecked(batch)
        if not output.sum().isfinite():
            raise QuantUIError(f"{self.name} overflows even in float32. The source is damaged: download it again.")
        return output

    def unchecked(self, batch: Tensor) -> Tensor:
        return torch.stack([self._replay.advance(self._index, self.module, window) for window in batch])

    def call_of(self, path: str, window: Tensor) -> Call:
        """What one of its modules is given. The block runs no further."""
        call = self._replay.call(self._index, window)
        return call_of(self.module.get_submodule(path), lambda: self.module(*call.arguments, **call.options))

    def linears(self, stage: Stage | None = None) -> dict[str, Any]:
        """By their names on disk."""
        paths = self.stored if stage is None else stage.paths
        return {self.stored[path].module: self.module.get_submodule(path) for path in paths}

    def parameters(self) -> dict[str, Tensor]:
        """Those that are stored as they are used, laid out as on disk. A fold changes no others."""
        found = {}
        for path, stored in self.stored.items():
            weight = self.module.get_parameter(f"{path}.weight")
            found[f"{stored.module}.weight"] = weight.T if stored.transposed else weight
        for path, parameter in self.module.named_parameters():
            if parameter.ndim == 1 and (name := self.name_on_disk(path)):
                found[name] = parameter
        return found

    def name_on_disk(self, path: str) -> str | None:
        return self._loader.own_name(f"{self.name}.{path}")

    def expert(self, path: str, number: int) -> Expert:
        return Expert(self.module.get_submodule(path), number, list(self.expert_linears(path, number).values()))

    def expert_linears(self, path: str, number: int) -> dict[str, nn.Linear]:
        return {stored.module: self._linear(stored) for stored in self.experts[path][number]}

    def install(self, name: str, weight: QuantizedWeight, folder: Path) -> None:
        """Give a linear its quantized values. An expert's wait in `folder`, over those of the block before."""
        if (linear := self.linears().get(name)) is not None:
            weight.dequantize(out=linear.weight.data)
            return
        self._rounded[name] = file = folder / f"{len(self._rounded)}.expert"
        saved = io.BytesIO()  # Given the file, torch would report a full disk as a RuntimeError.
        torch.save([weight.scheme.bits, weight.scheme.group_size, weight.packed, weight.scales, weight.zeros], saved)
        file.write_bytes(saved.getbuffer())

    @contextmanager
    def experts_as(self, forwards: dict[str, Callable[..., Tensor]]) -> Iterator[None]:
        for path, forward in forwards.items():
            override(self.module.get_submodule(path), forward)
        try:
            yield
        finally:
            for path in forwards:
                override(self.module.get_submodule(path), self._mixer(path))

    def without_experts(self) -> AbstractContextManager[None]:
        return self.experts_as(dict.fromkeys(self.experts, muted))

    def _mixer(self, path: str) -> Callable[..., Tensor]:
        # Weakly, or the block would hold itself and outlive its last user.
        block: Any = weakref.proxy(self)
        expert = functools.partial(LoadedBlock.expert, block, path)
        return functools.partial(mix, expert, len(self.experts[path]))

    def _linear(self, stored: Stored) -> nn.Linear:
        if file := self._rounded.get(stored.module):
            bits, group_size, packed, scales, zeros = torch.load(file, self._loader.device, weights_only=True)
            weight = QuantizedWeight(IntScheme(bits, group_size, zeros is None), packed, scales, zeros).dequantize()
        else:
            weight = self._loader.dense(stored)
        linear = nn.Linear(1, 1, bias=False, device="meta")
        place(linear, "weight", weight)
        return linear


class WholeBlocks:
    def __init__(self, checkpoint: Checkpoint, structure: Structure, device: torch.device) -> None:
        self._checkpoint, self._structure, self._device = checkpoint, structure, device
        self.head_module = structure.head_module

    @functools.cached_property
    def _loader(self) -> Loader:
        """Made at first use, when the weights have been downloaded."""
        return Loader(self._checkpoint, self._structure, self._device)

    @functools.cached_property
    def _replay(self) -> Replay:
        known = functools.cache(functools.partial(_handovers, self._checkpoint.source, self._structure))
        return Replay(self._loader.model, self._loader.blocks, known)

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.stack([self._replay.start(window.to(self._device)) for window in tokens])

    def load(self, index: int, layout: object) -> LoadedBlock:
        return LoadedBlock(self._loader, self._replay, index)

    def final_norm(self) -> Callable[[Tensor], Tensor]:
        replay, blocks, head = self._replay, len(self._loader.blocks), self._loader.head
        return lambda batch: torch.cat([replay.call(blocks, window, head).first for window in batch])

    def after_head(self, raw: Tensor) -> Tensor:
        bias = self._loader.head.bias
        raw = raw if bias is None else raw.add_(bias[: raw.shape[-1]])
        return finish_logits(raw, self._structure.logit_scale, self._structure.logit_cap)


def _handovers(source: Source, structure: Structure, length: int) -> Sequence[Handover]:
    """From a dry run of their own, since shapes may follow the length in ways that only the model knows."""
    model = build(source)
    plain_linears(model)
    run = DryRun(model)
    tokens = run.tokens(length if structure.carries_more else LENGTH)
    found = handovers(run.trace(tokens, only=structure.blocks), structure.blocks)

    def resized(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        return leaf._replace(shape=tuple(length if size == len(tokens) else size for size in leaf.shape))

    return [each._replace(leaves=list(map(resized, each.leaves))) for each in found]


def _copied(block: nn.Module) -> nn.Module:
    """Configs are shared: they are large, and transformers compares some by identity."""
    values = (value for module in block.modules() for value in vars(module).values())
    return copy.deepcopy(block, {id(value): value for value in values if isinstance(value, PreTrainedConfig)})
