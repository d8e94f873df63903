"""How much each linear's outputs matter to the model's predictions, from one backward pass streamed from disk.

The logits are given a random gradient whose covariance is their Fisher information. Carried back to any
activation, that gradient's squared product with an error there is, on average, twice the KL that the error adds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantui.activations import Activations, Store
from quantui.bundle import Bundle
from quantui.devices import fast_products, using_gpu
from quantui.durable import flush
from quantui.families.layout import ATTENTION, BRANCHES, Branch
from quantui.families.streamed import LoadedBranch, StreamedModel
from quantui.pipeline.team import ALONE, Team
from quantui.planning.footprint import LOGIT_ROWS, cost_block_size


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, Tensor]
    """By linear: diagonal blocks of the second moment of its output's gradient. Gated MLP inputs have none."""
    reader_weights: Tensor
    """[windows, length]: how much each token's error in the readers counts."""
    writer_weights: Tensor


class Sensitivities:
    """Every branch's sensitivity. They wait on disk, or memory would grow with depth."""

    def __init__(self, folder: Path, device: torch.device, keep_gradients: bool) -> None:
        self._folder, self._device, self.keep_gradients = folder, device, keep_gradients
        self._disk = Store(folder, 0, device)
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
            flush(self._folder / name)

    @using_gpu()
    @fast_products()
    def measure(
        self, model: StreamedModel, windows: Tensor, seed: int, step: Callable[[], None], team: Team = ALONE
    ) -> None:
        """Calls `step` twice a block: on the way up, and on the way down. Goes on from what its folder holds.

        The members of a team start with empty folders, and end with the same sensitivities.
        """
        if not model.architecture.in_branches:
            return
        own = own_windows(team, len(windows))
        places = [(index, layout) for index in range(model.architecture.blocks) for layout in BRANCHES]
        # Each at the input of a branch, and the last at the input of the head.
        inputs, gradients = (
            [self.bundle(f"{number}.{kind}") for number in range(len(places) + 1)] for kind in ("inputs", "gradients")
        )
        reached = next((number for number, saved in enumerate(gradients) if saved.exists()), None)
        if reached is None and not inputs[0].exists():
            inputs[0].write(model.embed(windows[number][None]) for number in own)
        for number, (index, layout) in enumerate(places):
            if reached is None and not inputs[number + 1].exists():
                inputs[number + 1].write(map(model.branch(index, layout), inputs[number]))
            if layout is BRANCHES[-1]:
                step()

        if reached is None:
            # Seeded by window, so that its draws are the same whoever makes them.
            generators = (torch.Generator(model.device).manual_seed(seed + number) for number in own)
            reached = len(places)
            gradients[reached].write(map(partial(_head_gradient, model), inputs[reached], generators))
        inputs[-1].clear()
        carried = Activations(self._disk, gradients[reached])
        for number, (index, layout) in reversed(list(enumerate(places))):
            if number < reached:
                found = _backward(model.branch(index, layout), inputs[number], carried, model.architecture.head_dim)
                _pool(found, own, len(windows), team)
                save_file({name: tensor.cpu() for name, tensor in found.items()}, self._path(index, layout))
                flush(self._path(index, layout))
                gradients[number].write(carried)
            inputs[number].clear()
            if self.keep_gradients:
                self.output_gradients[index, layout] = gradients[number + 1]
            else:
                gradients[number + 1].clear()
            if layout is BRANCHES[0]:
                step()
        carried.clear()

    def bundle(self, name: str) -> Bundle:
        """A file beside the sensitivities, which lasts as long as they do."""
        return Bundle(self._folder / name, self._device)

    def _path(self, index: int, layout: Branch) -> Path:
        return self._folder / f"{index}.{layout.module}.sensitivity"


def own_windows(team: Team, count: int) -> Sequence[int]:
    """A member that is left without one keeps in step on the first, and what it finds does not count."""
    return team.share(range(count)) or [0]


def _pool(found: dict[str, Tensor], own: Sequence[int], count: int, team: Team) -> None:
    for name in ("readers", "writer"):
        weights = found[name].new_zeros(count, found[name].shape[1])
        weights[list(own)] = found[name]
        found[name] = weights
    if team.rank >= count:
        for tensor in found.values():
            tensor.zero_()
    team.sum(*found.values())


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


def _backward(branch: LoadedBranch, inputs: Bundle, gradients: Activations, head_size: int) -> dict[str, Tensor]:
    """Carries `gradients` from the branch's output to its input, and gathers its `Sensitivity` on the way."""
    linears = branch.linears()
    outputs: list[Tensor] = []
    for linear in linears.values():
        linear.register_forward_hook(lambda module, given, output: outputs.append(output))
    # A row's rounding error grows with the row.
    row_energy = [torch.linalg.vector_norm(linear.weight, dim=1).square() for linear in linears.values()]
    costs: dict[str, Tensor] = {}
    readers, writer = [], []
    for number, hidden in enumerate(inputs):
        with torch.enable_grad():
            result = branch(hidden.requires_grad_())
        gradients[number], *found = torch.autograd.grad(result, [hidden, *outputs], gradients[number])
        outputs.clear()
        weights = [gradient[0].square() @ energy for gradient, energy in zip(found, row_energy, strict=True)]
        readers.append(torch.stack(weights[:-1]).sum(0))
        writer.append(weights[-1])
        for (name, linear), gradient, weight in zip(linears.items(), found, weights, strict=True):
            if linear is branch.writer or branch.layout is ATTENTION:
                size = cost_block_size(gradient.shape[-1]) if linear is branch.writer else head_size
                # Tempered, so that a few tokens do not make up the whole estimate.
                blocks = (gradient[0] * weight.clamp(min=1e-30)[:, None] ** -0.125).unflatten(1, (-1, size))
                costs[name] = costs.get(name, 0) + blocks.permute(1, 2, 0) @ blocks.transpose(0, 1)
    return {**costs, "readers": torch.stack(readers), "writer": torch.stack(writer)}
