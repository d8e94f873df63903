"""Runs a small random block through the kernels, and holds it against plain torch on the CPU.

Run as a module, it prints any problem on the emptiest GPU, for processes that must not import torch.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from quantui.backends.cuda.blocks import Block, Geometry, Stack
from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.support import usable_gpus
from quantui.backends.decoder import Step
from quantui.backends.slab_linear import SlabLinear
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.hardware.devices import describe_failure
from quantui.hardware.gpu import probe_gpus

_WIDTH, _HEAD_DIM, _CONTEXT, _PROMPT = 128, 64, 80, 70
_TOLERANCE = 0.03


@functools.cache
def kernel_problem(device: torch.device) -> str:
    """Why the kernels cannot be trusted on this GPU, or an empty string."""
    try:
        error = _largest_error(device)
    except Exception as failure:  # Triton, its C compiler and the driver each fail in their own way.
        return f"The Triton kernels could not run on {device}. {describe_failure(failure)}"
    return "" if error < _TOLERANCE else f"The Triton kernels failed their self-test on {device}, by {error:.0%}."


def _largest_error(device: torch.device) -> float:
    random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))

    def stack(scheme: IntScheme | None, *sizes: int, gated: bool = False) -> Stack:
        parts = [_random_weight(scheme, rows, random) for rows in sizes]
        return Stack(parts, [random(rows) - 0.5 for rows in sizes], gated)

    block = Block(
        attention_norm=random(_WIDTH) + 0.5,
        qkv=stack(IntScheme(4, 32, symmetric=False), _WIDTH, _HEAD_DIM, _HEAD_DIM),
        head_norms=random(2, _HEAD_DIM) + 0.5,
        window=_PROMPT - 3,
        output=stack(IntScheme(8, 64), _WIDTH),
        mlp_norm=random(_WIDTH) + 0.5,
        gate_up=stack(IntScheme(4, 128), _WIDTH, _WIDTH, gated=True),
        down=stack(None, _WIDTH),
    )
    angles = 6 * random(_CONTEXT, _HEAD_DIM // 2)
    geometry = Geometry(2, 1, _HEAD_DIM, 1e-5, torch.cat([angles.cos(), angles.sin()], dim=1))
    tested = GpuStage([block], geometry, device, lambda linear, norm: linear)
    plain = CpuStage([block], geometry, SlabLinear)
    errors = []
    for position, tokens in ((0, _PROMPT), (_PROMPT, 1), (_PROMPT + 1, 1)):  # The last is a replay.
        hidden, steps = (random(tokens, _WIDTH) - 0.5) / 4, [Step(0, position, [0] * tokens, 0)]
        expected = plain.run(hidden, steps)
        errors.append((tested.run(hidden, steps).cpu() - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())


def _random_weight(scheme: IntScheme | None, rows: int, random: Callable[..., Tensor]) -> QuantizedWeight | Tensor:
    if scheme is None:
        return ((random(rows, _WIDTH) - 0.5) / 8).bfloat16()
    groups, levels = (rows, _WIDTH // scheme.group_size), scheme.max_code + 1
    scales = ((random(groups) - 0.5) / levels).half()
    return QuantizedWeight.from_codes(scheme, random(rows, _WIDTH) * levels, scales, random(groups) * levels)


if __name__ == "__main__":
    emptiest = max(usable_gpus(probe_gpus()[0]), key=lambda gpu: gpu.free_bytes)
    print(kernel_problem(torch.device(emptiest.device)))
