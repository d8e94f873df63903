"""What a source of text names, the documents in it, and a cheap check that it can be read."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote as unquote_url

from quantui.calibration import dataset, files, folders, rows
from quantui.calibration.columns import Rows
from quantui.calibration.delimited import delimited_rows
from quantui.calibration.notes import Notes, listed
from quantui.calibration.picture_cells import picture_folders
from quantui.calibration.picture_turns import picture_file
from quantui.calibration.text import read_chunks
from quantui.calibration.workbook import workbook_rows
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.paths import typed_path, unquote

Kind = folders.FileKind | Literal["folder", "hub"]

MAX_SOURCES = 64
_DATASET_SETTINGS = ("config", "split", "column", "weight")
_SETTINGS_OF: dict[str, tuple[str, ...]] = {
    "folder": (*_DATASET_SETTINGS, "pictures"),
    "hub": (*_DATASET_SETTINGS, "file"),
}
_SETTINGS_OF["text"] = ("column", "weight")
_LAST_SETTING = re.compile(r"(.*),\s*(\w+)\s*=(.*)", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)datasets/(?P<name>{_HUB_NAME.pattern})"
    r"(?:/viewer/(?P<config>[^/?#]+)(?:/(?P<split>[^/?#]+))?|/(?:blob|resolve)/main/(?P<file>[^?#]+)|/viewer|/tree/main)?"
    r"/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_MAX_TYPED = 8_192
_ROWS_READ, _BYTES_READ = 2_000, 4_000_000
_BYTES_PER_MESSAGE = 20  # What a chat template adds.
_MAX_PARTS = 32  # Each holds a file open.
_FILE_CHUNKS = 256  # A text file in a folder is one document, cut after 16 million characters.


@dataclass(frozen=True)
class TextSource:
    kind: Kind
    name: str
    """A path, or a Hub dataset's owner/name."""
    config: str | None = None
    split: str | None = None
    column: str | None = None
    file: str | None = None
    weight: float = 1.0
    pictures: str | None = None
    """The folder of the pictures that its rows name, if they are not beside its file."""

    @property
    def needs_datasets(self) -> bool:
        """Whether the `datasets` library reads it, which takes seconds to import and imports torch."""
        return self.kind == "hub" or (self.kind == "folder" and bool(self.config or folders.has_configs(self.path)))

    @property
    def path(self) -> Path:
        return Path(self.name)

    def documents(self, notes: Notes) -> Iterator[rows.Document]:
        return chain.from_iterable(self.parts(1, notes))

    def parts(self, most: int, notes: Notes) -> list[Iterator[rows.Document]]:
        """The documents in up to `most` runs of files, so that a reader of a few can take some from all over."""
        if self.needs_datasets:
            found = dataset.stream_rows(self.name, self.config, self.split, self.file, on_hub=self.kind == "hub")
            return [
                rows.documents(
                    found,
                    self.column,
                    self.name,
                    notes,
                    () if self.kind == "hub" else self._folders(self.path / "README.md"),
                )
            ]
        paths, left_out = folders.data_files(self.path, self.split) if self.kind == "folder" else ([self.path], [])
        if left_out:
            notes.remark(
                f"Of the files in {self.name}, {listed(path.name for path in left_out)} "
                f"{'is' if len(left_out) == 1 else 'are'} left out: empty, of another split, about the data, "
                "or not text, Markdown, JSON, CSV, Excel or Parquet."
            )
        count = min(len(paths), most, _MAX_PARTS)
        runs = (paths[len(paths) * part // count : len(paths) * (part + 1) // count] for part in range(count))
        return [chain.from_iterable(self._file_documents(path, notes) for path in run) for run in runs]

    def _file_documents(self, path: Path, notes: Notes) -> Iterator[rows.Document]:
        if self.kind == "folder" and folders.is_picture(path):
            return iter([picture_file(path, notes)])
        if folders.kind_of(path) == "text":
            chunks = read_chunks(path, notes)
            return iter(lambda: "".join(islice(chunks, _FILE_CHUNKS)), "")
        return rows.documents(file_rows(path, self.column, notes), self.column, str(path), notes, self._folders(path))

    def _folders(self, file: Path) -> tuple[Path, ...]:
        return picture_folders(file, self.path, typed_path(self.pictures) if self.pictures else None)


def file_rows(path: Path, column: str | None, notes: Notes) -> Rows:
    """Of any file but plain text. `column` helps to find a table's header under a title."""
    match folders.kind_of(path):
        case "csv":
            return delimited_rows(path, column, notes)
        case "workbook":
            return workbook_rows(path, column, notes)
        case "json":
            return files.json_rows(path, notes)
        case "arrow":
            return files.arrow_rows(path)
        case _:
            return files.jsonl_rows(path, notes)


@dataclass(frozen=True)
class CheckedSource:
    source: TextSource
    size: int | None
    """About how many bytes of text it holds. None if it was not read to its end."""
    notes: list[str]


def check_sources(sources: Sequence[str], purpose: str = "calibration") -> list[CheckedSource]:
    """Reads the start of each file, and asks the Hub about each dataset, without importing torch or datasets."""
    if len(sources) > MAX_SOURCES:
        fewer = remedy(command="Use a folder.", page="Join them into fewer files.")
        raise QuantUIError(f"{len(sources):,} calibration sources are over the limit of {MAX_SOURCES}. {fewer}")
    return [_check(parse_source(typed, purpose), purpose) for typed in sources]


def _check(source: TextSource, purpose: str) -> CheckedSource:
    if source.kind == "hub":
        dataset.require_on_hub(source.name, purpose)
    if source.needs_datasets:
        return CheckedSource(source, None, [])
    notes, size = Notes(), 0
    if source.kind == "text" and source.column:
        notes.remark(f"{source.name} is read as plain text, which has no columns.")
    documents = read_chunks(source.path, notes) if source.kind == "text" else source.documents(notes)
    for document in islice(documents, _ROWS_READ):
        if not isinstance(document, str) and document.pictures:  # Only the model knows how many tokens they take.
            return CheckedSource(source, None, notes.sentences(source.name))
        if (size := size + _bytes(document)) > _BYTES_READ:
            break
    whole = next(documents, None) is None
    return CheckedSource(source, size if whole else None, notes.sentences(source.name))


def _bytes(document: rows.Document) -> int:
    if isinstance(document, str):
        return len(document.strip().encode())
    values = [document.tools or "", *(value for message in document.messages for value in message.values())]
    size = sum(len(str(value).encode(errors="replace")) for value in values)
    return size + _BYTES_PER_MESSAGE * len(document.messages)


def parse_source(typed: str, purpose: str = "calibration") -> TextSource:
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
    allowed = _SETTINGS_OF.get(kind, ("column", "weight", "pictures"))
    for key in settings:
        if key not in allowed:
            raise QuantUIError(
                f"The setting {key!r} does not apply to the {purpose} source {name}. It takes {', '.join(allowed)}."
            )
    weight = _weight(settings.pop("weight", "1"), name)
    return TextSource(kind, name, **{key: value or None for key, value in settings.items()}, weight=weight)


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
            raise QuantUIError(
                f"{path} is a {suffix} file, which is not read. Unpack it, or export it as text, CSV or .xlsx."
            )
        return folders.kind_of(path), str(path)
    looks_like_file = suffix in {*folders.KINDS, *folders.UNREAD_SUFFIXES} or _exists(str(path.parent))
    if _HUB_NAME.fullmatch(name) and (names_dataset or not looks_like_file):
        return "hub", name
    hint = " A Hub dataset is written owner/name." if not suffix and len(path.parts) == 1 else ""
    raise QuantUIError(f"There is no {purpose} file or folder at {path.absolute()}. Check the path.{hint}")


def _exists(name: str) -> bool:
    # Unlike Path.exists, this does not raise on a name that is too long or a folder that we may not enter.
    return bool(name) and os.path.exists(typed_path(name))  # noqa: PTH110
