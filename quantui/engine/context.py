"""How long a context memory allows, and for how many sequences."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from quantui.backends.cuda.support import usable_gpus
from quantui.backends.footprint import IMPORT_BYTES, chat_bytes
from quantui.engine.reply import DEFAULT_CONTEXT, MAX_CONTEXT
from quantui.hardware.gpu import CONTEXT_BYTES, probe_gpus
from quantui.models.registry import running_spec
from quantui.models.running_types import running_bytes
from quantui.sources.source import Source

AUTO_CONTEXT = 0
"""Asks for as long a context as memory allows, and at least DEFAULT_CONTEXT."""
MAX_RUNNING = 16
"""Sequences that share a forward pass."""
_SHARE_FOR_CACHES = 0.8
_SHARE_OF_VRAM = 0.25  # A GPU sets a whole cache aside at once, and another model or a batch needs some too.
_STEP = 1024


@dataclass(frozen=True)
class Footprint:
    sources: Sequence[Source]
    """The model, and any draft model."""
    backend: str
    kv_bits: int

    @property
    def weight_bytes(self) -> int:
        return sum(running_bytes(source, self.backend) for source in self.sources)

    @property
    def longest(self) -> int:
        """Past its steady positions a model makes no guesses and may run slower, so that has to be asked for."""
        spec = running_spec(self.sources[0])
        return min(spec.steady_positions or MAX_CONTEXT, spec.max_positions, MAX_CONTEXT)

    @property
    def shortest(self) -> int:
        return min(DEFAULT_CONTEXT, self.longest)

    def cache_bytes(self, context: int) -> int:
        return sum(
            chat_bytes(spec, None, context, self.backend, self.kv_bits)
            - chat_bytes(spec, None, 0, self.backend, self.kv_bits)
            for spec in map(running_spec, self.sources)
        )

    def needed_bytes(self, context: int) -> int:
        return IMPORT_BYTES + self.weight_bytes + self.cache_bytes(context or self.shortest)

    def fitting_context(self, free_bytes: int, beside_bytes: int = 0) -> int:
        """`beside_bytes` are those of models that are loading too, which a GPU does not show as taken yet."""
        room = _SHARE_FOR_CACHES * (free_bytes - IMPORT_BYTES - self.weight_bytes)
        if self.backend == "cuda":  # Memory still counts, since the model may fall back to the CPU.
            vram = sum(gpu.free_bytes - CONTEXT_BYTES for gpu in usable_gpus(probe_gpus()[0]))
            room = min(room, _SHARE_OF_VRAM * (vram - self.weight_bytes - beside_bytes))
        lengths = [*range(self.shortest, self.longest, _STEP), self.longest]
        return lengths[max(0, bisect_right(lengths, room, key=self.cache_bytes) - 1)]

    def token_bytes(self, context: int) -> float:
        """The memory that each token takes as it comes, past the shortest context."""
        if self.backend == "cuda" or context <= self.shortest:
            return 0
        return (self.cache_bytes(context) - self.cache_bytes(self.shortest)) / (context - self.shortest)

    def slots(self, context: int, free_bytes: int) -> int:
        """As many as could all fill their contexts."""
        room = free_bytes - IMPORT_BYTES - self.weight_bytes
        if self.backend == "cuda":
            room = min((gpu.free_bytes for gpu in usable_gpus(probe_gpus()[0])), default=0)
        return max(1, min(MAX_RUNNING, int(_SHARE_FOR_CACHES * room / max(1, self.cache_bytes(context)))))

    def slots_beside(self, context: int, free_bytes: int) -> int:
        """As many as could fill the shortest context, while one of them fills this."""
        if self.backend == "cuda":
            return self.slots(context, free_bytes)
        longer = self.cache_bytes(context) - self.cache_bytes(self.shortest)
        return self.slots(self.shortest, free_bytes - longer)


def affordable(spare_bytes: int, token_bytes: float) -> int:
    """The context that can be filled, where `spare_bytes` are left once the shortest is."""
    more = _SHARE_FOR_CACHES * max(0, spare_bytes) / token_bytes if token_bytes else MAX_CONTEXT
    return min(MAX_CONTEXT, DEFAULT_CONTEXT + int(more) // _STEP * _STEP)
