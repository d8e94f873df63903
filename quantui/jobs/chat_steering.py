"""The tools, the form of the answer and the reasoning switch that a chat's turn is asked with."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from quantui.core.errors import QuantUIError
from quantui.engine.constraint import constraint_of
from quantui.engine.tools import tool_use

ConstraintKind = Literal["", "json_schema", "regex", "grammar"]
CONSTRAINT_NAMES = {"json_schema": "JSON schema", "regex": "regex", "grammar": "grammar"}


@dataclass(frozen=True)
class Steering:
    """As typed, so that a reopened conversation shows the same text."""

    reasoning: bool | None = None
    """None leaves it to the model's template."""
    tools: str = ""
    """In JSON: a list of them, or one."""
    kind: ConstraintKind = ""
    constraint: str = ""
    """Counts only with a `kind`."""

    @cached_property
    def request_fields(self) -> dict[str, Any]:
        """Raises QuantUIError for what no model could take."""
        if self.kind and not self.constraint.strip():
            name = CONSTRAINT_NAMES[self.kind]
            raise QuantUIError(f"The answer is held to a {name}, but none is given. Type one, or choose Free text.")
        return {
            "reasoning": self.reasoning,
            "tool_use": tool_use(self._tools),
            "constraint": constraint_of(**self._constraint),
        }

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are set, as `Model.stream` takes them."""
        given = {"reasoning": self.reasoning, "tools": self._tools, **self._constraint}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def _tools(self) -> object:
        tools = _parsed(self.tools, "list of tools") if self.tools.strip() else None
        return tools.get("tools", [tools]) if isinstance(tools, dict) else tools

    @property
    def _constraint(self) -> dict[str, Any]:
        if self.kind == "json_schema":
            schema = _parsed(self.constraint, "JSON schema")
            return {self.kind: self.constraint if schema is None else schema}  # `null` is no schema, and not none.
        if self.kind == "regex":
            return {self.kind: self.constraint.strip("\r\n")}
        return {self.kind: self.constraint} if self.kind else {}


def _parsed(text: str, name: str) -> object:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        fault = "It is nested too deeply, or a number in it is too long"
    raise QuantUIError(f"The {name} is not valid JSON. {fault}. Correct it under Tools and format.")
