"""The memory and scratch disk that a job takes, from the sizes of the arrays that it allocates."""

from dataclasses import dataclass
from importlib.util import find_spec

from quantui.hardware.gpu import CONTEXT_BYTES, GPU_CHUNK_ELEMENTS, HOST_BYTES
from quantui.methods.effort import EFFORTS, sensitivity_windows
from quantui.methods.recipe import Recipe
from quantui.models.block_sizes import BlockSize, block_sizes
from quantui.models.spec import ModelSpec

REPORT_WINDOWS, REPORT_LENGTH = 8, 512
LOGIT_ROWS = 256
_BATCH_TOKENS = 1024
_LARGEST_COST_BLOCK = 1024
_FLOAT = 4

# Measured on Linux with a CPU build of torch.
_IMPORT_BYTES = 480_000_000 + 74_000_000 * bool(find_spec("triton"))  # torch loads it if it is there.
_TOKENIZER_BYTES_PER_ENTRY = 900
_SOLVER_BYTES = 60_000_000
# The C library keeps freed blocks of up to this size for reuse, so they linger through the next phase.
_LARGEST_HEAP_BLOCK = 32 << 20
_FRAGMENTATION = 1.15  # An allowance for the gaps in torch's pool of VRAM.


def windows_per_batch(length: int) -> int:
    return max(1, _BATCH_TOKENS // length)


def cost_block_size(rows: int) -> int:
    """A writer's output costs are kept in diagonal blocks of this size, to bound their memory and their noise."""
    return next(size for size in range(min(rows, _LARGEST_COST_BLOCK), 0, -1) if rows % size == 0)


@dataclass(frozen=True)
class Footprint:
    base: int
    """RAM: the process before it does any work, and what passes through it to a GPU."""
    working: int
    """The most that any phase holds at once, on the device that computes."""
    activations: int
    """What may be in RAM or on disk, as memory allows."""
    scratch: int
    """What is always on disk."""


@dataclass(frozen=True)
class _Arrays:
    """In floats."""

    working: int
    scoring: int
    matrix: int
    largest_activation: int
    writer_inputs: int
    """For each token, kept between two passes."""
    scratch: int


def job_footprint(architecture: ModelSpec, recipe: Recipe, report: bool, on_gpu: bool = False) -> Footprint:
    hidden, tokens = architecture.hidden, recipe.samples * recipe.length
    corrected = recipe.method == "gptq" and EFFORTS[recipe.effort].correct_drift
    measured = sensitivity_windows(recipe, recipe.samples, architecture.in_branches) * recipe.length
    arrays = (_branch_arrays if architecture.in_branches else _block_arrays)(architecture, recipe, report, corrected)
    working = _FLOAT * arrays.working

    logits = _FLOAT * LOGIT_ROWS * architecture.vocab * (3 if report else bool(measured))
    table = 2 * architecture.vocab * hidden
    lingering = 6 * min(_FLOAT * arrays.largest_activation, _LARGEST_HEAP_BLOCK) if recipe.calibrates else 0
    kept = 0 if on_gpu else arrays.writer_inputs
    width = architecture.structure.stream_width if architecture.structure else hidden
    streams = {"gptq": 1 + corrected, "awq": 1, "rtn": 0}[recipe.method]
    held = _FLOAT * tokens * (streams * width + kept * (recipe.method == "gptq"))
    if recipe.target_size is not None:
        held = max(held, _FLOAT * (tokens * kept * (recipe.method == "gptq") + width * (tokens + 3 * measured)))
    # A block's streams, and the probe's window, are committed before those of the block before it are deleted.
    committed = 2 * width * (tokens * streams + recipe.length + measured * (recipe.target_size is not None))
    base = _IMPORT_BYTES + _TOKENIZER_BYTES_PER_ENTRY * architecture.vocab
    if on_gpu:
        # The output head takes a branch's place. In scoring, the source's is there throughout.
        scoring = table + max(table + logits, _FLOAT * arrays.scoring)
        most = max(working, (table + logits) * bool(measured), scoring * report) + 3 * _FLOAT * GPU_CHUNK_ELEMENTS
        base, working = (
            base + HOST_BYTES + max(table, _FLOAT * arrays.matrix),
            round(_FRAGMENTATION * most) + CONTEXT_BYTES,
        )
    else:
        working = max(working, logits, table) + _SOLVER_BYTES * bool(measured or report) + lingering
    return Footprint(
        base=base,
        working=working,
        activations=max(held, 2 * _FLOAT * REPORT_WINDOWS * REPORT_LENGTH * width * report),
        scratch=_FLOAT * (arrays.scratch + committed),
    )


def _branch_arrays(architecture: ModelSpec, recipe: Recipe, report: bool, corrected: bool) -> _Arrays:
    hidden = architecture.hidden
    inner = max(architecture.intermediate, architecture.heads * architecture.head_dim)
    matrix, measured = hidden * inner, sensitivity_windows(recipe, recipe.samples) * recipe.length

    def forward(rows: int) -> int:
        return rows * (3 * inner + 4 * hidden)

    # Each phase holds a branch's three matrices, and the source's copy of one while it loads.
    phases = [matrix]
    batch = min(recipe.samples, windows_per_batch(recipe.length)) * recipe.length
    if recipe.method != "rtn":
        hessians = inner**2 + (1 + corrected) * hidden**2
        phases.append(hessians + corrected * matrix + forward(batch))
    if recipe.method == "gptq":
        phases += [2 * inner**2 + corrected * matrix, inner**2 + 4 * matrix]
    if measured:
        phases.append(3 * forward(recipe.length))
    if report:
        phases.append(forward(_BATCH_TOKENS))
    scratch = hidden * (2 * architecture.blocks + 1) * (measured + cost_block_size(hidden)) if measured else 0
    return _Arrays(3 * matrix + max(phases), 4 * matrix + forward(_BATCH_TOKENS), matrix, batch * inner, inner, scratch)


def _block_arrays(architecture: ModelSpec, recipe: Recipe, report: bool, corrected: bool) -> _Arrays:
    """A whole block is loaded, with one expert at a time, and takes one window at a time."""
    blocks, structure = block_sizes(architecture), architecture.structure
    matrices = [matrix for block in blocks for matrix in block.stages + block.expert]
    matrix, widest = max(rows * columns for rows, columns in matrices), max(map(max, matrices))
    floats = structure.float_weights // len(blocks) if structure else 0

    def forward(length: int) -> int:
        return length * (3 * widest + 4 * architecture.hidden)

    def solving(rows: int, columns: int, drifts: bool) -> int:
        """Beside the Hessian: for GPTQ its factor, a drift and its repair, and copies of the weight."""
        if recipe.method == "gptq":
            return (1 + 3 * drifts) * columns**2 + (2 + drifts) * min(rows, widest) * columns
        return rows * columns // 2

    def peak(block: BlockSize) -> int:
        loaded = (1 + corrected) * (block.weights + floats)
        if recipe.method == "rtn":
            return loaded + 2 * block.expert_weights + matrix
        hessians = [columns**2 for _, columns in block.stages]
        together = sum(hessians) if recipe.method == "awq" else 0
        phases = [
            (together or own) + solving(*stage, corrected) for own, stage in zip(hessians, block.stages, strict=True)
        ]
        expert = 2 * block.expert_weights + sum(columns**2 for _, columns in block.expert)
        phases += [expert + solving(*stage, False) for stage in block.expert]
        observing = max(together, (1 + corrected) * max(hessians, default=0)) + forward(recipe.length)
        return loaded + max(observing, *phases)

    scoring = max(block.weights + block.expert_weights for block in blocks) + floats + matrix + forward(REPORT_LENGTH)
    # Each token's input to the experts and their output wait on disk, and so do a block's rounded experts.
    routed = 2 * (1 + corrected) * recipe.samples * recipe.length * architecture.hidden * recipe.calibrates
    scratch = max(routed + block.experts * block.expert_weights // 4 if block.experts else 0 for block in blocks)
    return _Arrays(max(scoring * report, *map(peak, blocks)), scoring, matrix, recipe.length * widest, 0, scratch)
