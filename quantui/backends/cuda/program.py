"""Turns a part of the graph into launches on one GPU.

These patterns each become one kernel: the linears that share an input, with the norm before them; an MLP's gate and up
projection, with its activation; a linear and its sum into the residual stream; and the norms, turns and caching of
attention's heads. What fits none of them runs in plain torch.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.cuda import linear
from quantui.backends.cuda.attention import Attention, Cache, Rotation
from quantui.backends.cuda.batch import Batch
from quantui.backends.cuda.linear import Choices, Linear, Norm, TritonLinear
from quantui.backends.cuda.parts import Part, expert_weights
from quantui.backends.cuda.placement import state_floats
from quantui.backends.cuda.plain import norm_gains, plain_operation, read, turn_axes, turns_at
from quantui.backends.cuda.recurrence import convolve, recur
from quantui.backends.cuda.weights import Stack, Weights
from quantui.models import graph
from quantui.models.graph import Floats, Node, Value

Choose = Callable[[TritonLinear, Norm | None], Linear]


class _Instruction(NamedTuple):
    row: int
    """Its node's number or, for the row inside an MLP, the complement of that."""
    inputs: tuple[Value, ...]
    run: Callable[..., Tensor]
    """Of the batch and the inputs."""
    in_place: bool = False
    """Whether the result overwrites the first input."""


class Program:
    def __init__(
        self, part: Part, weights: Weights, device: torch.device, choose: Choose, on_block: Callable[[int], object]
    ) -> None:
        """The device must be current."""
        made = _Lowering(part, weights, device, choose)
        for number, node in part.walk(on_block):
            made.add(number, node)
        self.linears, self.cache_elements, self.state_floats = made.linears, made.cache_elements, made.state_floats
        self._kept = {number: made.located(Value(number, 0, part.nodes[number].width)) for number in part.kept}
        self._instructions: list[tuple[_Instruction, set[int]]] = []
        """Each with the rows that it is the last to read."""
        needed = {value.node for value in self._kept.values()}
        for instruction in reversed(made.instructions):
            if instruction.row in needed:  # A norm or a turn that all its readers took in is not.
                spent = {value.node for value in instruction.inputs} - needed
                self._instructions.append((instruction, spent))
                needed |= spent
        self._instructions.reverse()

    def __call__(self, given: Mapping[int, Tensor], batch: Batch) -> dict[int, Tensor]:
        """The rows that the part keeps. It may overwrite those that it is given."""
        rows = dict(given)
        for (row, values, run, in_place), spent in self._instructions:
            inputs = [read(rows, value) for value in values]
            if in_place:
                shared = values[0].node not in spent or values[0].node == values[1].node
                inputs[0] = inputs[0].to(torch.float32, copy=shared).contiguous()
            rows[row] = run(batch, *inputs)
            for number in spent:
                del rows[number]
        return {number: read(rows, value).float() for number, value in self._kept.items()}


class _Lowering:
    def __init__(self, part: Part, weights: Weights, device: torch.device, choose: Choose) -> None:
        self._nodes, self._weights, self._device, self._choose = part.nodes, weights, device, choose
        self.instructions: list[_Instruction] = []
        self.linears: list[Linear] = []
        self.cache_elements = self.state_floats = 0
        self._stacked: dict[int, Value] = {}
        """Where each linear's row lies in its stack's."""
        self._rotations: dict[int, Rotation] = {}
        self._caches: dict[int, Cache] = {}
        readers = Counter([*part.kept, *(value.node for node in part.nodes.values() for value in node.inputs)])
        self._added = {
            inputs[1].node
            for operation, inputs, *_ in part.nodes.values()
            if isinstance(operation, graph.Sum) and len(inputs) == 2 and operation.factors[0] == 1
            if isinstance(self._maker(inputs[1]), graph.Linear | graph.Mlp) and readers[inputs[1].node] == 1
        }
        """The linears and MLPs that go straight into a sum."""

    def located(self, value: Value) -> Value:
        home = self._stacked.get(value.node)
        return Value(home.node, home.offset + value.offset, value.width) if home else value

    def add(self, number: int, node: Node) -> None:
        operation, inputs, width, _ = node
        match operation:
            case graph.Turns():
                table = self._weights.rotations(operation, width).to(self._device)
                axes = turn_axes(operation, width).to(self._device)
                self._rotations[number] = Rotation(table, neighbours=False, axes=axes if operation.axes else None)
                self._emit(number, (), lambda batch: turns_at(table, axes, batch.places()))
            case graph.Linear():
                if number not in self._added and number not in self._stacked:
                    self._stack_linears(inputs[0])
            case graph.Mlp(gate, up, down, activation):
                self._product(~number, inputs[0], Stack.of(map(self._weights.linear, (gate, up)), activation))
                if number not in self._added:
                    self._product(number, Value(~number, 0, down.shape[1]), Stack.of([self._weights.linear(down)]))
            case graph.Sum(factors) if inputs[-1].node in self._added:
                self._add_product(number, inputs[0], inputs[1].node, factors[1])
            case graph.Experts():
                gate_up = self._experts(operation, width, (0, 1), operation.activation)
                self._emit(number, inputs, partial(_mix, gate_up, self._experts(operation, width, (2,), None)))
            case graph.Remember():
                pass  # The first to attend to it fills it.
            case graph.Attend():
                self._attend(number, operation, *inputs)
            case graph.Convolve(taps, bias, curve):
                offsets = self._floats(bias) if bias else None
                self._emit(number, inputs, partial(convolve, self._state(node), self._floats(taps), offsets, curve))
            case graph.Recur(key_heads, log_decays, step_bias):
                floats = self._floats(log_decays), self._floats(step_bias)
                self._emit(number, inputs, partial(recur, self._state(node), key_heads, *floats))
            case _:
                function = plain_operation(operation, self._weights, self._device, linear.ACTIVATIONS)
                self._emit(number, inputs, lambda batch, *rows: function(*(each.float() for each in rows)))

    def _emit(self, row: int, inputs: Sequence[Value], run: Callable[..., Tensor], in_place: bool = False) -> None:
        self.instructions.append(_Instruction(row, tuple(map(self.located, inputs)), run, in_place))

    def _maker(self, value: Value) -> graph.Operation | None:
        """The operation of this part whose whole row it is."""
        node = self._nodes.get(value.node)
        return node.operation if node and node.width == value.width else None

    def _before_norm(self, value: Value, size: int) -> tuple[Value, Norm | None]:
        if isinstance(norm := self._maker(value), graph.Norm) and norm.size == size:
            gains = norm_gains(norm, self._weights).to(self._device)
            return self._nodes[value.node].inputs[0], Norm(gains, norm.epsilon)
        return value, None

    def _linear(self, stack: Stack, norm: Norm | None) -> Linear:
        self.linears.append(self._choose(TritonLinear(stack, self._device), norm))
        return self.linears[-1]

    def _product(self, row: int, value: Value, stack: Stack) -> None:
        value, norm = self._before_norm(value, value.width)
        layer = self._linear(stack, norm)
        self._emit(row, (value,), lambda batch, x: layer.forward(x, norm))

    def _stack_linears(self, value: Value) -> None:
        readers = {
            number: self._weights.linear(operation.weight)
            for number, (operation, inputs, *_) in self._nodes.items()
            if isinstance(operation, graph.Linear) and inputs == (value,) and number not in self._added
        }
        # One float linear, such as a router, would make the codes beside it dense.
        for floats in (False, True):
            if own := {number: each for number, each in readers.items() if isinstance(each[0], Tensor) == floats}:
                self._product(min(own), value, Stack.of(own.values()))
                offset = 0
                for number in own:
                    self._stacked[number] = Value(min(own), offset, self._nodes[number].width)
                    offset += self._nodes[number].width

    def _add_product(self, row: int, residual: Value, number: int, share: float) -> None:
        operation, (value,), *_ = self._nodes[number]
        assert isinstance(operation, graph.Linear | graph.Mlp)
        weight = operation.down if isinstance(operation, graph.Mlp) else operation.weight
        value = Value(~number, 0, weight.shape[1]) if isinstance(operation, graph.Mlp) else value
        layer = self._linear(Stack.of([self._weights.linear(weight)]), None)
        self._emit(row, (residual, value), partial(_add, layer, share), in_place=True)

    def _experts(
        self, experts: graph.Experts, hidden: int, parts: Sequence[int], activation: graph.Activation | None
    ) -> TritonLinear:
        linears = map(self._weights.linear, expert_weights(experts, hidden, parts))
        return TritonLinear(Stack.of(linears, activation, experts.number), self._device)

    def _attend(self, row: int, attend: graph.Attend, queries: Value, remembered: Value) -> None:
        held, new, *_ = self._nodes[remembered.node]
        assert isinstance(held, graph.Remember)
        if remembered.node in self._caches:
            new = ()
        else:
            start = max((cache.end for cache in self._caches.values()), default=0)
            self._caches[remembered.node] = Cache(held, len(new) == 2, self._weights.context, start)
            self.cache_elements = self._caches[remembered.node].elements_to_end
        turned, rotation = self._before_rotation([queries, *new[:1]], held.key_dim)
        sizes = held.key_dim, held.key_dim, held.value_dim
        inputs, norms = zip(*map(self._before_norm, [*turned, *new[1:]], sizes), strict=True)
        sinks, heads = self._floats(attend.sinks) if attend.sinks else None, queries.width // held.key_dim
        cache = self._caches[remembered.node]
        self._emit(row, inputs, Attention(cache, heads, attend.scale, sinks, norms, rotation, attend.sees_ahead))

    def _before_rotation(self, values: list[Value], size: int) -> tuple[list[Value], Rotation | None]:
        """The kernel turns queries and keys alike, or neither."""
        rotate, *others = {self._maker(value) for value in values}
        if others or not isinstance(rotate, graph.Rotate) or rotate.head_dim != size:
            return values, None
        unturned, turns = zip(*(self._nodes[value.node].inputs for value in values), strict=True)
        if len(set(turns)) > 1:
            return values, None
        return list(unturned), self._rotations[turns[0].node]._replace(neighbours=rotate.neighbours)

    def _floats(self, floats: Floats) -> Tensor:
        return self._weights.floats(floats).contiguous().to(self._device)

    def _state(self, node: Node) -> int:
        start, self.state_floats = self.state_floats, self.state_floats + state_floats(node)
        return start


def _add(layer: Linear, share: float, batch: Batch, hidden: Tensor, x: Tensor) -> Tensor:
    layer.add_to_residual(x, hidden, share)
    return hidden


def _mix(gate_up: TritonLinear, down: TritonLinear, batch: Batch, x: Tensor, route: Tensor) -> Tensor:
    chosen, shares = route.chunk(2, dim=1)
    choices = Choices.of(chosen, down.experts, gate_up.wide or down.wide)
    outputs = down.forward(gate_up.forward(x, choices=choices), choices=choices)
    return (outputs.unflatten(0, shares.shape) * shares[..., None]).sum(1)
