"""All that a GGUF file says about text. It comes from the tokenizer that transformers builds, not from its files.

The two differ: Llama's and Qwen's classes replace the rules in tokenizer.json, and the other files add tokens.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantui.core.errors import QuantUIError
from quantui.core.subprocess_call import call_in_subprocess
from quantui.formats.gguf.go_template import go_template
from quantui.formats.gguf.modelfile import MODELFILE
from quantui.formats.gguf.pretokenizer import (
    adds_spaces_to,
    algorithm_keys,
    gemma4_keys,
    strips_as_phi3,
    was_trained_as_smollm,
)
from quantui.formats.gguf.tiktoken_rules import with_merges
from quantui.formats.gguf.vocabulary import role_keys, token_keys
from quantui.sources import model_classes
from quantui.sources.chat_template import Chat, ChatTemplate
from quantui.sources.headers import read_json_object
from quantui.sources.side_files import side_files
from quantui.sources.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TURNS = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class TextKeys:
    keys: dict[str, Any]
    strips_as_phi3: bool
    go_template: str | None
    stops: list[str]
    """The end tokens that can be named as text."""
    warnings: list[str]


def describe_text(source: Source, size: int, ends: Sequence[int]) -> TextKeys:
    """`size` is the number of rows in the embedding table. The source's side files must be there."""
    stats = {name: (source.folder / name).stat() for name in side_files(source.folder)}
    stamps = tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    config = json.dumps(source.config)
    return _remembered(source.name, source.folder, config, source.trust_remote_code, size, tuple(ends), stamps)


@lru_cache(maxsize=2)  # The page plans again at each change of a setting.
def _remembered(
    name: str, folder: Path, config: str, trusted: bool, size: int, ends: tuple[int], _: object
) -> TextKeys:
    source = Source(name, None, folder, json.loads(config), {}, trust_remote_code=trusted)
    failure = (
        f"transformers could not load the tokenizer of {name} in the time and memory at hand. Close other programs."
    )
    return call_in_subprocess(_describe, source, size, ends, failure=failure, torch=trusted)


def _describe(source: Source, size: int, ends: Sequence[int]) -> TextKeys:
    own = model_classes.tokenizer(source)
    tokenizer = own if hasattr(own, "backend_tokenizer") else with_merges(own)
    if tokenizer is None:
        raise QuantUIError(
            f"The tokenizer of {source.name} is Python code, which GGUF cannot hold. Choose another format."
        )
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    keys = algorithm_keys(rules, source.name)
    saved = source.folder / "tokenizer.json"
    if keys["pre"] == "gpt-2" and saved.is_file() and was_trained_as_smollm(read_json_object(saved), rules):
        keys["pre"] = "smollm"
    keys |= token_keys(tokenizer, rules["model"], size, scored=keys["model"] == "llama")
    keys |= role_keys(tokenizer, source.config, ends, keys["tokens"], source.name)
    if str(source.config.get("model_type")).startswith("gemma4"):
        keys |= gemma4_keys(keys, rules)
    added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if number < size}
    ends = keys.get("eos_token_ids") or [keys.get("eos_token_id")]
    stops = [keys["tokens"][number] for number in ends if number in added]
    as_phi3 = strips_as_phi3(added.values(), rules, source.name)
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    text = TextKeys(named | _template_keys(tokenizer, keys), as_phi3, None, stops, [])
    if "tokenizer.chat_template" not in text.keys:
        return text
    bos = keys["tokens"][keys["bos_token_id"]] if keys["add_bos_token"] else ""
    in_go, warnings = go_template(tokenizer, bos), []
    with suppress(QuantUIError):  # A template that refuses a plain conversation has no Go form either.
        warnings = _differences(ChatTemplate(tokenizer).render(Chat(_TURNS)), bos, keys, rules)
    if not in_go:
        warnings.append(
            f"The chat template has no simple form for Ollama, so the {MODELFILE} needs a TEMPLATE from you."
        )
    return replace(text, go_template=in_go, warnings=warnings)


def _template_keys(tokenizer: "PreTrainedTokenizerBase", keys: Mapping[str, Any]) -> dict[str, Any]:
    own = tokenizer.chat_template or {}
    templates = own if isinstance(own, dict) else {"default": own}
    # transformers gives a template every special token. llama.cpp gives it two, which may be other ones.
    given = {
        f"{role}_token": keys["tokens"][keys[key]] for role in ("bos", "eos") if (key := f"{role}_token_id") in keys
    }
    wanted = dict.fromkeys(given, "") | tokenizer.special_tokens_map
    lacking = {name: token for name, token in wanted.items() if isinstance(token, str) and token != given.get(name)}

    def completed(template: str) -> str:
        used = (name for name in lacking if re.search(rf"(?<![\w.]){re.escape(name)}\b", template))
        setting = "".join(f"{{%- set {name} = {json.dumps(lacking[name], ensure_ascii=False)} %}}\n" for name in used)
        return template if template.startswith(setting) else setting + template

    named = {re.sub(r"[^A-Za-z0-9]", "_", name): completed(template) for name, template in sorted(templates.items())}
    found: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    found |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    return found | ({"tokenizer.chat_templates": list(named)} if named else {})


def _differences(prompt: str, bos: str, keys: Mapping[str, Any], rules: dict[str, Any]) -> list[str]:
    """transformers treats a chat otherwise than a plain text, and llama.cpp cannot. The file suits the text."""
    extras = {
        "add_bos_token": (not prompt.startswith(bos), "its start token before a chat"),
        "add_eos_token": (keys["add_eos_token"], "its end token after a chat"),
        "add_space_prefix": (adds_spaces_to(prompt, rules), "a space after each special token of a chat"),
    }
    return [
        f"llama.cpp and Ollama give this model {what}, and transformers does not. "
        f"To chat without, give llama.cpp `--override-kv tokenizer.ggml.{key}=bool:false`."
        for key, (differs, what) in extras.items()
        if differs
    ]
