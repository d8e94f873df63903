"""What the bodies of all requests share: how they are checked, and how a reply is drawn."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quantui.core.errors import QuantUIError
from quantui.engine.reply import CHAT_DEFAULTS, MAX_CONTEXT, ExtraSampling, Sampling
from quantui.engine.request import Request
from quantui.server.constraints import constraint_in
from quantui.server.dialects import as_sent, in_our_terms
from quantui.server.errors import ApiError

MAX_CHOICES = 32
MAX_TOP_LOGPROBS = 20
NO_LIMIT = -1
_MAX_BIASES = 1024
_LEAST_TOP_P = 1e-9
_OPENAI_DEFAULTS = {**CHAT_DEFAULTS, "max_tokens": MAX_CONTEXT, "temperature": 1.0, "top_p": 1.0}

Json = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""Or there would be an error for each of a million items."""


def number(default: float | None, lowest: float, highest: float, kind: str = "a number") -> Any:
    return Field(default, ge=lowest, le=highest, description=f"{kind} from {lowest:,} to {highest:,}")


def whole(default: int | None, lowest: int, highest: int) -> Any:
    return number(default, lowest, highest, "a whole number")


def flag() -> Any:
    return Field(False, description="true or false")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(Strict):
    include_usage: bool | None = None


class Body(Strict):
    """Each field's description completes "It must be ..."."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    turns_field: ClassVar[str] = "messages"

    model: str = Field("", description="a name from GET /v1/models")

    @classmethod
    def parse(cls, sent: Json) -> Self:
        given = in_our_terms(sent, cls.model_fields.keys())
        cls._screen(given)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            field = str(error.errors()[0]["loc"][0])
            name, remedy = as_sent(field, sent), f"It must be {cls.model_fields[field].description}."
            if field not in given:
                raise ApiError(400, f"The request has no {name}. {remedy}", param=name) from error
            places = (_place(given[field], each["loc"][1:]) for each in error.errors() if each["loc"][0] == field)
            where = f" at {name}{place:.200}" if (place := max(places, key=len)) else ""
            raise ApiError(400, f"The value of {name} is not valid{where}. {remedy}", param=name) from error

    @classmethod
    def _screen(cls, given: Json) -> None:
        """Refuses what would take long to validate, which holds up the other clients."""


class GenerationBody(Body):
    max_tokens: int | None = Field(None, ge=NO_LIMIT, description="a whole number above 0, or -1 for no limit")
    max_completion_tokens: int | None = Field(None, ge=NO_LIMIT, description="a whole number above 0, or -1")
    min_tokens: int | None = whole(None, 0, MAX_CONTEXT)
    temperature: float | None = number(None, 0, 2)
    top_p: float | None = number(None, 0, 1)
    top_k: int | None = whole(None, -1, 2**31 - 1)
    min_p: float | None = number(None, 0, 1)
    repetition_penalty: float | None = number(None, 0.01, 100)
    presence_penalty: float = number(0, -2, 2)
    frequency_penalty: float = number(0, -2, 2)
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
    ignore_eos: bool = flag()
    n: int = whole(1, 1, MAX_CHOICES)
    stream: bool = flag()
    stream_options: _StreamOptions = Field(_StreamOptions(), description='an object such as {"include_usage": true}')

    @classmethod
    def _screen(cls, given: Json) -> None:
        if isinstance(bias := given.get("logit_bias"), dict) and len(bias) > _MAX_BIASES:
            raise ApiError(400, f"logit_bias names over {_MAX_BIASES:,} token ids. Give fewer.", param="logit_bias")

    def request(self) -> Request:
        raise NotImplementedError

    @property
    def _longest(self) -> int | None:
        asked = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return MAX_CONTEXT if asked == NO_LIMIT else asked and min(asked, MAX_CONTEXT)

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
        constraint = constraint_in(self._constraints())
        return Request(
            n=self.n, sampling=sampling, defaults=_OPENAI_DEFAULTS, extra=asked, constraint=constraint, **fields
        )

    def _constraints(self) -> Json:
        """What may hold one, by the field's name."""
        return self.model_extra or {}


def _place(value: Any, steps: Sequence[int | str]) -> str:
    """Where in a value an error lies. Pydantic's steps also name the members of unions."""
    place = ""
    for step in steps:
        if isinstance(step, int) and isinstance(value, list):
            place, value = f"{place}[{step}]", value[step]
        elif isinstance(value, dict) and step in value and value.get("type") != step:
            place, value = f"{place}.{step}", value[step]
    return place
