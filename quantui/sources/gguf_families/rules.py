"""Where each of transformers' tensors lies in a GGUF file, and the way back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from quantui.sources.gguf_families.steps import Shape, Step

if TYPE_CHECKING:
    from torch import Tensor

EXPERT = "{expert}"


class Part(NamedTuple):
    """Those from `start` to `stop` of every `period` rows or, with an `axis` of -1, columns of floats."""

    start: int
    stop: int
    period: int
    axis: int = 0

    def take(self, tensor: Tensor) -> Tensor:
        axis = self.axis % tensor.ndim
        periods = tensor.unflatten(axis, (-1, self.period))
        return periods.narrow(axis + 1, self.start, self.stop - self.start).flatten(axis, axis + 1)


@dataclass(frozen=True)
class Rule:
    """Names that end in `.*` stand for a weight and its bias. With `EXPERT` in `own`, the experts are stacked.

    Of several rules for one name, the first is written and any is read, unless they are its parts.
    """

    own: str
    stored: str
    steps: Sequence[Step] = ()
    part: Part | None = None
    """It is taken before the steps. The rules for a tensor's parts come in their order."""
    half: int | None = None
    """0 or 1, if it is the upper or the lower half of the stored tensor's rows."""
    narrow: bool = False
    """Whether it keeps its float type. Otherwise only linears and tables do: llama.cpp wants the rest in float32."""

    def expanded(self, own: str = "", stored: str = "") -> Iterator[Rule]:
        """Under these prefixes."""
        for leaf in ("weight", "bias") if self.own.endswith("*") else ("",):
            yield replace(self, own=own + self.own.replace("*", leaf), stored=stored + self.stored.replace("*", leaf))


class Place(NamedTuple):
    """A rule, for one expert of `experts` if it stacks them."""

    rule: Rule
    expert: int = 0
    experts: int = 0

    @property
    def slot(self) -> int:
        """Its turn among the equal pieces of the stored tensor."""
        return self.expert if self.rule.half is None else 2 * self.expert + self.rule.half

    def run(self, width: int) -> int:
        """As `Step.run`."""
        return min((step.run(width) for step in self.rule.steps), default=width)

    def piece(self, tensor: Tensor) -> Tensor:
        tensor = self.rule.part.take(tensor) if self.rule.part else tensor
        for step in self.rule.steps:
            tensor = step.forward(tensor)
        return tensor

    def piece_shape(self, shape: Shape) -> Shape:
        if part := self.rule.part:
            shape = _with_side(shape, part.axis, shape[part.axis] // part.period * (part.stop - part.start))
        for step in self.rule.steps:
            shape = step.stored_shape(shape)
        return shape

    def stored_shape(self, shape: Shape) -> Shape:
        shape = self.piece_shape(shape)
        shape = shape if self.rule.half is None else (2 * shape[0], *shape[1:])
        return (self.experts, *shape) if self.experts else shape

    def own(self, stored: Tensor) -> Tensor:
        """Its piece of the stored tensor, with the steps undone. The other experts are not touched."""
        tensor = stored[self.expert] if self.experts else stored
        tensor = tensor if self.rule.half is None else tensor.chunk(2)[self.rule.half]
        for step in reversed(self.rule.steps):
            tensor = step.backward(tensor)
        return tensor

    def own_shape(self, stored: Shape) -> Shape:
        """Of the whole tensor that it is a part of."""
        shape = stored[1:] if self.experts else stored
        shape = shape if self.rule.half is None else (shape[0] // 2, *shape[1:])
        for step in reversed(self.rule.steps):
            shape = step.own_shape(shape)
        if part := self.rule.part:
            shape = _with_side(shape, part.axis, shape[part.axis] // (part.stop - part.start) * part.period)
        if self.stored_shape(shape) != stored:
            raise ValueError(f"{self.rule.stored} cannot be {list(stored)}")
        return shape


def _with_side(shape: Shape, axis: int, side: int) -> Shape:
    return tuple(side if at == axis % len(shape) else each for at, each in enumerate(shape))


def places_of(rules: Iterable[Rule], experts: int) -> dict[str, tuple[Place, ...]]:
    """By transformers' name: one place, or one for each of its parts."""
    by_name = defaultdict[str, list[Rule]](list)
    for rule in rules:
        by_name[rule.own].append(rule)
    places = {}
    for own, found in by_name.items():
        chosen, count = [rule for rule in found if rule.part] if found[0].part else found[:1], experts * (EXPERT in own)
        for expert in range(experts if EXPERT in own else 1):
            places[own.replace(EXPERT, str(expert))] = tuple(Place(rule, expert, count) for rule in chosen)
    return places


@dataclass(frozen=True)
class GgufView:
    """One of transformers' tensors, as it is made from a file's."""

    shape: Shape
    places: tuple[Place, ...]

    @classmethod
    def of(cls, name: str, places: tuple[Place, ...], shapes: Mapping[str, Shape]) -> GgufView:
        found = {place.own_shape(shapes[place.rule.stored]) for place in places}
        parts = [place.rule.part for place in places if place.rule.part]
        if len(found) > 1 or (parts and sum(part.stop - part.start for part in parts) != parts[0].period):
            raise ValueError(f"the parts of {name} do not add up")
        return cls(found.pop(), places)

    @property
    def stored(self) -> tuple[str, ...]:
        return tuple(place.rule.stored for place in self.places)

    def keeps_blocks(self, size: int) -> bool:
        """Whether `read` works on the bytes of a type with this many weights in a block."""
        runs = [place.run(self.shape[-1]) for place in self.places]
        return all(run and run % size == 0 for run in runs)

    def read(self, get: Callable[[str], Tensor]) -> Tensor:
        """`get` gives a stored tensor, in float32 or, if it `keeps_blocks`, in the one type that they all have."""
        import torch

        pieces = [(place.own(get(place.rule.stored)), place.rule.part) for place in self.places]
        if (first := pieces[0][1]) is None:
            return pieces[0][0].contiguous()
        axis = first.axis % len(self.shape)
        periods = [piece.unflatten(axis, (-1, part.stop - part.start)) for piece, part in pieces if part]
        return torch.cat(periods, axis + 1).flatten(axis, axis + 1)
