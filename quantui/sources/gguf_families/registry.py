"""The families that GGUF is written and read for."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_families import deepseek, gemma, glm, gpt_oss, granite, lfm, llama, phi, qwen, qwen35
from quantui.sources.gguf_families.family import Config, Family, GgufFile, Keys, UnsupportedError, block_count, shortest
from quantui.sources.gguf_families.rules import GgufView, Rule, places_of
from quantui.sources.gguf_families.steps import Shape

FAMILIES: tuple[Family, ...] = (
    *(llama.Llama(), llama.Mixtral(), llama.SmolLm3(), phi.Phi3()),
    *(qwen.Qwen2(), qwen.Qwen2Moe(), qwen.Qwen3(), qwen.Qwen3Moe()),
    *(granite.Granite(), granite.GraniteMoe(), granite.GraniteMoeShared(), granite.GraniteHybrid()),
    *(gemma.Gemma3(), gemma.Gemma4()),
    *(qwen35.Qwen35(), qwen35.Qwen35Moe(), lfm.Lfm2(), lfm.Lfm2Moe(), gpt_oss.GptOss()),
    *(deepseek.DeepseekV3(), deepseek.Glm4MoeLite(), glm.Glm4(), glm.Glm4Moe()),
)
_MOST = 1024  # Of blocks, and of experts in one.
_BLOCK = re.compile(r"(?:blk|model\.layers)\.(\d{1,9})\.")


def family_of(config: Config) -> Family | None:
    """By a config.json."""
    outer, text = config.get("model_type"), config.get("text_config")
    inner = text.get("model_type") if isinstance(text, dict) else None
    for family in FAMILIES:
        if outer in family.model_types or (outer in family.wrappers and inner in (None, *family.model_types)):
            return family
    return None


def covered_types() -> str:
    return ", ".join(sorted({name for family in FAMILIES for name in (*family.model_types, *family.wrappers)}))


def rules_of(family: Family, keys: Keys) -> Iterator[Rule]:
    for rule in family.outer(keys):
        yield from rule.expanded()
    for number in range(block_count(keys)):
        for rule in family.block(keys, number):
            yield from rule.expanded(f"model.layers.{number}.", f"blk.{number}.")


def is_unused(family: Family, keys: Keys, name: str) -> bool:
    """Whether a tensor, by either side's name, is known to do nothing for text."""
    return bool(re.search(family.unused, name)) or is_for_drafts(keys, name)


def is_for_drafts(keys: Keys, name: str) -> bool:
    """Whether it belongs to a block that only predicts further tokens."""
    block = _BLOCK.match(name)
    return int(block[1]) >= block_count(keys) if block else name.startswith(("mtp.", "model.mtp."))


def config_from_gguf(
    keys: Mapping[str, Any], shapes: Mapping[str, Shape], values: Callable[[str], list[float]]
) -> dict[str, Any]:
    """config.json, without token ids. A missing or malformed key raises what Python makes of it."""
    architecture = keys["general.architecture"]
    families = [family for family in FAMILIES if architecture in family.architectures]
    file = GgufFile(architecture, _own_keys(keys) if families else {}, shapes, values)
    if (family := next((family for family in families if family.reads(file)), None)) is None:
        known = ", ".join(sorted({name for family in FAMILIES for name in family.architectures}))
        raise QuantUIError(
            f"QuantUI cannot read the GGUF architecture {file.architecture!r:.80}. It reads {known}. "
            "Run this file in llama.cpp, or choose the original model."
        )
    try:
        return family.config(file)
    except UnsupportedError as error:
        raise _unreadable(error) from error


def tensors_from_gguf(keys: Mapping[str, Any], config: Config, shapes: Mapping[str, Shape]) -> dict[str, GgufView]:
    """By transformers' names. Of the `config`, only the model type counts."""
    own, family = _own_keys(keys), family_of(config)
    if family is None or keys["general.architecture"] not in family.architectures:
        raise QuantUIError(
            f"The config.json beside this GGUF file is for another family ({config.get('model_type')!s:.80}). "
            "Move the file to a folder of its own."
        )
    rules: dict[tuple[str, int | None], Rule] = {}
    for rule in rules_of(family, own):
        if rule.stored in shapes:
            rules.setdefault((rule.stored, rule.half), rule)
    for name in sorted(shapes.keys() - {stored for stored, _ in rules}):
        if (block := _BLOCK.match(name)) and int(block[1]) >= own["block_count"]:
            raise ValueError(f"{name} lies past its last block")
        if not (name.startswith("rope_") or is_unused(family, own, name)):
            raise _unreadable(f"the tensor {name:.200}")
    places = places_of(rules.values(), own.get("expert_count", 0))
    return {name: GgufView.of(name, each, shapes) for name, each in places.items()}


def _own_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{keys['general.architecture']}."
    own = {key.removeprefix(prefix): shortest(value) for key, value in keys.items() if key.startswith(prefix)}
    if not (0 < block_count(own) <= _MOST and 0 <= own.get("expert_count", 0) <= _MOST):
        raise ValueError(f"it must have from 1 to {_MOST:,} blocks, and at most as many experts in each")
    return own


def _unreadable(what: object) -> QuantUIError:
    return QuantUIError(
        f"This GGUF file has {what}, which QuantUI would run wrongly. Run it in llama.cpp, or choose its original."
    )
