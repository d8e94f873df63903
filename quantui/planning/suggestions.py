"""Models to offer for what has been typed so far: a few to begin with, the Hub's, folders or GGUF files."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelInfo

from quantui.core.paths import typed_path, unquote
from quantui.sources.folders import HubFolder
from quantui.sources.gguf_files import models_among
from quantui.sources.hub import download_first, search_models

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_MODELS, _MOST_FOLDERS = 8, 40
_PATH = re.compile(r"[/\\~.]|[A-Za-z]:[/\\]")
_CHOOSING = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/[\w.-]+):(.*)", re.ASCII)


@dataclass(frozen=True)
class Offer:
    name: str
    parameters: int | None = None
    note: str = ""
    is_model: bool = True
    """Otherwise a folder to look in."""


@dataclass(frozen=True)
class Offers:
    title: str
    items: list[Offer]


_FIRST = [
    Offer(DEMO_MODEL, 135_000_000, "The quickest to try"),
    Offer("HuggingFaceTB/SmolLM2-360M-Instruct", 362_000_000, "Small, and more able"),
    Offer("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1_711_000_000, "Holds a useful conversation"),
]


def offers_for(typed: str, folders: bool) -> Offers:
    """What is typed as a path is never sent to the Hub."""
    text = unquote(typed)
    if not text:
        return Offers("Good first models", _FIRST)
    if _PATH.match(text) or (folders and os.path.isdir(text.rpartition("/")[0] or text)):  # noqa: PTH112
        return _folders(text) if folders else Offers("On the Hub", [])
    if "://" in text or len(text) < 2:
        return Offers("", [])
    if repo := _CHOOSING.fullmatch(text):
        return _gguf_on_hub(repo[1], repo[2])
    return Offers("On the Hub", list(map(_hub_model, search_models(text, _MOST_MODELS))))


def _gguf_on_hub(repo: str, start: str) -> Offers:
    tags = models_among(HubFolder(repo, download_first(repo, None, ())).files())
    items = [Offer(f"{repo}:{tag}", note="GGUF") for tag in tags if start.casefold() in tag.casefold()]
    return Offers(f"In {repo}", items[:_MOST_FOLDERS])


def _hub_model(info: ModelInfo) -> Offer:
    note = f"{info.downloads or 0:,} downloads{', needs a token' if info.gated else ''}"
    return Offer(info.id, info.safetensors.total if info.safetensors else None, note)


def _folders(text: str) -> Offers:
    path = typed_path(text).absolute()
    folder, start = (path, "") if os.path.isdir(path) else (path.parent, path.name.casefold())  # noqa: PTH112
    inside: list[Path] = []
    files: list[str] = []
    with suppress(OSError, ValueError):  # Half a path, or one that may not be read, offers nothing.
        names = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
        shown = (name for name in names if name.casefold().startswith(start) and (start or name[0] != "."))
        inside = [folder / name for name in shown][:_MOST_FOLDERS]
        models = models_among(entry.name for entry in os.scandir(folder) if entry.is_file())
        files = [parts[0] for parts in models.values() if parts[0].casefold().startswith(start)][:_MOST_FOLDERS]
    items = [_folder(each) for each in ([folder] * (not start and _folder(folder).is_model) + inside)]
    items += [Offer(str(folder / name), note="GGUF") for name in files]
    if folder.parent != folder:
        items.insert(0, Offer(os.path.join(folder.parent, ""), note="Up one folder", is_model=False))  # noqa: PTH118
    return Offers(f"In {folder}", items)


def _folder(path: Path) -> Offer:
    if any(os.path.isfile(path / name) for name in ("config.json", "adapter_config.json")):  # noqa: PTH113
        return Offer(str(path), note="Model")
    return Offer(os.path.join(path, ""), is_model=False)  # noqa: PTH118
