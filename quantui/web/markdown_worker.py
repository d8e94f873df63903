"""Turns a model's Markdown into HTML in which nothing is live but plain links. Run as a script by `markdown.py`."""

import faulthandler
import json
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_LINK = re.compile(r"(https?://|mailto:).{1,2000}", re.IGNORECASE)
_LINK_TAG = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer nofollow">'
_TEX = re.compile(r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$", re.DOTALL)
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="hl-")
_GROWTH, _SLACK = 60, 10_000  # A link that is defined once and used often, or a wide table, can grow far more.


class _Renderer(RendererHTML):
    """markdown-it calls the method that is named after each token's type."""

    def fence(self, tokens: Sequence[Token], idx: int, *_: Any, **__: Any) -> str:
        return code_html(tokens[idx].content, "".join(tokens[idx].info.split()[:1]))

    code_block = fence

    def link_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        address = str(tokens[idx].attrGet("href"))
        return _LINK_TAG.format(escape(address)) if address else "<a>"

    def image(self, tokens: Sequence[Token], idx: int, *_: Any, **__: Any) -> str:
        """Named and never loaded, since its address alone could carry the conversation away."""
        about = filter(None, (tokens[idx].content, str(tokens[idx].attrGet("src"))))
        return f'<span class="unloaded">Image not loaded: {escape(", ".join(about))}</span>'

    def heading_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        return f'<h4 class="{tokens[idx].tag}">'  # Below the page's own.

    def heading_close(self, *_: Any) -> str:
        return "</h4>"

    def table_open(self, *_: Any) -> str:
        return '<div class="wide" tabindex="0"><table>'

    def table_close(self, *_: Any) -> str:
        return "</table></div>"


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.fullmatch(url))


def _tex(state: StateInline, silent: bool) -> bool:
    """A formula stays as it was written. Markdown would take its backslashes and its stars."""
    if not (found := _TEX.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("code_inline", "code", 0).content = found[0]
    state.pos = found.end()
    return True


_PARSER = _Parser("commonmark", {"html": False, "breaks": True}, renderer_cls=_Renderer)
_PARSER.enable(["table", "strikethrough"]).inline.ruler.before("escape", "tex", _tex)


@lru_cache(64)  # A growing reply is drawn again and again, and its earlier blocks do not change.
def code_html(code: str, language: str) -> str:
    lexer = _lexer(language.lower())
    body = pygments.highlight(code, lexer, _FORMATTER) if lexer else escape(code)
    body = body.removesuffix("\n")
    return (
        f'<div class="code"><div class="code-head"><span>{escape(language[:40])}</span>'
        '<button type="button" data-clip-code aria-label="Copy the code">Copy</button></div>'
        f'<pre tabindex="0"><code>{body}</code></pre></div>'
    )


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    if language == "raw":  # It reads Pygments' own format, and would show other text than it is given.
        return None
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def to_html(text: str, language: str | None) -> str | None:
    """With a `language`, all of it is code. None if the result is too large to show."""
    html = _PARSER.render(text) if language is None else code_html(text, language)
    return html if len(html) <= _GROWTH * len(text) + _SLACK else None


def _serve(seconds: float) -> None:
    for line in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)  # Its thread needs no GIL, which a regex holds.
        html = to_html(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(html), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
