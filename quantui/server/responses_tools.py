"""The tools of /v1/responses as plain functions, which are all that a chat template knows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from quantui.engine.tools import MAX_TOOL_CHARACTERS, MAX_TOOLS, ToolUse, tool_use
from quantui.server.bodies import Json
from quantui.server.errors import ApiError, unsupported

CUSTOM_ARGUMENT = "input"
"""A custom tool takes free text, and is shown to the model as a function of this one string."""
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_HOSTED = "It runs no tools itself, so offer a function instead"


class Origin(NamedTuple):
    """A function as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, tools: object, added: Iterable[Any]) -> None:
        """`added` are those that the input offers on the way. A template has one place for them all."""
        if not isinstance(tools := [] if tools is None else tools, list):
            raise ApiError(400, "The tools are not a list. Give a list of functions.", param="tools")
        self.offered: list[Any] = [tool for tool in (*tools, *added) if not _is_cached_search(tool)]
        self.origins: dict[str, Origin] = {}
        self._functions: list[Any] = []
        for tool in self.offered[: MAX_TOOLS + 1]:  # The engine refuses that many.
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    about = str(tool.get("description") or "")
                    if (len(namespace) + len(about)) * len(members) > MAX_TOOL_CHARACTERS:  # Each member repeats both.
                        message = f"The tools are over {MAX_TOOL_CHARACTERS:,} characters. Describe namespaces briefly."
                        raise ApiError(400, message, param="tools")
                    for member in members[: MAX_TOOLS + 1]:
                        self._add(member, namespace, about)
                case {"type": "namespace"}:
                    raise ApiError(400, "A namespace lacks its name or its list of tools. Give both.", param="tools")
                case _:
                    self._add(tool)

    def tool_use(self, choice: Any, parallel: bool) -> ToolUse | None:
        if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
            choice = choice | {"tools": [self._flat_choice(each) for each in allowed[: MAX_TOOLS + 1]]}
        return tool_use(self._functions, self._flat_choice(choice), parallel)

    def _flat_choice(self, choice: Any) -> Any:
        match choice:
            case {"name": str(name), "namespace": str(namespace)}:
                return {"name": flat_name(namespace, name)}
            case {"name": str(name)} if name not in self.origins:
                return {"name": next((flat for flat, origin in self.origins.items() if origin.name == name), name)}
        return choice

    def _add(self, tool: Any, namespace: str | None = None, about: str = "") -> None:
        match tool:
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                function = _custom(tool) if kind == "custom" else {key: tool.get(key) for key in _FUNCTION_KEYS}
                function["name"] = flat_name(namespace, name)
                if about and isinstance(own := function["description"] or "", str):
                    function["description"] = f"{about}\n{own}".strip()
                self.origins[function["name"]] = Origin(name, namespace, kind == "custom")
                self._functions.append(function)
            case {"type": str(kind)} if kind not in ("function", "custom"):
                in_codex = ' (in Codex, set web_search = "disabled")' if kind == "web_search" else ""
                raise unsupported(f"tools of the type {kind!r:.80}", "tools", f"{_HOSTED}{in_codex}.")
            case _:
                example = '{"type": "function", "name": "get_weather", "parameters": {"type": "object"}}'
                raise ApiError(400, f"A tool lacks its type or its name. Give each as {example}.", param="tools")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _is_cached_search(tool: object) -> bool:
    """Codex offers this to every server by default. It searches OpenAI's own index, which does not exist here."""
    return isinstance(tool, dict) and tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _custom(tool: Json) -> Json:
    text: Json = {"type": "string"}
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            text["description"] = f"Text in this {syntax} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return {"description": tool.get("description"), "parameters": parameters | {"additionalProperties": False}}
