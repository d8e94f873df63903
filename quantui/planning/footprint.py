"""The memory and scratch disk that a job takes, from the sizes of the arrays that it allocates."""

from dataclasses import dataclass
from importlib.util import find_spec

from quantui.families.architecture import Architecture
from quantui.hardware.gpu import CONTEXT_BYTES, GPU_CHUNK_ELEMENTS, HOST_BYTES
from quantui.methods.effort import EFFORTS, sensitivity_windows
from quantui.recipe import Recipe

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


def job_footprint(architecture: Architecture, recipe: Recipe, report: bool, on_gpu: bool = False) -> Footprint:
    hidden = architecture.hidden
    inner = max(architecture.intermediate, architecture.heads * architecture.head_dim)
    matrix, tokens = hidden * inner, recipe.samples * recipe.length
    corrected = recipe.method == "gptq" and EFFORTS[recipe.effort].correct_drift
    measured = sensitivity_windows(recipe, recipe.samples) * recipe.length

    def forward(rows: int) -> int:
        return rows * (3 * inner + 4 * hidden)

    # In floats. Each phase holds a branch's three matrices, and the source's copy of one while it loads.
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
    working = _FLOAT * (3 * matrix + max(phases))

    logits = _FLOAT * LOGIT_ROWS * architecture.vocab * (3 if report else bool(measured))
    table = 2 * architecture.vocab * hidden
    lingering = 6 * min(_FLOAT * batch * inner, _LARGEST_HEAP_BLOCK) if recipe.calibrates else 0
    kept = 0 if on_gpu else inner  # The writer's inputs.
    held = _FLOAT * tokens * {"gptq": (1 + corrected) * hidden + kept, "awq": hidden, "rtn": 0}[recipe.method]
    if recipe.target_size is not None:
        held = max(held, _FLOAT * (tokens * kept * (recipe.method == "gptq") + hidden * (tokens + 3 * measured)))
    branches = 2 * architecture.blocks
    base = _IMPORT_BYTES + _TOKENIZER_BYTES_PER_ENTRY * architecture.vocab
    if on_gpu:
        # The output head takes a branch's place. In scoring, the source's is there throughout.
        scoring = table + max(table + logits, _FLOAT * (4 * matrix + forward(_BATCH_TOKENS)))
        arrays = max(working, (table + logits) * bool(measured), scoring * report) + 3 * _FLOAT * GPU_CHUNK_ELEMENTS
        base, working = base + HOST_BYTES + max(table, _FLOAT * matrix), round(_FRAGMENTATION * arrays) + CONTEXT_BYTES
    else:
        working = max(working, logits, table) + _SOLVER_BYTES * bool(measured or report) + lingering
    return Footprint(
        base=base,
        working=working,
        activations=max(held, 2 * _FLOAT * REPORT_WINDOWS * REPORT_LENGTH * hidden * report),
        scratch=_FLOAT * hidden * (branches + 1) * (measured + cost_block_size(hidden)) if measured else 0,
    )
