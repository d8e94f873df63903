"""Runs a part of the graph node by node, in float32. It is the GPU's reference, and takes blocks that do not fit."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, scaled_dot_product_attention, softplus

from quantui.backends.cuda.parts import ExpertWeight, Part
from quantui.backends.cuda.pictures import Placed, as_text
from quantui.backends.cuda.placement import state_floats
from quantui.backends.cuda.plain import CURVES, gated, plain_operation, read, turn_axes, turns_at
from quantui.backends.cuda.weights import Weights
from quantui.backends.decoder import Step
from quantui.backends.in_torch import Prepare
from quantui.models import graph
from quantui.models.graph import Activation, Curve, Node, Weight

_Function = Callable[..., Tensor]


class _Span(NamedTuple):
    """One sequence's tokens in a pass."""

    position: int
    placed: Tensor


class CpuStage:
    def __init__(
        self, part: Part, weights: Weights, prepare: Prepare, on_block: Callable[[int], object] = lambda done: None
    ) -> None:
        """`prepare` owns the memory of the linears that it makes."""
        self._part, self._prepare = part, prepare
        self._slots: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        """By node. A cache is written in place, while a state is replaced."""
        self._bookmarked: dict[int, dict[int, Tensor]] = {}
        self._for_rows: dict[int, _Function] = {}
        self._for_sequence: dict[int, _Function] = {}
        """These also take what their sequence's slot holds, and its span."""
        for number, node in part.walk(on_block):
            if function := _sequence_function(number, node, part, weights):
                self._for_sequence[number] = function
            else:
                self._for_rows[number] = _row_function(node, weights, prepare)

    def run(
        self, given: Mapping[int, Tensor], steps: Sequence[Step], placed: Sequence[Placed] = ()
    ) -> dict[int, Tensor]:
        """The rows that this part keeps."""
        part, lengths = self._part, [len(step.tokens) for step in steps]
        rows, nodes = {number: given[number].cpu() for number in part.given}, part.turns | part.nodes
        spans = list(
            map(_Span, (step.position for step in steps), torch.tensor(placed or as_text(steps)).split(lengths))
        )
        slots = [self._slots[step.slot] for step in steps]
        last_readers = {value.node: number for number, node in nodes.items() for value in node.inputs}
        for number, node in nodes.items():
            inputs = [read(rows, value) for value in node.inputs]
            if number in self._for_rows:
                rows[number] = self._for_rows[number](*inputs)
            else:
                sequences = zip(slots, spans, *(each.split(lengths) for each in inputs), strict=True)
                rows[number] = torch.cat([self._for_sequence[number](*own) for own in sequences])
            for spent in {value.node for value in node.inputs if last_readers[value.node] == number} - {*part.kept}:
                del rows[spent]
        return {number: rows[number] for number in part.kept}

    def copy(self, source: int, target: int) -> None:
        self._slots[target] = {number: each.clone() for number, each in self._slots[source].items()}
        if source in self._bookmarked:
            self._bookmarked[target] = self._bookmarked[source]

    def bookmark(self, slot: int) -> None:
        nodes, held = self._part.nodes, self._slots[slot].items()
        self._bookmarked[slot] = {number: each for number, each in held if state_floats(nodes[number])}

    def restore(self, slot: int) -> None:
        self._slots[slot] |= self._bookmarked[slot]

    def release(self, slot: int) -> None:
        self._slots.pop(slot, None)
        self._bookmarked.pop(slot, None)


def _row_function(node: Node, weights: Weights, prepare: Prepare) -> _Function:
    def mlp(activation: Activation, *parts: Weight | ExpertWeight) -> _Function:
        gate, up, down = (prepare(*weights.linear(part)) for part in parts)
        return lambda x: down(gated(activation, gate(x), up(x)))

    def expert(experts: graph.Experts, number: int) -> _Function:
        return mlp(experts.activation, *(ExpertWeight(experts, node.width, number, part) for part in range(3)))

    operation = node.operation
    match operation:
        case graph.Linear(weight):
            return prepare(*weights.linear(weight))
        case graph.Mlp(gate, up, down, activation):
            return mlp(activation, gate, up, down)
        case graph.Experts():
            return partial(_mix, cache(partial(expert, operation)))
    return plain_operation(operation, weights, torch.device("cpu"))


def _sequence_function(number: int, node: Node, part: Part, weights: Weights) -> _Function | None:
    operation = node.operation
    match operation:
        case graph.Turns():
            return partial(_turns, weights.rotations(operation, node.width), turn_axes(operation, node.width))
        case graph.Remember():
            return partial(_remember, number, operation.heads, weights.context)
        case graph.Attend(sinks=sinks):
            held = part.nodes[node.inputs[1].node].operation
            assert isinstance(held, graph.Remember)
            return partial(_attend, node.inputs[1].node, held, operation, weights.floats(sinks) if sinks else None)
        case graph.Convolve(taps, bias, curve):
            return partial(_convolve, number, weights.floats(taps), weights.floats(bias) if bias else None, curve)
        case graph.Recur(key_heads, log_decays, step_bias):
            return partial(_recur, number, key_heads, weights.floats(log_decays), weights.floats(step_bias))
    return None


def _mix(expert: Callable[[int], _Function], x: Tensor, route: Tensor) -> Tensor:
    (chosen, shares), mixed = route.chunk(2, dim=1), torch.zeros_like(x)
    for number in chosen.unique().tolist():
        tokens, places = torch.where(chosen == number)
        mixed[tokens] += expert(int(number))(x[tokens]) * shares[tokens, places, None]
    return mixed


def _turns(rotations: Tensor, axes: Tensor, slot: dict[int, Tensor], span: _Span) -> Tensor:
    return turns_at(rotations, axes, span.placed)


def _remember(number: int, heads: int, context: int, slot: dict[int, Tensor], span: _Span, *inputs: Tensor) -> Tensor:
    """A cache is [heads, context, a key and then any value]."""
    vectors = torch.cat([each.unflatten(1, (heads, -1)) for each in inputs], dim=-1).transpose(0, 1)
    if number not in slot:
        slot[number] = torch.empty(heads, context, vectors.shape[2])
    slot[number][:, span.position : span.position + len(span.placed)] = vectors
    return torch.empty(len(span.placed), 0)


def _attend(
    number: int,
    held: graph.Remember,
    attend: graph.Attend,
    sinks: Tensor | None,
    slot: dict[int, Tensor],
    span: _Span,
    queries: Tensor,
    _: Tensor,
) -> Tensor:
    first, end = span.position, span.position + len(queries)
    window = held.window or end
    earliest = max(0, first - window + 1)
    age = torch.arange(first, end)[:, None] - torch.arange(earliest, end)
    seen = torch.arange(earliest, end) <= span.placed[:, 3:] if attend.sees_ahead else age >= 0
    cached, bias = slot[number][:, earliest:end], torch.where(seen & (age < window), 0, -torch.inf)
    if sinks is not None:  # A sink is one more key, with a fixed score and no value.
        cached = torch.cat([cached, torch.zeros_like(cached[:, :1])], dim=1)
        bias = torch.cat([bias.expand(len(sinks), -1, -1), sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    keys, values = cached[None, ..., : held.key_dim], cached[None]
    values = values[..., held.key_dim :] if cached.shape[2] > held.key_dim else values[..., : held.value_dim]
    asked = queries.unflatten(1, (-1, held.key_dim)).transpose(0, 1)[None]
    return (
        scaled_dot_product_attention(asked, keys, values, bias, scale=attend.scale, enable_gqa=True)[0]
        .transpose(0, 1)
        .flatten(1)
    )


def _convolve(
    number: int, taps: Tensor, bias: Tensor | None, curve: Curve, slot: dict[int, Tensor], span: _Span, x: Tensor
) -> Tensor:
    earlier = slot[number] if span.position else x.new_zeros(taps.shape[2] - 1, x.shape[1])
    values = torch.cat([earlier, x])
    slot[number] = values[len(x) :].clone()
    return CURVES[curve](conv1d(values.T, taps, bias, groups=len(taps)).T)


def _recur(
    number: int,
    key_heads: int,
    log_decays: Tensor,
    step_bias: Tensor,
    slot: dict[int, Tensor],
    span: _Span,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    rates: Tensor | None = None,
) -> Tensor:
    heads = len(log_decays)
    queries, keys = (
        x.unflatten(1, (key_heads, 1, -1)).repeat_interleave(heads // key_heads, 1) for x in (queries, keys)
    )
    values, steps = values.unflatten(1, (heads, 1, -1)), softplus(steps + step_bias)
    decays = torch.exp(-log_decays.exp() * steps)[..., None, None]
    gains = (steps if rates is None else rates.sigmoid())[..., None, None]
    state = slot[number] if span.position else torch.zeros(heads, keys.shape[3], values.shape[3])
    recalled = []
    for query, key, value, decay, gain in zip(queries, keys, values, decays, gains, strict=True):
        state = state * decay
        state += key.mT * (gain * (value if rates is None else value - key @ state))
        recalled.append((query @ state).flatten())
    slot[number] = state
    return torch.stack(recalled)
