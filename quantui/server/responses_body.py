"""The body of OpenAI's /v1/responses, in the terms of chat completions."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quantui.engine.reply import ToolCall
from quantui.engine.request import Request
from quantui.server.bodies import MAX_TOP_LOGPROBS, Items, Json, Strict, whole
from quantui.server.conversation import ConversationBody, joined, picture_part, text_part
from quantui.server.errors import unsupported
from quantui.server.responses_tools import CUSTOM_ARGUMENT, Toolbox, flat_name


class _Text(Strict):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class _Refusal(Strict):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class _Picture(Strict):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return picture_part(self.image_url)


_Content = Annotated[
    Items[Annotated[_Text | _Refusal | _Picture, Field(discriminator="type")]],
    BeforeValidator(lambda given: [text_part(given)] if isinstance(given, str) else given),
]


class _Message(Strict):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def turn(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": [each.part() for each in self.content]}


class _Reasoning(Strict):
    type: Literal["reasoning"]
    content: Items[_Text] | None = None
    summary: Items[_Text] | None = None

    def turn(self) -> Json:
        return {"role": "assistant", "reasoning_content": [each.text for each in self.content or self.summary or ()]}


class _Call(Strict):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def turn(self) -> Json:
        custom = json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False)
        arguments = (self.arguments or "{}") if self.type == "function_call" else custom
        call = ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments)
        return {"role": "assistant", "tool_calls": [call.as_dict()]}


class _Output(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def turn(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": [each.part() for each in self.output]}


class _MoreTools(Strict):
    type: Literal["additional_tools"]
    tools: list[Any]


def _as_items(given: object) -> object:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    typed = [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]
    if any(isinstance(item, dict) and item["type"] == "item_reference" for item in typed):
        raise unsupported("item_reference", "input", "It stores nothing, so send the item itself (store: false).")
    return typed


_Item = Annotated[_Message | _Reasoning | _Call | _Output | _MoreTools, Field(discriminator="type")]


class _TextConfig(Strict):
    format: Json | None = None
    verbosity: str | None = None


class _CacheOptions(Strict):
    prewarm: bool = False


class ResponsesBody(ConversationBody):
    turns_field = "input"

    input: Annotated[Items[_Item], Field(min_length=1), BeforeValidator(_as_items)] = Field(
        description="a string, or a list of messages, reasoning items, tool calls and their outputs. A content is a "
        "string, or parts of text and input_image with an image_url. Files and audio are not supported"
    )
    instructions: str = Field("", description="a string")
    max_output_tokens: int | None = Field(None, description="a whole number above 0")
    n: int = Field(1, ge=1, le=1, description="1, since a response has no choices")
    tool_choice: Any = None
    parallel_tool_calls: bool = Field(True, description="true or false")
    text: _TextConfig = Field(_TextConfig(), description='an object such as {"format": {"type": "json_object"}}')
    truncation: Literal["auto", "disabled"] = Field("disabled", description="auto or disabled")
    include: Items[str] = Field([], description="a list of strings")
    top_logprobs: int = whole(0, 0, MAX_TOP_LOGPROBS)
    metadata: Json = Field({}, description="an object")
    prompt_cache_options: _CacheOptions = Field(_CacheOptions(), description="an object")

    def toolbox(self) -> Toolbox:
        added = (tool for item in self.input if isinstance(item, _MoreTools) for tool in item.tools)
        return Toolbox(self.tools, added)

    def request(self) -> Request:
        if self.text.verbosity not in (None, "medium"):
            raise unsupported(
                "text.verbosity", "text.verbosity", "Leave it out. In Codex, set model to the served one."
            )
        opening = [{"role": "system", "content": [text_part(self.instructions)]}] if self.instructions else []
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        warming = self.prompt_cache_options.prewarm
        return self._chat_request(
            joined([*opening, *(item.turn() for item in self.input if not isinstance(item, _MoreTools))]),
            self.toolbox().tool_use(self.tool_choice, self.parallel_tool_calls),
            truncate=self.truncation == "auto",
            top_logprobs=self.top_logprobs if scored and not warming else None,
            prefill_only=warming,
            echo=warming,
        )

    def _constraints(self) -> Json:
        return super()._constraints() | {"text.format": self.text.format}
