"""The ways to mark a reply against what a task's row expects."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import regex

from quantui.calibration.conversations import parsed
from quantui.core.errors import QuantUIError
from quantui.engine.reply import ToolCall

DEFAULT_MATCH = "contains"
NO_CALL = "none"

_NUMBER = regex.compile(
    # A hyphen after a word or a number is no sign, as in 2-4.
    r"(?P<sign>(?<![\p{Cased}\d)])-\p{Sc}?)?(?<![\p{Cased}\d]|\d\.)"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60}+)(?:\.(?P<places>\d{1,60}+))?|(?<![\w.])\.(?P<places>\d{1,60}+))"
    r"(?P<power>e[-+]?\d{1,3}(?!\d))?(?:/(?P<under>[1-9]\d{0,60})(?![\d/]))?(?!\.?\d)",
    regex.V1,
)
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,59}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,20})(?:\.[0-9]{0,59}[1-9])?")
_DIGIT = re.compile(r"-?\d")
_NUMBER_STARTS = r"(?<![\p{Cased}\d]|\d,|(?<!\p{Cased})\.|(?<![\p{Cased}\d)])-\p{Sc}?)"
_INVISIBLE = regex.compile(r"\p{Cf}")
_FRACTION = re.compile(r"(?<![\d/])\d{1,3}/\d{1,3}(?![\d/])")
_CHOICE = re.compile(r"([A-Z])\.?")
_LETTER = regex.compile(r"(?<![\p{Cased}\d]|\w['’])[A-Z](?![\p{Cased}\d]|['’]\w)")
_WORD_OF_ONE_LETTER = regex.compile(r"(?:(?<=(?:^|[.!?\n])\s{0,4})A|\bI) (?!is\b)(?=\p{Ll})")  # As in "A whale".
_PADDED = re.compile(r"0\d")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_TYPOGRAPHY = str.maketrans("‘’“”−–‐⁄", "''\"\"---/")
_WRAPPING = " \"'`*«»「」"
_FENCED = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)
_OPENING = re.compile(r"[\[{]")
_ROUNDED_FROM = 2  # Decimal places. With fewer, as in 1.5, a number is more likely exact than rounded.
_FLOAT_NOISE = Fraction(1, 10**14)  # What a spreadsheet's formula leaves, as in 0.30000000000000004.
_MISSING = object()


@dataclass(frozen=True)
class Marker:
    label: str
    read: Callable[[Any], Any]
    """From the cell to what `passes` takes, as JSON could hold it. Refuses a cell that cannot be marked this way."""
    passes: Callable[[Any, str, Sequence[ToolCall]], bool]


def with_calls(text: str, calls: Sequence[ToolCall]) -> str:
    return "\n".join([text, *(f"{call.name}({call.arguments})" for call in calls)]).strip()


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).translate(_TYPOGRAPHY).casefold().split())


def _texts(cell: Any) -> list[str]:
    """A list gives several right answers."""
    answers = cell if isinstance(cell, list) else [cell]
    if isinstance(cell, dict) or (answers is cell and not all(isinstance(each, str) for each in cell)):
        raise QuantUIError("is not text or a list of texts. Mark it as json or tool")
    texts = [str(int(each) if isinstance(each, float) and each.is_integer() else each).strip() for each in answers]
    if not texts or not all(map(_folded, texts)):
        raise QuantUIError("is empty, which any reply would pass. Fill it in")
    return texts


def _contains(answer: str, text: str) -> bool:
    if letter := _CHOICE.fullmatch(answer):
        return letter[1] in _LETTER.findall(_WORD_OF_ONE_LETTER.sub("", text))
    answer, text = _folded(answer), _folded(text)
    if _PLAIN_NUMBER.fullmatch(answer):
        found = (each for each in _NUMBER.finditer(text) if not _PADDED.match(each["digits"]))
        if any(_value(each) == Fraction(answer.replace(",", "")) for each in found):
            return True
        text = _FRACTION.sub("", text)  # Its parts are no numbers of their own, unlike a date's.
    answer = answer.removesuffix(".") or answer
    # Only scripts with case are sure to put spaces between words.
    before = _NUMBER_STARTS if _DIGIT.match(answer) else r"(?<!\p{Cased})" * _is_cased(answer[0])
    after = r"(?![.,]?\d)" if answer[-1].isdigit() else r"(?!\p{Cased}|'t\b)" * _is_cased(answer[-1])
    return regex.search(before + regex.escape(answer) + after, text) is not None


def _is_cased(character: str) -> bool:
    return character.lower() != character.upper()


def _is_exactly(answer: str, text: str) -> bool:
    def bare(text: str) -> str:
        return _folded(text).lstrip(_WRAPPING).rstrip(f"{_WRAPPING}.!。") or _folded(text)

    return bare(answer) == bare(text)


def _value(number: regex.Match[str]) -> Fraction:
    size = Fraction(number["digits"].replace(",", "") + (number["power"] or "")) / int(number["under"] or 1)
    return -size if number["sign"] else size


def _numbers_in(text: str) -> list[regex.Match[str]]:
    # Before folding, which would make 32 of 3².
    plain = regex.sub(r"[²³¹⁰-⁹]+", " ", _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\\!", ""))
    return list(_NUMBER.finditer(_folded(plain)))


def _numbers(cell: Any) -> list[str]:
    texts = _texts([str(each) for each in cell] if isinstance(cell, list) else cell)
    if any(len(_numbers_in(text)) != 1 for text in texts):
        raise QuantUIError("is not one number. Write it as in 1,234.5 or -0.25, or mark it another way")
    return texts


def _ends_on(answer: str, text: str) -> bool:
    [wanted], found = _numbers_in(answer), _numbers_in(text)
    if not found:
        return False
    places = 0 if wanted["power"] else len(wanted["places"] or "")
    rounding = Fraction(1, 2 * 10**places) if places >= _ROUNDED_FROM else 0
    gap = abs(_value(found[-1]) - _value(wanted))
    return gap < rounding or gap <= abs(_value(wanted)) * _FLOAT_NOISE * bool(places)


def _json_value(cell: Any) -> Any:
    if not isinstance(cell, str):
        return json.loads(json.dumps(cell, default=str))
    if (value := _loaded(cell)) is _MISSING and (value := parsed(cell)) is cell:
        raise QuantUIError("is not valid JSON. Mend it, or mark it another way")
    return value


def _loaded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return _MISSING


def _json_in(text: str) -> Any:
    """The whole reply, or else its last fenced block of JSON, or else its longest object or list."""
    for piece in (text, *reversed(_FENCED.findall(text))):
        if (value := _loaded(piece)) is not _MISSING:
            return value
    longest, size, position = _MISSING, 0, 0
    while opening := _OPENING.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, opening.start())
        except json.JSONDecodeError as error:  # What stands inside broken JSON is no answer.
            position = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            break
        else:
            if position - opening.start() > size:
                longest, size = value, position - opening.start()
    return longest


def _same_json(wanted: Any, given: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(given, dict):
        return all(_same_json(wanted.get(key), given.get(key)) for key in wanted.keys() | given.keys())
    if isinstance(wanted, list) and isinstance(given, list):
        return len(wanted) == len(given) and all(map(_same_json, wanted, given))
    return isinstance(wanted, bool) == isinstance(given, bool) and bool(wanted == given)


def _calls(cell: Any) -> list[dict[str, Any]]:
    """Each with a `name`, and with `arguments` unless any will do."""
    value = parsed(cell)
    if isinstance(value, str) and _folded(value) == NO_CALL:
        return []
    return list(map(_call, value if isinstance(value, list) else [value]))


def _call(given: Any) -> dict[str, Any]:
    call = {"name": given.strip()} if isinstance(given, str) else given
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        keys = [key for key in call if key not in ("name", "id", "type") and call[key] is not None]
        if not keys:
            return {"name": call["name"]}
        if keys in (["arguments"], ["parameters"], ["input"]) and isinstance(arguments := parsed(call[keys[0]]), dict):
            return {"name": call["name"], "arguments": _json_value(arguments)}
    raise QuantUIError(
        f'is not a tool call. Write {{"name": "get_weather", "arguments": {{"city": "Oslo"}}}}, a list of such, '
        f"a tool's name alone, or {NO_CALL}"
    )


def _same_calls(wanted: list[dict[str, Any]], calls: Sequence[ToolCall]) -> bool:
    left = [(call.name, _loaded(call.arguments or "{}")) for call in calls]
    for call in sorted(wanted, key=lambda call: "arguments" not in call):  # A name alone takes what is left.
        fitting = (
            index
            for index, (name, arguments) in enumerate(left)
            if name == call["name"]
            and arguments is not _MISSING
            and _same_json(call.get("arguments", arguments), arguments)
        )
        if (index := next(fitting, None)) is None:
            return False
        del left[index]
    return not left


def _any_of(test: Callable[[str, str], bool]) -> Callable[[list[str], str, Sequence[ToolCall]], bool]:
    return lambda answers, text, calls: any(test(answer, with_calls(text, calls)) for answer in answers)


MARKERS = {
    "contains": Marker("Contains the expected text", _texts, _any_of(_contains)),
    "exact": Marker("Is exactly the expected text", _texts, _any_of(_is_exactly)),
    "number": Marker("Ends on the expected number", _numbers, _any_of(_ends_on)),
    "json": Marker("Gives the expected JSON", _json_value, lambda wanted, text, _: _same_json(wanted, _json_in(text))),
    "tool": Marker("Makes the expected tool calls", _calls, lambda wanted, _, calls: _same_calls(wanted, calls)),
}
