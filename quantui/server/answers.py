"""What the responses of all routes that generate share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic_core import from_json

from quantui.engine.reply import Candidate, TokenScore
from quantui.engine.request import Accepted, CompletionOutput, Request
from quantui.server.bodies import GenerationBody, Json
from quantui.server.conversation import ConversationBody
from quantui.server.errors import ApiError


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


class Answer(ABC):
    """One request's response. Each output is noted, and goes either to `chunks` at once, or with all to `whole`."""

    trailer = ""
    """What ends a stream."""
    _prefix: str

    def __init__(self, model: str, body: GenerationBody, request: Request, accepted: Accepted) -> None:
        self._model, self._body, self._request, self._accepted = model, body, request, accepted
        self._id, self._created = self._prefix + secrets.token_hex(12), int(time.time())
        self._shows_reasoning = isinstance(body, ConversationBody) and body.shows_reasoning
        self._drafted = self._right = 0
        self._endings: dict[int, CompletionOutput] = {}

    @property
    def complete(self) -> bool:
        return len(self._endings) == self._request.sequences

    @property
    def usage(self) -> Usage:
        endings = self._endings.values()
        return Usage(
            self._accepted.prompt_tokens,
            sum(output.cached_tokens for output in endings if output.sequence % self._request.n == 0),
            sum(output.completion_tokens for output in endings),
            sum(output.reasoning_tokens for output in endings),
        )

    def note(self, output: CompletionOutput) -> None:
        self._drafted += output.drafted
        self._right += output.saved_pass
        if output.finish_reason:
            self._endings[output.sequence] = output

    def opening_chunks(self) -> list[Json]:
        return []

    def heartbeat(self) -> list[Json]:
        """For a stream that has long been silent, as during a long prompt."""
        return []

    @abstractmethod
    def chunks(self, output: CompletionOutput) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """The chunks that end a stream early."""

    @abstractmethod
    def frame(self, chunk: Json) -> str: ...

    @abstractmethod
    def whole(self, outputs: list[CompletionOutput]) -> Json: ...

    def _reasoning(self, output: CompletionOutput) -> str:
        return output.reasoning if self._shows_reasoning else ""

    def _engine(self) -> Json:
        """Our own field, which clients pass over."""
        ran: Json = {"backend": self._accepted.backend, "general_path": self._accepted.general_path}
        return {"engine": ran | {"drafted_tokens": self._drafted, "accepted_tokens": self._right}}


@dataclass
class Block:
    """A stretch of a reply that is all of one kind."""

    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""
    """Of a call, its arguments."""
    scores: list[TokenScore] = field(default_factory=list)
    cut_short: bool = False


class BlockAnswer(Answer):
    """A single reply as blocks, of which each is closed before the next opens."""

    def __init__(self, model: str, body: GenerationBody, request: Request, accepted: Accepted) -> None:
        super().__init__(model, body, request, accepted)
        self._blocks: list[Block] = []
        self._unplaced: list[TokenScore] = []
        """Of tokens whose text is being held back."""

    def chunks(self, output: CompletionOutput) -> list[Json]:
        events: list[Json] = []
        for piece in self._pieces(output):
            if not self._blocks or piece.call_id or piece.kind != self._blocks[-1].kind:
                events += self._closed(self._blocks[-1]) if self._blocks else []
                self._blocks.append(Block(piece.kind, piece.call_id, piece.name))
                events += self._opened(self._blocks[-1])
            self._blocks[-1].text += piece.text
            self._blocks[-1].scores += piece.scores
            events += self._grown(self._blocks[-1], piece) if piece.text else []
        if output.finish_reason and self._blocks:
            self._blocks[-1].cut_short = output.finish_reason == "length"
            events += self._closed(self._blocks[-1])
        return events + self._ended() if output.finish_reason else events

    def frame(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{server_sent(chunk)}"

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        for output in outputs:
            self.chunks(output)
        return self._final()

    def _pieces(self, output: CompletionOutput) -> Iterator[Block]:
        self._unplaced += output.scores
        if output.reasoning:
            yield Block("reasoning", text=self._reasoning(output))
        if output.text:
            yield Block("text", text=output.text, scores=self._unplaced)
        for delta in output.tool_calls:
            yield Block("call", delta.id, delta.name, delta.arguments)
        if output.reasoning or output.text or output.tool_calls:
            self._unplaced = []

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: Block) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _ended(self) -> list[Json]: ...

    @abstractmethod
    def _final(self) -> Json: ...


def arguments_of(call: Block) -> Json:
    """As far as they got, if the reply was cut short."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(call.text, allow_inf_nan=False, allow_partial="trailing-strings"), dict):
            return arguments
    return {}


def server_sent(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def token_name(token: TokenScore | Candidate) -> str:
    return token.raw.decode(errors="backslashreplace")


def logprob_entries(scores: list[TokenScore]) -> list[Json]:
    def entry(token: TokenScore | Candidate) -> Json:
        return {"token": token_name(token), "logprob": token.logprob, "bytes": list(token.raw)}

    return [entry(score) | {"top_logprobs": list(map(entry, score.top))} for score in scores]
