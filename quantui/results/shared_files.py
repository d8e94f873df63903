"""A result's files as others get them, in a download or an upload. Its folder may hold anything, and is only read."""

import io
import json
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import encoding_of
from quantui.formats.gguf.modelfile import MODELFILE
from quantui.formats.gguf.sharing import names_only, without_local_name
from quantui.results.card import card_file, read_card, standing_card, unrecorded_card
from quantui.results.card_text import has_sections
from quantui.results.record import RECORD_FILE, Record, read_record, record_file
from quantui.sources.headers import CONFIG_FILE, read_json_object
from quantui.sources.lineage import CARD_FILE, Lineage, lineage_of
from quantui.sources.local_names import cached_hub_name, cleaned_json
from quantui.sources.side_files import Content, side_contents, stray_links, strays
from quantui.sources.source import Source, inspect_source

FORMAT_FILES = ("quantize_config.json", "quant_config.json", MODELFILE)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class SharedFile:
    """`head`, and then the file at `path` from `start` on, so that weights get a new header without being copied."""

    head: bytes = b""
    path: Path | None = None
    start: int = 0

    @property
    def size(self) -> int:
        return len(self.head) + (self.path.stat().st_size - self.start if self.path else 0)

    def open(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_Spliced(self))) if self.path else io.BytesIO(self.head)


@dataclass(frozen=True)
class Shared:
    name: str
    """For a zip or a repository. The result's own may be that of a local folder."""
    files: dict[str, SharedFile]
    left_out: list[str]

    @property
    def card(self) -> str:
        return self.files[CARD_FILE].head.decode(errors="replace")


def shared_files(folder: Path, record: Record | None) -> Shared:
    source = inspect_source(folder)  # Refuses weights that are missing or cut short.
    if source.adapter:
        raise QuantUIError(
            f"{folder} holds an adapter, so its weights alone are not the model. Move adapter_config.json and "
            "adapter_model.* out of it to share the weights, or quantize the folder to merge the adapter in."
        )
    format = record.recipe.format if record else encoding_of(source)[0]
    lineage = record.lineage if record else lineage_of(source)
    weights = {path.relative_to(source.folder).as_posix(): path for path in source.weight_files()}
    linked = copied_through_links(record)
    contents = {name: content for name, content in side_contents(folder).items() if name not in linked}
    versions = read_json_object(folder / CONFIG_FILE).get("configuration_files") or ()
    settings = [path.name for path in folder.glob("config.*.json") if path.name in versions]
    settings += [CONFIG_FILE, *_indexes(folder, set(weights)), *FORMAT_FILES]
    for name in settings:
        if (path := folder / name).is_file() and not strays(folder, name):
            if name == MODELFILE and not (source.gguf and names_only(path.read_text(errors="replace"), source.gguf)):
                continue
            named = [*contents, *weights, *settings]
            contents[name] = cleaned_json(path, folder, named) if name.endswith(".json") else path
    contents[CARD_FILE] = card_file(standing_card(folder, record) if record else _card(source, format, lineage))
    if record:
        contents[RECORD_FILE] = record_file(record)
    files = {name: _whole(content) for name, content in contents.items()}
    files |= {name: _without_metadata(path) for name, path in weights.items()}
    tops = {name.partition("/")[0] for name in files}
    left_out = [path.name + "/" * path.is_dir() for path in sorted(folder.iterdir()) if path.name not in tops]
    hub_name = record.source if record and record.revision else cached_hub_name(folder)
    if source.gguf and (renamed := without_local_name(source.gguf, hub_name or None)):
        del files[source.gguf.name]
        files[renamed.name] = SharedFile(renamed.header, source.gguf, renamed.start)
        if MODELFILE in files:
            files[MODELFILE] = SharedFile(renamed.modelfile((folder / MODELFILE).read_bytes()))
    return Shared(f"{lineage.name.rpartition('/')[2] or 'model'}-{format}", dict(sorted(files.items())), left_out)


def copied_through_links(record: Record | None) -> list[str]:
    """Before record version 4, a job copied whatever its source's links led to."""
    if record is None or record.source_digest or not Path(record.source).is_absolute():
        return []
    names = []
    with suppress(OSError, QuantUIError):
        names = stray_links(Path(record.source))
        if (earlier := read_record(Path(record.source))).created < record.created:  # It was made from a result.
            names += copied_through_links(earlier)
    return names


def _whole(content: Content) -> SharedFile:
    return SharedFile(content) if isinstance(content, bytes) else SharedFile(path=content)


def _indexes(folder: Path, weights: set[str]) -> list[str]:
    found = []
    for path in folder.glob("*.index*.json"):
        with suppress(QuantUIError, LookupError, TypeError, AttributeError):
            if set(read_json_object(path)["weight_map"].values()) == weights:
                found.append(path.name)
    return found


def _card(source: Source, format: str, lineage: Lineage) -> str:
    """Another tool's card is kept only if it is public already, since trainers write their folders into theirs."""
    earlier = read_card(source.folder / CARD_FILE, None)
    if earlier and cached_hub_name(source.folder):
        return earlier
    return unrecorded_card(source.folder, format, lineage).applied_to(earlier if has_sections(earlier) else "")


def _without_metadata(path: Path) -> SharedFile:
    """Loaders read only `format` from a safetensors file's metadata."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            header = json.loads(file.read(length))
        if (metadata := header.get("__metadata__") or {}).keys() - {"format"}:
            head = json.dumps(header | {"__metadata__": {"format": metadata.get("format", "pt")}}).encode()
            head += b" " * (-len(head) % _LENGTH.size)
            return SharedFile(_LENGTH.pack(len(head)) + head, path, _LENGTH.size + length)
    return SharedFile(path=path)


class _Spliced(io.RawIOBase):
    def __init__(self, file: SharedFile) -> None:
        assert file.path
        self._file, self._rest, self._position = file, file.path.open("rb"), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        head = self._file.head
        if self._position < len(head):
            count = io.BytesIO(head[self._position : self._position + len(buffer)]).readinto(buffer)
        else:
            self._rest.seek(self._file.start + self._position - len(head))
            count = self._rest.readinto(buffer)
        self._position += count
        return count

    def close(self) -> None:
        self._rest.close()
        super().close()
