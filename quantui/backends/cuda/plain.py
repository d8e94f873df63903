"""The operations that keep no state and need no kernel of ours, in plain torch on any device.

None waits for the device, so a CUDA graph can hold them. Each takes float32, and gives a new tensor.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from quantui.backends.cuda.weights import Weights
from quantui.core.weights import rows_of
from quantui.models import graph
from quantui.models.graph import Activation, Curve, Floats, Operation, Value

CURVES: dict[Curve, Callable[[Tensor], Tensor]] = {
    Curve.IDENTITY: lambda x: x,
    Curve.SILU: silu,
    Curve.GELU_TANH: partial(gelu, approximate="tanh"),
    Curve.SIGMOID: torch.sigmoid,
}


def read(rows: Mapping[int, Tensor], value: Value) -> Tensor:
    row = rows[value.node]
    return row if value.width == row.shape[1] else row[:, value.offset : value.offset + value.width]


def plain_operation(
    operation: Operation, weights: Weights, device: torch.device, products: torch.dtype = torch.float32
) -> Callable[..., Tensor]:
    """From a node's inputs to its row. Matrices are held and multiplied in `products`."""

    def floats(named: Floats | None) -> Tensor | None:
        return None if named is None else weights.floats(named).to(device)

    match operation:
        case graph.Norm():
            return partial(_norm, norm_gains(operation, weights).to(device), operation.epsilon)
        case graph.Scale():
            return partial(_scale, weights.floats(operation.gains).to(device))
        case graph.Sum():
            return partial(_sum, operation.factors)
        case graph.Gate():
            return partial(gated, operation.activation)
        case graph.Rotate():
            return partial(_rotate, operation)
        case graph.Join():
            return partial(_join, operation.runs)
        case graph.Route():
            return partial(_route, operation, floats(operation.bias), floats(operation.gains))
        case graph.HeadLinears(weight, transposed):
            assert weight.part
            heads = rows_of(weights.linear(weight)[0], slice(None)).unflatten(0, (weight.part.repeats, -1))
            return partial(_head_linears, (heads if transposed else heads.mT).to(products).to(device))
    raise TypeError(f"{type(operation).__name__} is not a plain operation.")


def norm_gains(norm: graph.Norm, weights: Weights) -> Tensor:
    return norm.factor * (weights.floats(norm.gains) if norm.gains else torch.ones(norm.size))


def gated(activation: Activation, gate: Tensor, x: Tensor) -> Tensor:
    curve, alpha, limit = activation
    if curve != Curve.CLAMPED_SILU:
        return CURVES[curve](gate) * x
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (x.clamp(-limit, limit) + 1)


def turn_axes(turns: graph.Turns, width: int) -> Tensor:
    """Which of a token's places each channel of the node's row follows."""
    return torch.tensor(2 * turns.axes or (0,) * width)


def turns_at(table: Tensor, axes: Tensor, places: Tensor) -> Tensor:
    return table.gather(0, places[:, axes])


def _norm(gains: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return rms_norm(x.unflatten(1, (-1, len(gains))), gains.shape, gains, epsilon).flatten(1)


def _scale(gains: Tensor, x: Tensor) -> Tensor:
    return (x.unflatten(1, (len(gains), -1)) * gains[:, None]).flatten(1)


def _sum(factors: tuple[float, ...], x: Tensor, other: Tensor | None = None) -> Tensor:
    if other is None:
        return x * factors[0]
    return torch.add(x if factors[0] == 1 else x * factors[0], other, alpha=factors[1])


def _rotate(rotate: graph.Rotate, x: Tensor, turns: Tensor) -> Tensor:
    heads, width = x.unflatten(1, (-1, rotate.head_dim)), turns.shape[1]
    cosine, sine = turns[:, None].chunk(2, dim=-1)
    axis = -1 if rotate.neighbours else -2
    first, second = heads[..., :width].unflatten(-1, (-1, 2) if rotate.neighbours else (2, -1)).unbind(axis)
    turned = torch.stack([first * cosine - second * sine, second * cosine + first * sine], dim=axis).flatten(-2)
    return (turned if width == rotate.head_dim else torch.cat([turned, heads[..., width:]], dim=-1)).flatten(1)


def _join(runs: int, *inputs: Tensor) -> Tensor:
    return torch.cat([each.unflatten(1, (runs, -1)) for each in inputs], dim=-1).flatten(1)


def _head_linears(matrices: Tensor, x: Tensor) -> Tensor:
    heads = x.to(matrices.dtype).unflatten(1, (len(matrices), -1)).transpose(0, 1)
    return torch.bmm(heads, matrices).transpose(0, 1).flatten(1).float()


def _route(route: graph.Route, bias: Tensor | None, gains: Tensor | None, logits: Tensor) -> Tensor:
    scores = logits.sigmoid() if route.sigmoid else logits.softmax(1)
    ranks = scores if bias is None else scores + bias
    if route.kept_groups < route.groups:
        groups = ranks.unflatten(1, (route.groups, -1))
        dropped = groups.topk(2).values.sum(2).topk(route.groups - route.kept_groups, largest=False).indices
        ranks = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = ranks.topk(route.chosen).indices
    shares = scores.gather(1, chosen)
    if route.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + route.epsilon)
    if gains is not None:
        shares = shares * gains[chosen]
    return torch.cat([chosen.float(), shares * route.factor], dim=1)
