"""Which reader a file takes, and which files of a folder are its data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from quantui.errors import QuantUIError

FileKind = Literal["text", "jsonl", "json", "csv", "arrow"]

KINDS: dict[str, FileKind] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".rst": "text",
    ".raw": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "arrow",
    ".arrow": "arrow",
}
UNREAD_SUFFIXES = {".xlsx", ".xls", ".ods", ".docx", ".doc", ".rtf", ".pdf", ".zip", ".tar", ".zst", ".xz", ".bz2"}
MAX_FILES = 100_000
_ABOUT_THE_DATA = {"readme.md", "license.txt", "license.md", "state.json", "dataset_dict.json"}


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def has_configs(folder: Path) -> bool:
    """Whether a dataset card says which files make which config and split."""
    card = folder / "README.md"
    return os.path.isfile(card) and bool(re.match(rb"---\s(?s:.*?)^configs:", card.read_bytes(), re.MULTILINE))  # noqa: PTH113


def data_files(folder: Path, split: str | None) -> tuple[list[Path], list[Path]]:
    """The files to read, in order, and those left out: of another split, or of a kind that is not read."""
    files: list[Path] = []
    for path in _visible_files(folder):
        if len(files) == MAX_FILES:
            raise QuantUIError(f"{folder} holds over {MAX_FILES:,} files. Give a folder of just the calibration data.")
        if path.name.lower() not in _ABOUT_THE_DATA and not path.name.startswith("dataset_info"):
            files.append(path)
    data = [path for path in files if data_suffix(path) in KINDS and path.stat().st_size]
    if not data:
        raise QuantUIError(f"{folder} holds no text, Markdown, JSON, CSV or Parquet file. Choose another folder.")

    def in_split(*names: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, names))})(?![a-z])", re.IGNORECASE)
        return [path for path in data if word.search(str(path.relative_to(folder)))]

    chosen = in_split(split or "train")
    if split and not chosen:
        raise QuantUIError(f"No file in {folder} has the split {split!r} in its name. Check it, or leave it out.")
    if not split and not (chosen and in_split("test", "validation", "valid", "val", "dev", "eval")):
        chosen = data
    return chosen, sorted({*files} - {*chosen})


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$")))
        yield from filter(os.path.isfile, paths)
