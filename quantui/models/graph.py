"""A decoder as a list of operations. Each gives one row of floats for each token.

Weights go by their names in transformers' text-only model. `stored_parts` finds them in a checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

GATED_PARTS = ("gate_proj", "up_proj", "down_proj")


class NoGraphError(Exception):
    """The operations cannot express this model. The message says why."""


class Runs(NamedTuple):
    """`repeats` runs of `size` rows, `stride` apart."""

    first: int
    size: int
    repeats: int = 1
    stride: int = 0


class Weight(NamedTuple):
    """A linear's weight and any bias, or a `part` of their rows."""

    module: str
    stored_shape: tuple[int, int]
    biased: bool = False
    part: Runs | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return (self.part.size * self.part.repeats, self.stored_shape[1]) if self.part else self.stored_shape

    def rows(self, first: int, size: int, repeats: int = 1, stride: int = 0) -> "Weight":
        return self._replace(part=Runs(first, size, repeats, stride))


class Floats(NamedTuple):
    """A small tensor, with `offset` added."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0


class Curve(IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU_TANH = 2
    SIGMOID = 3
    CLAMPED_SILU = 4


class Activation(NamedTuple):
    """`curve(gate) * x`. A clamped SiLU is `g * sigmoid(alpha * g) * (x + 1)`, with g and ±x held to `limit`."""

    curve: Curve
    alpha: float = 0
    limit: float = 0


class Lookup(NamedTuple):
    """The token's row of a table."""

    table: Weight
    picture_factor: float = 1
    """A picture's token has a row of its own, times this. With 0 it takes the table's `picture_row`."""
    picture_row: int = 0


@dataclass(frozen=True)
class Input:
    """A row that the caller gives with each token."""


class Turns(NamedTuple):
    """RoPE's cosines, then its sines, from the config's `rope_parameters` for this type of layer, if it has several."""

    layer_type: str | None
    axes: tuple[int, ...] = ()
    """Under M-RoPE, which of a token's three places turns each pair."""


class Norm(NamedTuple):
    """The RMS norm of each run of `size` channels, times `gains` and `factor`."""

    size: int
    epsilon: float
    gains: Floats | None
    factor: float = 1


class Scale(NamedTuple):
    """Cuts the row into as many runs as there are gains, and multiplies each by its own."""

    gains: Floats


class Sum(NamedTuple):
    """Of one or two inputs, each times its factor."""

    factors: tuple[float, ...]


class Gate(NamedTuple):
    """Of a gate and x. A gate of one channel serves all of x's."""

    activation: Activation


class Rotate(NamedTuple):
    """Of heads and `Turns`, which may cover only the start of each head. A pair is neighbours, or half a turn apart."""

    head_dim: int
    neighbours: bool = False


class Join(NamedTuple):
    """Cuts both inputs into as many runs, and takes one of each in turn."""

    runs: int = 1


class Linear(NamedTuple):
    weight: Weight


class HeadLinears(NamedTuple):
    """Each run of the weight's rows, or its transpose, is the linear of one head of the input."""

    weight: Weight
    transposed: bool


class Mlp(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight
    activation: Activation


class Route(NamedTuple):
    """From the router's logits to the numbers of the chosen experts, then their shares."""

    chosen: int
    sigmoid: bool = False
    """Otherwise scores are a softmax."""
    normalized: bool = True
    """Whether the chosen scores are divided by their sum, plus `epsilon`."""
    epsilon: float = 0
    factor: float = 1
    bias: Floats | None = None
    """Added to scores only to choose."""
    gains: Floats | None = None
    groups: int = 1
    kept_groups: int = 1
    """Experts come from the groups whose best two scores sum highest."""


class Experts(NamedTuple):
    """Of x and a `Route`: the chosen MLPs' outputs, summed by their shares."""

    module: str
    number: int
    inner: int
    activation: Activation
    parts: tuple[str, ...] = GATED_PARTS
    alternating: bool = False
    """Whether, stored together, they lie as [expert, column, row], with gate and up rows in turn."""


class Remember(NamedTuple):
    """Puts keys and values in the cache, and gives no row. With one input, a value is the start of its key."""

    heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    """The positions that a token sees, its own included; 0 for all."""


class Attend(NamedTuple):
    """Of queries and a `Remember`, which may be an earlier block's."""

    scale: float
    sinks: Floats | None = None
    sees_ahead: bool = False
    """Whether a picture's token also sees the later ones of its run."""


class Convolve(NamedTuple):
    """Each channel with its own last few values. `taps` is [channels, 1, positions], the oldest first."""

    taps: Floats
    bias: Floats | None
    curve: Curve


class Recur(NamedTuple):
    """Linear attention, of queries, keys, values, each value head's step, and perhaps its rate.

    With `step = softplus(step + step_bias)`, a head's state first decays by `exp(-exp(log_decays) * step)`. Given
    rates, it then moves `sigmoid(rate)` of the way to recalling the value for the key: the gated delta rule.
    Otherwise it gains `step * key * value`, as in Mamba-2. The result is what it recalls for the query.
    """

    key_heads: int
    log_decays: Floats
    step_bias: Floats


Operation = (
    Lookup | Input | Turns | Norm | Scale | Sum | Gate | Rotate | Join | Linear | HeadLinears | Mlp | Route | Experts
    | Remember | Attend | Convolve | Recur
)  # fmt: skip


class Value(NamedTuple):
    """Some channels of a node's row."""

    node: int
    offset: int
    width: int

    def split(self, *widths: int) -> list["Value"]:
        return [Value(self.node, self.offset + sum(widths[:at]), width) for at, width in enumerate(widths)]


class Node(NamedTuple):
    operation: Operation
    inputs: tuple[Value, ...]
    width: int
    block: int
    """-1 before the first block, and the number of blocks after the last."""


@dataclass(frozen=True)
class Graph:
    """The last node's row is what the head reads."""

    nodes: tuple[Node, ...]
    head: Weight
    logit_cap: float | None = None

    def weights(self) -> Iterator[Weight]:
        """Of every linear but the head and the routed experts."""
        for operation, *_ in self.nodes:
            if isinstance(operation, Linear | HeadLinears):
                yield operation.weight
            elif isinstance(operation, Mlp):
                yield from (operation.gate, operation.up, operation.down)

    def floats(self) -> Iterator[Floats]:
        for operation, *_ in self.nodes:
            if isinstance(operation, tuple):
                yield from (setting for setting in operation if isinstance(setting, Floats))

    @property
    def routed_weight_count(self) -> int:
        return sum(3 * op.number * op.inner * width for op, _, width, _ in self.nodes if isinstance(op, Experts))

    @property
    def weight_count(self) -> int:
        """Of every linear but the head."""
        return self.routed_weight_count + sum(rows * columns for rows, columns in (own.shape for own in self.weights()))
