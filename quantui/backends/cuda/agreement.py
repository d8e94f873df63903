"""Holds a loaded model against plain torch on the CPU.

Triton compiles other code for each shape and width, so the self-test's random block does not vouch for a model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.cuda.parts import Part, inseparable_runs
from quantui.backends.cuda.plain import plain_operation, read
from quantui.backends.cuda.weights import StoredWeights
from quantui.backends.decoder import Logits, Step
from quantui.backends.slab_linear import SlabLinear
from quantui.models.graph import Experts, Graph

# transformers in bf16, which rounds more than the kernels do, is up to 7% from float32 on SmolLM2-135M.
_TOLERANCE = 0.15


def trial_steps(lengths: Sequence[int], context: int, vocab: int) -> list[Step]:
    """One text, read in passes of these lengths as far as the context goes. Every token gives its logits."""
    tokens = torch.randint(vocab, (min(sum(lengths), context),), generator=torch.Generator().manual_seed(0)).tolist()
    starts = (sum(lengths[:number]) for number in range(len(lengths)))
    pieces = ((start, tokens[start : start + length]) for start, length in zip(starts, lengths, strict=True))
    return [Step(0, start, piece, len(piece)) for start, piece in pieces if piece]


def disagreement(graph: Graph, weights: StoredWeights, steps: Sequence[Step], logits: Logits) -> str:
    """How the `logits` of the trial's steps are wrong, or an empty string."""
    expected = _reference_logits(graph, weights, [token for step in steps for token in step.tokens])
    # A shift of a whole row changes no probability.
    found, expected = (rows - rows.mean(1, keepdim=True) for rows in (torch.from_numpy(logits), expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    if any(isinstance(node.operation, Experts) for node in graph.nodes):
        # Rounding now and then chooses another expert. So each kernel, which the pass's length picks, has its median.
        lengths = torch.tensor([len(step.tokens) for step in steps for _ in step.tokens])
        errors = torch.stack([errors[lengths == length].median() for length in lengths.unique()])
    if (error := float(errors.max())) < _TOLERANCE:
        return ""
    return f"Its logits on the GPU differ from the reference's on the CPU by {error:.0%}."


@torch.no_grad()
def _reference_logits(graph: Graph, weights: StoredWeights, tokens: list[int]) -> Tensor:
    """As few blocks at a time as can be, so that memory does not grow with the model."""
    rows = {number: table(tokens) for number, table in weights.tables(graph).items()}
    for blocks in inseparable_runs(graph):
        rows |= CpuStage(Part(graph, blocks), weights, SlabLinear).run(rows, [Step(0, 0, tokens, 0)])
    norm, (last,), *_ = graph.nodes[-1]
    logits = SlabLinear(weights.head(graph), None)(
        plain_operation(norm, weights, torch.device("cpu"))(read(rows, last))
    )
    return cap * torch.tanh(logits / cap) if (cap := graph.logit_cap) else logits
