"""Ollama's Modelfile. Ollama wants a Go template, so one is worked out from what the model's own template does."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MODELFILE = "Modelfile"
_MARK = "\ue000"  # A private-use character, which no template has of its own.


def modelfile(file: str, template: str | None, keys: Mapping[str, Any]) -> str:
    tokens = keys["tokenizer.ggml.tokens"]
    stops = [tokens[keys[key]] for role in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{role}_token_id") in keys]
    lines = [f"FROM ./{file}", *([f'TEMPLATE """{template}"""'] if template else [])]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^\s"]+', stop)]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: "PreTrainedTokenizerBase", adds_bos: bool) -> str | None:
    """None unless the chat template puts the same text around every turn."""

    def around(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _MARK} for role in roles]
        try:
            text = str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except TemplateError:
            return []
        return text.removeprefix(str(tokenizer.bos_token) if adds_bos else "").split(_MARK)

    one, two, with_system = around("user"), around("user", "assistant", "user"), around("system", "user")
    if (len(one), len(two)) != (2, 4) or (two[0], two[3]) != tuple(one) or not two[1].startswith(one[1]):
        return None
    opening, after_user = map(_literal, one)
    before_reply, after_reply = _literal(two[1].removeprefix(one[1])), _literal(two[2])
    if len(with_system) == 3:
        system = _literal(with_system[0]) + "{{ .System }}" + _literal(with_system[1])
    else:  # It has no system role, so the prompt opens the first message.
        system = opening + "{{ .System }}" + _literal("\n\n")
    return (
        "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}{{ range .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}' + after_user
        + '{{ else if eq .Role "assistant" }}' + before_reply + "{{ .Content }}" + after_reply
        + "{{ end }}{{ end }}"
    )  # fmt: skip


def _literal(text: str) -> str:
    """As a Go string, so that nothing in it can end the template or act in it."""
    escaped = (r"\u0022" if character == '"' else json.dumps(character, ensure_ascii=False)[1:-1] for character in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
