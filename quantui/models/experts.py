"""transformers keeps a block's experts in two 3-D parameters. Here each is a few linears, read when it is needed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Linear = Callable[[Tensor], Tensor]


class Part(NamedTuple):
    leaf: str
    parameter: str
    rows: range
    columns: int


def are_experts(module: nn.Module) -> bool:
    """transformers marks those that follow its common interface."""
    down = getattr(module, "down_proj", None)
    return hasattr(module, "is_concatenated") and isinstance(down, Tensor) and down.ndim == 3


def expert_parts(module: Any) -> list[Part]:
    outputs, inner = module.down_proj.shape[1:][:: -1 if module.is_transposed else 1]
    first = module.gate_up_proj if module.has_gate else module.up_proj
    inputs = first.shape[1 if module.is_transposed else 2]
    down = Part("down_proj", "down_proj", range(outputs), inner)
    if not module.has_gate:
        return [Part("up_proj", "up_proj", range(inner), inputs), down]
    both = range(2 * inner)
    gate, up = (both[:inner], both[inner:]) if module.is_concatenated else (both[::2], both[1::2])
    return [Part("gate_proj", "gate_up_proj", gate, inputs), Part("up_proj", "gate_up_proj", up, inputs), down]


class Expert:
    """Its biases, activation and any norm are those of `owner`, transformers' module."""

    def __init__(self, owner: Any, number: int, linears: Sequence[Linear]) -> None:
        self.owner, self.number, self.linears = owner, number, linears

    def inner(self, inputs: Tensor) -> Tensor:
        """What its last linear reads."""
        owner, outputs = self.owner, [linear(inputs) for linear in self.linears[:-1]]
        joined = torch.cat(outputs, -1) if owner.is_concatenated else torch.stack(outputs, -1).flatten(-2)
        if owner.has_bias:
            joined += (owner.gate_up_proj_bias if owner.has_gate else owner.up_proj_bias)[self.number]
        return owner._apply_gate(joined) if owner.has_gate else owner.act_fn(joined)

    def __call__(self, inputs: Tensor) -> Tensor:
        owner, outputs = self.owner, self.linears[-1](self.inner(inputs))
        if owner.has_bias:
            outputs += owner.down_proj_bias[self.number]
        if owner.has_post_expert_norm:
            numbers = torch.full((len(inputs),), self.number, device=inputs.device)
            return owner._apply_post_expert_norm(outputs, numbers)
        return outputs


def routing(arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """A call's inputs, chosen experts and their shares. Families name them in several ways, but keep the order."""
    inputs, chosen, shares = (*arguments, *options.values())[:3]
    return inputs, chosen, shares


def mix(expert: Callable[[int], Expert], count: int, *arguments: Any, **options: Any) -> Tensor:
    """The forward pass of a module of experts, one expert at a time. A router may also choose none, as `count`."""
    inputs, chosen, shares = routing(arguments, options)
    mixed = torch.zeros_like(inputs)
    for number in chosen[chosen < count].unique().tolist():
        tokens, ranks = torch.where(chosen == number)
        own = inputs[tokens]
        outputs = _Reloaded.apply(own, expert, number) if own.requires_grad else expert(number)(own)
        mixed.index_add_(0, tokens, outputs * shares[tokens, ranks, None])
    return mixed


class _Reloaded(torch.autograd.Function):
    """Reads an expert again for the backward pass, which would otherwise hold all of them."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, expert: Callable[[int], Expert], number: int) -> Tensor:
        context.save_for_backward(inputs)
        context.load = lambda: expert(number)
        return expert(number)(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return torch.autograd.functional.vjp(context.load(), context.saved_tensors[0], gradients[0])[1], None, None


def muted(*arguments: Any, **options: Any) -> Tensor:
    """A stand-in that reads no expert, and still changes whenever what they are given does."""
    inputs, _, shares = routing(arguments, options)
    return inputs.roll(1, -1).tanh() * shares.amax(-1, keepdim=True).tanh()
