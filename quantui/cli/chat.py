"""Chat in a terminal."""

from __future__ import annotations

import sys
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from quantui.cli.summaries import of_reply, printable
from quantui.core.errors import QuantUIError
from quantui.engine.reply import Sampling

if TYPE_CHECKING:
    from quantui.engine.model import Model


def take_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Removes those of `Model.stream` from a command's options. A bad one should not wait for the model to load."""
    settings = {field.name: options.pop(field.name) for field in fields(Sampling) if field.name in options}
    settings["stop"] = tuple(settings.get("stop", ()))
    Sampling(**settings)
    return settings | {"chat_template_kwargs": options.pop("chat_template_kwargs", None)}


def stream_reply(model: Model, messages: list[dict[str, str]], settings: dict[str, Any]) -> str:
    """Print the reply as it comes. Ctrl-C ends it early, and what was said so far is kept."""
    text = ""
    try:
        for reply in model.stream(messages, **settings):
            text = reply.text
            print(printable(reply.delta), end="", flush=True)
        ending = of_reply(reply)
    except KeyboardInterrupt:
        ending = "[stopped]"
    print(flush=True)
    print(ending, file=sys.stderr)
    return text


def converse(model: Model, opening: list[dict[str, str]], settings: dict[str, Any]) -> None:
    print("Type a message. Ctrl-C stops a reply; `exit` or Ctrl-D leaves.", file=sys.stderr)
    messages = opening
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()) or line.strip() == "exit":
            print(file=sys.stderr)
            return
        if line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                messages = [*asked, {"role": "assistant", "content": stream_reply(model, asked, settings)}]
            except QuantUIError as error:
                print(error, file=sys.stderr)
