"""What a dry run can prove about a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quantui.models.caches import continued
from quantui.models.dry_run import DryRun
from quantui.models.replay import Handover, Replay
from quantui.models.skeleton import override
from quantui.models.structure import Caching

LENGTH = 13
"""Of a dry run's window. No model has a width of this size."""
_TOLERANCE = 1e-3
_HUGE = 1e7


def sees_ahead(run: DryRun, tokens: Tensor, logits: Tensor) -> bool:
    changed = torch.cat([tokens[:1], tokens[1:].flip(0)])
    return not _alike(run.model(input_ids=changed[None], use_cache=False).logits[0, :1], logits[:1])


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
    return (scale, cap) if _alike(finish_logits(ramp, scale, cap)[2:], found[2:]) else None


def finish_logits(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """In place."""
    return raw.mul_(scale) if cap is None else raw.mul_(scale / cap).tanh_().mul_(cap)


def replays(run: DryRun, blocks: str, carried: Sequence[Handover], head: str, tokens: Tensor, wanted: Tensor) -> bool:
    """Whether a block at a time brings `wanted` to the head."""
    modules = list(run.modules[blocks])[: len(carried)]
    replay = Replay(run.model, modules, lambda length: carried)
    try:
        window = replay.start(tokens)
        for index, block in enumerate(modules):
            window = replay.advance(index, block, window)
        return _alike(replay.call(len(modules), window, run.modules[head]).first, wanted)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):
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
        if _alike(torch.cat(found), logits):
            return mode, max(0, sizes[-1] - sizes[0]) // (LENGTH - pieces[0])
    return Caching.NOTHING, 0


def _cache_bytes(cache: Any) -> int:
    layers = [vars(layer) for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ())]
    return sum(leaf.nbytes for leaf in tree_leaves(layers or cache) if isinstance(leaf, Tensor))


def _alike(found: Tensor, wanted: Tensor) -> bool:
    if not wanted.isfinite().all():
        raise ArithmeticError("its output is not finite")
    return found.shape == wanted.shape and bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
