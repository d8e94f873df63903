"""The body of Anthropic's /v1/messages, in the terms of chat completions."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from quantui.engine.reply import ToolCall
from quantui.engine.request import Request
from quantui.engine.tools import ToolUse, tool_use
from quantui.server.bodies import Items, Json, Strict
from quantui.server.conversation import ConversationBody, Effort, TextPart, joined, picture_part, text_part
from quantui.server.errors import ApiError, unsupported
from quantui.server.messages_tools import Change, Found, functions_of

# Claude Code opens its system prompt with a line for Anthropic's billing. Some versions change it in each request,
# and then no prompt would begin as an earlier one did.
_BILLING = "x-anthropic-billing-header:"
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_AS_BLOCKS = BeforeValidator(lambda given: [text_part(given)] if isinstance(given, str) else given)


class _Text(TextPart):
    def part(self) -> Json:
        return text_part(self.text)


class _Base64(Strict):
    type: Literal["base64"]
    data: str


class _Url(Strict):
    type: Literal["url"]
    url: str


class _Picture(Strict):
    type: Literal["image"]
    source: _Base64 | _Url = Field(discriminator="type")

    def part(self) -> Json:
        return picture_part(self.source.url if isinstance(self.source, _Url) else f"data:;base64,{self.source.data}")


class _PlainText(Strict):
    type: Literal["text"]
    data: str


class _NoCitations(Strict):
    enabled: Literal[False] = False


class _Document(Strict):
    type: Literal["document"]
    source: _PlainText
    title: str | None = None
    context: str | None = None
    citations: _NoCitations | None = None

    def part(self) -> Json:
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class _Thinking(Strict):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


_ResultBlock = Annotated[_Text | _Picture | _Document | Found, Field(discriminator="type")]


class _ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock] | None, _AS_BLOCKS] = None
    is_error: bool | None = None

    def turn(self) -> Json:
        """Templates have no place for `is_error`, so the result says it."""
        parts = [text_part("Error:")] * bool(self.is_error) + [each.part() for each in self.content or ()]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


_Block = Annotated[
    _Text | _Picture | _Document | _Thinking | _ToolUse | _ToolResult | Change, Field(discriminator="type")
]


class _OutputConfig(Strict):
    effort: Effort | None = None
    format: Json | None = None


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], _AS_BLOCKS] = Field([])
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _OutputConfig | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and not self.output_config:
            raise ValueError("A message needs content.")
        return self

    def tool_changes(self) -> Iterator[Found | Change]:
        for block in self.content:
            inner = block.content or () if isinstance(block, _ToolResult) else [block]
            yield from (each for each in inner if isinstance(each, Found | Change))

    def turns(self) -> Iterator[Json]:
        """A turn for each block. Results come first, since they must follow their calls."""
        yield from (block.turn() for block in self.content if isinstance(block, _ToolResult))
        for block in self.content:
            if isinstance(block, _ToolUse):
                call = ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                yield {"role": "assistant", "tool_calls": [call.as_dict()]}
            elif isinstance(block, _Thinking):
                yield {"role": "assistant", "reasoning_content": [block.thinking] if block.thinking else []}
            elif not isinstance(block, _ToolResult | Change):
                yield {"role": self.role, "content": [block.part()]}


class _ToolChoice(Strict):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _ContextManagement(Strict):
    edits: Items[Json] = Field(default=[], max_length=16)


class MessagesBody(ConversationBody):
    messages: Items[_Message] = Field(
        min_length=1,
        description="a list of messages, each with a role (user, assistant or system), and as its content a string or "
        "blocks: text, image, thinking, tool_use, tool_result, or a document of plain text with no citations",
    )
    system: Annotated[Items[_Text], _AS_BLOCKS] = Field([], description="a string, or a list of text blocks")
    n: int = Field(1, ge=1, le=1, description="1, since a message has no choices")
    tool_choice: _ToolChoice = Field(
        _ToolChoice(), description="an object whose type is auto, none, any, or tool with a name"
    )
    output_config: _OutputConfig = Field(_OutputConfig(), description="an object with an effort, a format or both")
    context_management: _ContextManagement = Field(_ContextManagement(), description="an object with a list of edits")

    def request(self) -> Request:
        system = [block.part() for block in self.system if block.text and not block.text.startswith(_BILLING)]
        opening = [{"role": "system", "content": system}] if system else []
        asked = max((number for number, each in enumerate(self.messages) if each.role == "user"), default=0)
        earlier = (each for each in self.messages[:asked] if each.clear_at != "next_user_message")
        turns = joined([*opening, *(turn for each in (*earlier, *self.messages[asked:]) for turn in each.turns())])
        if turns[-1:] == [{"role": "assistant", "content": ""}]:  # It prefills nothing.
            turns.pop()
        if not turns:
            raise ApiError(400, "The messages are empty. Give one some content.", param="messages")
        for edit in self.context_management.edits:
            _clear_thinking(turns, edit)
        warming = self._longest == 0
        return self._chat_request(turns, self._tool_use(), prefill_only=warming, echo=warming)

    def _continues(self, turns: list[Json]) -> bool:
        return turns[-1]["role"] == "assistant" and bool(turns[-1]["content"]) and "tool_calls" not in turns[-1]

    def _constraints(self) -> Json:
        return super()._constraints() | {"output_config.format": self.output_config.format}

    def _reasoning(self) -> Json:
        """Here a model thinks only if it is asked to, and a client that did not ask reads the first block as text."""
        asked = super()._reasoning()
        if asked["reasoning"] is not False and (any(asked.values()) or self.chat_template_kwargs):
            configs = (*(message.output_config for message in reversed(self.messages)), self.output_config)
            latest = next((config.effort for config in configs if config and config.effort), None)
            return asked | {"reasoning_effort": asked["reasoning_effort"] or latest}
        return asked | {"reasoning": False}

    def _tool_use(self) -> ToolUse | None:
        choice, changes = self.tool_choice, (change for message in self.messages for change in message.tool_changes())
        return tool_use(
            functions_of(self.tools, changes, choice.name),
            _CHOICES.get(choice.type, {"name": choice.name}),
            not choice.disable_parallel_tool_use,
        )


def _clear_thinking(turns: list[Json], edit: Json) -> None:
    if not (kind := str(edit.get("type"))).startswith("clear_thinking"):
        raise unsupported(f"the context_management edit {kind!r:.80}", "context_management")
    match edit.get("keep") or {"value": 1}:
        case "all" | {"type": "all"}:
            pass
        case {"value": int(kept)} if kept > 0:
            for turn in [turn for turn in turns if "reasoning_content" in turn][:-kept]:
                del turn["reasoning_content"]
        case keep:
            message = f'An edit cannot keep {keep!r:.80}. Give "all", or a number of thinking_turns above 0.'
            raise ApiError(400, message, param="context_management")
