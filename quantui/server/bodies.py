"""The bodies of OpenAI's requests, checked and turned into the engine's."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from quantui.core.errors import QuantUIError
from quantui.engine.reply import CHAT_DEFAULTS, MAX_CONTEXT, ExtraSampling, Sampling
from quantui.engine.request import Request
from quantui.server.dialects import in_our_terms, refuse_in_messages
from quantui.server.errors import ApiError
from quantui.sources.chat_template import Chat

MAX_CHOICES = 32
MAX_MESSAGES = MAX_TEMPLATE_VALUES = 10_000
_MAX_TOP_LOGPROBS = 20
_MAX_BIASES = 1024
_LEAST_TOP_P = 1e-9
_NO_LIMIT = -1
_OPENAI_DEFAULTS = {**CHAT_DEFAULTS, "max_tokens": MAX_CONTEXT, "temperature": 1.0, "top_p": 1.0}
_OBJECT = TypeAdapter(dict[str, Any])


def _number(default: float | None, lowest: float, highest: float, kind: str = "a number") -> Any:
    return Field(default, ge=lowest, le=highest, description=f"{kind} from {lowest:,} to {highest:,}")


def _whole(default: int | None, lowest: int, highest: int) -> Any:
    return _number(default, lowest, highest, "a whole number")


def _flag() -> Any:
    return Field(False, description="true or false")


def _holds_over(value: object, most: int) -> bool:
    """Whether more values than that are nested in it."""
    found = [value]
    for each in found:
        if isinstance(each, dict | list):
            found += each.values() if isinstance(each, dict) else each
        if len(found) > most + 1:
            return True
    return False


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("Only an assistant's turn may have no content.")
        return self

    def turn(self) -> dict[str, Any]:
        turn = self.model_dump(exclude={"refusal"}, exclude_none=True)
        role = "system" if self.role == "developer" else self.role
        return turn | {"role": role, "content": turn.get("content") or self.refusal or ""}


class Body(_Strict):
    """Each field's description completes "It must be ..."."""

    model: str = Field("", description="a name from GET /v1/models")
    max_tokens: int | None = Field(None, ge=_NO_LIMIT, description="a whole number above 0, or -1 for no limit")
    max_completion_tokens: int | None = Field(None, ge=_NO_LIMIT, description="a whole number above 0, or -1")
    min_tokens: int | None = _whole(None, 0, MAX_CONTEXT)
    temperature: float | None = _number(None, 0, 2)
    top_p: float | None = _number(None, 0, 1)
    top_k: int | None = _whole(None, -1, 2**31 - 1)
    min_p: float | None = _number(None, 0, 1)
    repetition_penalty: float | None = _number(None, 0.01, 100)
    presence_penalty: float = _number(0, -2, 2)
    frequency_penalty: float = _number(0, -2, 2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {},
        max_length=_MAX_BIASES,
        description=f"a map from up to {_MAX_BIASES:,} token ids to numbers from -100 to 100",
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="a whole number of up to 64 bits")
    stop: str | Annotated[list[str], Field(fail_fast=True)] = Field([], description="a string or a list of strings")
    stop_token_ids: list[int] = Field(
        [], max_length=_MAX_BIASES, fail_fast=True, description=f"a list of up to {_MAX_BIASES:,} token ids"
    )
    ignore_eos: bool = _flag()
    n: int = _whole(1, 1, MAX_CHOICES)
    stream: bool = _flag()
    stream_options: _StreamOptions = Field(_StreamOptions(), description='an object such as {"include_usage": true}')

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            given = _OBJECT.validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise ApiError(
                400, f"The body is not a JSON object ({error.errors()[0]['msg']}). Send one, in UTF-8."
            ) from error
        given = in_our_terms(given, cls.model_fields.keys())
        cls._screen(given)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            cause = f"The value of {name} is not valid" if name in given else f"The request has no {name}"
            raise ApiError(400, f"{cause}. It must be {cls.model_fields[name].description}.", param=name) from error

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> None:
        """Refuses what would take long to validate, which holds up the other clients."""
        if isinstance(bias := given.get("logit_bias"), dict) and len(bias) > _MAX_BIASES:
            raise ApiError(400, f"logit_bias names over {_MAX_BIASES:,} token ids. Give fewer.", param="logit_bias")

    def request(self) -> Request:
        raise NotImplementedError

    @property
    def _longest(self) -> int | None:
        asked = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return MAX_CONTEXT if asked == _NO_LIMIT else asked and min(asked, MAX_CONTEXT)

    def _request(self, max_tokens: int | None, **fields: Any) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        try:
            sampling = Sampling(
                max_tokens=max_tokens,
                temperature=self.temperature,
                top_p=_LEAST_TOP_P if self.top_p == 0 else self.top_p,
                top_k=self.top_k and max(self.top_k, 0),
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                seed=None if self.seed is None else self.seed % 2**64,
                stop=tuple(filter(None, stops)),
            )
        except QuantUIError as error:  # The other settings have been checked.
            raise ApiError(400, str(error), param="stop") from error
        extra = ExtraSampling(
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
        )
        asked = None if extra == ExtraSampling() else extra
        return Request(n=self.n, sampling=sampling, defaults=_OPENAI_DEFAULTS, extra=asked, **fields)


class ChatBody(Body):
    messages: list[_Message] = Field(
        min_length=1,
        fail_fast=True,
        description="a list of messages, each with a role (system, developer, user or assistant) and with a string or "
        "text parts as its content. Images, audio, files and tool calls are not supported",
    )
    logprobs: bool = _flag()
    top_logprobs: int = _whole(0, 0, _MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = Field({}, description='an object such as {"enable_thinking": false}')
    documents: list[dict[str, Any]] = Field([], fail_fast=True, description="a list of objects")
    enable_thinking: bool | None = Field(None, description="true or false")
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z_]{1,20}$", description="a level such as none or high")
    add_generation_prompt: bool = Field(True, description="true or false")
    continue_final_message: bool = _flag()

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> None:
        super()._screen(given)
        for name in ("chat_template_kwargs", "documents"):
            if _holds_over(given.get(name), MAX_TEMPLATE_VALUES):
                raise ApiError(400, f"{name} holds over {MAX_TEMPLATE_VALUES:,} values. Give fewer.", param=name)
        if not isinstance(messages := given.get("messages"), list):
            return
        parts = (each["content"] for each in messages if isinstance(each, dict) and "content" in each)
        if len(messages) > MAX_MESSAGES or sum(len(each) for each in parts if isinstance(each, list)) > MAX_MESSAGES:
            message = f"There are over {MAX_MESSAGES:,} messages or parts. Leave out the earliest, or join them."
            raise ApiError(400, message, "context_length_exceeded", "messages")
        refuse_in_messages(messages)

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs")
        if self._longest == 0:
            name = "max_completion_tokens" if self.max_completion_tokens == 0 else "max_tokens"
            raise ApiError(400, f"A {name} of 0 asks for nothing. Give a whole number above 0.", param=name)
        keywords = self.model_dump(include={"documents", "enable_thinking"}, exclude_defaults=True)
        chat = Chat(
            [message.turn() for message in self.messages],
            keywords=keywords | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        top = self.top_logprobs if self.logprobs else None
        return self._request(self._longest, chat=chat, reasoning_effort=self.reasoning_effort, top_logprobs=top)


# Without fail_fast, each member of the union would make an error for each of a million items.
_Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Text = Annotated[str, Field(min_length=1)]


class CompletionBody(Body):
    prompt: _Text | _Tokens | Annotated[list[_Text | _Tokens], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, a list of token ids, or a list of either, and not empty"
    )
    max_tokens: int = Field(16, ge=_NO_LIMIT, description="a whole number above 0, 0 with echo, or -1 for no limit")
    logprobs: int | None = _whole(None, 0, _MAX_TOP_LOGPROBS)
    echo: bool = _flag()

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> None:
        super()._screen(given)
        _limit_choices(len(_texts(given.get("prompt"))))

    def request(self) -> Request:
        texts = _texts(self.prompt)
        _limit_choices(len(texts) * self.n)
        if not self._longest and not self.echo:
            raise ApiError(400, "A max_tokens of 0 asks for nothing. Raise it, or set echo.", param="max_tokens")
        return self._request(
            self._longest or 1, texts=texts, top_logprobs=self.logprobs, echo=self.echo, prefill_only=not self._longest
        )


def _texts(prompt: Any) -> tuple[Any, ...]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return tuple(prompt) if several else (prompt,)


def _limit_choices(choices: int) -> None:
    if choices > MAX_CHOICES:
        message = f"The prompts times n come to over {MAX_CHOICES} choices. Split the request."
        raise ApiError(400, message, param="prompt")
