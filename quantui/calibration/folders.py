"""Which reader a file takes, and which files of a folder are its data."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from quantui.calibration import workbook
from quantui.core.errors import QuantUIError
from quantui.core.pictures import SUFFIXES

FileKind = Literal["text", "jsonl", "json", "csv", "workbook", "arrow"]

KINDS: dict[str, FileKind] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys(workbook.SUFFIXES, "workbook"),
    **dict.fromkeys((".parquet", ".arrow"), "arrow"),
}
UNREAD_SUFFIXES = {".xls", ".numbers", ".ods", ".docx", ".doc", ".rtf", ".pdf", ".zip", ".tar", ".zst", ".xz", ".bz2"}
PUBLIC_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".xlsx")
"""What a public app takes. Of the packed kinds, only a workbook can be held to a size before it is read."""
UPLOAD_SUFFIXES = (*PUBLIC_SUFFIXES, *(suffix for suffix in KINDS if suffix not in PUBLIC_SUFFIXES), ".gz")
MAX_FILES = 100_000
_BLANK_BYTES = 64
_ABOUT_THE_DATA = ("readme.md", "license.txt", "license.md", "state.json", "dataset_dict.json", "dataset_info")
_HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def kind_of(path: Path) -> FileKind:
    return KINDS.get(data_suffix(path), "text")


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def has_configs(folder: Path) -> bool:
    """Whether a dataset card says which files make which config and split."""
    card = folder / "README.md"
    return os.path.isfile(card) and bool(re.match(rb"---\s(?s:.*?)^configs:", card.read_bytes(), re.MULTILINE))  # noqa: PTH113


def data_files(folder: Path, split: str | None) -> tuple[list[Path], list[Path]]:
    """The files to read, in order, and those left out: of another split, or of a kind that is not read."""
    files = list(islice(_visible_files(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise QuantUIError(f"{folder} holds over {MAX_FILES:,} files. Give a folder of just the data.")
    data = [path for path in files if data_suffix(path) in KINDS and not _is_blank(path)]
    data = [path for path in data if not path.name.lower().startswith(_ABOUT_THE_DATA)]
    pictures = list(filter(is_picture, files))
    captions = {path.with_suffix(".txt") for path in pictures}
    if captions.issuperset(data):
        data, files = pictures, [path for path in files if path not in captions]
    elif any(kind_of(path) != "text" for path in data):  # Its rows may name them.
        files = [path for path in files if not is_picture(path)]
    if not data:
        raise QuantUIError(
            f"{folder} holds no text, Markdown, JSON, CSV, Excel or Parquet file, nor any picture. Choose another."
        )

    def in_split(*names: str) -> list[Path]:
        word = rf"(?<![a-z])(?:{'|'.join(map(re.escape, names))})(?![a-z])"
        return [path for path in data if _is_of_split(path.relative_to(folder), word, asked=bool(split))]

    chosen = in_split(split or "train")
    if split and not chosen:
        raise QuantUIError(f"No file in {folder} has the split {split!r} in its name. Check it, or leave it out.")
    if not split:
        held_out = in_split(*_HELD_OUT_SPLITS)
        if not (chosen and held_out and len({*chosen, *held_out}) * 2 > len(data)):
            chosen = data
    return chosen, sorted({*files} - {*chosen})


def _is_blank(path: Path) -> bool:
    """Editors save an empty note with a line end or a byte-order mark."""
    return path.stat().st_size < _BLANK_BYTES and not path.read_bytes().removeprefix(BOM_UTF8).strip()


def _is_of_split(path: Path, word: str, asked: bool) -> bool:
    """`wiki.train.raw` and `train_sft-0.parquet` are, but a note named `train-times.md` only if that is asked for."""
    if asked:
        return bool(re.search(word, str(path), re.IGNORECASE))
    ending = r"(?:-\d+-of-\d+|[_-]?data|[_-]?set)?\.\w+(?:\.gz)?" if kind_of(path) == "text" else "[^/]*"
    return bool(re.search(rf"{word}(?:[_-]\w+)?/|{word}{ending}$", path.as_posix(), re.IGNORECASE))


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$")))
        yield from filter(os.path.isfile, paths)
