"""Runs one block of any model, by replaying the model's own forward pass up to it with the other blocks left out.

So masks, positions, per-layer inputs and the steps after the last block stay transformers' business.
"""

import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from quantui.models.skeleton import overriding
from quantui.models.sublayers import Skip

# Whole numbers are kept exactly, but so small that they add nothing to a measure of the window's error.
_INTEGER_SCALE = 2.0**-64
_FILLER_TOKEN = 11  # Seldom padding, which some families mask.


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def shared(self) -> list[MutableMapping[Any, Any]]:
        """Where a block may leave keys and values for later ones."""
        return [each for each in (*self.arguments, *self.options.values()) if isinstance(each, MutableMapping)]

    @property
    def first(self) -> Tensor:
        return first_tensor(tuple(self))

    def with_first(self, tensor: Tensor) -> "Call":
        leaves, tree = tree_flatten(tuple(self))
        leaves[next(at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor))] = tensor
        return Call(*tree_unflatten(leaves, tree))

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.options)

    def handed_on(self, output: Any, initial: Sequence[Mapping[Any, Any]]) -> tuple[list[Any], TreeSpec]:
        """`initial` is what `shared` held before any block ran, such as masks, which the model makes anew."""
        pairs = zip(self.shared, initial, strict=True)
        left = [{key: value for key, value in now.items() if before.get(key) is not value} for now, before in pairs]
        return tree_flatten((output, left))


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def width(self, length: int) -> int:
        return -(-math.prod(self.shape) // length)


class Handover(NamedTuple):
    """What one block hands on: a `TensorMeta` for each tensor that is read later, and any other value as it is."""

    leaves: list[Any]
    tree: TreeSpec

    def width(self, length: int) -> int:
        return sum(leaf.width(length) for leaf in self.leaves if isinstance(leaf, TensorMeta))


class ReachedError(Exception):
    def __init__(self, call: Call) -> None:
        self.call = call


def call_of(module: nn.Module, run: Callable[[], object]) -> Call:
    """What `run` passes to `module`. It goes no further."""

    def stop(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise ReachedError(Call(arguments, options))

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except ReachedError as reached:
            return reached.call
    raise LookupError(f"{type(module).__name__} was never called.")


class Direct:
    """For blocks that hand on one hidden state, and whose other arguments depend on nothing but its length."""

    batched = True

    def __init__(self, model: Callable[..., Any], blocks: Sequence[nn.Module], arity: int) -> None:
        self._model, self._blocks, self._arity = model, blocks, arity
        self._calls: dict[tuple[int, int], Call] = {}

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.cat([self._reach(self._blocks[0], 0, window, None).first for window in tokens])

    def run(self, index: int, block: nn.Module, batch: Tensor) -> Tensor:
        """The batch after `block`, which stands for block `index`."""
        return first_tensor(self.call(index, batch).on(block))

    def call(self, index: int, batch: Tensor) -> Call:
        if (key := (index, batch.shape[1])) not in self._calls:
            call = self._reach(self._blocks[index], index, _filler(batch), batch[:1].detach())
            self._calls = {each: own for each, own in self._calls.items() if each[0] == index}
            self._calls[key] = call.with_first(batch.new_empty(0))
        return self._calls[key].with_first(batch)

    def head_input(self, head: nn.Module, batch: Tensor) -> Tensor:
        calls = (self._reach(head, len(self._blocks), _filler(batch), window) for window in batch.split(1))
        return torch.cat([call.first for call in calls])

    def _reach(self, module: nn.Module, skipped: int, tokens: Tensor, hidden: Tensor | None) -> Call:
        with _replacing(self._blocks[:skipped], _returned(hidden, self._arity)):
            return call_of(module, lambda: self._model(input_ids=tokens[None], use_cache=False))


class ByWindow(Direct):
    """As `Direct`, where masks or positions depend on the tokens. They go along in a last column."""

    batched = False

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.cat([super().embed(tokens), tokens[..., None] * _INTEGER_SCALE], -1)

    def run(self, index: int, block: nn.Module, batch: Tensor) -> Tensor:
        outputs = []
        for window in batch.split(1):
            hidden, tokens = window[..., :-1].clone(), (window[0, :, -1] / _INTEGER_SCALE).long()
            call = self._reach(self._blocks[index], index, tokens, hidden)
            outputs.append(first_tensor(call.with_first(hidden).on(block)))
        return torch.cat([torch.cat(outputs), batch[..., -1:]], -1)

    def head_input(self, head: nn.Module, batch: Tensor) -> Tensor:
        return super().head_input(head, batch[..., :-1])


class Replay:
    """For any blocks. A window is [tokens, width]: all that the last block handed on, padding, and the token ids."""

    batched = False

    def __init__(
        self, model: Callable[..., Any], blocks: Sequence[nn.Module], handovers: Callable[[int], Sequence[Handover]]
    ) -> None:
        """`handovers` gives each block's, for windows of some length."""
        self._model, self._blocks, self._handovers = model, blocks, handovers

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.stack(list(map(self._start, tokens)))

    def run(self, index: int, block: nn.Module, batch: Tensor) -> Tensor:
        return torch.stack([self._advance(index, block, window) for window in batch])

    def head_input(self, head: nn.Module, batch: Tensor) -> Tensor:
        return torch.cat([self._call(len(self._blocks), window, head)[0].first for window in batch])

    def _start(self, tokens: Tensor) -> Tensor:
        hidden = call_of(self._blocks[0], lambda: self._forward(tokens)).first
        length = len(tokens)
        width = max(handover.width(length) for handover in self._handovers(length))
        return _join([_flat(hidden, length)[:, :width]], width, _flat(tokens, length))

    def _call(self, index: int, window: Tensor, module: nn.Module | None) -> tuple[Call, list[dict[Any, Any]]]:
        tokens = (window[:, -1] / _INTEGER_SCALE).long()
        output, shared = self._unpack(index - 1, window) if index else (None, [])
        with _replacing(self._blocks[:index], output):
            call = call_of(self._blocks[index] if module is None else module, lambda: self._forward(tokens))
        initial = [dict(each) for each in call.shared]
        for mapping, content in zip(call.shared, shared, strict=False):
            mapping.update(content)
        return call, initial

    def _advance(self, index: int, block: nn.Module, window: Tensor) -> Tensor:
        (call, initial), length = self._call(index, window, None), len(window)
        leaves, _ = call.handed_on(call.on(block), initial)
        slots = self._handovers(length)[index].leaves
        kept = [_flat(leaf, length) for leaf, slot in zip(leaves, slots, strict=True) if isinstance(slot, TensorMeta)]
        return _join(kept, window.shape[1] - 1, window[:, -1:])

    def _forward(self, tokens: Tensor) -> None:
        self._model(input_ids=tokens[None], use_cache=False)

    def _unpack(self, index: int, window: Tensor) -> Any:
        handover, start, leaves = self._handovers(len(window))[index], 0, []
        for leaf in handover.leaves:
            if isinstance(leaf, TensorMeta):
                end = start + leaf.width(len(window))
                # A copy, since some blocks add to their input in place.
                values = window[:, start:end].clone().flatten()[: math.prod(leaf.shape)].view(leaf.shape)
                leaf, start = (values if leaf.dtype.is_floating_point else values / _INTEGER_SCALE).to(leaf.dtype), end
            leaves.append(leaf)
        return tree_unflatten(leaves, handover.tree)


Runner = Direct | Replay


def first_tensor(values: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def arity_of(output: Any) -> int:
    return len(output) if isinstance(output, tuple | list) else 0


def stand_in(skip: Skip) -> Callable[..., Any]:
    def forward(*arguments: Any, **options: Any) -> Any:
        given = Call(arguments, options).first
        if skip.width is None:
            return given
        return _returned(given.new_zeros(()).expand(*given.shape[:-1], skip.width), skip.arity)

    return forward


def skipping(block: nn.Module, skips: Iterable[Skip]) -> AbstractContextManager[None]:
    return overriding({block.get_submodule(skip.path): stand_in(skip) for skip in skips})


def _replacing(blocks: Sequence[nn.Module], output: Any) -> AbstractContextManager[None]:
    return overriding(dict.fromkeys(blocks, lambda *arguments, **options: output))


def _returned(hidden: Tensor | None, arity: int) -> Any:
    return (hidden, *[None] * (arity - 1)) if arity else hidden


def _filler(batch: Tensor) -> Tensor:
    return torch.full(batch.shape[1:2], _FILLER_TOKEN, device=batch.device)


def _flat(tensor: Tensor, length: int) -> Tensor:
    values = (tensor.float() if tensor.is_floating_point() else tensor.float() * _INTEGER_SCALE).flatten()
    return nn.functional.pad(values, (0, -len(values) % length)).view(length, -1)


def _join(parts: list[Tensor], width: int, tokens: Tensor) -> Tensor:
    padding = tokens.new_zeros(len(tokens), width - sum(part.shape[1] for part in parts))
    return torch.cat([*parts, padding, tokens], dim=1)
