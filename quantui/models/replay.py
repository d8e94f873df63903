"""Runs one block of any model, by replaying the model's own forward pass up to it with the other blocks left out.

So masks, positions, per-layer inputs and the steps after the last block stay transformers' business. Between blocks,
a window is a [tokens, width] tensor: all that the last block handed on, then padding, then the token ids.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from quantui.models.skeleton import override

# Whole numbers are kept exactly, but so small that they add nothing to a measure of the window's error.
_INTEGER_SCALE = 2.0**-64


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def shared(self) -> list[MutableMapping[Any, Any]]:
        """Where a block may leave keys and values for later ones."""
        return [each for each in (*self.arguments, *self.options.values()) if isinstance(each, MutableMapping)]

    @property
    def first(self) -> Tensor:
        return next(leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor))

    def handed_on(self, output: Any, initial: Sequence[Mapping[Any, Any]]) -> tuple[list[Any], TreeSpec]:
        """`initial` is what `shared` held before any block ran, such as masks, which the model makes anew."""
        pairs = zip(self.shared, initial, strict=True)
        left = [{key: value for key, value in now.items() if before.get(key) is not value} for now, before in pairs]
        return tree_flatten((output, left))


class Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def width(self, length: int) -> int:
        return -(-math.prod(self.shape) // length)


class Handover(NamedTuple):
    """What one block hands on: a `Slot` for each tensor that is read later, and any other value as it is."""

    leaves: list[Any]
    tree: TreeSpec

    def width(self, length: int) -> int:
        return sum(leaf.width(length) for leaf in self.leaves if isinstance(leaf, Slot))


class _ReachedError(Exception):
    def __init__(self, call: Call) -> None:
        self.call = call


def call_of(module: nn.Module, run: Callable[[], object]) -> Call:
    """What `run` passes to `module`. It goes no further."""

    def stop(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise _ReachedError(Call(arguments, options))

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except _ReachedError as reached:
            return reached.call
    raise LookupError(f"{type(module).__name__} was never called.")


class Replay:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], handovers: Callable[[int], Sequence[Handover]]
    ) -> None:
        """`handovers` gives each block's, for windows of some length."""
        self._model, self._blocks, self._handovers = model, blocks, handovers

    def start(self, tokens: Tensor) -> Tensor:
        """The window before the first block."""
        hidden = call_of(self._blocks[0], lambda: self._forward(tokens)).first
        length = len(tokens)
        width = max(handover.width(length) for handover in self._handovers(length))
        return _join([_flat(hidden, length)[:, :width]], width, _flat(tokens, length))

    def call(self, index: int, window: Tensor, module: nn.Module | None = None) -> Call:
        """What block `index` would be given or, past the last block, what `module` would."""
        return self._call(index, window, module)[0]

    def _call(self, index: int, window: Tensor, module: nn.Module | None) -> tuple[Call, list[dict[Any, Any]]]:
        tokens = (window[:, -1] / _INTEGER_SCALE).long()
        output, shared = self._unpack(index - 1, window) if index else (None, [])
        with _skipping(self._blocks[:index], output):
            call = call_of(self._blocks[index] if module is None else module, lambda: self._forward(tokens))
        initial = [dict(each) for each in call.shared]
        for mapping, content in zip(call.shared, shared, strict=False):
            mapping.update(content)
        return call, initial

    def advance(self, index: int, block: nn.Module, window: Tensor) -> Tensor:
        """The window after `block`, which stands for block `index`."""
        (call, initial), length = self._call(index, window, None), len(window)
        leaves, _ = call.handed_on(block(*call.arguments, **call.options), initial)
        slots = self._handovers(length)[index].leaves
        kept = [_flat(leaf, length) for leaf, slot in zip(leaves, slots, strict=True) if isinstance(slot, Slot)]
        return _join(kept, window.shape[1] - 1, window[:, -1:])

    def _forward(self, tokens: Tensor) -> None:
        self._model(input_ids=tokens[None], use_cache=False)

    def _unpack(self, index: int, window: Tensor) -> Any:
        handover, start, leaves = self._handovers(len(window))[index], 0, []
        for leaf in handover.leaves:
            if isinstance(leaf, Slot):
                end = start + leaf.width(len(window))
                # A copy, since some blocks add to their input in place.
                values = window[:, start:end].clone().flatten()[: math.prod(leaf.shape)].view(leaf.shape)
                leaf, start = (values if leaf.dtype.is_floating_point else values / _INTEGER_SCALE).to(leaf.dtype), end
            leaves.append(leaf)
        return tree_unflatten(leaves, handover.tree)


@contextmanager
def _skipping(blocks: Sequence[nn.Module], output: Any) -> Iterator[None]:
    for block in blocks:
        override(block, lambda *arguments, **options: output)
    try:
        yield
    finally:
        for block in blocks:
            override(block, None)


def _flat(tensor: Tensor, length: int) -> Tensor:
    values = (tensor.float() if tensor.is_floating_point() else tensor.float() * _INTEGER_SCALE).flatten()
    return nn.functional.pad(values, (0, -len(values) % length)).view(length, -1)


def _join(parts: list[Tensor], width: int, tokens: Tensor) -> Tensor:
    padding = tokens.new_zeros(len(tokens), width - sum(part.shape[1] for part in parts))
    return torch.cat([*parts, padding, tokens], dim=1)
