"""What a calibration source names, and a cheap check that it can be read."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from quantui.calibration import dataset, rows
from quantui.calibration.text import read_chunks
from quantui.errors import QuantUIError
from quantui.paths import typed_path, unquote

Kind = Literal["text", "jsonl", "folder", "hub"]

_SETTINGS = ("config", "split", "column")
_SETTINGS_OF: dict[Kind, tuple[str, ...]] = {"text": (), "jsonl": ("column",), "folder": _SETTINGS, "hub": _SETTINGS}
_LAST_SETTING = re.compile(r"(.*),\s*(\w+)\s*=([^,]*)", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(rf"(?:https?://)?(?:huggingface|hf)\.co/datasets/({_HUB_NAME.pattern})/?", re.ASCII)
_JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow"}
_FILE_SUFFIXES = {".txt", ".text", ".md", ".raw", ".gz", ".zip"} | _JSONL_SUFFIXES | _TABLE_SUFFIXES
_PREFLIGHT_CHUNKS, _PREFLIGHT_ROWS = 64, 2_000


@dataclass(frozen=True)
class Source:
    kind: Kind
    name: str
    """A path, or a Hub dataset's owner/name."""
    config: str | None = None
    split: str | None = None
    column: str | None = None

    def documents(self) -> Iterator[rows.Document]:
        """For every kind but plain text, which is one long document."""
        if self.kind == "jsonl":
            return rows.documents(rows.jsonl_rows(Path(self.name)), self.column, self.name)
        return rows.documents(dataset.stream_rows(self.name, self.config, self.split), self.column, self.name)


def check_sources(sources: Sequence[str]) -> None:
    """Reads the start of each file and asks the Hub about each dataset, without importing torch or datasets."""
    for source in map(parse_source, sources):
        if source.kind == "text":
            deque(islice(read_chunks(Path(source.name)), _PREFLIGHT_CHUNKS), maxlen=0)
        elif source.kind == "jsonl":
            deque(islice(source.documents(), _PREFLIGHT_ROWS), maxlen=0)
        elif source.kind == "hub":
            dataset.require_on_hub(source.name)


def parse_source(typed: str) -> Source:
    """`PATH` or `owner/name`, then any of `,config=...`, `,split=...` and `,column=...`."""
    name, settings = unquote(typed), {}
    while not _exists(name) and (match := _LAST_SETTING.fullmatch(name)):  # a file's name may hold commas too
        name, key = unquote(match[1]), match[2].lower()
        if key in settings:
            raise QuantUIError(f"The calibration source {typed!r} sets {key} twice. Keep one.")
        settings[key] = unquote(match[3])
    if not name:
        raise QuantUIError("A calibration source is blank. Give a file or a Hub dataset, or leave the source out.")

    kind, name = _locate(name, names_dataset="config" in settings or "split" in settings)
    for key in settings:
        if key not in _SETTINGS_OF[kind]:
            remedy = f"It takes {', '.join(_SETTINGS_OF[kind])}." if _SETTINGS_OF[kind] else "Remove it."
            raise QuantUIError(f"The setting {key!r} does not apply to the calibration source {name}. {remedy}")
    return Source(kind, name, **{key: value or None for key, value in settings.items()})


def _locate(name: str, names_dataset: bool) -> tuple[Kind, str]:
    path = typed_path(name)
    suffix = path.suffix.lower()
    if _exists(name):
        if path.is_dir():
            return "folder", str(path.resolve())  # absolute, or datasets takes "text" and "json" for its builders
        if not path.is_file():
            raise QuantUIError(f"{path} is a pipe or a device, which cannot be read twice. Save the text to a file.")
        if suffix in _TABLE_SUFFIXES:
            raise QuantUIError(f"{path} is a table, not text or JSONL. Put it in a folder of its own and give that.")
        return "jsonl" if suffix in _JSONL_SUFFIXES else "text", str(path)
    if page := _HUB_PAGE.fullmatch(name):
        return "hub", page[1]
    looks_like_file = suffix in _FILE_SUFFIXES or _exists(str(path.parent))
    if _HUB_NAME.fullmatch(name) and (names_dataset or not looks_like_file):
        return "hub", name
    hint = " A Hub dataset is written owner/name." if not suffix and len(path.parts) == 1 else ""
    raise QuantUIError(f"There is no calibration file or folder at {path.absolute()}. Check the path.{hint}")


def _exists(name: str) -> bool:
    # Unlike Path.exists, this does not raise on a name that is too long or a folder that we may not enter.
    return bool(name) and os.path.exists(typed_path(name))  # noqa: PTH110
