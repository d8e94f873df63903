"""Ollama's Modelfile."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

MODELFILE = "Modelfile"
_PARAMETERS = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}
_SIZE_IN_NAME = re.compile(r"-([^-]+)(?:-\d{5}-of-\d{5})?\.gguf$")


def modelfile_name(size: str) -> str:
    """For one of a result's several sizes."""
    return f"{MODELFILE}.{size}"


def modelfile_of(gguf: Path) -> Path:
    """That of its size, or else the folder's only one. It may not exist."""
    size = _SIZE_IN_NAME.search(gguf.name)
    own = gguf.with_name(modelfile_name(size[1]) if size else MODELFILE)
    return own if own.exists() else gguf.with_name(MODELFILE)


def is_projector(name: str) -> bool:
    """Whether a GGUF file holds a vision tower, which serves every size of its model."""
    return name.startswith("mmproj-")


def projectors_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.gguf") if is_projector(path.name) and path.is_file())


def modelfile_settings(template: str | None, stops: Iterable[str], sampling: Mapping[str, Any]) -> str:
    """All that follows the FROM line. `sampling` has the names of `Sampling`."""
    lines = [f'TEMPLATE """{template}"""'] if template else []
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in dict.fromkeys(stops) if can_hold(stop)]
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}" for name, value in sampling.items()]
    return "".join(f"{line}\n" for line in lines)


def can_hold(text: str) -> bool:
    """A Modelfile has no escapes: a value ends at the first line that ends in its quotes."""
    return bool(text) and '"""' not in text and all(each.isprintable() or each in "\n\t" for each in text)


def _quoted(text: str) -> str:
    quotes = '"""' if '"' in text else '"'
    return quotes + text + quotes
