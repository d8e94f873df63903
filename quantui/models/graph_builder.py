"""The words in which a family describes its graph. They check every size, since the kernels trust them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quantui.models import graph
from quantui.models.graph import Activation, Curve, Floats, Graph, Node, NoGraphError, Operation, Value, Weight
from quantui.models.layout import EMBEDDING, FINAL_NORM, HEAD, block_name

MAX_HEAD_DIM = 576  # Also kMaxHeadDim in kernels/pages.h.
_MAX_WIDTH = 1 << 24
_WIDEST_WINDOW = 1 << 30  # Past any context, and within the kernels' integers.
_CURVES = {"silu": Curve.SILU, "swish": Curve.SILU, "gelu_pytorch_tanh": Curve.GELU_TANH, "gelu_new": Curve.GELU_TANH}
CONTRADICTION = "The sizes in its config.json contradict each other."


def require(condition: object, reason: str = CONTRADICTION) -> None:
    if not condition:
        raise NoGraphError(reason)


def _require_sizes(*sizes: int) -> None:
    require(all(type(size) is int and 0 < size <= _MAX_WIDTH for size in sizes))


class Builder:
    """Names are relative to `prefix`, which is a block's while `blocks` runs."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is the text model's, with transformers' defaults."""
        self.config, self.hidden, self.heads = config, config["hidden_size"], config["num_attention_heads"]
        self.prefix, self.block = "", -1
        self.epsilon = float(config["norm_eps" if "rms_norm_eps" not in config else "rms_norm_eps"])
        self.norm_offset = 0.0
        """What norms add to their weights."""
        self.sees_ahead = False
        """Whether attention from here on lets a picture's tokens see each other."""
        self.mrope_section: Sequence[int] = ()
        """How many of RoPE's pairs go by time, by row and by column. They take turns."""
        self._biased: set[str] = set()
        self._nodes: list[Node] = []
        self._turns: dict[tuple[str | None, int], Value] = {}

    @property
    def activation(self) -> Activation:
        name = self.config.get("hidden_activation") or self.config.get("hidden_act", "silu")
        require(name in _CURVES, f"QuantUI's own decoder does not have the {name!s:.40} activation.")
        return Activation(_CURVES[name])

    @property
    def layer_type(self) -> str | None:
        return self.config["layer_types"][self.block] if self.config.get("layer_types") else None

    @property
    def window(self) -> int:
        """This block's. A config with no types of layer gives every block its window."""
        slides = self.layer_type in (None, "sliding_attention")
        return max(0, min(int(self.config.get("sliding_window") or 0), _WIDEST_WINDOW)) if slides else 0

    def blocks(self) -> Iterator[int]:
        for self.block in range(self.config["num_hidden_layers"]):  # noqa: B020
            self.prefix = f"{block_name(self.block)}."
            yield self.block
        self.prefix, self.block = "", self.block + 1

    def add(self, operation: Operation, width: int, *inputs: Value) -> Value:
        self._nodes.append(Node(operation, inputs, width, self.block))
        return Value(len(self._nodes) - 1, 0, width)

    def weight(self, module: str, rows: int, columns: int) -> Weight:
        _require_sizes(rows, columns)
        return Weight(self.prefix + module, (rows, columns), module in self._biased)

    def biases(self, declared: object, owner: str, *linears: str) -> None:
        """Any other bias that a checkpoint has is ignored, as transformers ignores it."""
        if declared:
            self._biased |= {f"{owner}.{name}" for name in linears}

    def floats(self, name: str, *shape: int, offset: float = 0) -> Floats:
        _require_sizes(*shape)
        return Floats(self.prefix + name, shape, offset)

    def embed(self, factor: float = 1, scales_pictures: bool = True) -> Value:
        table = self.weight(EMBEDDING, self.config["vocab_size"], self.hidden)
        return self.times(self.add(graph.Lookup(table, 1 if scales_pictures else 1 / factor), self.hidden), factor)

    def look_up(self, module: str, rows: int, width: int) -> Value:
        """In a second table, where a picture's tokens count as padding."""
        padding = self.config.get("pad_token_id")
        row = padding if type(padding) is int and 0 <= padding < rows else 0
        return self.add(graph.Lookup(self.weight(module, rows, width), 0, row), width)

    def finish(self, x: Value, norm: str = FINAL_NORM, factor: float = 1, logit_cap: float | None = None) -> Graph:
        self.norm(x, norm, factor=factor)
        head = Weight(HEAD, (self.config["vocab_size"], self.hidden))
        return Graph(tuple(self._nodes), head, float(logit_cap) if logit_cap else None)

    def linear(self, x: Value, module: str, rows: int) -> Value:
        return self.times_weight(x, self.weight(module, rows, x.width))

    def times_weight(self, x: Value, weight: Weight) -> Value:
        require(weight.shape[1] == x.width)
        return self.add(graph.Linear(weight), weight.shape[0], x)

    def norm(
        self, x: Value, module: str | None, size: int = 0, factor: float = 1, epsilon: float | None = None
    ) -> Value:
        size = size or x.width
        require(x.width % size == 0)
        gains = self.floats(f"{module}.weight", size, offset=self.norm_offset) if module else None
        operation = graph.Norm(size, self.epsilon if epsilon is None else epsilon, gains, float(factor))
        return self.add(operation, x.width, x)

    def scale(self, x: Value, name: str, gains: int) -> Value:
        require(x.width % gains == 0)
        return self.add(graph.Scale(self.floats(name, gains)), x.width, x)

    def times(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.add(graph.Sum((float(factor),)), x.width, x)

    def sum(self, x: Value, other: Value, other_factor: float = 1, factor: float = 1) -> Value:
        require(x.width == other.width)
        return self.add(graph.Sum((float(factor), float(other_factor))), x.width, x, other)

    def gate(self, gate: Value, x: Value, curve: Curve) -> Value:
        require(gate.width in (1, x.width))
        return self.add(graph.Gate(Activation(curve)), x.width, gate, x)

    def join(self, first: Value, second: Value, runs: int = 1) -> Value:
        require(first.width % runs == second.width % runs == 0)
        return self.add(graph.Join(runs), first.width + second.width, first, second)

    def rotate(self, x: Value, head_dim: int, share: float = 1, neighbours: bool = False) -> Value:
        """RoPE, on that share of each head's channels."""
        layer_type = self.layer_type if self.layer_type in self.config["rope_parameters"] else None
        width = int(head_dim * share)
        require(0 < width <= head_dim and width % 2 == 0 and x.width % head_dim == 0)
        if (key := (layer_type, width)) not in self._turns:
            section = self.mrope_section
            axes = tuple(pair % 3 if pair < 3 * section[pair % 3] else 0 for pair in range(width // 2) if section)
            self._turns[key] = self.add(graph.Turns(layer_type, axes), width)
        return self.add(graph.Rotate(head_dim, neighbours), x.width, x, self._turns[key])

    def remember(self, heads: int, keys: Value, values: Value | int, window: int = 0) -> Value:
        """`values` may be how many of each key's first channels are its value."""
        inputs = (keys,) if isinstance(values, int) else (keys, values)
        key_dim, value_dim = keys.width // heads, values if isinstance(values, int) else values.width // heads
        require(0 < value_dim <= key_dim and all(each.width % heads == 0 for each in inputs))
        require(key_dim <= MAX_HEAD_DIM, f"QuantUI's own decoder takes heads up to {MAX_HEAD_DIM} wide, not {key_dim}.")
        return self.add(graph.Remember(heads, key_dim, value_dim, window), 0, *inputs)

    def attend(self, queries: Value, cache: Value, scale: float | None = None, sinks: Floats | None = None) -> Value:
        held = self._nodes[cache.node].operation
        assert isinstance(held, graph.Remember)
        require(queries.width == self.heads * held.key_dim and self.heads % held.heads == 0)
        operation = graph.Attend(float(held.key_dim**-0.5 if scale is None else scale), sinks, self.sees_ahead)
        return self.add(operation, self.heads * held.value_dim, queries, cache)

    def convolve(self, x: Value, module: str, taps: int, bias: bool = False, curve: Curve = Curve.IDENTITY) -> Value:
        offsets = self.floats(f"{module}.bias", x.width) if bias else None
        return self.add(graph.Convolve(self.floats(f"{module}.weight", x.width, 1, taps), offsets, curve), x.width, x)

    def recur(self, module: str, key_heads: int, queries: Value, keys: Value, values: Value, *gates: Value) -> Value:
        heads, key_dim = gates[0].width, keys.width // key_heads
        require(queries.width == keys.width == key_heads * key_dim and heads % key_heads == values.width % heads == 0)
        require(key_dim <= MAX_HEAD_DIM, f"QuantUI's own decoder takes heads up to {MAX_HEAD_DIM} wide, not {key_dim}.")
        decays, biases = self.floats(f"{module}.A_log", heads), self.floats(f"{module}.dt_bias", heads)
        return self.add(graph.Recur(key_heads, decays, biases), values.width, queries, keys, values, *gates)
