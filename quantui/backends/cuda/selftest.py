"""Runs a small random block through the kernels, and holds it against plain torch on the CPU.

Run as a module, it prints any problem on the emptiest GPU, for processes that must not import torch.
"""

import functools
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.parts import ExpertWeight, Part
from quantui.backends.cuda.support import usable_gpus
from quantui.backends.decoder import Step
from quantui.backends.slab_linear import SlabLinear
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.hardware.devices import describe_failure
from quantui.hardware.gpu import probe_gpus
from quantui.models.families.branches import QK_NORMS, mixed_heads, mlp, output, projections
from quantui.models.graph import Floats, Graph, Turns, Weight
from quantui.models.graph_builder import Builder
from quantui.models.graph_weights import Biased

_WIDTH, _CONTEXT, _PROMPT = 128, 80, 70
_SCHEMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), IntScheme(4, 32, symmetric=False)),
    **dict.fromkeys(("gate_proj", "up_proj"), IntScheme(4, 128)),
    "o_proj": IntScheme(8, 64),
}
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
    part, weights = Part(_one_block(), range(1)), _RandomWeights()
    tested, plain = GpuStage(part, weights, device, lambda linear, norm: linear), CpuStage(part, weights, SlabLinear)
    (first,), (last,), errors = part.given, part.kept, []
    for position, tokens in ((0, _PROMPT), (_PROMPT, 1), (_PROMPT + 1, 1)):  # The last is a replay.
        rows, steps = {first: (_random(position)(tokens, _WIDTH) - 0.5) / 4}, [Step(0, position, [0] * tokens, 0)]
        expected = plain.run(rows, steps)[last]
        errors.append((tested.run(rows, steps)[last].cpu() - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())


def _one_block() -> Graph:
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "vocab_size": 1, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": _PROMPT - 3}
    g = Builder({**sizes, **heads, "rms_norm_eps": 1e-5, "rope_parameters": {}})
    x = g.embed()
    for _ in g.blocks():
        x = g.sum(x, output(g, mixed_heads(g, projections(g, g.norm(x, "first")), norms=QK_NORMS)))
        x = g.sum(x, mlp(g, g.norm(x, "second")))
    return g.finish(x)


def _random(seed: object) -> Callable[..., Tensor]:
    return functools.partial(torch.rand, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode())))


class _RandomWeights:
    """Each is the same whenever it is asked for."""

    context = _CONTEXT

    def floats(self, floats: Floats) -> Tensor:
        return _random(floats)(floats.shape) + 0.5

    def linear(self, weight: Weight | ExpertWeight) -> Biased:
        random, shape = _random(weight), weight.shape
        scheme, bias = _SCHEMES.get(str(weight[0]).rpartition(".")[2]), random(shape[0]) - 0.5
        if scheme is None:
            return ((random(shape) - 0.5) / 8).bfloat16(), bias
        groups, levels = (shape[0], shape[1] // scheme.group_size), scheme.max_code + 1
        scales = ((random(groups) - 0.5) / levels).half()
        return QuantizedWeight.from_codes(scheme, random(shape) * levels, scales, random(groups) * levels), bias

    def rotations(self, turns: Turns, width: int) -> Tensor:
        angles = 6 * _random(turns)(_CONTEXT, width // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


if __name__ == "__main__":
    emptiest = max(usable_gpus(probe_gpus()[0]), key=lambda gpu: gpu.free_bytes)
    print(kernel_problem(torch.device(emptiest.device)))
