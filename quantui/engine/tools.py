"""The tools that a request offers. Free of torch, so that front ends refuse early."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.constraint import Constraint
from quantui.engine.errors import RequestError, blaming

MAX_TOOLS = 128
MAX_TOOL_CHARACTERS = 500_000
"""Of all the tools, as JSON."""
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_EXAMPLE = '{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}'
_TYPES = ["array", "boolean", "integer", "null", "number", "object", "string"]
# Only what templates and parsers read. The drafts of JSON Schema disagree on the rest, and clients mix them.
_PARAMETERS = {
    "type": ["object", "boolean"],
    "properties": {
        "type": {"anyOf": [{"enum": _TYPES}, {"type": "array", "items": {"enum": _TYPES}}]},
        "properties": {"type": "object", "additionalProperties": {"$ref": "#"}},
        "required": {"type": ["array", "boolean"]},
        "enum": {"type": "array"},
    },
}
_MOST_NESTED = 64

Tool = dict[str, Any]
"""In OpenAI's shape, which chat templates read."""


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...]
    """All that the model is shown."""
    callable: tuple[str, ...]
    """The names of those that it may call now."""
    required: bool = False
    parallel: bool = True

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that it may call, by name."""
        return {tool["function"]["name"]: tool["function"] for tool in self.tools if _name(tool) in self.callable}


def tool_use(tools: object, choice: object = None, parallel: bool = True) -> ToolUse | None:
    """`choice` is "auto", "none", "required", a tool's name, or one of OpenAI's objects."""
    with blaming("tools"):
        checked = _checked_tools(tools)
    names = tuple(map(_name, checked))
    with blaming("tool_choice"):
        chosen, required = _chosen(choice, names)
    # A choice of one tool asks for one call of it.
    single = required and len(chosen) == 1 and choice != "required"
    return ToolUse(checked, chosen, required, parallel and not single) if checked else None


def _checked_tools(tools: object) -> tuple[Tool, ...]:
    if not isinstance(tools := () if tools is None else tools, list | tuple):
        raise QuantUIError(f"The tools cannot be {tools!r:.80}. Give a list, such as [{_EXAMPLE}].")
    if len(tools) > MAX_TOOLS:
        raise QuantUIError(f"There are over {MAX_TOOLS} tools. Offer fewer.")
    try:
        text = json.dumps(tools, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise QuantUIError(f"The tools cannot be written as JSON ({error}). Give each as {_EXAMPLE}.") from error
    if len(text) > MAX_TOOL_CHARACTERS:
        raise QuantUIError(f"The tools are over {MAX_TOOL_CHARACTERS:,} characters as JSON. Offer fewer.")
    if re.search("[\ud800-\udfff]", text):
        raise QuantUIError("The tools hold half of a character, or bytes that are not text. Give them as UTF-8.")
    checked = tuple(_checked_tool(number, tool) for number, tool in enumerate(json.loads(text), 1))
    names = list(map(_name, checked))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise QuantUIError(f"Two tools are named {twice}. Give each a name of its own.")
    return checked


def _checked_tool(number: int, tool: Any) -> Tool:
    import jsonschema  # Slow to import, and most chats have no tools.

    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        message = f"Tool {number} is of the type {kind!r:.80}, and only functions can be called. Leave it out."
        raise RequestError(message, "tools", "unsupported_parameter")
    given = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(given, dict):
        raise QuantUIError(f"Tool {number} is not a function. Give it as {_EXAMPLE}.")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise QuantUIError(
            f"Tool {number} cannot be named {name!r:.80}. Give up to 128 ASCII letters, digits, '_', '-' and '.'."
        )
    # Templates read these without looking whether they are there.
    description, parameters = function.setdefault("description", ""), function.get("parameters", {})
    if not isinstance(description, str):
        raise QuantUIError(f"The description of {name} is not text. Give a string.")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise QuantUIError(f'The parameters of {name} are not an object\'s schema. Give {{"type": "object", ...}}.')
    if _depth(parameters) > _MOST_NESTED:
        raise QuantUIError(f"The parameters of {name} are nested over {_MOST_NESTED} deep. Flatten them.")
    if error := jsonschema.exceptions.best_match(jsonschema.Draft7Validator(_PARAMETERS).iter_errors(parameters)):
        place = ".".join(map(str, error.absolute_path))
        raise QuantUIError(f"The parameters of {name} are no JSON schema: at {place:.200}, {error.message:.200}.")
    function["parameters"] = parameters | {"type": "object", "properties": parameters.get("properties", {})}
    if function.get("strict"):
        try:
            Constraint.json_schema(function["parameters"])
        except QuantUIError as refusal:
            raise QuantUIError(f"{name} is strict. {refusal}") from refusal
    return {"type": "function", "function": function}


def _chosen(choice: Any, names: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return () if choice == "none" else names, False
    asked, required = names if choice == "required" else [choice], True
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        listed = allowed.get("tools") if isinstance(allowed, Mapping) else None
        asked, required = listed if isinstance(listed, list) else [], bool(listed) and allowed.get("mode") == "required"
    if not names:
        raise QuantUIError("tool_choice asks for a call, but there are no tools. Give tools, or leave it out.")
    chosen = [_name(each) if isinstance(each, Mapping) else each for each in asked]
    if not chosen or any(name not in names for name in chosen):
        raise QuantUIError(
            f'tool_choice cannot be {choice!r:.200}. Give "auto", "none", "required", or one of the tools '
            f"({', '.join(names):.300})."
        )
    return tuple(name for name in names if name in chosen), required


def _name(tool: Mapping[str, Any]) -> Any:
    function = tool.get("function", tool)
    return function.get("name") if isinstance(function, Mapping) else None


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [inner for each in level for inner in _inside(each)]:
        depth += 1
    return depth


def _inside(value: object) -> list[object]:
    return [*value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
