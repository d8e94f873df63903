"""A model's config, modules and tokenizer as transformers' objects. Its own code runs only if trusted and needed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.sources.headers import read_json_object
from quantui.sources.side_files import VOCABULARIES
from quantui.sources.source import Source, fetch_side_files

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_FEWEST_TOKENS = 8
# transformers itself reads it so inside Kimi K2.5.
_KNOWN_AS = {"kimi_k2": "deepseek_v3"}


def _model_type(source: Source) -> str:
    named = str(source.config.get("model_type"))
    return _KNOWN_AS.get(named, named)


def needs_own_code(source: Source) -> bool:
    """Whether transformers has no class for the model, and the model brings one."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    own = source.config.get("auto_map")
    known = _model_type(source) in CONFIG_MAPPING_NAMES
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
    elif _model_type(source) not in CONFIG_MAPPING:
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
        settings["model_type"] = _model_type(source)
        if settings["model_type"] == "mistral" and "layer_types" in settings:  # As `AutoConfig.from_pretrained` does.
            settings["model_type"] = "ministral"
        config = AutoConfig.for_model(**settings)
        config.to_dict()  # A malformed `dtype` shows no sooner.
        return config
    except Exception as error:  # Each config class validates in its own way.
        raise QuantUIError(f"transformers refuses the config of {source.name}: {error} Mend config.json.") from error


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
    if own_code and not whole:
        _require_trust(source, "tokenizer")
    # The class depends on the model's type and Hub name, which an adapter's folder and the Hub's cache do not show.
    config = model_config(source)
    config.name_or_path = source.stored()[0].name
    advice = "Put the original model's tokenizer files beside its weights."
    missing = QuantUIError(f"{source.name} has no tokenizer. {advice}")
    try:
        if own_code and not source.trust_remote_code:
            loaded = PreTrainedTokenizerFast.from_pretrained(source.folder)
        else:
            loaded = AutoTokenizer.from_pretrained(source.folder, config=config, trust_remote_code=own_code)
        loaded.decode(loaded("a").input_ids)  # Some settings are not looked at until it is used.
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        if not (own_code or any((source.folder / name).exists() for name in VOCABULARIES)):
            raise missing from error
        raise QuantUIError(f"The tokenizer of {source.name} cannot be loaded: {error} {advice}") from error
    if len(loaded) - len(loaded.added_tokens_decoder) < _FEWEST_TOKENS:  # Given no files, some classes start empty.
        raise missing
    loaded.chat_template = loaded.chat_template or _processor_template(source.folder)
    return loaded


def _processor_template(folder: Path) -> Any:
    """A model that also sees images may keep its template where only its processor looks."""
    files = (folder / name for name in ("processor_config.json", "chat_template.json"))
    return next(filter(None, (read_json_object(file).get("chat_template") for file in files if file.exists())), None)


def _with_infinity(node: dict[str, Any]) -> Any:
    return float(node["__float__"]) if node in ({"__float__": "Infinity"}, {"__float__": "-Infinity"}) else node


def _require_trust(source: Source, part: str) -> None:
    if not source.trust_remote_code:
        consent = remedy(
            command="add --trust-remote-code.",
            page="tick “Trust the model's own code” under Expert settings (in Chat, “Run a model's own Python code”). "
            "A public app runs no such code.",
        )
        raise QuantUIError(
            f"transformers has no class for the {part} of {source.name}, which brings Python code of its own. "
            f"Read that code, and if you trust it to run on this machine, {consent}"
        )
