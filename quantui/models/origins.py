"""Matches a checkpoint's tensors to transformers' parameters, by its own renamings and converters."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import FLOAT_TYPES, encoded_modules, encoding_of, plain_tensors
from quantui.models.experts import are_experts, expert_parts
from quantui.models.skeleton import UnsupportedModelError
from quantui.models.structure import Converted, Shape
from quantui.models.sublayers import Fused, StoredLinear
from quantui.sources.source import Source

_LATER_EXPERT = re.compile(r"experts\.[1-9]\d*\.")
_STACKING = {"MergeModulelist", "Concatenate"}
_REMEDY = "Download the model again, or choose another copy of it."


class Origins:
    def __init__(self, source: Source, model: Any) -> None:
        self._source, self._model = source, model
        encoding_of(source)  # Refuses a format that cannot be read.
        encoded = encoded_modules(source.tensors)
        self._shapes: dict[str, Shape | None] = {f"{module}.weight": None for module in encoded}
        """None for an encoded weight, whose shape is checked as it is read."""
        self._shapes |= {name: info.shape for name, info in plain_tensors(source.tensors).items()}
        self._state = model.state_dict(keep_vars=True)
        self._renamings, self._converters = _transforms(model)
        self._plain: dict[str, str] = {}
        self._converted: dict[str, Converted] = {}
        self._match()

    def _match(self) -> None:
        has_experts = any(map(are_experts, self._model.modules()))
        names = (name for name in self._shapes if not (has_experts and _LATER_EXPERT.search(name)))
        matched = defaultdict[str, list[tuple[str, str]]](list)
        for name in sorted(names, key=dot_natural_key):
            path, pattern = self._rename(name)
            if path not in self._state and name in self._state:
                path, pattern = name, None
            if pattern is None:
                self._plain[path] = name
            elif path in self._state:
                matched[path].append((name, pattern))
        for path, sources in matched.items():
            renamed = rename_source_key(sources[0][0], self._renamings, [])[0]
            number = next(at for at, each in enumerate(self._converters) if each.rename_source_key(renamed)[1])
            recipe = self._converted[path] = Converted(number, path, tuple(sources))
            if len(self._converters[number].target_patterns) > 1 and self._is_plain(recipe):
                self._converted |= dict.fromkeys(convert(self._model, recipe, self._hollow), recipe)

    def _rename(self, name: str) -> tuple[str, str | None]:
        return rename_source_key(name, self._renamings, self._converters, self._model.base_model_prefix, self._state)

    def _is_plain(self, recipe: Converted) -> bool:
        return all(self._shapes[name] is not None for name, _ in recipe.sources)

    def _hollow(self, name: str) -> Tensor:
        return torch.empty(self._shapes[name] or (), device="meta")

    def find(self, path: str) -> str | Converted | None:
        """A tied parameter may be stored under any of its names."""
        if found := self._plain.get(path) or self._converted.get(path):
            return found
        tensor = self._state.get(path)
        twins = (other for other, each in self._state.items() if each is tensor)
        return next((self._plain[other] for other in twins if other in self._plain), None)

    def require(self, path: str, shape: Shape, transposed: bool = False) -> str | Converted:
        origin = self.find(path)
        if origin is None:
            raise QuantUIError(f"{self._source.name} lacks the tensor {path}. {_REMEDY}")
        if isinstance(origin, str):
            self._check(origin, shape[::-1] if transposed else shape)
        return origin

    def _check(self, name: str, shape: Shape) -> None:
        if name not in self._shapes:
            raise QuantUIError(f"{self._source.name} lacks the tensor {name}. {_REMEDY}")
        if (found := self._shapes[name]) is None:
            return
        if found != tuple(shape):
            raise QuantUIError(
                f"In {self._source.name}, {name} is {list(found)} but the config says {list(shape)}. {_REMEDY}"
            )
        dtype = self._source.tensors[name].dtype
        if len(shape) > 1 and (name.endswith(".weight") or len(shape) == 3) and dtype not in FLOAT_TYPES.values():
            raise QuantUIError(
                f"In {self._source.name}, {name} is stored as {dtype!r:.40}. Choose a bf16, fp16 or float32 copy."
            )

    def experts(self, path: str, module: nn.Module) -> list[tuple[StoredLinear, ...]]:
        parts = expert_parts(module)
        count = len(module.get_parameter("down_proj"))
        found = [self._part(path, module, count, *part) for part in parts]
        return list(zip(*found, strict=True))

    def _part(
        self, path: str, module: nn.Module, count: int, leaf: str, parameter: str, rows: range, columns: int
    ) -> list[StoredLinear]:
        shape, whole = (len(rows), columns), f"{path}.{parameter}"
        origin = self.find(whole)
        if isinstance(origin, Converted):
            converter = self._converters[origin.converter]
            steps = {type(step).__name__ for step in converter.operations}
            if steps == {"Transpose"}:
                origin = origin.sources[0][0]
            elif steps <= _STACKING and len(origin.sources) == len(converter.source_patterns):
                ordered = sorted(origin.sources, key=lambda each: converter.source_patterns.index(each[1]))
                return self._separate(ordered[-1 if leaf == "up_proj" else 0][0], count, shape)
            else:
                raise UnsupportedModelError(self._source, "its experts are stored in a layout of their own")
        if origin is None:
            first = f"{path}.0.{leaf}.weight"
            ending = first.removeprefix(f"{self._model.base_model_prefix}.")
            return self._separate(
                next((name for at, name in self._plain.items() if at.endswith(ending)), first), count, shape
            )
        stored = self._shapes[origin] or ()
        wanted = tuple(module.get_parameter(parameter).shape)
        self._check(origin, wanted if stored == wanted else (wanted[0], wanted[2], wanted[1]))
        prefix = origin.removesuffix(f".{parameter}") if origin.endswith(f"experts.{parameter}") else path
        transposed = bool(module.is_transposed) != self._flipped(path, module)
        return [
            StoredLinear(f"{prefix}.{at}.{leaf}", shape, transposed, Fused(origin, at, rows)) for at in range(count)
        ]

    def _flipped(self, path: str, module: nn.Module) -> bool:
        """Whether fused experts lie transposed on disk. A square one cannot tell, so both are looked at."""
        for name, parameter in module.named_parameters(recurse=False):
            origin = self.find(f"{path}.{name}") if parameter.ndim == 3 else None
            if origin and self._shapes[origin if isinstance(origin, str) else origin.sources[0][0]] != parameter.shape:
                return True
        return False

    def _separate(self, first: str, count: int, shape: tuple[int, int]) -> list[StoredLinear]:
        before, zero, after = first.removesuffix(".weight").rpartition(".0.")
        if not zero or not first.endswith(".weight"):
            raise UnsupportedModelError(self._source, "its experts are stored in a layout of their own")
        experts = [StoredLinear(f"{before}.{number}.{after}", shape) for number in range(count)]
        for expert in experts:
            self._check(f"{expert.module}.weight", shape)
        return experts

    def joins(self, expert: StoredLinear) -> bool:
        """Whether transformers would load an expert that is stored on its own."""
        return self._rename(f"{expert.module}.weight")[0] in self._state


def convert(model: Any, recipe: Converted, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    converter = copy.deepcopy(_transforms(model)[1][recipe.converter])
    for name, pattern in recipe.sources:
        converter.add_tensor(recipe.target, name, pattern, read(name))
    made = converter.convert(recipe.target, model=model, config=model.config)
    return {path: tensor[0] if isinstance(tensor, list) else tensor for path, tensor in made.items()}


def _transforms(model: Any) -> tuple[list[Any], list[Any]]:
    transforms = get_model_conversion_mapping(model)
    return (
        [each for each in transforms if isinstance(each, WeightRenaming)],
        [each for each in transforms if isinstance(each, WeightConverter)],
    )
