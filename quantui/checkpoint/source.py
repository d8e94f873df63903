"""A model named by a Hub name or a folder: what is in it, before any weights are downloaded."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from quantui.checkpoint import adapter, hub, pickled, shards
from quantui.checkpoint.adapter import Merge
from quantui.checkpoint.gguf.header import SUFFIX, read_gguf_header
from quantui.checkpoint.headers import TensorInfo, read_config
from quantui.checkpoint.names import clean_revision, is_address, split_hub_name
from quantui.checkpoint.side_files import adapted_side_files, gather, is_side_file, side_files
from quantui.errors import QuantUIError
from quantui.paths import home, typed_path, unquote
from quantui.progress import OnStep, ignore_steps

_CONFIG = "config.json"


class Widening(NamedTuple):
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
    changes: Mapping[str, Merge | Widening] = field(default_factory=dict)
    adapter: "Source | None" = None
    """The files of the adapter that `changes` merges in."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The config's keys that padding has raised."""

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

    def missing_shards(self) -> dict[tuple[str, Path], int]:
        """The bytes that are still to be downloaded, by each file's model and path."""
        return {
            (each.name, each.folder / file): max(0, size - _size(hub.partial_path(each.folder, file)))
            for each in self.stored()
            for file, size in each._file_sizes().items()
            if each.revision and not (each.folder / file).exists()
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
        facts = [(each.config, each.revision or _stamps(each.weight_files())) for each in self.stored()]
        return hashlib.sha256(json.dumps([facts, dict(self.widths)], sort_keys=True).encode()).hexdigest()

    def _file_sizes(self) -> Counter[str]:
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.file] += tensor.nbytes
        return sizes


def hub_name(typed: str) -> str | None:
    """The Hub model that this text would name if no folder had that name."""
    return (split_hub_name(typed) or [None])[0]


def inspect_source(
    model: str | Path, revision: str | None = None, *, trust_remote_code: bool = False, hub_only: bool = False
) -> Source:
    """With `hub_only`, no path is looked at."""
    source = _inspect(model, revision, hub_only)
    if _is_adapter(source):
        source = _merged(source)
    return replace(source, trust_remote_code=trust_remote_code)


def _inspect(model: str | Path, revision: str | None, hub_only: bool) -> Source:
    typed, revision = unquote(str(model)), clean_revision(revision)
    if not typed:
        raise QuantUIError("No model was named. Give a Hub name, such as owner/model, or a folder.")
    path = typed_path(model)
    # Unlike Path.exists, this never raises on an impossible name.
    if not (hub_only or is_address(typed)) and os.path.exists(path):  # noqa: PTH110
        if revision:
            raise QuantUIError(f"{path.resolve()} is on this machine, so it has no revisions. Leave the revision out.")
        try:
            return _inspect_path(path)
        except OSError as error:
            raise QuantUIError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    on_hub = split_hub_name(typed) if isinstance(model, str) else None
    if on_hub:
        return _inspect_hub(on_hub[0], revision or clean_revision(on_hub[1]))
    if hub_only:
        raise QuantUIError(f"{typed!r:.200} is not a Hub name. Write owner/model.")
    raise QuantUIError(f"{typed!r:.200} is neither a folder nor a Hub name. Check the path, or write owner/model.")


def _inspect_path(path: Path) -> Source:
    named = not path.is_dir()
    if named and path.suffix != SUFFIX:
        raise QuantUIError(f"{path} is a file. Give the folder that holds the model's config.json and weights.")
    folder = (path.parent if named else path).resolve()
    tensors = {} if named else shards.local_tensors(folder, shards.MODEL_FILES)
    files = [folder / path.name] if named else [] if tensors else sorted(folder.glob(f"[!.]*{SUFFIX}"))
    if not (tensors or files) and (folder / adapter.CONFIG_FILE).exists():
        return _stored(
            str(folder), None, folder, adapter.CONFIG_FILE, shards.local_tensors(folder, shards.ADAPTER_FILES)
        )
    if not (folder / _CONFIG).exists():
        remedy = "Give the folder that holds the model's config and weights."
        if files:
            remedy = "QuantUI reads a GGUF file in the folder that it wrote it to, with the config and tokenizer."
        raise QuantUIError(f"{folder} has no config.json. {remedy}")
    if not files:
        return _stored(str(folder), None, folder, _CONFIG, tensors)
    if len(files) > 1:
        raise QuantUIError(f"{folder} holds {len(files)} GGUF files. Name one of them, such as {files[0]}.")
    source = _stored(str(files[0] if named else folder), None, folder, _CONFIG, read_gguf_header(files[0]).tensors)
    return replace(source, gguf=files[0])


def _inspect_hub(name: str, revision: str | None) -> Source:
    folder = hub.download_first(name, revision, (_CONFIG, adapter.CONFIG_FILE))
    wanted = (*shards.MODEL_FILES, *shards.ADAPTER_FILES) if (folder / _CONFIG).exists() else shards.ADAPTER_FILES
    tensors = shards.hub_tensors(name, folder, wanted)
    if wanted is shards.ADAPTER_FILES or any(info.file in shards.ADAPTER_FILES for info in tensors.values()):
        hub.download_first(name, folder.name, (adapter.CONFIG_FILE,))
        return _stored(name, folder.name, folder, adapter.CONFIG_FILE, tensors)
    return _stored(name, folder.name, folder, _CONFIG, tensors)


def _stored(name: str, revision: str | None, folder: Path, config: str, tensors: dict[str, TensorInfo]) -> Source:
    settings = read_config(folder / config)
    if not tensors:
        raise QuantUIError(
            f"{name} has no safetensors or PyTorch .bin weights under the names that transformers gives them. "
            "Choose a copy that has, or load it and save it again with `save_pretrained`."
        )
    return Source(name, revision, folder, settings, tensors)


def _is_adapter(source: Source) -> bool:
    return next(iter(source.tensors.values())).file in shards.ADAPTER_FILES


def _merged(own: Source) -> Source:
    adapter.check_settings(own.name, own.config)
    named, revision = own.config.get("base_model_name_or_path"), own.config.get("revision")
    mend = f"Set base_model_name_or_path in its {adapter.CONFIG_FILE} to the float model's Hub name or folder."
    if not named or not isinstance(named, str) or not isinstance(revision, str | None):
        raise QuantUIError(f"The adapter {own.name} does not name its base model. {mend}")
    beside = not own.revision and named.startswith(".") and os.path.isdir(own.folder / named)  # noqa: PTH112
    try:
        # What a stranger wrote on the Hub must not choose among this machine's folders.
        base = _inspect(own.folder / named if beside else named, revision, hub_only=bool(own.revision))
    except QuantUIError as error:
        raise QuantUIError(f"The base model of the adapter {own.name} cannot be used: {error} {mend}") from error
    if _is_adapter(base) or base.gguf or "bitsandbytes" in str(base.config.get("quantization_config")):
        raise QuantUIError(f"The base of {own.name}, {base.name}, is an adapter, GGUF or bitsandbytes model. {mend}")
    merged = adapter.Merger(own.name, own.config, base.config, base.tensors).merge(own.tensors)
    facts = [
        (each.name, each.revision or _stamps(map(each.folder.joinpath, side_files(each.folder))))
        for each in (own, base)
    ]
    folder = home() / "adapters" / hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    return Source(
        own.name, own.revision, folder, merged.config, merged.tensors, base=base, changes=merged.changes, adapter=own
    )


def fetch_side_files(source: Source) -> None:
    """Download everything but the weights, so that the tokenizer can be checked first."""
    if source.base:
        for each in filter(None, (source.base, source.adapter)):
            fetch_side_files(each)
        if source.adapter and not source.folder.exists():
            gather(adapted_side_files(source.base.folder, source.adapter.folder), source.folder)
    elif source.revision:
        try:
            files = hub.list_files(source.name, source.revision)
        except hub.HubUnreachableError:
            if source.missing_shards():
                raise
            return
        for file, size in files.items():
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
        shards.download({(source.name, path): 0}, ignore_steps)
    return path


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(path.name, _size(path), path.exists() and path.stat().st_mtime_ns) for path in paths]
