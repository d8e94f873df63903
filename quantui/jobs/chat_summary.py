"""A line in the list of saved chats, and the search of that list."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from quantui.jobs.chat_format import ChatContent
from quantui.jobs.chat_versions import every_turn

TITLE_CHARACTERS = 200
_BEFORE, _AFTER = 24, 80


@dataclass(frozen=True)
class ChatSummary:
    id: str
    owner: str
    title: str
    changed: float
    turns: int = 0
    models: tuple[str, ...] = ()
    written: tuple[str | None, ...] = ()
    """The latest system prompt, tools, constraint and chat template."""
    busy: bool = False
    problem: str = ""
    """Why it cannot be opened."""
    text: str = field(default="", repr=False)
    """All that was said, in every version."""

    @cached_property
    def folded(self) -> str:
        return f"{self.text} {self.title} {' '.join(self.models)}".casefold()

    def excerpt(self, query: str) -> str:
        """The text around the first word of the query that the title lacks."""
        word = next((word for word in query.casefold().split() if word not in self.title.casefold()), None)
        if word is None or (at := self.folded.find(word)) < 0:
            return ""
        while (surplus := len(self.text[:at].casefold()) - self.folded.find(word)) > 0:  # ß folds to ss.
            at -= min(at, (surplus + 2) // 3)
        start = max(0, at - _BEFORE)
        return "" if at >= len(self.text) else "…" * bool(start) + " ".join(self.text[start : at + _AFTER].split())


def summary_of(chat_id: str, content: ChatContent, busy: bool = False) -> ChatSummary:
    last, first = content.turns[-1], content.turns[0]
    title = content.title or (content.prompts.file if content.prompts else first.prompt.strip() or "A picture")
    answers = content.exchange[0].answers.values()
    templates = (answer.model.chat_template for answer in answers)
    written = last.system, last.steering.tools, last.steering.constraint, *templates
    text = "" if content.prompts else "\n".join(filter(None, _said(content)))
    facts = sum(not turn.results for turn in content.turns), tuple(answer.name for answer in answers), written, busy
    return ChatSummary(chat_id, content.owner, title[:TITLE_CHARACTERS], content.changed, *facts, text=text)


def matching(entries: Iterable[ChatSummary], query: str) -> list[ChatSummary]:
    """Those that hold every word, in their titles, their text or their models' names."""
    words = query.casefold().split()
    return [entry for entry in entries if all(word in entry.folded for word in words)]


def _said(content: ChatContent) -> Iterator[str]:
    for turn in every_turn(content.turns):
        yield turn.prompt
        yield from (result for results in turn.results.values() for result in results)
        for answer in turn.answers.values():
            yield from (answer.text, answer.reasoning, *(f"{call.name} {call.arguments}" for call in answer.calls))
