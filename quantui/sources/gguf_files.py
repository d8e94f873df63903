"""Which of a folder's GGUF files are models, which are parts of one, and which one a tag such as Q4_K_M names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_header import SUFFIX

DEFAULT_TAG = "Q4_K_M"
"""Of several, the one that llama.cpp and Ollama take too."""
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_TYPE = r"(?<![a-z\d])([it]?q\d|b?f(16|32)|\w\wfp4)"
# A vision tower, a draft head, or an importance matrix. A model that was made with one names its type too.
_NO_MODEL = re.compile(rf"\.|mtp-|.*mmproj|(?!.*{_TYPE}).*imatrix", re.IGNORECASE)
_BREAK = r"(?:[-/]|(?<!\d)\.|\.(?!\d))"  # Not the point in 1.5GB.
_LISTED = 40


def part_names(name: str) -> list[str]:
    """Of the split file that this is a part of, in order. A whole file is its only part."""
    if not (part := _PART.fullmatch(name)) or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05d}-of-{part['count']}{part['suffix']}" for number in numbers]


def parts_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def models_among(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's parts, under the shortest ending of its name that tells it from the others."""
    files = (name for name in names if name.lower().endswith(SUFFIX) and not _NO_MODEL.match(PurePosixPath(name).name))
    firsts = {stem_of(name): name for name in sorted(files, reverse=True)}

    def tag(stem: str) -> str:
        endings = (stem[found.end() :] for found in reversed(list(re.finditer(_BREAK, stem))))
        return next((ending for ending in endings if ending and _named(ending, firsts) == [stem]), stem)

    return {tag(stem): part_names(firsts[stem]) for stem in sorted(firsts)}


def choose_tag(models: dict[str, list[str]], typed: str | None, folder: str, has_default: bool = True) -> str:
    """The key of `models` that was meant."""
    tags = {stem_of(parts[0]): tag for tag, parts in models.items()}
    wanted = typed or (DEFAULT_TAG if has_default and len(tags) > 1 else None)
    if len(found := _named(wanted, tags) if wanted else list(tags)) == 1:
        return tags[found[0]]
    choices = [tags[stem] for stem in found or tags]
    listed = ", ".join(choices[:_LISTED]) + " and more" * (len(choices) > _LISTED)
    fault = f"holds {len(tags)} GGUF models"
    if typed:
        fault = f"has {len(found) or 'no'} GGUF models named {typed!r:.80}"
    raise QuantUIError(f"{folder} {fault}. Choose one of {listed:.2000}, as in {folder}:{choices[0]:.200}.")


def stem_of(name: str) -> str:
    """Without the part's number and the suffix."""
    return part["stem"] if (part := _PART.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


def _named(tag: str, stems: Collection[str]) -> list[str]:
    """Those that are the tag, or else end with it, or else hold it. Q2_K never names Q2_K_S."""
    word = re.escape(tag)
    for pattern in (rf"^{word}$", rf"{_BREAK}{word}$", rf"(?:^|_|{_BREAK}){word}(?:$|{_BREAK})"):
        if found := [stem for stem in stems if re.search(pattern, stem, re.IGNORECASE)]:
            return found
    return []
