"""A Hub model's name and revision, as people type or paste them."""

import re
from urllib.parse import unquote as unquote_url

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote

_NAME = r"\w[\w.-]{0,95}(?:/[\w.-]{1,96})?"
_TYPED = re.compile(rf"(?P<name>{_NAME})/?(?:@(?P<revision>[^\s@]+))?", re.ASCII)
_HOST = r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)"
_PAGE = re.compile(
    rf"{_HOST}(?P<name>{_NAME}?)"
    r"(?:/(?:tree|blob|resolve|commits?)/(?P<revision>refs/\w+/[^/?#]+|[^/?#]+)(?:/[^?#]*)?|/discussions.*)?/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_FILE = r"(?P<file>[^?#:@]+\.gguf)"
_ONE_GGUF = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"(?P<repo>{_HOST}{_NAME}/(?:blob|resolve)/(?:refs/\w+/)?[^/?#]+)/{_FILE}(?P<at>)(?:[?#].*)?",
        rf"(?P<repo>{_HOST}?\w[\w.-]*/[\w.-]+)/{_FILE}(?P<at>@[^\s@]+)?",
        rf"(?P<repo>{_HOST}?\w[\w.-]*/[\w.-]+):(?P<file>\w[\w.+-]*)(?P<at>@[^\s@]+)?",
    )
]
_NOT_A_MODEL = re.compile(rf"{_HOST}(dataset|space|collection)s/.*", re.IGNORECASE)


def is_address(typed: str) -> bool:
    return bool(_PAGE.fullmatch(split_gguf_choice(typed)[0]))


def split_gguf_choice(typed: str) -> tuple[str, str | None]:
    """The rest, and the tag or the file, of `owner/model:Q4_K_M`, `owner/model/file.gguf` or that file's address."""
    typed = unquote(typed)
    match = next(filter(None, (pattern.fullmatch(typed) for pattern in _ONE_GGUF)), None)
    if not match or re.fullmatch(rf"{_HOST}[^/]*", match["repo"]):  # The repo's own name may end in .gguf.
        return typed, None
    return match["repo"] + (match["at"] or ""), unquote_url(match["file"])


def split_hub_name(typed: str) -> tuple[str, str | None] | None:
    """The name and any revision in `owner/model`, `owner/model@v2` or the address of one of the model's pages."""
    typed = unquote(typed)
    if other := _NOT_A_MODEL.fullmatch(typed):
        raise QuantUIError(
            f"That address is of a {other[1].lower()}, not a model. Give a model's page, or owner/model."
        )
    match = _PAGE.fullmatch(typed) or _TYPED.fullmatch(typed)
    return match and (match["name"], match["revision"] and unquote_url(match["revision"]))


def clean_revision(revision: str | None) -> str | None:
    """It becomes a file's name in the cache."""
    typed = unquote(revision or "")
    if typed and (".." in typed or not re.fullmatch(r"\w[\w.+=@/-]{0,199}", typed)):
        raise QuantUIError(f"{typed!r:.80} is not a revision. Give a branch, a tag or a commit.")
    return typed or None
