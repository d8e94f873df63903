"""Holds a loaded model against plain torch on the CPU.

Triton compiles other code for each shape and width, so the self-test's random block does not vouch for a model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from quantui.backends.cuda.blocks import BlockReader
from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.decoder import Logits, Step
from quantui.backends.slab_linear import SlabLinear

# transformers in bf16, which rounds more than the kernels do, is up to 7% from float32 on SmolLM2-135M.
_TOLERANCE = 0.15


def trial_steps(lengths: Sequence[int], context: int, vocab: int) -> list[Step]:
    """One text, read in passes of these lengths as far as the context goes. Every token gives its logits."""
    tokens = torch.randint(vocab, (min(sum(lengths), context),), generator=torch.Generator().manual_seed(0)).tolist()
    starts = (sum(lengths[:number]) for number in range(len(lengths)))
    pieces = ((start, tokens[start : start + length]) for start, length in zip(starts, lengths, strict=True))
    return [Step(0, start, piece, len(piece)) for start, piece in pieces if piece]


def disagreement(reader: BlockReader, steps: Sequence[Step], logits: Logits) -> str:
    """How the `logits` of the trial's steps are wrong, or an empty string."""
    expected = _reference_logits(reader, [token for step in steps for token in step.tokens])
    # A shift of a whole row changes no probability.
    found, expected = (rows - rows.mean(1, keepdim=True) for rows in (torch.from_numpy(logits), expected))
    if (error := float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())) < _TOLERANCE:
        return ""
    return f"Its logits on the GPU differ from the reference's on the CPU by {error:.0%}."


@torch.no_grad()
def _reference_logits(reader: BlockReader, tokens: list[int]) -> Tensor:
    """A block at a time, so that memory does not grow with the model."""
    geometry, hidden = reader.geometry(), reader.embeddings()(tokens)
    for index in range(reader.shape.blocks):
        hidden = CpuStage([reader.block(index)], geometry, SlabLinear).run(hidden, [Step(0, 0, tokens, 0)])
    normed = rms_norm(hidden, hidden.shape[1:], reader.final_norm(), geometry.epsilon)
    return SlabLinear(reader.head().parts[0], None)(normed)
