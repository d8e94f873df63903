"""Finds a graph's weights among a checkpoint's tensors, from its headers alone."""

from collections.abc import Iterator
from typing import NamedTuple

from quantui.formats.encoding import FLOAT_TYPES, encoded_modules
from quantui.models.graph import GATED_PARTS, Experts, Graph, Lookup, Weight
from quantui.models.layout import EMBEDDING, HEAD
from quantui.models.sublayers import Fused, StoredLinear
from quantui.sources.source import Source

_TEXT_MODELS = ("model.", "model.language_model.", "language_model.model.", "model.text_model.", "language_model.", "")
_HEADS = (HEAD, f"language_model.{HEAD}")


class StoredExpert(NamedTuple):
    """One of an expert's linears."""

    linear: StoredLinear
    bias: Fused | None
    """Where its bias lies, if all the experts' lie together."""


class StoredParts:
    def __init__(self, source: Source) -> None:
        self._source, self._tensors, self._encoded = source, source.tensors, encoded_modules(source.tensors)
        table = EMBEDDING.removeprefix("model.")
        self._prefix = next((prefix for prefix in _TEXT_MODELS if self._has(prefix + table)), "model.")
        # So transformers saves Kimi K2.5.
        self._blocks = ".blocks." if self._has(f"{self._prefix}blocks.0.input_layernorm") else ".layers."

    def name(self, name: str) -> str:
        name = name.replace(".layers.", self._blocks, 1)
        return self._prefix + name.removeprefix("model.") if name.startswith("model.") else name

    def module(self, weight: Weight, tied: bool = False) -> str:
        """`tied` is whether the table serves as the head if no head is stored."""
        if weight.module == HEAD:
            return next(filter(self._has, _HEADS), self.name(EMBEDDING) if tied else HEAD)
        module = self.name(weight.module)
        return f"{module}.layer" if self._has(f"{module}.layer") else module  # As Granite's routers are saved.

    def expert(self, experts: Experts, hidden: int, number: int) -> list[StoredExpert]:
        """Its gate, up and down."""
        module, inner = self.name(experts.module), experts.inner
        parts = GATED_PARTS if self._has(f"{module}.0.{GATED_PARTS[0]}") else experts.parts
        gate_up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        if (granites := f"{module.removesuffix('.experts')}.input_linear.weight") in self._tensors:
            gate_up, down = granites, granites.replace(".input_linear.", ".output_linear.")
        if experts.alternating:
            rows = range(0, 2 * inner, 2), range(1, 2 * inner, 2), range(hidden)
        else:
            rows = range(inner), range(inner, 2 * inner), range(hidden)
        found = []
        for part, whole, own, columns in zip(
            parts, (gate_up, gate_up, down), rows, (hidden, hidden, inner), strict=True
        ):
            fused = Fused(whole, number, own) if whole in self._tensors else None
            linear = StoredLinear(f"{module}.{number}.{part}", (len(own), columns), experts.alternating, fused)
            bias = Fused(f"{whole}_bias", number, own) if f"{whole}_bias" in self._tensors else None
            found.append(StoredExpert(linear, bias))
        return found

    def mismatch(self, graph: Graph, tied: bool) -> str:
        """The first tensor that is not as the graph has it, or an empty string."""
        for name, shape in self._shapes(graph, tied):
            info, module = self._tensors.get(name), name.removesuffix(".weight")
            if module in self._encoded and not (info and info.in_blocks and not self._source.changes):
                continue  # Its shape is checked as it is read.
            if not (info and info.shape == shape and (info.in_blocks or info.dtype in FLOAT_TYPES.values())):
                return name
        return ""

    def _shapes(self, graph: Graph, tied: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
        tables = [each.table for each, *_ in graph.nodes if isinstance(each, Lookup)]
        for weight in (*tables, *graph.weights(), graph.head):
            module = self.module(weight, tied)
            yield f"{module}.weight", weight.stored_shape
            if weight.biased:
                yield f"{module}.bias", weight.stored_shape[:1]
        yield from ((self.name(floats.name), floats.shape) for floats in graph.floats())
        for experts, _, hidden, _ in graph.nodes:
            for number in range(experts.number) if isinstance(experts, Experts) else ():
                assert isinstance(experts, Experts)
                yield from self._expert_shapes(experts, hidden, number)

    def _expert_shapes(self, experts: Experts, hidden: int, number: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        for (linear, bias), together in zip(self.expert(experts, hidden, number), (2, 2, 1), strict=True):
            whole = together * linear.shape[0], linear.shape[1]
            if linear.fused:
                yield linear.fused.tensor, (experts.number, *(whole[::-1] if linear.transposed else whole))
            else:
                yield f"{linear.module}.weight", linear.shape
            if bias:
                yield bias.tensor, (experts.number, whole[0])

    def _has(self, module: str) -> bool:
        return module in self._encoded or f"{module}.weight" in self._tensors
