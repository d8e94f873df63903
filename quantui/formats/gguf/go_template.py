"""Ollama wants a Go template, so one is worked out from what the model's own does with some conversations."""

import copy
import re
import time
from typing import TYPE_CHECKING, NamedTuple

from quantui.core.errors import QuantUIError
from quantui.sources.chat_template import Chat, ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Private-use characters, which no template has of its own.
_CONTENT, _DATE = "\ue000", "\ue001"
_MARKING_DATES = "{% macro strftime_now(layout) %}{{ layout | replace('%', '" + _DATE + "%') }}{% endmacro %}\n"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_PADDINGS = {"start": " {}", "end": "{} "}
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


def _by_month(names: list[str]) -> str:
    cases = (f'if eq (slice currentDate 5 7) "{number:02}" }}}}{name}' for number, name in enumerate(names, 1))
    return "{{ " + "{{ else ".join(cases) + "{{ end }}"


# Ollama gives the date only as 2006-01-02.
_DATE_FIELDS = {
    "%Y": "{{ slice currentDate 0 4 }}",
    "%m": "{{ slice currentDate 5 7 }}",
    "%d": "{{ slice currentDate 8 10 }}",
    "%B": _by_month(_MONTHS),
    "%b": _by_month([name[:3] for name in _MONTHS]),
}
_DATE_FIELD = f"{_DATE}({'|'.join(_DATE_FIELDS)})"


class _Rendering(NamedTuple):
    order: str
    """The messages' numbers, as they come in the text."""
    around: list[str]


def go_template(tokenizer: "PreTrainedTokenizerBase", bos: str) -> str | None:
    """None unless the chat template puts the same text around every turn. Ollama adds `bos` itself."""
    marking = copy.copy(tokenizer)
    marking.chat_template = _MARKING_DATES + tokenizer.get_chat_template()
    undated, trimmers = ChatTemplate(marking), dict[str, list[str]]()

    def render(roles: str, padded: str = "", padding: str = "{}", template: ChatTemplate = undated) -> _Rendering:
        turns = [
            {"role": _ROLES[role], "content": (padding if role == padded else "{}").format(f"{_CONTENT}{number}")}
            for number, role in enumerate(roles)
        ]
        try:
            text = template.render(Chat(turns))
        except QuantUIError:
            return _Rendering("", [])
        pieces = re.split(rf"{_CONTENT}(\d)", text.removeprefix(bos))
        return _Rendering("".join(pieces[1::2]), pieces[::2])

    def content(value: str, role: str, roles: str) -> str:
        plain = render(roles)
        sides = [side for side, pad in _PADDINGS.items() if plain.order and render(roles, role, pad) == plain]
        if not sides:
            return f"{{{{ {value} }}}}"
        trimmers["trim " + " and ".join(sides)] = sides
        return f'{{{{ template "trim {" and ".join(sides)}" {value} }}}}'

    order, around = render("uau")
    if order != "012" or list(map(_dated, around)) != render("uau", template=ChatTemplate(tokenizer)).around:
        return None
    opening, to_reply, to_user, closing = around
    if render("u") != ("0", [opening, closing]) or render("uauau") != ("01234", [opening, *around[1:3] * 2, closing]):
        return None
    # A template with no system role gets the prompt at the start of the first message.
    order, short = render("su") if render("su").order else ("01", [opening, "\n\n", closing])
    if order != "01" or short[2] != closing:
        return None
    system, long = content("$.System", "s", "su") + _literal(short[1]), render("suau")
    start, before_user = _literal(opening), ""
    if not long.order or long == ("0123", [*short[:2], to_reply, to_user, closing]):
        start = "{{ if .System }}" + _literal(short[0]) + system + "{{ else }}" + start + "{{ end }}"
    elif short[0] == opening and long == ("1203", [opening, to_reply, to_user, short[1], closing]):  # As Mistral's.
        start += (
            '{{ $last := 0 }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}'
        )
        before_user = "{{ if and $.System (eq $i $last) }}" + system + "{{ end }}"
    else:
        return None
    # A conversation that ends with a reply is left open, for the model to go on with it.
    text = (
        start + '{{ $role := "" }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}'
        '{{ if eq $role "assistant" }}' + _literal(to_user) + '{{ else if $role }}{{ "\\n\\n" }}{{ end }}'
        + before_user + content(".Content", "u", "uau") + '{{ $role = .Role }}{{ else if eq .Role "assistant" }}'
        '{{ if ne $role "assistant" }}' + _literal(to_reply) + "{{ end }}" + content(".Content", "a", "uau")
        + '{{ $role = .Role }}{{ end }}{{ end }}{{ if ne $role "assistant" }}' + _literal(closing) + "{{ end }}"
    )  # fmt: skip
    return "".join(_trimmer(name, sides) for name, sides in trimmers.items()) + text


def _trimmer(name: str, sides: list[str]) -> str:
    """Ollama's templates have neither a function that trims nor arithmetic."""
    cuts = {"start": ("0 1", "1"), "end": ("$last", "0 $last")}
    step = r'if eq (slice . %s) " " "\n" "\t" "\r" }}{{ template "%s" slice . %s }}{{ else '
    steps = "".join(step % (cuts[side][0], name, cuts[side][1]) for side in sides)
    return (
        '{{ define "' + name + '" }}{{ if . }}{{ $last := len (slice . 1) }}{{ ' + steps + "}}{{ . }}" + "{{ end }}" * 3
    )


def _dated(text: str) -> str:
    """What Ollama would make of it today. That is wrong if the template wants the time, or computes with the date."""
    return re.sub(_DATE_FIELD, lambda field: time.strftime(field[1]), text)


def _literal(text: str) -> str:
    """As Go strings, so that nothing in it can end the template or act in it."""
    pieces = re.split(_DATE_FIELD, text)
    return "".join(_DATE_FIELDS[piece] if place % 2 else _quoted(piece) for place, piece in enumerate(pieces))


def _quoted(text: str) -> str:
    """Ollama drops what is not printable from a Modelfile."""
    escaped = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return '{{ "' + "".join(escaped).replace(r"\U0000000a", r"\n") + '" }}' if text else ""
