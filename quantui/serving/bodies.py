"""The bodies of OpenAI's requests, checked and turned into orders."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from quantui.errors import QuantUIError
from quantui.runtime.reply import MAX_CONTEXT, Sampling, Steering
from quantui.serving.orders import MAX_WAITING, ApiError, Order

MAX_CHOICES = MAX_WAITING
_MAX_TOP_LOGPROBS = 20
_MAX_BIASES = 1024
_LEAST_TOP_P = 1e-9
_OBJECT = TypeAdapter(dict[str, Any])

# What would change the answer and is not implemented, with the values that ask for nothing. Other fields are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "suffix": ("",),
    "best_of": (1,),
}


def _number(default: float | None, lowest: float, highest: float, kind: str = "a number") -> Any:
    return Field(default, ge=lowest, le=highest, description=f"{kind} from {lowest:,} to {highest:,}")


def _whole(default: int | None, lowest: int, highest: int) -> Any:
    return _number(default, lowest, highest, "a whole number")


def _flag() -> Any:
    return Field(False, description="true or false")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]

    def turn(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Body(_Strict):
    """Each field's description completes "It must be ..."."""

    model: str = Field("", description="a name from GET /v1/models")
    temperature: float = _number(1, 0, 2)
    top_p: float = _number(1, 0, 1)
    top_k: int = _whole(0, -1, 2**31 - 1)
    repetition_penalty: float = _number(1, 0.01, 100)
    presence_penalty: float = _number(0, -2, 2)
    frequency_penalty: float = _number(0, -2, 2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {},
        max_length=_MAX_BIASES,
        description=f"a map from up to {_MAX_BIASES:,} token ids to numbers from -100 to 100",
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="a whole number of up to 64 bits")
    stop: str | list[str] = Field([], description="a string or a list of strings")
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
        given = {name: value for name, value in given.items() if value is not None}
        for name, neutral in _UNSUPPORTED.items():
            if name in given and given[name] not in neutral:
                raise ApiError(400, f"QuantUI does not support {name}. Leave it out.", "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            cause = f"The value of {name} is not valid" if name in given else f"The request has no {name}"
            raise ApiError(400, f"{cause}. It must be {cls.model_fields[name].description}.", param=name) from error

    def order(self) -> Order:
        raise NotImplementedError

    def _order(self, max_tokens: int, **fields: Any) -> Order:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        try:
            sampling = Sampling(
                max_tokens=min(max_tokens, MAX_CONTEXT),
                temperature=self.temperature,
                top_p=max(self.top_p, _LEAST_TOP_P),
                top_k=max(self.top_k, 0),
                repetition_penalty=self.repetition_penalty,
                seed=None if self.seed is None else self.seed % 2**64,
                stop=tuple(filter(None, stops)),
            )
        except QuantUIError as error:  # The other settings have been checked.
            raise ApiError(400, str(error), param="stop") from error
        steering = Steering(
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
        )
        return Order(n=self.n, sampling=sampling, steering=None if steering == Steering() else steering, **fields)


class ChatBody(Body):
    messages: list[_Message] = Field(
        min_length=1,
        fail_fast=True,
        description="a list of messages, each with a role (system, developer, user or assistant) and with a string or "
        "text parts as its content. Images, audio, files and tool calls are not supported",
    )
    max_completion_tokens: int | None = Field(None, ge=1, description="a whole number above 0")
    max_tokens: int = Field(MAX_CONTEXT, ge=1, description="a whole number above 0")
    logprobs: bool = _flag()
    top_logprobs: int = _whole(0, 0, _MAX_TOP_LOGPROBS)

    def order(self) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs")
        return self._order(
            self.max_completion_tokens or self.max_tokens,
            conversation=[message.turn() for message in self.messages],
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )


# Without fail_fast, each member of the union would make an error for each of a million items.
_Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Text = Annotated[str, Field(min_length=1)]


class CompletionBody(Body):
    prompt: _Text | _Tokens | Annotated[list[_Text | _Tokens], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, a list of token ids, or a list of either, and not empty"
    )
    max_tokens: int = Field(16, ge=0, description="a whole number above 0, or 0 with echo")
    logprobs: int | None = _whole(None, 0, _MAX_TOP_LOGPROBS)
    echo: bool = _flag()

    def order(self) -> Order:
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        texts = tuple(self.prompt) if several else (self.prompt,)
        if len(texts) * self.n > MAX_CHOICES:
            message = f"The prompts times n come to over {MAX_CHOICES} choices. Split the request."
            raise ApiError(400, message, param="prompt")
        if not self.max_tokens and not self.echo:
            raise ApiError(400, "A max_tokens of 0 asks for nothing. Raise it, or set echo.", param="max_tokens")
        return self._order(
            self.max_tokens or 1, texts=texts, top_logprobs=self.logprobs, echo=self.echo, echo_only=not self.max_tokens
        )
