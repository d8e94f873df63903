"""OpenAI's /v1/chat/completions."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from quantui.engine.reply import ToolCall, ToolCallDelta
from quantui.engine.request import CompletionOutput, Request, add_tool_calls
from quantui.engine.tools import tool_use
from quantui.server.answers import logprob_entries
from quantui.server.bodies import MAX_TOP_LOGPROBS, Items, Json, Strict, flag, whole
from quantui.server.completions import Completion
from quantui.server.conversation import ConversationBody, TextPart
from quantui.server.dialects import refuse_in_messages
from quantui.server.errors import ApiError


class _Url(Strict):
    url: str


class _PicturePart(Strict):
    type: Literal["image_url"]
    image_url: _Url | str


class _Function(Strict):
    name: str
    arguments: str | Json | None = None

    @field_serializer("arguments")
    def _as_text(self, arguments: str | Json) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments)


class _Call(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | _PicturePart, Field(discriminator="type")]] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or (self.content is None and self.role != "tool")):
            raise ValueError("Only an assistant may call tools, or say nothing.")
        return self

    def turn(self) -> Json:
        turn = self.model_dump(include={"content", "name", "tool_calls", "tool_call_id"}, exclude_none=True)
        turn["reasoning_content"] = self.reasoning_content or self.reasoning or self.thinking
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.refusal or ""} | {key: value for key, value in turn.items() if value}


class ChatBody(ConversationBody):
    messages: Items[_Message] = Field(
        min_length=1,
        description="a list of messages, each with a role (system, developer, user, assistant or tool), and as its "
        "content a string, or text and image_url parts. An assistant's may have tool_calls, each with a function's "
        "name and arguments. Audio and files are not supported",
    )
    tool_choice: Any = None
    parallel_tool_calls: bool = Field(True, description="true or false")
    logprobs: bool = flag()
    top_logprobs: int = whole(0, 0, MAX_TOP_LOGPROBS)

    @classmethod
    def _screen(cls, given: Json) -> None:
        super()._screen(given)
        if isinstance(messages := given.get("messages"), list):
            refuse_in_messages(messages)

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs")
        return self._chat_request(
            [message.turn() for message in self.messages],
            tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )


class ChatCompletion(Completion):
    _prefix, _whole_object, _chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | opening]) for index in range(self._request.sequences)]

    def _said(self, outputs: list[CompletionOutput], whole: bool) -> Json:
        text, reasoning = "".join(output.text for output in outputs), "".join(map(self._reasoning, outputs))
        deltas = [delta for output in outputs for delta in output.tool_calls]
        # llama.cpp and DeepSeek have the first name, vLLM and Ollama the second, and a client may know only one.
        said = {"content": text, "reasoning_content": reasoning, "reasoning": reasoning}
        calls = _calls(deltas) if whole else _call_deltas(deltas)
        present = {key: value for key, value in (said | {"tool_calls": calls}).items() if value}
        if whole:
            return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None} | present}
        return {"delta": present}

    def _logprobs(self, outputs: list[CompletionOutput]) -> Json:
        return {"content": logprob_entries([score for output in outputs for score in output.scores]), "refusal": None}


def _calls(deltas: list[ToolCallDelta]) -> list[Json]:
    calls: list[ToolCall] = []
    add_tool_calls(calls, deltas)
    return [call.as_dict() for call in calls]


def _call_deltas(deltas: list[ToolCallDelta]) -> list[Json]:
    """One for each call, since clients take two with the same index in a chunk for two calls."""
    by_number: dict[int, Json] = {}
    for delta in deltas:
        empty = ToolCall(delta.id, delta.name, "").as_dict() if delta.id else {"function": {"arguments": ""}}
        by_number.setdefault(delta.number, empty)["function"]["arguments"] += delta.arguments
    return [{"index": number} | call for number, call in by_number.items()]
