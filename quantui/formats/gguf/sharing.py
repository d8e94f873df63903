"""A GGUF file as others get it. Version 0.1.0 named the file, and the model in it, after the source's folder."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from gguf import LlamaFileType

from quantui.formats.gguf.general import generic_name
from quantui.formats.gguf.modelfile import modelfile_of, projectors_in
from quantui.formats.sharing import SharedFile
from quantui.sources.gguf_header import ALIGNMENT, SUFFIX, read_gguf_header
from quantui.sources.local_names import holds_path
from quantui.sources.side_files import is_stray_link

# The model's own text, where a slash means nothing.
_TEXT = re.compile(r'^(?:TEMPLATE|PARAMETER stop) (?:""".*?"""|[^\n]*)', re.MULTILINE | re.DOTALL)
_FILE_LINE = re.compile(r"^[ \t]*(?:FROM|ADAPTER)[ \t]+(?:\./)?(.*)", re.MULTILINE | re.IGNORECASE)


def shared_gguf(parts: Sequence[Path], hub_name: str | None) -> dict[str, SharedFile]:
    """One model's files, with its Modelfile and any vision tower."""
    path, folder = parts[0], parts[0].parent
    name, file = _without_local_name(path, hub_name) or (path.name, SharedFile(path=path))
    others = [*parts[1:], *(each for each in projectors_in(folder) if not is_stray_link(folder, each.name))]
    files = {name: file} | {each.name: SharedFile(path=each) for each in others}
    modelfile = modelfile_of(path)
    own = modelfile.read_bytes() if modelfile.is_file() and not is_stray_link(folder, modelfile.name) else b""
    if not _names_only(own.decode(errors="replace"), path.name, {each.name for each in others}):
        return files
    return files | {modelfile.name: SharedFile(own.replace(path.name.encode(), name.encode()))}


def _names_only(modelfile: str, first: str, others: set[str]) -> bool:
    """Whether it is for these files beside it, and holds no other path."""
    settings = _TEXT.sub("", modelfile)
    named = [name.strip() for name in _FILE_LINE.findall(settings)]
    return [name for name in named if name not in others] == [first] and not holds_path(_FILE_LINE.sub("", settings))


def _without_local_name(path: Path, hub_name: str | None) -> tuple[str, SharedFile] | None:
    """The new name and content, or None if the file can go as it is."""
    header = read_gguf_header(path)
    old = header.keys.get("general.name")
    if "general.type" in header.keys or not isinstance(old, str):  # Which 0.1.0 never wrote.
        return None
    if hub_name and hub_name.rpartition("/")[2].startswith(old):
        return None
    new = generic_name(header.architecture, sum(math.prod(info.shape) for info in header.tensors.values()))
    with path.open("rb") as file:
        renamed = file.read(header.length).replace(_name_entry(old), _name_entry(new), 1)
    # Tensors' offsets count from the end of the padding, so they stand.
    padded, start = renamed + bytes(-len(renamed) % ALIGNMENT), header.length + -header.length % ALIGNMENT
    kind = LlamaFileType(header.keys["general.file_type"]).name.partition("_")[2]
    return f"{new}-{kind}{SUFFIX}", SharedFile(padded, path, start)


def _name_entry(name: str) -> bytes:
    return b"general.name" + struct.pack("<IQ", 8, len(name.encode())) + name.encode()
