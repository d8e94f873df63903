"""A chat template of the user's, in place of the model's own."""

import json
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.engine.short_files import read_short_text

MAX_TEMPLATE_CHARACTERS = 1_000_000
_TRIAL = "qztrial"


def read_template(given: str | Path) -> str:
    """Jinja source, a file of it, or a JSON file with a `chat_template`."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    text = read_short_text(given)
    try:
        template = json.loads(text)["chat_template"] if Path(given).suffix.lower() == ".json" else text
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str):
        raise QuantUIError(f"{given} has no single chat_template. Save the template in a .jinja file.")
    return template


def check_template(source: str) -> None:
    """Tries it, so that a mistake does not wait for the model to load."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise QuantUIError(f"The chat template is over {MAX_TEMPLATE_CHARACTERS:,} characters. Shorten it.")
    failure, tokens = "it leaves out the user's message", dict.fromkeys(("bos_token", "eos_token"), "")
    for content in (_TRIAL, [{"type": "text", "text": _TRIAL}]):
        try:
            conversation = [{"role": "user", "content": content}]
            rendered = render_jinja_template([conversation], chat_template=source, **tokens)  # type: ignore[arg-type]
        except Exception as error:  # A template is a program, and can fail in any way.
            failure = f"line {error.lineno}: {error}" if hasattr(error, "lineno") else str(error)
        else:
            if _TRIAL in rendered[0][0]:
                return
    raise QuantUIError(f"The chat template does not work ({failure:.300}). Correct it, or use the model's own.")
