"""What a row's fields are for, by their names and by what they hold."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from statistics import mean
from typing import Any, TypeGuard

import regex

from quantui.core.paths import unquote

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row, after the words that say where it is. A blank line gives an empty one."""

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "query")
QUESTIONS = ("prompts", "question", "questions")
"""Prompts too, but `text` beside one is the passage that it asks about."""
INPUTS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer")
SYSTEM = ("system", "system_prompt", "system prompt", "system_message")
HISTORY = ("history", "chat_history")
TOOLS = ("tools", "functions")

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
ROLE_KEYS = ("role", "from", "sender", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")

_CONTENT = {*TURNS, *PROMPTS, *QUESTIONS, "text", "input"}
_NAME_OF_TEXT = re.compile(
    r"(?:\w+[ _-])?(?:text|prompt|question|instruction|content|body|review|comment|message|sentence|document)s?"
    r"|\w{0,2}(?:问题|問題|提问|提示|提示词|指令|输入|文本|正文|内容|內容|句子|评论|评价|标题|摘要|描述|语料|文章|質問|本文|テキスト|プロンプト|질문|내용|텍스트|프롬프트)"
)
_NUMBER = re.compile(r"[\d\s.,:/+%$€£-]*\d(?:[AP]M|GMT|UTC|[\d\s.,:/+%$€£eETZ-])*")
# Scripts without spaces take about two letters to a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|[^\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+")
_LABEL_WORDS = 3
_SAMPLE_ROWS = 50


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return unicodedata.normalize("NFKC", unquote(name)).casefold()


def key_of(row: Iterable[str], name: str) -> str | None:
    """The row's own spelling of a name. An exact one comes first."""
    return name if name in row else next((key for key in row if fold(key) == fold(name)), None)


def has_column(row: Iterable[str], column: str) -> bool:
    """`QUESTION+ANSWER` names two."""
    return key_of(row, column) is not None or all(key_of(row, part) is not None for part in column.split("+"))


def names_content(names: Iterable[str]) -> bool:
    return not _CONTENT.isdisjoint(map(fold, names))


def names_text(name: str) -> bool:
    """Such as `Review Text`."""
    return bool(_NAME_OF_TEXT.fullmatch(fold(name)))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {})


def folded(turn: Row) -> dict[str, Any]:
    """With keys in one letter case. Datasets give every row every key, with nulls, which are left out."""
    return {fold(key): value for key, value in turn.items() if value is not None}


def is_objects(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def is_conversation(value: Any) -> bool:
    turn = folded(value[0]) if is_objects(value) else {}
    keys = turn.keys()
    if "human" in keys or {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(("content", "value"))):
        return True
    # Under the other keys, a speaker may be a person in a transcript.
    speakers = (str(turn.get(key)).lower() for key in ROLE_KEYS)
    return not keys.isdisjoint(CONTENT_KEYS) and any(each in ROLES or each in ROLE_ALIASES for each in speakers)


def is_number(cell: str) -> bool:
    """Or a date. In a table, they are strings too."""
    return bool(_NUMBER.fullmatch(cell[:40]))


def word_count(text: str) -> int:
    return len(_WORD.findall(text[:1000]))


def is_prose(text: str) -> bool:
    return word_count(text) > _LABEL_WORDS


def sampled(rows: Rows) -> tuple[list[tuple[str, Row]], Rows]:
    """The first rows that hold something, and all the rows."""
    read, sample = [], []
    for where, row in rows:
        read.append((where, row))
        if not all(map(is_blank, row.values())):
            sample.append((where, row))
        if len(sample) == _SAMPLE_ROWS:
            break
    return sample, chain(read, rows)


def _may_be_text(value: Any) -> bool:
    if isinstance(value, list):
        return isinstance(value[0], str) or is_conversation(value)
    return isinstance(value, str) and not is_number(value)


def text_column(sample: Sequence[Row]) -> str | None:
    """The one column of text among numbers, dates and labels, if there is just one."""
    words: dict[str, float] = {}
    for name in dict.fromkeys(chain.from_iterable(sample)):
        values = [row[name] for row in sample if not is_blank(row.get(name))]
        texts = [str(each) for each in values if _may_be_text(each)]
        if len(texts) * 2 > len(values) and fold(name) not in (*SYSTEM, *HISTORY, *TOOLS):
            words[name] = mean(map(word_count, texts))
    # A field that every row repeats, such as a file's description, is not what the rows are there for.
    varying = [name for name in words if any(row.get(name) != sample[0].get(name) for row in sample)] or list(words)
    prose = [name for name in varying if words[name] > _LABEL_WORDS]
    named = [name for name in varying if names_text(name)]
    only = varying if len(varying) == 1 else []
    return next(
        (found[0] for found in (only, prose, [*{*prose} & {*named}] if prose else named) if len(found) == 1), None
    )
