"""What a calibration source names, and a cheap check that it can be read."""

import math
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote as unquote_url

from quantui.calibration import dataset, files, folders, rows
from quantui.calibration.conversations import as_paragraphs
from quantui.calibration.delimited import delimited_rows
from quantui.calibration.text import read_chunks
from quantui.errors import QuantUIError
from quantui.paths import typed_path, unquote

Kind = folders.FileKind | Literal["folder", "hub"]

MAX_SOURCES = 64
MAX_SCORING_CHARACTERS = 16_000_000
_SCORING_CHARACTERS_PER_TOKEN = 32  # Several times what a token takes, so that the windows lie apart.
_DATASET_SETTINGS = ("config", "split", "column", "weight")
_SETTINGS_OF = {"text": ("weight",), "folder": _DATASET_SETTINGS, "hub": (*_DATASET_SETTINGS, "file")}
_LAST_SETTING = re.compile(r"(.*),\s*(\w+)\s*=([^,]*)", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)datasets/(?P<name>{_HUB_NAME.pattern})"
    r"(?:/viewer/(?P<config>[^/?#]+)(?:/(?P<split>[^/?#]+))?|/(?:blob|resolve)/main/(?P<file>[^?#]+)|/viewer|/tree/main)?"
    r"/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_MAX_TYPED = 8_192
_PREFLIGHT_CHUNKS, _PREFLIGHT_ROWS = 64, 2_000
_FILE_CHUNKS = 256  # A text file in a folder is one document, cut after 16 million characters.


@dataclass(frozen=True)
class Source:
    kind: Kind
    name: str
    """A path, or a Hub dataset's owner/name."""
    config: str | None = None
    split: str | None = None
    column: str | None = None
    file: str | None = None
    weight: float = 1.0

    @property
    def needs_datasets(self) -> bool:
        """Whether the `datasets` library reads it, which takes seconds to import and imports torch."""
        return self.kind == "hub" or (self.kind == "folder" and bool(self.config or folders.has_configs(self.path)))

    @property
    def path(self) -> Path:
        return Path(self.name)

    def documents(self) -> Iterator[rows.Document]:
        if self.needs_datasets:
            found = dataset.stream_rows(self.name, self.config, self.split, self.file, on_hub=self.kind == "hub")
            return rows.documents(found, self.column, self.name)
        paths = folders.data_files(self.path, self.split)[0] if self.kind == "folder" else [self.path]
        return chain.from_iterable(_file_documents(path, self.column) for path in paths)

    def left_out(self) -> list[Path]:
        """The files of a folder that are not read."""
        return folders.data_files(self.path, self.split)[1] if self.kind == "folder" and not self.needs_datasets else []


def _file_documents(path: Path, column: str | None) -> Iterator[rows.Document]:
    kind = folders.KINDS.get(folders.data_suffix(path), "text")
    if kind == "text":
        chunks = read_chunks(path)
        return iter(lambda: "".join(islice(chunks, _FILE_CHUNKS)), "")
    return rows.documents(file_rows(path, column), column, str(path))


def file_rows(path: Path, column: str | None = None) -> rows.Rows:
    """Of a JSON, JSONL, CSV, TSV or Parquet file. `column` helps to find a table's header under a title."""
    kind = folders.KINDS.get(folders.data_suffix(path))
    if kind == "csv":
        return delimited_rows(path, column)
    return {"json": files.json_rows, "arrow": files.arrow_rows}.get(str(kind), files.jsonl_rows)(path)


def check_sources(sources: Sequence[str], purpose: str = "calibration") -> None:
    """Reads the start of each file and asks the Hub about each dataset, without importing torch or datasets."""
    if len(sources) > MAX_SOURCES:
        raise QuantUIError(f"{len(sources):,} calibration sources are over the limit of {MAX_SOURCES}. Use a folder.")
    for source in (parse_source(typed, purpose) for typed in sources):
        if source.kind == "text":
            deque(islice(read_chunks(source.path), _PREFLIGHT_CHUNKS), maxlen=0)
        elif source.kind == "hub":
            dataset.require_on_hub(source.name, purpose)
        elif not source.needs_datasets:
            deque(islice(source.documents(), _PREFLIGHT_ROWS), maxlen=0)


def read_passage(typed: str | Path, tokens: int) -> tuple[str, list[str]]:
    """A source's name, and the pieces of one text from which to take this many tokens for scoring.

    That is all of a text file, within a limit, but only the first rows of anything else.
    """
    check_sources([str(typed)], "scoring")
    source, characters = parse_source(str(typed)), MAX_SCORING_CHARACTERS
    if source.kind == "text":
        pieces = read_chunks(source.path)
    else:
        characters = min(characters, tokens * _SCORING_CHARACTERS_PER_TOKEN)
        pieces = (
            f"{each.rstrip(chr(10))}\n\n" if isinstance(each, str) else as_paragraphs(each)
            for each in source.documents()
        )
    name, taken = source.name if source.kind == "hub" else source.path.name, list[str]()
    for piece in pieces:
        if characters <= 0:
            return f"the start of {name}", taken
        taken.append(piece)
        characters -= len(piece)
    return name, taken


def parse_source(typed: str, purpose: str = "calibration") -> Source:
    """`PATH` or `owner/name`, then any settings, such as `,split=train,weight=2`."""
    if len(typed) > _MAX_TYPED:
        raise QuantUIError(f"That {purpose} source is too long to be a name. Save the text to a file, and give that.")
    name = unquote(typed)
    settings: dict[str, Any] = {}
    while not _exists(name) and (match := _LAST_SETTING.fullmatch(name)):  # a file's name may hold commas too
        name, key = unquote(match[1]), match[2].lower()
        if key in settings:
            raise QuantUIError(f"The {purpose} source {typed!r} sets {key} twice. Keep one.")
        settings[key] = unquote(match[3])
    if not name:
        raise QuantUIError(f"A {purpose} source is blank. Give a file or a Hub dataset, or leave the source out.")

    kind: Kind = "hub"
    if page := _HUB_PAGE.fullmatch(name):
        settings = {
            key: unquote_url(value) for key, value in page.groupdict().items() if value and key != "name"
        } | settings
        name = page["name"]
    else:
        kind, name = _locate(name, purpose, names_dataset=not settings.keys().isdisjoint(("config", "split", "file")))
    allowed = _SETTINGS_OF.get(kind, ("column", "weight"))
    for key in settings:
        if key not in allowed:
            raise QuantUIError(
                f"The setting {key!r} does not apply to the {purpose} source {name}. It takes {', '.join(allowed)}."
            )
    weight = _weight(settings.pop("weight", "1"), name)
    return Source(kind, name, **{key: value or None for key, value in settings.items()}, weight=weight)


def _weight(typed: str, name: str) -> float:
    try:
        weight = float(typed.removesuffix("%"))
    except ValueError:
        weight = math.nan
    if not 1e-6 <= weight <= 1e6:
        raise QuantUIError(f"The weight of {name} cannot be {typed!r}. Give a number above 0, such as 2 or 0.5.")
    return weight


def _locate(name: str, purpose: str, names_dataset: bool) -> tuple[Kind, str]:
    if "://" in name and not name.startswith("file:"):
        raise QuantUIError(
            f"{name!r:.200} is not the address of a Hub dataset's main branch. Write owner/name, or download the file."
        )
    path = typed_path(name)
    suffix = folders.data_suffix(path)
    if _exists(name):
        if path.is_dir():
            return "folder", str(path.resolve())  # absolute, or datasets takes "text" and "json" for its builders
        if not path.is_file():
            raise QuantUIError(f"{path} is a pipe or a device, which cannot be read twice. Save the text to a file.")
        if suffix in folders.UNREAD_SUFFIXES:
            raise QuantUIError(f"{path} is a {suffix} file, which is not read. Unpack it, or export it as text or CSV.")
        return folders.KINDS.get(suffix, "text"), str(path)
    looks_like_file = suffix in {*folders.KINDS, *folders.UNREAD_SUFFIXES} or _exists(str(path.parent))
    if _HUB_NAME.fullmatch(name) and (names_dataset or not looks_like_file):
        return "hub", name
    hint = " A Hub dataset is written owner/name." if not suffix and len(path.parts) == 1 else ""
    raise QuantUIError(f"There is no {purpose} file or folder at {path.absolute()}. Check the path.{hint}")


def _exists(name: str) -> bool:
    # Unlike Path.exists, this does not raise on a name that is too long or a folder that we may not enter.
    return bool(name) and os.path.exists(typed_path(name))  # noqa: PTH110
