"""The options of the commands that run a model."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress

from quantui.engine import reply

_TEMPLATE_VARIABLES = """'{"enable_thinking": false}'"""


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument
    for flag, kind, meaning in (
        ("--max-tokens", int, "longest reply"),
        ("--temperature", float, "0 always takes the likeliest token"),
        ("--top-p", float, "sample within this much probability"),
        ("--top-k", int, "sample among this many tokens; 0 for all"),
        ("--min-p", float, "leave out tokens under this share of the likeliest one's probability"),
        ("--repetition-penalty", float, "above 1 discourages repeats"),
    ):
        default = reply.CHAT_DEFAULTS[flag[2:].replace("-", "_")]
        add(flag, type=kind, metavar="N", help=f"{meaning} (default: the model's own, or else {default:g})")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable (default: random)")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this; may be repeated")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help=f"variables of the chat template, such as {_TEMPLATE_VARIABLES}",
    )
    add(
        "--reasoning",
        type=reasoning_switch,
        metavar="LEVEL",
        help="on, off, or a level such as high (default: the model's)",
    )
    add("--reasoning-budget", type=int, metavar="N", help="end the reasoning after this many tokens")
    add("--tools", metavar="FILE", help="a JSON list of functions that the model may call")
    add("--tool-choice", metavar="CHOICE", help="auto, none, required, or a tool's name (default: auto)")
    held = parser.add_mutually_exclusive_group().add_argument
    held("--json-schema", metavar="FILE", help="hold the answer to this JSON schema")
    held("--regex", metavar="PATTERN", help="hold the answer to this regex")
    held("--grammar", metavar="FILE", help="hold the answer to this GBNF or Lark grammar")
    add("--image", dest="images", action="append", metavar="FILE", help="a picture for the first message; repeatable")


def add_template(parser: ArgumentParser) -> None:
    parser.add_argument("--chat-template", metavar="FILE", help="a Jinja chat template, in place of the model's own")


def reasoning_switch(text: str) -> bool | str:
    return {"on": True, "true": True, "off": False, "false": False}.get(text.lower(), text.lower())


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f"not a JSON object. Write it as {_TEMPLATE_VARIABLES}")


def add_context(parser: ArgumentParser) -> None:
    default = "what memory allows" if parser.prog.endswith("serve") else reply.DEFAULT_CONTEXT
    meaning = f"tokens that a chat can hold (default: {default})"
    parser.add_argument("--context", type=int, metavar="N", help=meaning)
