"""GGUF's `general.*` keys: what the model is called, where it is from, its licence and its sampling defaults."""

import re
from collections.abc import Mapping
from typing import Any

import gguf

from quantui.sources.generation_config import FILE, GenerationConfig
from quantui.sources.gguf_model import SAMPLING_KEYS
from quantui.sources.gguf_tokenizer import PHI3
from quantui.sources.headers import read_json_object
from quantui.sources.lineage import CARD_FILE, Lineage, front_matter, strings_in
from quantui.sources.local_names import cached_hub_name, may_be_hub_name
from quantui.sources.source import Source

# Settings of llama.cpp alone, which its converter takes from generation_config.json.
_OWN_SAMPLING: dict[str, type] = {"penalty_last_n": int, "mirostat": int, "sequence": str, "penalty_repeat": float}
_OWN_SAMPLING |= dict.fromkeys(("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"), float)
_CARRIED = {*SAMPLING_KEYS, "eos_token_id", "do_sample", "max_new_tokens", "unsupported"}
_WORD = re.compile(r"[\w.+ -]+")


def generic_name(family: str, parameters: int) -> str:
    """Such as Llama-135M, for a model whose only other name is its folder's."""
    return f"{family.title()}-{gguf.model_weight_count_rounded_notation(parameters)}"


def origin_keys(source: Source, lineage: Lineage, name: str, parameters: int, strips_as_phi3: bool) -> dict[str, Any]:
    """As llama.cpp's converter has them, but from public names alone: it also takes those of folders."""
    matter = front_matter(source.folder / CARD_FILE)
    card = {key: list(filter(_WORD.fullmatch, strings_in(matter, key))) for key in ("pipeline_tag", "language")}
    card["base_model"] = list(lineage.base_models)
    if source.revision or cached_hub_name(source.folder):  # In a local card, trainers write local names here.
        card["tags"] = list(filter(_WORD.fullmatch, strings_in(matter, "tags")))
        for key in ("base_model", "datasets"):
            if public := [name for name in strings_in(matter, key) if may_be_hub_name(name, source.folder)]:
                card[key] = public
    card = {key: values for key, values in card.items() if values}
    metadata = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), card | lineage.licence, {"_name_or_path": lineage.name or name}, None, parameters
    )
    metadata.size_label = metadata.size_label or gguf.size_label(parameters, 0, 0, 0)
    metadata.name = PHI3.sub(r"\1 3", metadata.name or name) + " (spaces as in Phi-3)" * strips_as_phi3
    writer = gguf.GGUFWriter(None, "")
    writer.add_type(gguf.GGUFType.MODEL)
    metadata.set_gguf_meta_model(writer)
    return {key: entry.value for key, entry in writer.kv_data[0].items() if key != gguf.Keys.General.ARCHITECTURE}


def sampling_keys(source: Source, sampling: Mapping[str, Any]) -> dict[str, Any]:
    """`sampling` has the names of `Sampling`."""
    stated = read_json_object(file) if (file := source.folder / FILE).is_file() else {}
    keys = {SAMPLING_KEYS[name]: value for name, value in sampling.items() if name in SAMPLING_KEYS}
    for name, kind in _OWN_SAMPLING.items():
        if type(stated.get(name)) in (kind, int):
            keys[name] = kind(stated[name])
    return {f"general.sampling.{name}": value for name, value in keys.items()}


def sampling_warnings(generation: GenerationConfig) -> list[str]:
    stated = generation.model_dump(exclude=_CARRIED)
    lost = [name for name, value in stated.items() if value and (name, value) != ("typical_p", 1)]
    lost += generation.unsupported
    return [f"GGUF has no place for the model's {', '.join(lost)}. Set the like in llama.cpp yourself."] * bool(lost)
