"""A chat template of the user's, in place of the model's own."""

import json
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path

MAX_TEMPLATE_BYTES = 1_000_000
_TRIAL = "qztrial"


def read_template(given: str | Path) -> str:
    """Jinja source, a file of it, or a JSON file with a `chat_template`."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    path = typed_path(given)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise QuantUIError(f"{path} is over {MAX_TEMPLATE_BYTES:,} bytes. Give a file with only the template.")
        text = json.loads(content).get("chat_template") if path.suffix == ".json" else content.decode("utf-8-sig")
    except OSError as error:
        raise QuantUIError(f"The chat template {path} cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, AttributeError) as error:
        raise QuantUIError(f"The chat template {path} cannot be read ({error}). Save it as Jinja, in UTF-8.") from error
    if not isinstance(text, str):
        raise QuantUIError(f"{path} has no single chat_template. Save the template in a .jinja file.")
    return text


def check_template(source: str) -> None:
    """Tries it, so that a mistake does not wait for the model to load."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if len(source) > MAX_TEMPLATE_BYTES:
        raise QuantUIError(f"The chat template is over {MAX_TEMPLATE_BYTES:,} characters. Shorten it.")
    failure, tokens = "it leaves out the user's message", dict.fromkeys(("bos_token", "eos_token"), "")
    for content in (_TRIAL, [{"type": "text", "text": _TRIAL}]):
        try:
            conversation = [{"role": "user", "content": content}]
            [text], _ = render_jinja_template([conversation], chat_template=source, **tokens)  # type: ignore[arg-type]
        except Exception as error:  # A template is a program, and can fail in any way.
            failure = f"line {error.lineno}: {error}" if hasattr(error, "lineno") else str(error)
        else:
            if _TRIAL in text:
                return
    raise QuantUIError(f"The chat template does not work ({failure:.300}). Correct it, or use the model's own.")
