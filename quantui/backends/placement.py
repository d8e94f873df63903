"""Which device runs which blocks of a model in chat. The plan and the `cuda` backend share it, so it needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.scheme import IntScheme, Scheme
from quantui.hardware.gpu import CONTEXT_BYTES, Gpu
from quantui.models.layout import block_name
from quantui.models.spec import ModelSpec

CPU = "cpu"
FLUSH_BYTES = 128 << 20
"""Read before each timing of a kernel. No GPU's L2 cache holds more."""
_ROUNDING = 1.03  # torch's allocator hands out whole blocks.
_FILL_STEPS = 50


@dataclass(frozen=True)
class Share:
    device: str
    blocks: int
    vram_bytes: int = 0
    free_vram_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.blocks} block{'s' * (self.blocks != 1)} on {self.device}"


@dataclass(frozen=True)
class Demand:
    """Bytes of VRAM."""

    blocks: Sequence[int]
    """Each with one sequence's cache."""
    head: int
    overhead: int
    """On every GPU that takes part."""

    @property
    def least(self) -> int:
        return self.overhead + self.head + self.blocks[-1]


def stored_bits(scheme: Scheme) -> int:
    return 4 if scheme.bits <= 4 else 8


def shared_scheme(schemes: Sequence[IntScheme | None]) -> IntScheme | None:
    """The scheme that holds all these linears' codes unchanged. None stands for floats."""
    known = [scheme for scheme in schemes if scheme]
    if len(known) < len(schemes):
        return None
    bits = max(scheme.bits for scheme in known)
    symmetric = all(scheme.symmetric and scheme.bits == bits for scheme in known)
    return IntScheme(bits, min(scheme.group_size for scheme in known), symmetric)


def demand(spec: ModelSpec, schemes: Mapping[str, Scheme | None], context: int) -> Demand:
    """For a dense model, from each linear's scheme."""
    shapes, hidden = spec.block_shapes(), spec.hidden
    cache = 2 * 2 * spec.kv_heads * context * spec.head_dim
    linears = [
        [
            _linear_bytes(rows * columns, schemes[f"{block_name(index)}.{name}"])
            for name, (rows, columns) in shapes.items()
        ]
        for index in range(spec.blocks)
    ]
    # While loading, gate and up are held twice more for torch's int4 kernel. A prompt's scratch comes later.
    loading = 4 * max(map(max, linears)) + FLUSH_BYTES
    prompt = 4 * PROMPT_CHUNK * (6 * hidden + spec.intermediate + spec.vocab)
    return Demand(
        blocks=[round(_ROUNDING * (sum(sizes) + cache)) for sizes in linears],
        head=2 * spec.vocab * hidden,
        overhead=CONTEXT_BYTES + 4 * context * spec.head_dim + max(loading, prompt),
    )


def place(needs: Demand, gpus: Sequence[Gpu]) -> list[Share]:
    """The stages in the order that a token takes them. The last also has the output head.

    It takes the fewest GPUs that hold the model, emptiest first, and fills them evenly, which leaves each room for
    the caches of a batch. The first blocks go to the CPU if all the GPUs together are too small.
    """
    gpus = sorted(gpus, key=lambda gpu: -gpu.free_bytes)
    if not gpus or gpus[0].free_bytes < needs.least:
        return [Share(CPU, len(needs.blocks))]
    for count in range(1, len(gpus) + 1):
        for step in range(1, _FILL_STEPS + 1):
            shares = _fill(needs, gpus[:count], step / _FILL_STEPS)
            if shares[0].device != CPU:
                return shares
    return shares


def _fill(needs: Demand, gpus: Sequence[Gpu], fullness: float) -> list[Share]:
    """From the last block back."""
    waiting, shares = list(needs.blocks), list[Share]()
    for gpu in gpus:
        used, blocks = needs.overhead + (0 if shares else needs.head), 0
        while waiting and used + waiting[-1] <= fullness * gpu.free_bytes:
            used, blocks = used + waiting.pop(), blocks + 1
        if blocks:
            shares.insert(0, Share(gpu.device, blocks, used, gpu.free_bytes))
    return [Share(CPU, len(waiting)), *shares] if waiting else shares


def _linear_bytes(weights: int, scheme: Scheme | None) -> int:
    if scheme is None:
        return 2 * weights
    # torch's int4 kernel keeps 4 bytes for each group, and the Triton ones 2 or 3.
    return weights * stored_bits(scheme) // 8 + 4 * weights // scheme.group_size
