"""What a tool's schema says of one argument."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
_MOST_VARIANTS = 256


def variants(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, with references followed and one type in each. One that names no type allows any."""
    found: list[Schema] = []
    waiting = [schema]
    for each in waiting:
        if len(waiting) > _MOST_VARIANTS:  # References may go round.
            return [{}]
        if inner := list(_alternatives(each if isinstance(each, Mapping) else {}, root)):
            waiting += inner
        else:
            found.append(each if isinstance(each, Mapping) else {})
    return found


def _alternatives(schema: Schema, root: Schema) -> Iterator[object]:
    def beside(key: str, other: object) -> Schema:
        return {name: value for name, value in schema.items() if name != key} | _as_dict(other)

    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target: object = root
        for name in reference.split("/")[1:]:
            target = _as_dict(target).get(name)
        yield beside("$ref", target)
    elif union := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
        yield from (beside(union, each) for each in schema[union])
    elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        yield beside("allOf", schema["allOf"][0])
    elif isinstance(types := schema.get("type"), list):
        yield from (beside("type", {"type": each}) for each in types)
    elif "const" in schema:
        yield beside("const", {"enum": [schema["const"]]})
    elif types is None and isinstance(values := schema.get("enum"), list) and all(isinstance(v, str) for v in values):
        yield beside("type", {"type": "string"})


def _as_dict(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
