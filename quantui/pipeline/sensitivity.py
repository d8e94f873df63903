"""How much each linear's outputs matter to the model's predictions, from one backward pass streamed from disk.

The logits are given a random gradient whose covariance is their Fisher information. Carried back to any
activation, that gradient's squared product with an error there is, on average, twice the KL that the error adds.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantui.core.durable import flush
from quantui.hardware.devices import fast_products, using_gpu
from quantui.models.layout import ATTENTION, BRANCHES, Branch
from quantui.models.streamed import LoadedBranch, StreamedModel
from quantui.pipeline.bundle import Bundle
from quantui.planning.footprint import LOGIT_ROWS, cost_block_size

Found = dict[str, Tensor]
Walk = Callable[[str, Iterable[tuple[Any, ...]]], Iterator[Any]]
"""Calls the named method of some `Walker` with each tuple of arguments, and yields the results in order."""


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, Tensor]
    """By linear: diagonal blocks of the second moment of its output's gradient. Gated MLP inputs have none."""
    reader_weights: Tensor
    """[windows, length]: how much each token's error in the readers counts."""
    writer_weights: Tensor

    def costs_of(self, linears: Iterable[str]) -> list[Tensor]:
        """Of linears that share an input. All of them have costs, or none."""
        return [self.costs[name] for name in linears if name in self.costs]


class Sensitivities:
    """Every branch's sensitivity. They wait on disk, or memory would grow with depth."""

    def __init__(self, folder: Path, device: torch.device, keep_gradients: bool) -> None:
        self._folder, self._device, self.keep_gradients = folder, device, keep_gradients
        self.output_gradients: dict[tuple[int, Branch], Bundle] = {}

    def __getitem__(self, place: tuple[int, Branch]) -> Sensitivity:
        costs = {name: tensor.to(self._device, copy=True) for name, tensor in load_file(self._path(*place)).items()}
        return Sensitivity(costs, costs.pop("readers"), costs.pop("writer"))

    def export_block(self, index: int) -> dict[str, bytes]:
        """A block's files, for a machine that does not share this disk."""
        return {path.name: path.read_bytes() for path in self._folder.glob(f"{index}.*.sensitivity")}

    def import_block(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self._folder / name).write_bytes(content)

    @using_gpu()
    def measure(
        self, model: StreamedModel, windows: Tensor, seed: int, step: Callable[[], None], walk: Walk | None = None
    ) -> None:
        """Calls `step` twice a block: on the way up, and on the way down. Goes on from what its folder holds."""
        if not model.architecture.in_branches:
            return
        walk, places = walk or Walker(model, seed).walk, _places(model)
        # Each at the input of a branch, and the last at the input of the head.
        inputs, gradients = (
            [self.bundle(f"{number}.{kind}") for number in range(len(places) + 1)] for kind in ("inputs", "gradients")
        )
        reached = next((number for number, saved in enumerate(gradients) if saved.exists()), None)
        if reached is None and not inputs[0].exists():
            inputs[0].write(model.embed(window[None]) for window in windows)
        for number, (_, layout) in enumerate(places):
            if reached is None and not inputs[number + 1].exists():
                inputs[number + 1].write(walk("up", ((number, hidden) for hidden in inputs[number])))
            if layout is BRANCHES[-1]:
                step()

        if reached is None:
            reached = len(places)
            gradients[reached].write(walk("turn", enumerate(inputs[reached])))
        inputs[-1].clear()
        for number, (index, layout) in reversed(list(enumerate(places))):
            if number < reached:
                orders = ((number, *pair) for pair in zip(inputs[number], gradients[number + 1], strict=True))
                gradients[number].write(_backward(walk("down", orders), self._path(index, layout)))
            inputs[number].clear()
            if self.keep_gradients:
                self.output_gradients[index, layout] = gradients[number + 1]
            else:
                gradients[number + 1].clear()
            if layout is BRANCHES[0]:
                step()

    def bundle(self, name: str) -> Bundle:
        """A file beside the sensitivities, which lasts as long as they do."""
        return Bundle(self._folder / name, self._device)

    def _path(self, index: int, layout: Branch) -> Path:
        return self._folder / f"{index}.{layout.module}.sensitivity"


class Walker:
    """Takes one window through one branch. Windows are independent, so any number of walkers can share them."""

    def __init__(self, model: StreamedModel, seed: int) -> None:
        self._model, self._seed = model, seed
        self._loaded: dict[int, LoadedBranch] = {}

    def walk(self, move: str, orders: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        return starmap(getattr(self, move), orders)

    @fast_products()
    def up(self, place: int, hidden: Tensor) -> Tensor:
        return self._branch(place)(hidden)

    @fast_products()
    def turn(self, window: int, hidden: Tensor) -> Tensor:
        self._loaded.clear()
        # Seeded by window, so that its draws are the same whoever makes them.
        return _head_gradient(self._model, hidden, torch.Generator(self._model.device).manual_seed(self._seed + window))

    @fast_products()
    def down(self, place: int, hidden: Tensor, gradient: Tensor) -> tuple[Tensor, Found]:
        return _carry_back(self._branch(place), hidden, gradient, self._model.architecture.head_dim)

    def _branch(self, place: int) -> LoadedBranch:
        if place not in self._loaded:
            self._loaded.clear()
            self._loaded[place] = self._model.branch(*_places(self._model)[place])
        return self._loaded[place]


def _places(model: StreamedModel) -> list[tuple[int, Branch]]:
    return [(index, layout) for index in range(model.architecture.blocks) for layout in BRANCHES]


def _head_gradient(model: StreamedModel, hidden: Tensor, generator: torch.Generator) -> Tensor:
    with torch.enable_grad():
        normed = model.final_norm()(hidden.requires_grad_())
    pieces = []
    for rows in normed[0].detach().split(LOGIT_ROWS):
        noise = model.logits(rows)
        for row in noise:
            chances = row.softmax(0)
            # Random signs have the covariance of sampled labels, without the outliers that rare labels bring.
            signs = torch.empty_like(row).bernoulli_(generator=generator).mul_(2).sub_(1)
            signs *= chances.sqrt()
            row.copy_(signs - chances * signs.sum())
        pieces.append(torch.zeros_like(rows))
        for part, head in model.head_slices():
            pieces[-1].addmm_(noise[:, part], head)
    return torch.autograd.grad(normed, hidden, torch.cat(pieces)[None])[0]


def _backward(windows: Iterable[tuple[Tensor, Found]], path: Path) -> Iterator[Tensor]:
    """Yields each window's gradient. By the time that it ends, the branch's `Sensitivity` is on the disk."""
    costs: Found = {}
    tokens: dict[str, list[Tensor]] = {"readers": [], "writer": []}
    for gradient, found in windows:
        for name, tensor in found.items():
            if name in tokens:
                tokens[name].append(tensor)
            else:
                costs[name] = costs.get(name, 0) + tensor
        yield gradient
    whole = costs | {name: torch.stack(weights) for name, weights in tokens.items()}
    save_file({name: tensor.cpu() for name, tensor in whole.items()}, path)
    flush(path)


def _carry_back(branch: LoadedBranch, hidden: Tensor, gradient: Tensor, head_size: int) -> tuple[Tensor, Found]:
    """The gradient at the branch's input, and one window's part of its `Sensitivity`."""
    linears = branch.linears()
    outputs: list[Tensor] = []
    with ExitStack() as hooks, torch.enable_grad():
        for linear in linears.values():
            hooks.enter_context(linear.register_forward_hook(lambda module, given, output: outputs.append(output)))
        result = branch(hidden.requires_grad_())
    carried, *gradients = torch.autograd.grad(result, [hidden, *outputs], gradient)
    outputs.clear()
    costs, weights = {}, []
    for (name, linear), own in zip(linears.items(), gradients, strict=True):
        # A row's rounding error grows with the row.
        weights.append(own[0].square() @ torch.linalg.vector_norm(linear.weight, dim=1).square())
        if linear is branch.writer or branch.layout is ATTENTION:
            size = cost_block_size(own.shape[-1]) if linear is branch.writer else head_size
            # Tempered, so that a few tokens do not make up the whole estimate.
            blocks = (own[0] * weights[-1].clamp(min=1e-30)[:, None] ** -0.125).unflatten(1, (-1, size))
            costs[name] = blocks.permute(1, 2, 0) @ blocks.transpose(0, 1)
    return carried, {**costs, "readers": torch.stack(weights[:-1]).sum(0), "writer": weights[-1]}
