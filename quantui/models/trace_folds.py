"""Finds where a change of basis can fold: it is made on a dry run's activations, and the output must hold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantui.models.basis import change_source, change_target
from quantui.models.dry_checks import LENGTH, MISFITS, alike
from quantui.models.dry_run import scramble
from quantui.models.experts import Expert
from quantui.models.replay import Call
from quantui.models.sublayers import Fold, StoredLinear, Sublayer, expert_sublayer


class FoldFinder:
    """Each method gives the one fold that works, or none."""

    def __init__(self, block: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        self._block, self._added = block, lambda: forward(hidden) - hidden
        self._wanted = self._added()

    def into_norm(self, path: str, call: Call, targets: tuple[str, ...]) -> list[Fold]:
        norm = self._block.get_submodule(path)
        own = dict(norm.named_parameters())
        for offset in (0.0, 1.0):
            doubled = {name: 2 * each + offset * (name == "weight") for name, each in own.items()}
            if alike(torch.func.functional_call(norm, doubled, call.arguments, call.options), 2 * call.on(norm)):
                fold = Fold(path, targets, len(own["weight"]), norm_offset=offset)
                return [fold] * self._holds(fold, _scales(fold.size))
        return []

    def into_linear(
        self, sources: Mapping[str, int], targets: tuple[str, ...], columns: int, heads: tuple[int, int] | None
    ) -> list[Fold]:
        """`sources` are earlier linears and their rows."""
        for source, rows in sources.items():
            for fold in _wirings(partial(Fold, source, targets), rows, columns, heads):
                if self._holds(fold, _scales(fold.runs * fold.size)):
                    is_headed = heads is not None and fold.runs * fold.repeats == heads[0]
                    return [fold._replace(rotates=is_headed and self._holds(fold, _reflections(fold)))]
        return []

    def _holds(self, fold: Fold, change: Tensor) -> bool:
        def after_source(module: nn.Module, given: object, output: Tensor) -> Tensor:
            output = output.clone(memory_format=torch.contiguous_format)
            change_source(fold, change, output.view(-1, output.shape[-1]).T)
            return output

        def before_target(module: nn.Module, *given: Any) -> Call:
            inputs = Call(*given).first.clone(memory_format=torch.contiguous_format)
            change_target(fold, change, inputs.view(-1, inputs.shape[-1]))
            return Call(*given).with_first(inputs)

        with ExitStack() as hooks:
            hooks.enter_context(self._block.get_submodule(fold.source).register_forward_hook(after_source))
            for module in map(self._block.get_submodule, fold.targets):
                hooks.enter_context(module.register_forward_pre_hook(before_target, with_kwargs=True))
            try:
                return alike(self._added(), self._wanted)
            except MISFITS:
                return False


def trace_expert(owner: Any, linears: tuple[StoredLinear, ...]) -> Sublayer:
    """Scales can pass from the up to the down projection, unless a bias, an activation or a clamp is in the way."""
    in_projs = [partial(scramble, number, stored.shape[0]) for number, stored in enumerate(linears)]
    inputs = torch.randn(LENGTH, linears[0].shape[1], generator=torch.Generator().manual_seed(0))
    scales, up = _scales(linears[-1].shape[1]), in_projs[-2]
    scaled = Expert(owner, 0, [*in_projs[:-2], lambda given: up(given) / scales, in_projs[-1]])
    folds = alike(scaled.inner(inputs) * scales, Expert(owner, 0, in_projs).inner(inputs))
    return expert_sublayer(linears, is_out_proj=not owner.has_post_expert_norm, folds=folds)


def _wirings(fold: Callable[..., Fold], rows: int, columns: int, heads: tuple[int, int] | None) -> Iterator[Fold]:
    """The usual ways in which a linear's rows feed the columns of the next."""
    if heads and columns % heads[0] == 0:
        size = columns // heads[0]
        for count in dict.fromkeys(heads[::-1]):
            if heads[0] % count == 0 and rows >= count * size:
                by_head = partial(fold, size, count, repeats=heads[0] // count)
                yield by_head(first=rows - count * size, stride=size)  # The values alone, or last of q, k and v.
                if rows % count == 0:  # Each head's values come last among its own rows.
                    yield by_head(first=rows // count - size, stride=rows // count)
    if rows >= columns:
        yield fold(columns, first=rows - columns)
    if rows == 2 * columns:
        yield fold(columns)


def _scales(count: int) -> Tensor:
    """Powers of two, which are exact, and large enough to reach any clamp."""
    return 2.0 ** torch.randint(-8, 9, (count,), generator=torch.Generator().manual_seed(0))


def _reflections(fold: Fold) -> Tensor:
    """Each is its own inverse, so it does the same to an input as to the weight that reads it."""
    normals = torch.randn(fold.runs, fold.size, 1, generator=torch.Generator().manual_seed(0))
    return torch.eye(fold.size) - 2 * normals * normals.mT / normals.square().sum(1, keepdim=True)
