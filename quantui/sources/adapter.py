"""What a LoRA adapter changes in its base model, from its config and both models' headers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.sources.headers import TensorInfo
from quantui.sources.patterns import matches

CONFIG_FILE = "adapter_config.json"
_BLOCK = re.compile(r"\.(\d+)\.")
MERGE_YOURSELF = "Merge it with peft's `merge_and_unload`, save the model, and give that folder."
_HEAD = "lm_head.weight"
_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings)\.weight")
_PART = re.compile(r"(.+)\.lora_(?P<table>embedding_)?(?P<part>A|B|magnitude_vector)(\.weight)?")
_WRAPPERS = {"model", "transformer", "language_model"}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights.
_UNMERGEABLE = re.compile(
    r"use_(?!rslora|dora).*|(?!eva_|runtime_|loftq_|corda_).*_config"
    r"|alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices|lora_bias"
)
_MAX_PATTERNS = 10_000
_MAX_ALPHA = 1e9


@dataclass(frozen=True)
class Lora:
    """Names of the adapter's tensors: the weight gains `scale * up @ down`."""

    down: str
    up: str
    magnitude: str | None
    """DoRA's length for each output."""
    scale: float
    transposed: bool


@dataclass(frozen=True)
class Merge:
    start: str
    in_adapter: bool
    """Whether `start` is a tensor that the adapter saved whole, and not one of the base's."""
    lora: Lora | None = None


@dataclass(frozen=True)
class Merged:
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    changes: dict[str, Merge]


class MissingBaseError(QuantUIError):
    """The base that an adapter names is gone, or of no use."""


def give_base() -> str:
    where = remedy(command="with --base", page="in the Quantize tab's field Base model")
    return f"Give the float model that it was trained on, as a Hub name or a folder, {where}."


def check_settings(name: str, settings: Mapping[str, Any]) -> None:
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    unusual = [key for key, value in settings.items() if value and _UNMERGEABLE.fullmatch(key)]
    if str(kind).upper() != "LORA":
        unusual = [f"peft_type {kind!r}"]
    elif start not in _PLAIN_STARTS:
        unusual = [f"init_lora_weights {start!r}"]
    if unusual:
        raise QuantUIError(f"The adapter {name} uses {unusual[0]:.80}, which cannot be merged here. {MERGE_YOURSELF}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise QuantUIError(f"The adapter {name} is for {settings['task_type']!r:.40}. Choose one for CAUSAL_LM.")


def embedding_table(names: Iterable[str]) -> str | None:
    return min(filter(_TABLE.fullmatch, names), key=len, default=None)


def with_settings(config: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A model that also sees images has them twice."""
    text = config.get("text_config")
    return {**config, **settings} | ({"text_config": text | settings} if isinstance(text, dict) else {})


class Merger:
    def __init__(
        self, name: str, settings: Mapping[str, Any], config: Mapping[str, Any], base: Mapping[str, TensorInfo]
    ) -> None:
        self._name, self._settings, self._config, self._base = name, settings, config, base
        # An adapter has the names of modules in memory, which differ from those on disk by their wrappers.
        self._by_core = defaultdict[str, set[str]](set)
        for tensor in base:
            weight = re.sub(r"\.(qweight|weight_packed)$", ".weight", tensor)
            self._by_core[_core(weight)].add(weight)
        self._table = embedding_table(base)
        self._tied = self._table is not None and _HEAD not in self._by_core

    def merge(self, adapter: Mapping[str, TensorInfo]) -> Merged:
        whole: dict[str, str] = {}
        parts = defaultdict[str, dict[str, str]](dict)
        for stored, info in adapter.items():
            name = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if not info.is_float:
                raise self._misfit(f"{stored} is stored as {info.dtype}")
            if match := _PART.fullmatch(name):
                parts[match[1]][match["part"]] = stored
            elif ".original_module." not in name:
                whole[self._target(name.replace(".modules_to_save.", "."))] = stored
        changes = {name: Merge(stored, in_adapter=True) for name, stored in whole.items()}
        adapted = {self._target(f"{module}.weight"): module for module in parts}
        unties = self._untie(changes, adapted)
        tensors = dict(self._base)
        for name, change in changes.items():
            tensors[name] = (adapter if change.in_adapter else self._base)[change.start]
            resized = name in (self._table, _HEAD) or _core(name) == _HEAD
            if name in self._base and tensors[name].shape[resized:] != self._base[name].shape[resized:]:
                raise self._misfit(f"{name} is {list(tensors[name].shape)}, not {list(self._base[name].shape)}")
        for name, module in adapted.items():
            lora = self._lora(module, parts[module], adapter, tensors.get(name))
            changes[name] = replace(changes.get(name, Merge(name, in_adapter=False)), lora=lora)

        settings: dict[str, Any] = {"tie_word_embeddings": False} if unties else {}
        if self._table and tensors[self._table].shape != self._base[self._table].shape:
            settings["vocab_size"] = tensors[self._table].shape[0]
        return Merged(with_settings(self._config, settings), tensors, changes)

    def require_every_block(self, merged: Merged) -> None:
        """A deeper model of the same width takes all the adapter's tensors, and is not its base."""
        targets, depth = self._settings.get("target_modules"), self._config.get("num_hidden_layers")
        narrowed = any(self._settings.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules"))
        if narrowed or not isinstance(targets, list) or not isinstance(depth, int):
            return
        adapted = {name for name, change in merged.changes.items() if change.lora}
        in_each = {_BLOCK.sub(".N.", name, 1) for name in adapted if name.split(".")[-2] in targets}
        for name in self._base:
            block = _BLOCK.search(name)
            if block and int(block[1]) < depth and _BLOCK.sub(".N.", name, 1) in in_each and name not in adapted:
                raise self._misfit(f"it was trained on a model without {name}")

    def _target(self, name: str) -> str:
        found = self._by_core.get(_core(name), set())
        if name in found or (name == _HEAD and self._tied):
            return name
        if len(found) != 1:
            raise self._misfit(f"the base has no tensor {name}")
        return next(iter(found))

    def _untie(self, changes: dict[str, Merge], adapted: Mapping[str, str]) -> bool:
        """A head that shares the table gets a tensor of its own once training has set the two apart."""
        if self._table is None or not (self._tied or self._config.get("tie_word_embeddings")):
            return False
        saved = self._settings.get("modules_to_save")
        copied = {name for name in (self._table, _HEAD) if isinstance(saved, list) and name.split(".")[-2] in saved}
        as_one = bool(self._settings.get("ensure_weight_tying"))
        if not ((copied and not as_one) or adapted.keys() & {self._table, _HEAD}):
            if self._tied and _HEAD in changes:
                changes.setdefault(self._table, changes.pop(_HEAD))
            return False
        shared = changes.get(self._table) if as_one or self._table not in copied else None
        changes.setdefault(_HEAD, shared or Merge(self._table, in_adapter=False))
        return True

    def _lora(
        self, module: str, parts: Mapping[str, str], adapter: Mapping[str, TensorInfo], target: TensorInfo | None
    ) -> Lora:
        down, up = (adapter[parts[part]].shape if part in parts else () for part in "AB")
        if not (len(down) == len(up) == 2 and down[0] == up[1] > 0):
            raise self._misfit(f"{module} lacks a matching lora_A and lora_B")
        shape, magnitude = (up[0], down[1]), parts.get("magnitude_vector")
        if bool(magnitude) != bool(self._settings.get("use_dora")) or (
            magnitude and adapter[magnitude].shape != up[:1]
        ):
            raise self._misfit(f"the lora_magnitude_vector of {module} does not agree with use_dora")
        # peft rewrites the flag for each module that it wraps, so a shape is believed first.
        flagged = bool(self._settings.get("fan_in_fan_out")) or self._config.get("model_type") == "gpt2"
        transposed = "lora_embedding_" in parts["A"] or flagged
        if target and target.is_float:
            if target.shape not in (shape, shape[::-1]):
                raise self._misfit(f"{module} is {list(shape)}, not {list(target.shape)}")
            transposed = transposed if shape == shape[::-1] else target.shape != shape
        rank = math.sqrt(down[0]) if self._settings.get("use_rslora") else down[0]
        return Lora(parts["A"], parts["B"], magnitude, self._alpha(module) / rank, transposed)

    def _alpha(self, module: str) -> float:
        """`rank_pattern` needs no such search, since the tensors show each module's rank."""
        patterns, where = self._settings.get("alpha_pattern") or {}, f"the alpha_pattern of {self._name}"
        if not isinstance(patterns, dict) or len(patterns) > _MAX_PATTERNS:
            raise QuantUIError(f"There is no table of up to {_MAX_PATTERNS:,} entries in {where}. Mend {CONFIG_FILE}.")
        keys = (key for key in patterns if matches(rf"(.*\.)?({key})$", module, where))
        alpha = patterns.get(next(keys, None), self._settings.get("lora_alpha", 8))
        if type(alpha) not in (int, float) or abs(alpha) > _MAX_ALPHA:
            raise QuantUIError(f"The alpha of {self._name}, {alpha!r:.40}, is not a usable number. Mend {CONFIG_FILE}.")
        return float(alpha)

    def _misfit(self, fault: str) -> QuantUIError:
        return QuantUIError(
            f"The adapter {self._name} does not fit its base model: {fault}. "
            f"{give_base()} If this is that model: {MERGE_YOURSELF}"
        )


def _core(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
