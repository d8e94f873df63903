"""What a dry run can prove about a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantui.models.caches import continued
from quantui.models.dry_run import DryRun
from quantui.models.replay import Call, Direct, Runner, skipping
from quantui.models.skeleton import override
from quantui.models.structure import Caching
from quantui.models.sublayers import Sublayer

LENGTH = 13
"""Of a dry run's window. No model has a width of this size."""
_TOLERANCE = 1e-3
_HUGE = 1e7
MISFITS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, StopIteration)
"""What a model raises when it is run in a way that it was not written for."""


def sees_ahead(run: DryRun, tokens: Tensor, logits: Tensor) -> bool:
    changed = torch.cat([tokens[:1], tokens[1:].flip(0)])
    return not alike(run.model(input_ids=changed[None], use_cache=False).logits[0, :1], logits[:1])


def logit_transform(run: DryRun, head: str, tokens: Tensor) -> tuple[float, float | None] | None:
    """The scale and the soft cap that the model puts on its head's output. None if it does something else."""
    module = run.modules[head]
    ramp, own = torch.linspace(-40, 40, len(module.weight)), module.forward
    ramp[:2] = torch.tensor([2.0**-10, _HUGE])
    override(module, lambda states: ramp.repeat(*states.shape[:-1], 1))
    found = run.model(input_ids=tokens[None], use_cache=False).logits[0, 0]
    override(module, own)
    ramp = ramp[: len(found)]
    scale = float(found[0] / ramp[0])
    cap = float(found[1]) if found[1] < scale * _HUGE / 2 else None
    return (scale, cap) if alike(finish_logits(ramp, scale, cap)[2:], found[2:]) else None


def finish_logits(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """In place."""
    if cap is None:
        return raw if scale == 1 else raw.mul_(scale)
    return raw.mul_(scale / cap).tanh_().mul_(cap)


def repeats_calls(direct: Direct, calls: Sequence[Call]) -> bool:
    """Whether it gives each block the very tensors that the model did. What a router reads barely shows in logits."""

    def tensors(call: Call) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(tuple(call)) if isinstance(leaf, Tensor)]

    try:
        pairs = (zip(tensors(direct.call(at, call.first)), tensors(call), strict=True) for at, call in enumerate(calls))
        return all(torch.equal(*pair) for own in pairs for pair in own)
    except MISFITS:
        return False


def streams(
    runner: Runner,
    blocks: Sequence[nn.Module],
    sublayers: Sequence[Sequence[Sublayer]] | None,
    head: nn.Module,
    windows: Tensor,
    wanted: Tensor,
) -> bool:
    """Whether a block at a time, or else each of its `sublayers`, brings `wanted` to the head."""
    try:
        hidden = runner.embed(windows)
        for index, block in enumerate(blocks):
            for skips in [each.skips for each in sublayers[index]] if sublayers else [()]:
                given, before = hidden, hidden.clone()
                with skipping(block, skips):
                    hidden = runner.run(index, block, given)
                if hidden.shape != given.shape or not torch.equal(given, before):
                    return False
        return alike(runner.head_input(head, hidden), wanted)
    except MISFITS:
        return False


def caching(run: DryRun, tokens: Tensor, logits: Tensor) -> tuple[Caching, int]:
    """The most that the cache takes without changing the logits, and the bytes by which a token grows it."""
    for mode, pieces in ((Caching.ANY_LENGTH, (6, 6, 1)), (Caching.ONE_TOKEN, (11, 1, 1))):
        cache, found, sizes = None, [], []
        try:
            with run.watch:
                for piece in tokens.split(pieces):
                    output, cache = continued(run.model, piece, cache)
                    found.append(output[0])
                    sizes.append(_cache_bytes(cache and cache[1]))
        except Exception:  # A family that cannot continue from a cache may raise anything.
            continue
        if alike(torch.cat(found), logits):
            return mode, max(0, sizes[-1] - sizes[0]) // (LENGTH - pieces[0])
    return Caching.NOTHING, 0


def _cache_bytes(cache: Any) -> int:
    layers = [vars(layer) for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ())]
    return sum(leaf.nbytes for leaf in tree_leaves(layers or cache) if isinstance(leaf, Tensor))


def alike(found: Tensor, wanted: Tensor) -> bool:
    if not wanted.isfinite().all():
        raise ArithmeticError("its output is not finite")
    return found.shape == wanted.shape and bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
