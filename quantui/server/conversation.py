"""What the bodies that hold a conversation share: the template's variables, pictures, and the words for reasoning."""

from itertools import groupby, takewhile
from typing import Annotated, Any, Literal

from pydantic import Field

from quantui.core.picture_parts import with_pictures
from quantui.engine.errors import blaming
from quantui.engine.reply import MAX_CONTEXT
from quantui.engine.request import Request
from quantui.engine.tools import MAX_TOOLS, ToolUse
from quantui.server.bodies import NO_LIMIT, GenerationBody, Items, Json, Strict, flag
from quantui.server.errors import ApiError
from quantui.sources.chat_template import Chat

MAX_MESSAGES = MAX_TEMPLATE_VALUES = 10_000
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_JOINED = ("content", "tool_calls", "reasoning_content")
_LISTS = ("content", "tool_calls", "output", "summary", "tools")
"""The keys under which a message holds its parts."""

Effort = Annotated[str, Field(pattern=r"^[a-z_]{1,20}$")]
_Budget = Annotated[int, Field(ge=NO_LIMIT, le=MAX_CONTEXT)]


class TextPart(Strict):
    type: Literal["text"]
    text: str


class _Reasoning(Strict):
    """OpenAI's and OpenRouter's."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: _Budget | None = None
    exclude: bool | None = None
    mode: Literal["standard"] | None = None


class _Thinking(Strict):
    """Anthropic's and DeepSeek's."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: _Budget | None = None
    display: str | None = None


class ConversationBody(GenerationBody):
    tools: Any = None
    """The engine checks them."""
    chat_template_kwargs: Json = Field({}, description='an object such as {"enable_thinking": false}')
    documents: Items[Json] = Field([], description="a list of objects")
    add_generation_prompt: bool = Field(True, description="true or false")
    continue_final_message: bool = flag()
    enable_thinking: bool | None = Field(None, description="true or false")
    think: bool | Effort | None = Field(None, description="true, false, or a level such as high")
    reasoning: bool | _Reasoning = Field(_Reasoning(), description='an object such as {"effort": "high"}')
    thinking: bool | _Thinking = Field(
        _Thinking(), description="an object whose type is enabled, disabled or adaptive, with any budget_tokens"
    )
    reasoning_effort: Effort | None = Field(None, description="a level such as none or high")
    reasoning_budget: _Budget | None = Field(None, description="a whole number of tokens, or -1 for no limit")
    include_reasoning: bool = Field(True, description="true or false")
    reasoning_format: Literal["auto", "deepseek", "parsed", "hidden"] = Field(
        "auto", description="auto or hidden, since reasoning is always kept apart from the answer"
    )

    @classmethod
    def _screen(cls, given: Json) -> None:
        super()._screen(given)
        for name in ("chat_template_kwargs", "documents"):
            if _holds_over(given.get(name), MAX_TEMPLATE_VALUES):
                raise ApiError(400, f"{name} holds over {MAX_TEMPLATE_VALUES:,} values. Give fewer.", param=name)
        if isinstance(tools := given.get("tools"), list) and len(tools) > MAX_MESSAGES:  # Some may be deferred.
            raise ApiError(400, f"There are over {MAX_TOOLS} tools. Offer fewer.", param="tools")
        for name in (cls.turns_field, "system"):
            if _has_too_many_parts(given.get(name)):
                message = f"There are over {MAX_MESSAGES:,} messages or parts. Leave out the earliest, or join them."
                raise ApiError(400, message, "context_length_exceeded", name)

    @property
    def shows_reasoning(self) -> bool:
        reasoning, thinking = self._reasoning_objects()
        hidden = reasoning.exclude or thinking.display == "omitted" or self.reasoning_format == "hidden"
        return self.include_reasoning and not hidden

    def _chat_request(self, turns: list[Json], tool_use: ToolUse | None, **fields: Any) -> Request:
        """`turns` are in the shape of chat completions."""
        if self._longest == 0 and not fields.get("prefill_only"):
            name = next(name for name in _LENGTHS if getattr(self, name, None) == 0)
            raise ApiError(400, f"A {name} of 0 asks for nothing. Give a whole number above 0.", param=name)
        with blaming(self.turns_field):
            turns = with_pictures(turns)
        chat = Chat(
            turns,
            keywords=self.model_dump(include={"documents"}, exclude_defaults=True) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self._continues(turns),
        )
        return self._request(self._longest or None, chat=chat, tool_use=tool_use, **self._reasoning() | fields)

    def _continues(self, turns: list[Json]) -> bool:
        return self.continue_final_message

    def _reasoning_objects(self) -> tuple[_Reasoning, _Thinking]:
        reasoning, thinking = self.reasoning, self.thinking
        return (
            _Reasoning(enabled=reasoning) if isinstance(reasoning, bool) else reasoning,
            _Thinking(type="enabled" if thinking else "disabled") if isinstance(thinking, bool) else thinking,
        )

    def _reasoning(self) -> Json:
        """As a `Request` has it."""
        reasoning, thinking = self._reasoning_objects()
        effort = _agreed(
            reasoning_effort=self.reasoning_effort,
            think=self.think if isinstance(self.think, str) else None,
            reasoning=reasoning.effort,
        )
        for_template = self.chat_template_kwargs.get("enable_thinking")
        switch = _agreed(
            enable_thinking=self.enable_thinking,
            think=None if isinstance(self.think, str) else self.think,
            reasoning=reasoning.enabled,
            thinking=thinking.type and thinking.type != "disabled",
            chat_template_kwargs=for_template if isinstance(for_template, bool) else None,
        )
        if switch and effort == "none":
            message = 'Reasoning is switched on, and its level is "none", which disagree. Give one of them.'
            raise ApiError(400, message, param="reasoning_effort")
        budget = _agreed(
            reasoning_budget=self.reasoning_budget, reasoning=reasoning.max_tokens, thinking=thinking.budget_tokens
        )
        return {
            "reasoning": switch,
            "reasoning_effort": None if switch is False else effort,
            "reasoning_budget": None if budget == NO_LIMIT else budget,
        }


def joined(turns: list[Json]) -> list[Json]:
    """Agents send several turns of one role, and system turns anywhere, which many templates refuse.

    Here the content, calls and reasoning of a turn are each a list. A later system turn becomes the user's.
    """
    opening = list(takewhile(lambda turn: turn["role"] == "system", turns))
    later = (turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[len(opening) :])
    merged: list[Json] = []
    for role, run in groupby([*opening, *later], lambda turn: turn["role"]):
        alike = list(run)
        merged += [_as_one([turn]) for turn in alike] if role == "tool" else [_as_one(alike)]
    return merged


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def picture_part(url: str) -> Json:
    return {"type": "image", "image": url}


def _as_one(turns: list[Json]) -> Json:
    parts, calls, thoughts = ([each for turn in turns for each in turn.get(key, ())] for key in _JOINED)
    content = parts if any(part["type"] != "text" for part in parts) else "\n".join(part["text"] for part in parts)
    apart = {
        "tool_call_id": turns[0].get("tool_call_id"),
        "tool_calls": calls,
        "reasoning_content": "\n".join(thoughts),
    }
    return {"role": turns[0]["role"], "content": content} | {key: value for key, value in apart.items() if value}


def _agreed(**by_field: Any) -> Any:
    given = {name: value for name, value in by_field.items() if value is not None}
    if len(set(given.values())) > 1:
        raise ApiError(400, f"{' and '.join(given)} disagree. Give one of them.", param=[*given][-1])
    return next(iter(given.values()), None)


def _has_too_many_parts(turns: object) -> bool:
    """At any one depth: a tool's result is a part, and has parts."""
    level = turns if isinstance(turns, list) else []
    while 0 < len(level) <= MAX_MESSAGES:
        inner = (each.get(key) for each in level if isinstance(each, dict) for key in _LISTS)
        level = [part for parts in inner if isinstance(parts, list) for part in parts]
    return bool(level)


def _holds_over(value: object, most: int) -> bool:
    """Whether more values than that are nested in it."""
    found = [value]
    for each in found:
        if isinstance(each, dict | list):
            found += each.values() if isinstance(each, dict) else each
        if len(found) > most + 1:
            return True
    return False
