"""The routes that ask a model's tokenizer, with the fields of both vLLM and llama.cpp."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field

from quantui.engine.queries import DescribeTokenizer, Detokenize, Query, Tokenize, Tokenized
from quantui.server.bodies import Body, Items, Json, flag
from quantui.server.chat import ChatBody
from quantui.server.conversation import ConversationBody
from quantui.server.errors import ApiError


class Question(NamedTuple):
    model: str
    query: Query
    worded: Callable[[Any], Json]
    """Makes the response of the query's answer."""


class _Spelling(Body):
    return_token_strs: bool = flag()
    with_pieces: bool = flag()

    def question(self, query: Tokenize) -> Question:
        return Question(self.model, replace(query, spelled=self.return_token_strs or self.with_pieces), self._worded)

    def _worded(self, found: Tokenized) -> Json:
        pieces = [{"id": id_, "piece": _piece(raw)} for id_, raw in zip(found.tokens, found.pieces, strict=False)]
        return {
            "tokens": pieces if self.with_pieces else found.tokens,
            "count": len(found.tokens),
            "max_model_len": found.context,
            "token_strs": found.names if self.return_token_strs else None,
        }


class _TextBody(_Spelling):
    prompt: str | None = Field(None, description="a string")
    content: str | None = Field(None, description="a string")
    add_special_tokens: bool | None = Field(None, description="true or false")
    add_special: bool | None = Field(None, description="true or false")
    parse_special: Literal[True] = Field(True, description="true, since special tokens in a text count as such")


class _ChatBody(_Spelling, ChatBody):
    pass


class _TokensBody(Body):
    tokens: Items[int] = Field(description="a list of token ids")


def tokenize(sent: Json) -> Question:
    if sent.get("messages") is not None:
        chat = _ChatBody.parse(sent)
        return chat.question(Tokenize(chat.request()))
    body = _TextBody.parse(sent)
    if len(texts := [text for text in (body.prompt, body.content) if text is not None]) != 1:
        raise ApiError(400, "The request needs one text. Give a prompt, a content or messages.", param="prompt")
    # vLLM's `prompt` gets the tokenizer's special tokens unless told otherwise, and llama.cpp's `content` does not.
    special = (body.add_special_tokens, body.add_special, body.content is None)
    return body.question(Tokenize(texts[0], next(each for each in special if each is not None)))


def detokenize(sent: Json) -> Question:
    body = _TokensBody.parse(sent)
    return Question(body.model, Detokenize(body.tokens), lambda text: {"prompt": text, "content": text})


def describe_tokenizer(sent: Json) -> Question:
    return Question(Body.parse(sent).model, DescribeTokenizer(), dict)


def count_tokens(kind: type[ConversationBody], labels: Json, sent: Json) -> Question:
    body = kind.parse(sent)
    return Question(body.model, Tokenize(body.request()), lambda found: labels | {"input_tokens": len(found.tokens)})


def _piece(raw: bytes) -> str | list[int]:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
