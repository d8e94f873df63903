"""Restates a JSON schema for llguidance, so that whatever it lets a model write is valid under the original."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantui.core.errors import QuantUIError

Change = Callable[[dict[str, Any]], dict[str, Any]]

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINE = {"anyOf", "oneOf", "allOf", "$ref"}
_ALLOW_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
# As zod and others write them.
_ASK_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("propertyNames", {})]
_MOST_EXACT = 2**53 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
# llguidance's own dates have a year 0, and a leap day in every year.
_REAL_DAY = f"^({_YEAR}-(1|0[13-9]|02-[01]|02-2[0-8])|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"


def changed(schema: Any, change: Change) -> Any:
    """With the change made to it and to every schema within it."""
    if isinstance(schema, list):
        return [changed(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    inner = {key: changed(schema[key], change) for key in _HOLD_SCHEMAS if key in schema}
    for key in _NAME_SCHEMAS:
        if isinstance(schema.get(key), Mapping):
            inner[key] = {name: changed(each, change) for name, each in schema[key].items()}
    return change({**schema, **inner})


def within(schema: Any) -> Iterator[Mapping[str, Any]]:
    """It and every schema within it."""
    waiting = [schema]
    for each in waiting:
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, Mapping):
            yield each
            waiting += [each[key] for key in _HOLD_SCHEMAS if key in each]
            waiting += [[*each[key].values()] for key in _NAME_SCHEMAS if isinstance(each.get(key), Mapping)]


def restated(schema: Any, closes: bool = True) -> Any:
    """If it `closes`, an object gets only the keys that it names, since a model would add more for ever."""
    schema = changed(schema, _in_known_words)
    return changed(schema, _closed) if closes and not any(map(_shares_keys, within(schema))) else schema


def require_exact(schema: Any) -> None:
    """Refuses what llguidance would accept, and then enforce wrongly."""
    for each in within(schema):
        least, required = each.get("minProperties"), each.get("required")
        if isinstance(least, int | float) and least > 1 + (len(required) if isinstance(required, list) else 0):
            raise QuantUIError(
                "The JSON schema cannot be enforced: a model could meet minProperties by repeating a key. "
                "List the keys in required."
            )
        listed = [each.get("const"), *(each["enum"] if isinstance(each.get("enum"), list) else [])]
        beyond = [-side * each[key] for key, side in _BOUNDS.items() if isinstance(each.get(key), int | float)]
        if max([0, *beyond, *(abs(value) for value in listed if isinstance(value, int))]) > _MOST_EXACT:
            raise QuantUIError(
                f"The JSON schema cannot be enforced: it asks for a number beyond {_MOST_EXACT:,}, which would be "
                "rounded. Make that a string."
            )


def _in_known_words(schema: dict[str, Any]) -> dict[str, Any]:
    """A `format` that llguidance lacks is dropped, as by any validator."""
    schema = {
        key: value
        for key, value in schema.items()
        if (key, value) not in _ASK_NOTHING and (key != "format" or value in _FORMATS)
    }
    for key, side in _BOUNDS.items():  # Generators give the limits of a 64-bit type.
        if isinstance(schema.get(key), int | float) and side * schema[key] > _MOST_EXACT:
            schema[key] = side * _MOST_EXACT
    if schema.get("format") in ("date", "date-time"):
        schema.setdefault("pattern", _REAL_DAY)
    return schema


def _shares_keys(schema: Mapping[str, Any]) -> bool:
    """Whether several schemas may each name only some of one object's keys."""
    parts = len(schema.keys() & _COMBINE) + bool(schema.get("properties") or schema.get("required"))
    return parts > 1 or (isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    named, required = schema.get("properties"), schema.get("required", [])
    if not (named and isinstance(named, Mapping) and isinstance(required, list)) or schema.keys() & _ALLOW_MORE_KEYS:
        return schema
    complete = all(isinstance(key, str) and key in named for key in required)
    return schema | {"additionalProperties": False} if complete else schema
