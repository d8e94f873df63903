"""The fields in which OpenAI, Anthropic, vLLM, SGLang, llama.cpp and Ollama hold an answer to a form."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json

from quantui.core.errors import QuantUIError
from quantui.engine.constraint import Constraint
from quantui.engine.errors import RequestError, blaming
from quantui.server.errors import unsupported

_Reader = Callable[[Any], Constraint | None]
_ANY_OBJECT = {"type": "object"}


def constraint_in(fields: Mapping[str, Any]) -> Constraint | None:
    found = {}
    for name, read in _READERS.items():
        value = fields.get(name)
        # An empty schema allows any JSON. Any other empty value asks for nothing.
        if value not in (None, False, "", [], {}) or (value == {} and read is _schema):
            with blaming(name):
                if constraint := read(value):
                    found[name] = constraint
    if len(set(found.values())) > 1:
        raise RequestError(f"A reply cannot be held to both {' and '.join(found)}. Give one.", [*found][-1])
    return next(iter(found.values()), None)


def _schema(schema: object) -> Constraint:
    if isinstance(schema, str):
        try:
            schema = from_json(schema)
        except ValueError as error:
            raise QuantUIError(f"The schema is not JSON ({error}). Give an object, or its JSON as text.") from error
    return Constraint.json_schema(schema)


def _format(given: object) -> Constraint | None:
    """Chat completions nest the schema in `json_schema`, and the other routes do not."""
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
            return Constraint.json_schema(schema)
        case {"type": "json_object", **rest}:
            return Constraint.json_schema(rest.get("schema") or _ANY_OBJECT)
        case {"type": "json_schema"}:
            raise QuantUIError('The format has no schema. Give one under the key "schema", or use json_object.')
    raise QuantUIError(f"The format cannot be {given!r:.80}. Give an object of type text, json_object or json_schema.")


def _ollama_format(given: object) -> Constraint:
    if isinstance(given, str) and given != "json":
        raise QuantUIError(f'The format cannot be {given!r:.80}. Give "json", or a JSON schema.')
    return Constraint.json_schema(_ANY_OBJECT if given == "json" else given)


def _structured_outputs(given: object) -> Constraint | None:
    if not isinstance(given, dict):
        raise QuantUIError(f'structured_outputs cannot be {given!r:.80}. Give an object, such as {{"regex": "a+"}}.')
    asked = {name: value for name, value in given.items() if value is not None and value is not False}
    if other := next((name for name in asked if name not in _STRUCTURED), None):
        raise unsupported(f"structured_outputs.{other:.80}", "structured_outputs")
    if len(asked) > 1:
        raise QuantUIError(f"A reply cannot be held to both {' and '.join(asked)}. Give one.")
    return next((_STRUCTURED[name](value) for name, value in asked.items()), None)


_STRUCTURED: dict[str, _Reader] = {
    "json": _schema,
    "json_object": lambda _: _schema(_ANY_OBJECT),
    "regex": Constraint.regex,
    "grammar": Constraint.grammar,
    "choice": Constraint.choice,
}
_READERS: dict[str, _Reader] = {
    **dict.fromkeys(("response_format", "text.format", "output_config.format", "output_format"), _format),
    **dict.fromkeys(("guided_json", "json_schema"), _schema),
    **dict.fromkeys(("guided_regex", "regex"), Constraint.regex),
    **dict.fromkeys(("guided_grammar", "grammar", "grammar_string", "ebnf"), Constraint.grammar),
    "guided_choice": Constraint.choice,
    "structured_outputs": _structured_outputs,
    "format": _ollama_format,
}
