"""Channel scales for a block of any family. Where they may go is found by trying, and kept only if the output holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantui.core.process_group import ProcessGroup
from quantui.models.streamed import StreamedModel
from quantui.models.structure import Stage
from quantui.models.whole_blocks import LoadedBlock
from quantui.pipeline.basis import holds
from quantui.sources.dtypes import stored_dtype


@dataclass
class IntoNorm:
    """A norm that multiplies each channel by `offset + weight`."""

    norm: Any
    offset: float
    dtype: torch.dtype

    @property
    def owners(self) -> Tensor:
        return torch.arange(len(self.norm.weight), device=self.norm.weight.device)

    @property
    def vectors(self) -> list[Tensor]:
        return list(self.norm.parameters())

    def divide(self, scales: Tensor) -> Tensor:
        """Returns the scales that survive the precision in which the norm is saved."""
        gain = self.norm.weight + self.offset
        stored = (gain / scales - self.offset).to(self.dtype).float()
        kept = gain / (stored + self.offset)
        usable = (kept / scales - 1).abs() < 0.5
        self.norm.weight.copy_(torch.where(usable, stored, self.norm.weight))
        scales = torch.where(usable, kept, 1.0)
        if getattr(self.norm, "bias", None) is not None:
            self.norm.bias.div_(scales)
        return scales


@dataclass
class IntoLinear:
    """An earlier linear, some of whose `rows` reach the stage through nothing but linear steps."""

    linear: Any
    rows: Tensor
    owners: Tensor
    """For each of the stage's columns, its place in `rows`."""

    @property
    def vectors(self) -> list[Tensor]:
        return []

    def divide(self, scales: Tensor) -> Tensor:
        factors = self.linear.weight.new_ones(len(self.linear.weight)).index_put_((self.rows,), scales)
        for tensor in self.linear.parameters():
            tensor.view(len(factors), -1).div_(factors[:, None])
        return scales


Outlet = IntoNorm | IntoLinear


class Folds:
    """Use it while the block's experts are muted."""

    def __init__(self, model: StreamedModel, block: LoadedBlock, probe: Tensor, team: ProcessGroup) -> None:
        self._model, self._block, self._probe, self._team = model, block, probe, team
        self._added = block(probe) - probe

    def outlet(self, stage: Stage) -> Outlet | None:
        """What can make up for scaling the stage's columns."""
        return next((outlet for outlet in self._candidates(stage) if self._works(stage, outlet)), None)

    def apply(self, stage: Stage, outlet: Outlet, scales: Tensor) -> Tensor:
        """Returns the factor that each column took."""
        factors = outlet.divide(scales)[outlet.owners]
        for linear in self._block.linears(stage).values():
            linear.weight.mul_(factors)
        return factors

    def output_holds(self) -> bool:
        return self._team.agree(holds(self._added, self._block.unchecked(self._probe) - self._probe))

    def _works(self, stage: Stage, outlet: Outlet) -> bool:
        """Powers of two, so that the trial can be undone exactly."""
        vectors = [vector.clone() for vector in outlet.vectors]
        count = int(outlet.owners.max()) + 1
        scales = 2.0 ** torch.randint(-1, 2, (count,), generator=torch.Generator().manual_seed(0)).to(
            self._probe.device
        )
        exact = replace(outlet, dtype=torch.float32) if isinstance(outlet, IntoNorm) else outlet
        weights = [linear.weight for linear in self._block.linears(stage).values()]
        exact.divide(scales)
        for weight in weights:
            weight.mul_(scales[outlet.owners])
        works = self.output_holds()
        exact.divide(1 / scales)
        for weight in weights:
            weight.div_(scales[outlet.owners])
        for vector, before in zip(outlet.vectors, vectors, strict=True):
            vector.copy_(before)
        return works

    def _candidates(self, stage: Stage) -> Iterator[Outlet]:
        block = self._block
        if stage.norm:
            if (name := block.name_on_disk(f"{stage.norm}.weight")) and self._can_save(stage.norm):
                dtype = stored_dtype(self._model.checkpoint.tensors[name])
                yield from (IntoNorm(block.module.get_submodule(stage.norm), offset, dtype) for offset in (0.0, 1.0))
            return
        before: Sequence[str] = block.stages[: block.stages.index(stage)][-1].paths if stage != block.stages[0] else ()
        columns = block.stored[stage.paths[0]].shape[1]
        for path in reversed(before):
            if path in block.stored and self._can_save(path):
                for feeds in self._wirings(block.stored[path].shape[0], columns):
                    rows, owners = feeds.to(self._probe.device).unique(return_inverse=True)
                    yield IntoLinear(block.module.get_submodule(path), rows, owners)

    def _can_save(self, path: str) -> bool:
        vectors = (name for name, each in self._block.module.get_submodule(path).named_parameters() if each.ndim == 1)
        return all(self._block.name_on_disk(f"{path}.{name}") for name in vectors)

    def _wirings(self, rows: int, columns: int) -> Iterator[Tensor]:
        """The usual ways in which a linear's rows feed the columns of the next."""
        shape, every = self._model.architecture, torch.arange(columns)
        if rows >= columns:
            yield every + (rows - columns)
        if rows == 2 * columns:
            yield every
        if columns % shape.heads or shape.heads % shape.kv_heads:
            return
        size = columns // shape.heads
        head, within = every // size, every % size
        if shape.kv_heads < shape.heads and rows >= shape.kv_heads * size:  # Shared values, alone or last of q, k, v.
            yield rows - shape.kv_heads * size + head // (shape.heads // shape.kv_heads) * size + within
        if rows > columns and rows % shape.heads == 0:  # Each head's values come last among its own rows.
            yield (head + 1) * (rows // shape.heads) - size + within
