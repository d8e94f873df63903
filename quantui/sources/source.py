"""A model named by a Hub name or a folder: what is in it, before any weights are downloaded."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from quantui.core.errors import QuantUIError
from quantui.core.paths import home, typed_path, unquote
from quantui.core.progress import OnStep, ignore_steps
from quantui.sources import adapter, hub, pickled, shards
from quantui.sources.adapter import Merge
from quantui.sources.folders import Folder, HubFolder
from quantui.sources.gguf_header import SUFFIX, read_gguf_header
from quantui.sources.headers import CONFIG_FILE, TensorInfo, read_config
from quantui.sources.names import clean_revision, is_address, split_hub_name
from quantui.sources.normalization import config_in, normalized
from quantui.sources.side_files import adapted_side_files, copy_to_new_folder, is_side_file, side_files


class Padding(NamedTuple):
    """Zeros after each of a tensor's equal pieces along one axis."""

    axis: int
    before: int
    after: int
    pieces: int


@dataclass(frozen=True)
class Source:
    name: str
    """The Hub name, or the folder's absolute path."""
    revision: str | None
    """The Hub commit; None for a folder."""
    folder: Path
    """Where the tokenizer and its like are after `fetch_side_files`. For the weights, see `weight_files`."""
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    gguf: Path | None = None
    """The file that holds the weights, if they are not safetensors."""
    trust_remote_code: bool = False
    """Whether the model's own Python files may run, where transformers has no class for it."""
    base: "Source | None" = None
    """The model that this one is a view of: with `changes` made to some tensors as they are read."""
    changes: Mapping[str, Merge | Padding] = field(default_factory=dict)
    adapter: "Source | None" = None
    """The files of the adapter that `changes` merges in."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The config's keys that padding has raised."""
    notes: Sequence[str] = ()
    """What its owner should know about how it is read."""
    config_as_read: dict[str, Any] | None = None
    """Before it was made to agree with the tensors."""

    @property
    def quantized(self) -> bool:
        if self.gguf:
            return any(tensor.in_blocks for tensor in self.tensors.values())
        return bool(self.config.get("quantization_config"))

    def float_config(self) -> dict[str, Any]:
        """The config of the same model in floats."""
        return {key: value for key, value in self.config.items() if key != "quantization_config"}

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def stored(self) -> list["Source"]:
        """The sources whose files this one reads: itself, unless it is a view."""
        return [self] if self.base is None else [*self.base.stored(), *filter(None, [self.adapter])]

    def weight_files(self) -> list[Path]:
        return [each.folder / file for each in self.stored() for file in sorted(each._file_sizes())]

    def missing_shards(self) -> dict[hub.HubFile, int]:
        """The bytes of each file that are still to be downloaded."""
        return {
            file: max(0, size - _size(file.partial))
            for each in self.stored()
            for name, size in each._file_sizes().items()
            if each.revision and not (file := hub.HubFile(each.name, each.folder, name)).path.exists()
        }

    def reading_bytes(self) -> int:
        """The memory that reading takes where a mapping will not do: for an old .bin file, or a merged tensor."""
        if self.base is None:
            files = ((self.folder / file, size) for file, size in self._file_sizes().items())
            return max((size for path, size in files if pickled.is_loaded_whole(path)), default=0)
        merged = (name for name, change in self.changes.items() if isinstance(change, Merge) and change.lora)
        sizes = (self.tensors[name].nbytes for name in merged if name in self.tensors)
        return self.base.reading_bytes() + max(sizes, default=0)

    def fingerprint(self) -> str:
        """It changes with the config and with any weight file, but not when a folder is moved."""
        facts = [
            (each.config_as_read or each.config, each.revision or _stamps(each.weight_files()))
            for each in self.stored()
        ]
        return hashlib.sha256(json.dumps([facts, dict(self.widths)], sort_keys=True).encode()).hexdigest()

    @cached_property
    def _hub_files(self) -> dict[str, int]:
        """Empty where the weights are downloaded and the Hub cannot be reached."""
        try:
            return hub.list_files(self.name, self.folder)
        except hub.HubUnreachableError:
            if self.missing_shards():
                raise
            return {}

    def _file_sizes(self) -> Counter[str]:
        sizes = Counter[str]()
        for tensor in {stored for each in self.tensors.values() for stored in each.stored}:
            sizes[tensor.file] += tensor.nbytes
        return sizes


def inspect_source(model: str | Path, revision: str | None = None, *, trust_remote_code: bool = False) -> Source:
    try:
        folder, gguf = _find(model, revision)
        tensors = shards.adapter_tensors(folder) if not gguf and folder.has(adapter.CONFIG_FILE) else {}
        source = _merged(folder, tensors) if tensors else _whole(folder, gguf)
    except OSError as error:
        raise QuantUIError(f"{model} cannot be read ({error.strerror}). Check its permissions.") from error
    return replace(source, trust_remote_code=trust_remote_code)


def _find(model: str | Path, revision: str | None) -> tuple[Folder, Path | None]:
    """The model's folder, and the GGUF file if one was named."""
    typed, revision = unquote(str(model)), clean_revision(revision)
    if not typed:
        raise QuantUIError("No model was named. Give a Hub name, such as owner/model, or a folder.")
    path = typed_path(model)
    # Unlike Path.exists, this never raises on an impossible name.
    if is_address(typed) or not os.path.exists(path):  # noqa: PTH110
        if folder := isinstance(model, str) and _on_hub(typed, revision):
            return folder, None
        raise QuantUIError(f"{typed!r:.200} is neither a folder nor a Hub name. Check the path, or write owner/model.")
    if revision:
        raise QuantUIError(f"{path.resolve()} is on this machine, so it has no revisions. Leave the revision out.")
    if path.is_dir():
        return Folder(path.resolve()), None
    if path.suffix != SUFFIX:
        raise QuantUIError(f"{path} is a file. Give the folder that holds the model's config.json and weights.")
    return Folder(path.parent.resolve()), path.parent.resolve() / path.name


def _on_hub(typed: str, revision: str | None) -> HubFolder | None:
    if not (named := split_hub_name(typed)):
        return None
    revision = revision or clean_revision(named[1])
    return HubFolder(named[0], hub.download_first(named[0], revision, (CONFIG_FILE, adapter.CONFIG_FILE)))


def _whole(folder: Folder, gguf: Path | None) -> Source:
    """The model whose weights are all in the folder, whatever adapter lies beside them."""
    files = [gguf] if gguf else [] if folder.revision else sorted(folder.path.glob(f"[!.]*{SUFFIX}"))
    if not folder.has(CONFIG_FILE):
        advice = "Give the folder that holds the model's config and weights."
        if files:
            advice = "QuantUI reads a GGUF file in the folder that it wrote it to, with the config and tokenizer."
        elif folder.has(adapter.CONFIG_FILE):
            advice = "It has an adapter's config: an adapter needs its adapter_model file, and cannot be a base."
        raise folder.missing_error(f"{folder.name} has no config.json. {advice}")
    config = config_in(folder)
    if not gguf and (stored := shards.model_tensors(folder, config)):
        agreed, tensors, notes = normalized(folder, config, stored)
        return Source(folder.name, folder.revision, folder.path, agreed, tensors, notes=notes, config_as_read=config)
    if not files:
        raise folder.missing_error(
            f"{folder.name} has no safetensors or PyTorch .bin weights under the names that transformers gives them. "
            "Choose a copy that has, or load it and save it again with `save_pretrained`."
        )
    if len(files) > 1:
        raise QuantUIError(f"{folder.name} holds {len(files)} GGUF files. Name one of them, such as {files[0]}.")
    return Source(str(gguf or folder.name), None, folder.path, config, read_gguf_header(files[0]).tensors, files[0])


def _merged(folder: Folder, tensors: dict[str, TensorInfo]) -> Source:
    own = Source(folder.name, folder.revision, folder.path, read_config(folder.json_file(adapter.CONFIG_FILE)), tensors)
    adapter.check_settings(own.name, own.config)
    base = _base_of(own, folder)
    merged = adapter.Merger(own.name, own.config, base.config, base.tensors).merge(own.tensors)
    facts = [
        (each.name, each.revision or _stamps(map(each.folder.joinpath, side_files(each.folder))))
        for each in (own, base)
    ]
    gathered = home() / "adapters" / hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    view = Source(own.name, own.revision, gathered, merged.config, merged.tensors, notes=base.notes)
    return replace(view, base=base, changes=merged.changes, adapter=own)


def _base_of(own: Source, folder: Folder) -> Source:
    """As in transformers, a folder's own weights come before the base that its adapter names, but not on the Hub."""
    named, revision = own.config.get("base_model_name_or_path"), own.config.get("revision")
    mend = f"Set base_model_name_or_path in its {adapter.CONFIG_FILE} to the float model's Hub name or folder."
    if folder.has(CONFIG_FILE) and shards.has_model(folder, config_in(folder)):
        mend = f"To use the weights that lie beside the adapter, give a copy of them without {adapter.CONFIG_FILE}."
        if not own.revision:
            named, revision = own.name, None
    if not named or not isinstance(named, str) or not isinstance(revision, str | None):
        raise QuantUIError(f"The adapter {own.name} does not name its base model. {mend}")
    try:
        if not own.revision:
            beside = named.startswith(".") and os.path.isdir(own.folder / named)  # noqa: PTH112
            base = _whole(*_find(own.folder / named if beside else named, revision))
        # What a stranger wrote on the Hub must not choose among this machine's folders.
        elif on_hub := _on_hub(named, clean_revision(revision)):
            base = _whole(on_hub, None)
        else:
            raise QuantUIError(f"{named!r:.200} is not a Hub name.")
    except QuantUIError as error:
        raise QuantUIError(f"The base model of the adapter {own.name} cannot be used: {error} {mend}") from error
    if base.gguf or "bitsandbytes" in str(base.config.get("quantization_config")):
        raise QuantUIError(f"The base of {own.name}, {base.name}, is a GGUF or bitsandbytes model. {mend}")
    return base


def fetch_side_files(source: Source) -> None:
    """Download everything but the weights, so that the tokenizer can be checked first."""
    if source.base:
        for each in filter(None, (source.base, source.adapter)):
            fetch_side_files(each)
        if source.adapter and not source.folder.exists():
            copy_to_new_folder(adapted_side_files(source.base.folder, source.adapter.folder), source.folder)
    elif source.revision:
        for file, size in source._hub_files.items():
            if is_side_file(file, size):
                hub.download_small(source.name, source.revision, file)


def fetch(source: Source, on_step: OnStep = ignore_steps) -> Path:
    """Download whatever is missing, reporting bytes, and return the model's folder or GGUF file."""
    fetch_side_files(source)
    shards.download(source.missing_shards(), on_step)
    return source.gguf or source.folder


def fetch_file(source: Source, file: str) -> Path:
    """One weight file, for a reader that needs only some."""
    path = source.folder / file
    if source.revision and not path.exists():
        shards.download({hub.HubFile(source.name, source.folder, file): 0}, ignore_steps)
    return path


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(path.name, _size(path), path.exists() and path.stat().st_mtime_ns) for path in paths]
