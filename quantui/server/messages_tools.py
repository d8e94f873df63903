"""The tools of /v1/messages as functions. An agent may defer some, and add or remove others as a chat goes on."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from quantui.server.bodies import Json, Strict
from quantui.server.conversation import text_part
from quantui.server.errors import ApiError, unsupported

_EXAMPLE = '{"name": "get_weather", "input_schema": {"type": "object"}}'


class Found(Strict):
    """In the result of a search for tools."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return text_part(f"The tool {self.tool_name} can now be called.")


class _Named(Strict):
    type: Literal["tool_reference"]
    name: str


class _Defined(Strict):
    type: Literal["tool_definition"]
    definition: Json


class Change(Strict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_Named | _Defined, Field(discriminator="type")]


def functions_of(tools: object, changes: Iterable[Found | Change], chosen: str) -> list[Json]:
    """Those that are offered after the `changes`. A template has one place for them all."""
    if not isinstance(tools := [] if tools is None else tools, list):
        raise ApiError(400, f"The tools are not a list. Give one, such as [{_EXAMPLE}].", param="tools")
    defined: dict[str, Json] = {}
    offered: dict[str, bool] = {}
    for change in changes:
        if isinstance(change, Found):
            name = change.tool_name
        elif isinstance(change.tool, _Named):
            name = change.tool.name
        else:
            defined[name := _name(change.tool.definition)] = change.tool.definition
        offered[name] = change.type != "tool_removal"
    known = [*(tool for tool in tools if _name(tool) not in defined), *defined.values()]
    shown = (tool for tool in known if offered.get(_name(tool), not tool.get("defer_loading") or _name(tool) == chosen))
    return list(map(_function, shown))


def _name(tool: Any) -> str:
    match tool:
        case {"type": str(kind)} if kind not in ("custom", "function"):
            raise unsupported(f"tools of the type {kind!r:.80}", "tools", "Offer a tool with an input_schema instead.")
        case {"name": str(name), "input_schema": dict()}:
            return name
    raise ApiError(400, f"A tool lacks a name or an input_schema. Give each as {_EXAMPLE}.", param="tools")


def _function(tool: Json) -> Json:
    description = tool.get("description")
    if (examples := tool.get("input_examples")) and isinstance(description or "", str):
        description = f"{description or ''}\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}".strip()
    function = {"name": tool["name"], "description": description, "parameters": tool["input_schema"]}
    return function | {"strict": tool.get("strict")}
