"""A model named by a Hub name or a folder: what is in it, before any weights are downloaded."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.paths import home, typed_path, unquote
from quantui.core.progress import OnStep, ignore_steps
from quantui.sources import adapter, hub, pickled, shards
from quantui.sources.adapter import Merge, MissingBaseError
from quantui.sources.folders import Folder, HubFolder, is_inside
from quantui.sources.gguf_files import choose_tag, models_among, part_names
from quantui.sources.gguf_header import SUFFIX, starts_as_gguf
from quantui.sources.gguf_model import GgufModel, blaming_keys, read_gguf_model
from quantui.sources.gguf_tensors import config_of, described, is_described_by, views_of
from quantui.sources.headers import CONFIG_FILE, TensorInfo, read_config
from quantui.sources.names import clean_revision, is_address, split_gguf_choice, split_hub_name
from quantui.sources.normalization import config_in, normalized
from quantui.sources.side_files import VOCABULARIES, adapted_side_files, copy_to_new_folder, is_side_file, side_files


class Padding(NamedTuple):
    """Zeros after each of a tensor's equal pieces along one axis."""

    axis: int
    before: int
    after: int
    pieces: int


@dataclass(frozen=True)
class Source:
    name: str
    """The Hub name, or the absolute path. It also names the GGUF file, where that is needed to find it again."""
    revision: str | None
    """The Hub commit; None for a folder."""
    folder: Path
    """Where the tokenizer and its like are after `fetch_side_files`. For the weights, see `weight_files`."""
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    gguf_model: GgufModel | None = None
    """The files that hold the weights, if they are GGUF."""
    trust_remote_code: bool = False
    """Whether the model's own Python files may run, where transformers has no class for it."""
    base: "Source | None" = None
    """The model that this one is a view of: with `changes` made to some tensors as they are read."""
    changes: Mapping[str, Merge | Padding] = field(default_factory=dict)
    adapter: "Source | None" = None
    """The files of the adapter that `changes` merges in."""
    given_base: str | None = None
    """The base that was given in place of the adapter's own: its absolute path, or its Hub address with the commit."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The config's keys that padding has raised."""
    notes: Sequence[str] = ()
    """What its owner should know about how it is read."""
    config_as_read: dict[str, Any] | None = None
    """Before it was made to agree with the tensors."""

    @property
    def gguf(self) -> Path | None:
        """The file that holds the weights, or its first part, if they are GGUF."""
        return self.gguf_model.folder / self.gguf_model.parts[0] if self.gguf_model else None

    @property
    def repo(self) -> str:
        """`name` without any choice among a Hub repo's files."""
        return (self.gguf_model and self.gguf_model.repo) or self.name

    @property
    def weights_folder(self) -> Path:
        return self.gguf_model.folder if self.gguf_model else self.folder

    @property
    def lone_gguf(self) -> Path | None:
        """`gguf`, if it is all that there is of the model. `folder` is then a cache of what its keys say."""
        return None if self.folder == self.weights_folder else self.gguf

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
        return [each.weights_folder / file for each in self.stored() for file in sorted(each._file_sizes())]

    def missing_shards(self) -> dict[hub.HubFile, int]:
        """The bytes of each file that are still to be downloaded."""
        return {
            file: max(0, size - _size(file.partial))
            for each in self.stored()
            for name, size in each._file_sizes().items()
            if each.revision and not (file := hub.HubFile(each.repo, each.weights_folder, name)).path.exists()
        }

    def reading_bytes(self) -> int:
        """The memory that reading takes where a mapping will not do: for an old .bin file, or a merged tensor."""
        if self.base is None:
            files = ((self.weights_folder / file, size) for file, size in self._file_sizes().items())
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
            return hub.list_files(self.repo, self.folder)
        except hub.HubUnreachableError:
            if self.missing_shards():
                raise
            return {}

    def _file_sizes(self) -> Counter[str]:
        sizes = Counter(dict.fromkeys(self.gguf_model.parts if self.gguf_model else (), 0))
        for tensor in {stored for each in (self.gguf_model or self).tensors.values() for stored in each.stored}:
            sizes[tensor.file] += tensor.nbytes
        return sizes


def inspect_source(
    model: str | Path, revision: str | None = None, *, trust_remote_code: bool = False, base: str | Path | None = None
) -> Source:
    """`base` is for an adapter, and takes the place of the model that its config names."""
    try:
        folder, choice = _find(model, revision)
        tensors = shards.adapter_tensors(folder) if not choice and folder.has(adapter.CONFIG_FILE) else {}
        source = _merged(folder, tensors, base) if tensors else _whole(folder, choice)
    except OSError as error:
        raise QuantUIError(f"{model} cannot be read ({error.strerror}). Check its permissions.") from error
    if base is not None and not source.adapter:
        undo = remedy(command="Leave out --base.", page="Empty the field Base model.")
        raise QuantUIError(f"{source.name} is a whole model, and only a LoRA adapter takes a base. {undo}")
    return replace(source, trust_remote_code=trust_remote_code)


def _find(model: str | Path, revision: str | None) -> tuple[Folder, str | None]:
    """The model's folder, and any GGUF file or tag that was named in it."""
    typed, revision = unquote(str(model)), clean_revision(revision)
    if not typed:
        raise QuantUIError("No model was named. Give a Hub name, such as owner/model, a folder or a GGUF file.")
    path, (untagged, _, tag) = typed_path(model), typed.rpartition(":")
    # Unlike Path.exists, this never raises on an impossible name.
    tagged = bool(untagged and tag) and not os.path.exists(path) and os.path.isdir(typed_path(untagged))  # noqa: PTH110, PTH112
    if is_address(typed) or not (tagged or os.path.exists(path)):  # noqa: PTH110
        if found := isinstance(model, str) and _on_hub(typed, revision):
            return found
        if typed.lower().endswith(SUFFIX):
            raise QuantUIError(f"There is no file {typed!r:.200}. Check the path, or write owner/model/file.gguf.")
        raise QuantUIError(f"{typed!r:.200} is neither a folder nor a Hub name. Check the path, or write owner/model.")
    if revision:
        raise QuantUIError(f"{path.resolve()} is on this machine, so it has no revisions. Leave the revision out.")
    if tagged:
        return Folder(typed_path(untagged).resolve()), tag
    if path.is_dir():
        return Folder(path.resolve()), None
    if path.suffix.lower() != SUFFIX and not starts_as_gguf(path):  # Ollama names its files by their hashes.
        raise QuantUIError(
            f"{path} is a file. Give a GGUF file, or the folder with the model's config.json and weights."
        )
    return Folder(path.parent.resolve()), path.name


def _on_hub(typed: str, revision: str | None) -> tuple[HubFolder, str | None] | None:
    repo, choice = split_gguf_choice(typed)
    if not (named := split_hub_name(repo)) or (choice and not is_inside(choice)):
        return None
    revision = revision or clean_revision(named[1])
    snapshot = hub.download_first(named[0], revision, () if choice else (CONFIG_FILE, adapter.CONFIG_FILE))
    return HubFolder(named[0], snapshot), choice


def _whole(folder: Folder, choice: str | None) -> Source:
    """The model whose weights are all in the folder, whatever adapter lies beside them."""
    config = config_in(folder) if not choice and folder.has(CONFIG_FILE) else None
    if config is not None and (stored := shards.model_tensors(folder, config)):
        agreed, tensors, notes = normalized(folder, config, stored)
        return Source(folder.name, folder.revision, folder.path, agreed, tensors, notes=notes, config_as_read=config)
    if choice and (choice.lower().endswith(SUFFIX) or (not folder.revision and (folder.path / choice).is_file())):
        parts = part_names(choice)
        return _in_gguf(folder, parts, f"{folder.name}/{parts[0]}" if folder.revision else folder.label(parts[0]))
    if models := models_among(folder.files()):
        typed = None if choice == "latest" else choice  # Ollama's word for the default.
        # A file that was put beside a result of one size must not take its place.
        tag = choose_tag(models, typed, folder.name, not (folder.has("quantui.json") and folder.has("Modelfile")))
        parts = models[tag]
        if not folder.revision:
            return _in_gguf(folder, parts, folder.label(parts[0]), alone_in_folder=len(models) == 1 and not choice)
        name = f"{folder.name}:{tag}" if re.fullmatch(r"\w[\w.+-]*", tag, re.ASCII) else f"{folder.name}/{parts[0]}"
        return _in_gguf(folder, parts, name, alone_in_folder=len(models) == 1 and not choice)
    if choice:
        raise folder.missing_error(f"{folder.name} holds no GGUF model, so leave out the :{choice:.80}.")
    if config is None:
        if others := sorted(file for file in folder.files() if file.endswith(SUFFIX) and not file.startswith(".")):
            return _whole(folder, others[0])  # Its name is no model's, and its header says what it is.
        advice = "Give the folder that holds the model's config and weights, or a GGUF file."
        if folder.has(adapter.CONFIG_FILE):
            advice = "It has an adapter's config: an adapter needs its adapter_model file, and cannot be a base."
        raise folder.missing_error(f"{folder.name} has no config.json. {advice}")
    raise folder.missing_error(
        f"{folder.name} has no safetensors or PyTorch .bin weights under the names that transformers gives them. "
        "Choose a copy that has, or load it and save it again with `save_pretrained`."
    )


def _in_gguf(folder: Folder, parts: list[str], name: str, alone_in_folder: bool = False) -> Source:
    model = read_gguf_model(folder, parts)
    with blaming_keys(name):
        own = _config_of_result(folder, model)
        config = own or config_of(model)
        tensors = {tensor: described(model, tensor, view) for tensor, view in views_of(model, config).items()}
        if own:
            return Source(folder.name if alone_in_folder else name, folder.revision, folder.path, own, tensors, model)
        return Source(
            name, folder.revision, model.unpacked_folder(config), config, tensors, model, notes=model.notes(name)
        )


def _config_of_result(folder: Folder, model: GgufModel) -> dict[str, Any] | None:
    """A result of ours keeps its original's config and tokenizer. Any others beside a GGUF file may not be its own."""
    if "/" in model.parts[0] or not (folder.has(CONFIG_FILE) and any(map(folder.has, VOCABULARIES))):
        return None
    # A conversion has no record. Other tools write a Modelfile too, for several files at once.
    marked = folder.has("quantui.json") or (folder.has("Modelfile") and len(models_among(folder.files())) <= 1)
    if not marked or shards.has_model(folder, config := config_in(folder)):
        return None
    return config if is_described_by(model, config) else None


def _merged(folder: Folder, tensors: dict[str, TensorInfo], given: str | Path | None) -> Source:
    own = Source(folder.name, folder.revision, folder.path, read_config(folder.json_file(adapter.CONFIG_FILE)), tensors)
    adapter.check_settings(own.name, own.config)
    base = _base_of(own, folder) if given is None else _given_base(own, given)
    if base.gguf or "bitsandbytes" in str(base.config.get("quantization_config")):
        raise MissingBaseError(
            f"The base of {own.name}, {base.name}, is a GGUF or bitsandbytes model. {adapter.give_base()}"
        )
    merger = adapter.Merger(own.name, own.config, base.config, base.tensors)
    merged = merger.merge(own.tensors)
    if given is not None:
        merger.require_every_block(merged)
    facts = [
        (each.name, each.revision or _stamps(map(each.folder.joinpath, side_files(each.folder))))
        for each in (own, base)
    ]
    gathered = home() / "adapters" / hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    view = Source(own.name, own.revision, gathered, merged.config, merged.tensors, notes=base.notes)
    address = f"hf.co/{base.name}/tree/{base.revision}" if base.revision else base.name
    return replace(view, base=base, changes=merged.changes, adapter=own, given_base=None if given is None else address)


def _given_base(own: Source, given: str | Path) -> Source:
    try:
        return _whole(*_find(given, None))
    except OSError as error:
        raise QuantUIError(f"{given} cannot be read ({error.strerror}). Check its permissions.") from error
    except QuantUIError as error:
        raise QuantUIError(f"The base model that was given for {own.name} cannot be used: {error}") from error


def _base_of(own: Source, folder: Folder) -> Source:
    """As in transformers, a folder's own weights come before the base that its adapter names, but not on the Hub."""
    named, revision = own.config.get("base_model_name_or_path"), own.config.get("revision")
    mend = adapter.give_base()
    if folder.has(CONFIG_FILE) and shards.has_model(folder, config_in(folder)):
        mend += f" To use the weights that lie beside the adapter, give a copy of them without {adapter.CONFIG_FILE}."
        if not own.revision:
            named, revision = own.name, None
    if not named or not isinstance(named, str) or not isinstance(revision, str | None):
        raise MissingBaseError(f"The adapter {own.name} does not name its base model. {mend}")
    try:
        if not own.revision:
            beside = named.startswith(".") and os.path.isdir(own.folder / named)  # noqa: PTH112
            return _whole(*_find(own.folder / named if beside else named, revision))
        # What a stranger wrote on the Hub must not choose among this machine's folders.
        if on_hub := _on_hub(named, clean_revision(revision)):
            return _whole(*on_hub)
        raise QuantUIError(f"{named!r:.200} is not a Hub name.")
    except QuantUIError as error:
        raise MissingBaseError(f"The base model of the adapter {own.name} cannot be used: {error} {mend}") from error


def fetch_side_files(source: Source) -> None:
    """Download everything but the weights, so that the tokenizer can be checked first."""
    if source.base:
        for each in filter(None, (source.base, source.adapter)):
            fetch_side_files(each)
        if source.adapter and not source.folder.exists():
            copy_to_new_folder(adapted_side_files(source.base.folder, source.adapter.folder), source.folder)
    elif source.gguf_model and source.lone_gguf:
        if not source.folder.exists():
            copy_to_new_folder(source.gguf_model.side_files(source.config, source.name), source.folder)
    elif source.revision:
        for file, size in source._hub_files.items():
            if is_side_file(file, size):
                hub.download_small(source.repo, source.revision, file)


def fetch(source: Source, on_step: OnStep = ignore_steps) -> Path:
    """Download whatever is missing, reporting bytes, and return the model's folder or GGUF file."""
    fetch_side_files(source)
    shards.download(source.missing_shards(), on_step)
    return source.gguf or source.folder


def fetch_file(source: Source, file: str) -> Path:
    """One weight file, for a reader that needs only some."""
    path = source.weights_folder / file
    if source.revision and not path.exists():
        shards.download({hub.HubFile(source.repo, source.weights_folder, file): 0}, ignore_steps)
    return path


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(path.name, _size(path), path.exists() and path.stat().st_mtime_ns) for path in paths]
