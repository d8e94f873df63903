"""What the backward pass found out about one sublayer. With nothing in it, all tokens and rows count alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, Tensor] = field(default_factory=dict)
    """Diagonal blocks of the second moment of an output's gradient, by a linear's name or a module of experts' path."""
    token_weights: dict[str, Tensor] = field(default_factory=dict)
    """How much each token's error counts, as [windows, length], by a set's first path or `Sublayer.expert_inputs`."""

    @property
    def tokens(self) -> int:
        """How many it was measured on."""
        return max(map(Tensor.numel, self.token_weights.values()), default=0)

    def costs_of(self, linears: Iterable[str]) -> list[Tensor]:
        """Of linears that share an input. All of them have costs, or none."""
        found = [self.costs.get(name) for name in linears]
        return [each for each in found if each is not None] if all(each is not None for each in found) else []
