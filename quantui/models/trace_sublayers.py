"""Finds a block's sublayers by experiments on a dry run: each guess is tried, and kept if the output holds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from quantui.models.dry_checks import LENGTH, MISFITS, alike
from quantui.models.dry_run import DryRun, Recording
from quantui.models.replay import Call, arity_of, first_tensor, skipping
from quantui.models.skeleton import overriding
from quantui.models.sublayers import Fold, LinearSet, Skip, StoredLinear, Sublayer
from quantui.models.trace_folds import FoldFinder, trace_expert

Experts = list[tuple[StoredLinear, ...]]

_SOURCES_TRIED = 4
_LARGEST_HEAD = 512


class BlockTracer:
    def __init__(
        self,
        run: DryRun,
        recording: Recording,
        name: str,
        linears: Mapping[str, StoredLinear],
        experts: Mapping[str, Experts],
    ) -> None:
        prefix = f"{name}."
        self._block = run.modules[name]
        self._calls = {
            path.removeprefix(prefix): own[0] for path, own in recording.calls.items() if path.startswith(prefix)
        }
        self._linears = {path: linears[prefix + path] for path in self._calls if prefix + path in linears}
        self._experts = {path: experts[prefix + path] for path in self._calls if prefix + path in experts}
        self._sets: list[tuple[str, ...]] = []
        """In the order in which they run. A module of experts is a set of its own."""
        for path in (path for path in self._calls if path in self._linears or path in self._experts):
            same = (own for own in self._sets if {own[0], path} <= self._linears.keys() and self._shares(own[0], path))
            if found := next(same, None):
                self._sets[self._sets.index(found)] += (path,)
            else:
                self._sets.append((path,))

    def signature(self) -> str:
        """Blocks with the same one differ in their weights alone, so one stands for all."""
        settings = [each for module in self._block.modules() for each in vars(module).values()]
        return repr((self._block, self._sets, [each for each in settings if isinstance(each, bool | float | str)]))

    def like(self, sublayers: Sequence[Sublayer]) -> tuple[Sublayer, ...]:
        """Those of a block with the same signature, with this one's tensors."""
        return tuple(
            replace(
                each,
                linears={path: self._linears[path] for path in each.linears},
                experts={path: self._experts[path] for path in each.experts},
            )
            for each in sublayers
        )

    def sublayers(
        self, forward: Callable[[Tensor], Tensor], hidden: Tensor, direct: bool, heads: tuple[int, int]
    ) -> tuple[Sublayer, ...]:
        """`forward` runs the block. Only one that is called `direct`ly can be cut. `heads` are of queries and keys."""
        self._forward, self._hidden = forward, hidden
        children = [child for child, _ in groupby(_child(paths[0]) for paths in self._sets)]
        parts = [children]
        if direct:
            cuts = [at for at in range(1, len(children)) if self._composes([children[:at], children[at:]])]
            cut = [children[start:end] for start, end in pairwise([0, *cuts, len(children)])]
            parts = cut if len(cuts) < 2 or self._composes(cut) else parts
        found = []
        for own in parts:
            with skipping(self._block, self._skips(own)):
                found.append(self._sublayer(own, len(parts) > 1, direct, heads))
        return tuple(found)

    def is_differentiable(self, direct: bool) -> bool:
        """Not if it loops over the tokens, since that backward pass takes time by the square of their number."""
        anchor, saved = torch.zeros((), requires_grad=True), list[int]()

        def count(tensor: Tensor) -> Tensor:
            saved[-1] += 1
            return tensor.detach()

        with ExitStack() as hooks, torch.enable_grad():
            for linear in map(self._block.get_submodule, self._linears):
                hooks.enter_context(linear.register_forward_hook(lambda module, given, output: output + anchor))
            try:
                gradient = torch.autograd.grad(self._forward(self._hidden + anchor).sum(), anchor)[0]
            except RuntimeError:
                return False
            for length in (LENGTH - 4, LENGTH) if direct else ():
                saved.append(0)
                with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                    self._forward(self._hidden[:, :length] + anchor)
        return bool(gradient.isfinite()) and len(set(saved)) <= 1

    def _sublayer(self, children: list[str], is_cut: bool, direct: bool, heads: tuple[int, int]) -> Sublayer:
        sets = [paths for paths in self._sets if _child(paths[0]) in children]
        mixing = {child for child in children if self._mixes_tokens(child)}
        experts = {paths[0]: self._experts[paths[0]] for paths in sets if paths[0] in self._experts}
        scale = self._output_scale(sets[-1]) if direct and sets else None
        finder, linear_sets, folds = FoldFinder(self._block, self._forward, self._hidden), [], list[Fold]()
        for number, paths in enumerate(sets):
            child, columns = _child(paths[0]), self._input(paths[0]).shape[-1]
            siblings = [own for own in sets if _child(own[0]) == child and own[0] in self._linears]
            if norm := self._norm(paths[0]):
                if all(norm != fold.source for fold in folds):
                    folds += finder.into_norm(norm, self._calls[norm][0], self._readers(paths[0]))
            elif paths[0] in self._linears:
                earlier = [path for own in reversed(sets[:number]) if own[0] in self._linears for path in own[::-1]]
                rows = {path: self._linears[path].shape[0] for path in earlier[:_SOURCES_TRIED]}
                folds += finder.into_linear(rows, paths, columns, heads if child in mixing else None)
            if paths[0] in self._linears:
                head_size = 0
                if child in mixing and paths != siblings[-1]:
                    head_size = _head_size(
                        [self._linears[path] for path in paths], self._linears[siblings[-1][0]], heads
                    )
                linear_sets.append(LinearSet(paths, head_size, self._input(paths[0]).numel() == LENGTH * columns))
        first = next(iter(experts), None)
        return Sublayer(
            name=children[0] if is_cut else "block",
            sets=tuple(linear_sets),
            linears={path: self._linears[path] for each in linear_sets for path in each.paths},
            experts=experts,
            expert=trace_expert(self._block.get_submodule(first), experts[first][0]) if first else None,
            out_proj=sets[-1][0] if scale else None,
            output_scale=scale or 1.0,
            mixes_tokens=bool(mixing) or not is_cut,
            folds=tuple(folds),
            skips=self._skips(children),
        )

    def _skips(self, kept: list[str]) -> tuple[Skip, ...]:
        own = [paths[0] for paths in self._sets if _child(paths[0]) in kept]
        others = [paths[0] for paths in self._sets if paths[0] not in own]
        outputs = {child: self._calls[child][1] for child in map(_child, others)}
        norms = dict.fromkeys(norm for norm in map(self._norm, others) if norm not in map(self._norm, own))
        return (
            *(Skip(child, first_tensor(output).shape[-1], arity_of(output)) for child, output in outputs.items()),
            *(Skip(norm) for norm in norms if norm and _child(norm) not in outputs),
        )

    def _composes(self, parts: list[list[str]]) -> bool:
        """Whether the block gives the same when its parts take turns."""
        hidden = self._hidden
        try:
            for own in parts:
                with skipping(self._block, self._skips(own)):
                    hidden = self._forward(hidden)
        except MISFITS:
            return False
        return alike(hidden - self._hidden, self._forward(self._hidden) - self._hidden)

    def _output_scale(self, paths: tuple[str, ...]) -> float | None:
        module, output = self._block.get_submodule(paths[0]), self._calls[paths[0]][1]
        if len(paths) > 1 or not isinstance(output, Tensor) or output.shape[-1] != self._hidden.shape[-1]:
            return None

        def given(values: Tensor) -> Tensor:
            with overriding({module: lambda *arguments, **options: values.reshape(output.shape).clone()}):
                return self._forward(self._hidden[:1])

        values = 100 * self._hidden[:1].flip(-1)  # Large, so that a clamp shows.
        scalars = [each for each in self._block.state_dict().values() if each.numel() == 1 and each.is_floating_point()]
        try:
            added = given(values) - given(torch.zeros_like(values))
            with ExitStack() as restore:  # A stored factor is made up here, so the scale must not depend on one.
                for each in scalars:
                    restore.callback(each.mul_(2).div_, 2)
                again = given(values) - given(torch.zeros_like(values))
        except MISFITS:
            return None
        scale = float((added.double() * values).sum() / values.double().square().sum())
        return float(f"{scale:.6g}") if alike(added, scale * values) and alike(again, added) else None

    def _mixes_tokens(self, child: str) -> bool:
        if child not in self._calls:  # A list of modules, which is not called itself.
            return True
        module, (call, _) = self._block.get_submodule(child), self._calls[child]
        changed = call.first.clone(memory_format=torch.contiguous_format)
        changed.view(-1, changed.shape[-1])[0] += 1
        before, after = (first_tensor(call.with_first(each).on(module)) for each in (call.first.clone(), changed))
        return not torch.equal(before.reshape(-1, before.shape[-1])[1:], after.reshape(-1, after.shape[-1])[1:])

    def _input(self, path: str) -> Tensor:
        call: Call = self._calls[path][0]
        return call.first

    def _shares(self, path: str, other: str) -> bool:
        return _same(self._input(path), self._input(other))

    def _norm(self, path: str) -> str | None:
        """The module whose output `path` reads, if it has a weight for each channel."""
        read = self._input(path)
        fitting = (own for own, weight in self._weights() if weight.shape == read.shape[-1:])
        return next((own for own in fitting if _same(self._calls[own][1], read)), None)

    def _readers(self, path: str) -> tuple[str, ...]:
        """Every matrix that reads the same input."""
        matrices = [own for own, weight in self._weights() if weight.ndim == 2 and own not in self._linears]
        return tuple(own for own in (*self._linears, *self._experts, *matrices) if self._shares(own, path))

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._calls:
            module: Any = self._block.get_submodule(path)
            if (weight := module._parameters.get("weight")) is not None and not isinstance(module, nn.Embedding):
                yield path, weight


def _child(path: str) -> str:
    return path.partition(".")[0]


def _head_size(linears: list[StoredLinear], output: StoredLinear, heads: tuple[int, int]) -> int:
    """Heads of the values' size, or smaller where those do not divide the rows."""
    size = math.gcd(max(1, output.shape[1] // heads[0]), *(stored.shape[0] for stored in linears))
    return size if 1 < size <= _LARGEST_HEAD else 0


def _same(first: object, second: Tensor) -> bool:
    if not isinstance(first, Tensor) or (first.numel(), first.shape[-1:]) != (second.numel(), second.shape[-1:]):
        return False
    return torch.equal(first.flatten(), second.flatten())
