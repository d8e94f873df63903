"""What a tool's schema says of one argument."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard
from urllib.parse import unquote

from quantui.engine.json_schemas import changed

Schema = Mapping[str, Any]
_MOST_VARIANTS = 256
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "string")


def standalone(schema: object, root: Schema) -> Schema:
    """With all that it refers to, wherever in `root` that is."""
    references: list[str] = []

    def moved(each: dict[str, Any]) -> dict[str, Any]:
        each = {key: value for key, value in each.items() if key not in ("$defs", "definitions", "$id")}
        if not _is_local(reference := each.get("$ref")):
            return each
        references.extend({reference} - {*references})
        return each | {"$ref": f"#/$defs/{references.index(reference)}"}

    own = changed(_as_dict(schema), moved)
    definitions = {str(number): changed(_target(each, root), moved) for number, each in enumerate(references)}
    return own | {"$defs": definitions} if definitions else own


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

    if _is_local(schema.get("$ref")):
        yield beside("$ref", _target(schema["$ref"], root))
    elif union := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
        yield from (beside(union, each) for each in schema[union])
    elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        yield beside("allOf", schema["allOf"][0])
    elif "const" in schema:
        yield beside("const", {"enum": [schema["const"]]})
    elif not isinstance(types := schema.get("type"), str):
        if isinstance(values := schema.get("enum"), list):  # A type that none of them has allows nothing.
            kinds = dict.fromkeys(map(type_of, values))
            allowed = [*types, *["integer"] * ("number" in types)] if isinstance(types, list) else kinds
            types = [kind for kind in kinds if kind in allowed]
        yield from (beside("type", {"type": each}) for each in (types if isinstance(types, list) else ()))


def _is_local(reference: object) -> TypeGuard[str]:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _target(reference: str, root: Schema) -> object:
    target: object = root
    for name in unquote(reference).split("/")[1:]:
        named = {str(at): each for at, each in enumerate(target)} if isinstance(target, list) else target
        target = named.get(name.replace("~1", "/").replace("~0", "~"), {}) if isinstance(named, Mapping) else {}
    return target


def _as_dict(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
