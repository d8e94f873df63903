"""What the file of a saved conversation or batch holds, and how earlier versions of it are read."""

import json
import re
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from quantui.core.errors import QuantUIError
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.reply import DEFAULT_CONTEXT, Sampling
from quantui.jobs.conversation import Turn
from quantui.jobs.prompts import Prompts

FORMAT_VERSION = 3
# A template may have opened the reasoning itself, which leaves only the end tag, on a line of its own.
_REASONED = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)|((?:(?!<think>).)*?)\n</think>(?:\n|\Z)", re.DOTALL)


@dataclass(kw_only=True)
class ChatContent:
    owner: str
    turns: Annotated[list[Turn], Field(min_length=1)]
    sampling: Sampling = field(default_factory=Sampling)
    """As last asked for."""
    prompts: Prompts | None = None
    """Of a batch, whose turns answer its conversations in order."""
    changed: Annotated[float, Field(ge=0, lt=2**33)] = 0.0
    title: str = ""
    """If the user gave one."""

    @property
    def exchange(self) -> list[Turn]:
        """The turn of the last message, and those of tools' results since, which a side may have sat out."""
        return self.turns[max((place for place, turn in enumerate(self.turns) if not turn.results), default=0) :]


_CONTENT = TypeAdapter(ChatContent)


def encode(chat: ChatContent) -> bytes:
    content = ChatContent(**{each.name: getattr(chat, each.name) for each in fields(ChatContent)})
    return json.dumps({"version": FORMAT_VERSION, **_CONTENT.dump_python(content)}).encode()


def decode(stored: Any) -> ChatContent:
    """With the messages that are not saved, and an end to each reply that the app was still writing."""
    if stored["version"] < 3:
        stored = stored | {"turns": [*map(_from_version_2, stored["turns"])]}
    try:
        content = _CONTENT.validate_python(stored)
    except QuantUIError as error:  # From a setting that is out of range.
        raise ValueError(error) from error
    if content.prompts and len(content.prompts.conversations) != len(content.turns):
        raise ValueError("The turns are not those of the prompts.")
    for turns in [[turn] for turn in content.turns] if content.prompts else [content.turns]:
        _restore(turns, [])
    return content


def _restore(turns: list[Turn], earlier: list[Turn]) -> None:
    for place, turn in enumerate(turns):
        ends = (turn.messages[0], turn.messages[-1]) if turn.messages or not turn.results else ()
        if not all(message.keys() >= {"role", "content"} for message in ends):
            raise ValueError("A message lacks its role or its content.")
        if not all(turn.versions):
            raise ValueError("A version has no turns.")
        before = earlier + turns[:place]
        turn.address(before)
        for answer in turn.answers.values():
            answer.interrupted, answer.done = answer.interrupted or not answer.done, True
            answer.model = replace(answer.model, trust_remote_code=False)  # Colouring would load it unasked.
        for version in turn.versions:
            _restore(version, before)


def _from_version_2(turn: Any) -> Any:
    """It kept an unfinished retry beside a turn, reasoning in the text, and the default context as a number."""
    for answer in dict(turn["answers"]).values():
        model, reply = answer["model"], dict(answer).get("reply")
        if dict(model).get("context", DEFAULT_CONTEXT) == DEFAULT_CONTEXT:
            model["context"] = AUTO_CONTEXT
        if reply and (found := _REASONED.match(reply["text"])):
            reply.update(reasoning=(found[1] or found[2] or "").strip(), text=reply["text"][found.end() :].lstrip())
    return turn | {"versions": [[_from_version_2(turn["retry"])]] if turn.get("retry") else []}
