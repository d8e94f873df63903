"""A model's config, modules and tokenizer as transformers' objects. Its own code runs only if trusted and needed."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from quantui.checkpoint.headers import read_json_object
from quantui.checkpoint.side_files import VOCABULARIES
from quantui.checkpoint.source import Source, fetch_side_files
from quantui.errors import QuantUIError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def needs_own_code(source: Source) -> bool:
    """Whether transformers has no class for the model, and the model brings one."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    own = source.config.get("auto_map")
    known = str(source.config.get("model_type")) in CONFIG_MAPPING_NAMES
    return not known and isinstance(own, dict) and "AutoConfig" in own


def model_config(source: Source) -> PreTrainedConfig:
    """The config of the same model in floats. It has an `auto_map` only if the model's own code is to run."""
    from transformers import CONFIG_MAPPING, AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    # A copy, since some config classes change what they are given.
    settings = json.loads(json.dumps(source.float_config()), object_hook=_with_infinity)
    own_code = needs_own_code(source)
    if own_code:
        _require_trust(source, "model")
        fetch_side_files(source)
    elif str(settings.get("model_type")) not in CONFIG_MAPPING:
        raise QuantUIError(
            f"The installed transformers does not know the architecture {settings.get('model_type')!r:.80}, "
            f"and {source.name} brings no code for it. Upgrade transformers, or choose another model."
        )
    try:
        if own_code:
            config = get_class_from_dynamic_module(settings["auto_map"]["AutoConfig"], source.folder)(**settings)
            config.name_or_path = source.folder
            return config
        settings.pop("auto_map", None)
        config = AutoConfig.for_model(**settings)
        config.to_dict()  # A malformed `dtype` shows no sooner.
        return config
    except Exception as error:  # Each config class validates in its own way.
        raise QuantUIError(f"transformers refuses the config of {source.name}: {error} Mend config.json.") from error


def empty_model(source: Source, attention: str = "sdpa") -> Any:
    """transformers' own causal LM in float32, on the meta device."""
    import torch
    from transformers import AutoModelForCausalLM

    config = model_config(source)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention)
    except Exception as error:  # Each module checks its settings in its own way, or not at all.
        raise QuantUIError(
            f"transformers cannot build {source.name} from its config ({error!r}). "
            "Mend config.json, or upgrade transformers."
        ) from error
    return model.eval().requires_grad_(False)


def tokenizer(source: Source) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if source.base:
        fetch_side_files(source)
    path = source.folder / "tokenizer_config.json"
    settings = read_json_object(path) if path.exists() else {}
    # A class that transformers lacks would be replaced by a generic one, which may split text differently.
    own_code = bool(settings.get("auto_map")) and not tokenizer_class_from_name(str(settings.get("tokenizer_class")))
    whole = (source.folder / "tokenizer.json").exists()
    remedy = "Put the original model's tokenizer files beside its weights."
    if own_code and not whole:
        _require_trust(source, "tokenizer")
    elif not any((source.folder / name).exists() for name in VOCABULARIES):
        raise QuantUIError(f"{source.name} has no tokenizer. {remedy}")
    try:
        if own_code and not source.trust_remote_code:
            loaded = PreTrainedTokenizerFast.from_pretrained(source.folder)
        else:
            loaded = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=own_code)
        loaded.decode(loaded("a").input_ids)  # Some settings are not looked at until it is used.
        return loaded
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise QuantUIError(f"The tokenizer of {source.name} cannot be loaded: {error} {remedy}") from error


def _with_infinity(node: dict[str, Any]) -> Any:
    return float(node["__float__"]) if node in ({"__float__": "Infinity"}, {"__float__": "-Infinity"}) else node


def _require_trust(source: Source, part: str) -> None:
    if not source.trust_remote_code:
        raise QuantUIError(
            f"transformers has no class for the {part} of {source.name}, which brings Python code of its own. "
            "Read that code, and if you trust it to run on this machine, add --trust-remote-code."
        )
