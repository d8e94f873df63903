"""A model named by a Hub name or a folder: what is in it, before any weights are downloaded."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantui.checkpoint import hub
from quantui.checkpoint.gguf.header import SUFFIX, read_gguf_header
from quantui.checkpoint.headers import INDEX_FILE, TensorInfo, read_headers, read_json_object, shard_names
from quantui.checkpoint.side_files import is_side_file
from quantui.errors import QuantUIError
from quantui.paths import typed_path, unquote
from quantui.progress import OnStep, ignore_steps

_HUB_NAME = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<linked>[\w.-]+/[\w.-]+)(?:/tree/(?P<revision>[^/?#]+))?.*"
    r"|(?P<name>\w[\w.-]*(?:/[\w.-]+)?)/?",
    re.ASCII,
)


@dataclass(frozen=True)
class Source:
    name: str
    """The Hub name, or the folder's absolute path."""
    revision: str | None
    """The Hub commit; None for a folder."""
    folder: Path
    """Where the files are, or will be after `fetch`."""
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    gguf: Path | None = None
    """The file that holds the weights, if they are not safetensors."""
    trust_remote_code: bool = False
    """Whether the model's own Python files may run, where transformers has no class for it."""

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

    def missing_shards(self) -> dict[str, int]:
        """The size of each weight file that is still to be downloaded."""
        sizes: dict[str, int] = {}
        for tensor in self.tensors.values():
            sizes[tensor.file] = sizes.get(tensor.file, 0) + tensor.nbytes
        return {file: size for file, size in sizes.items() if not (self.folder / file).exists()}


def inspect_source(model: str | Path, revision: str | None = None, *, trust_remote_code: bool = False) -> Source:
    typed = unquote(str(model))
    if not typed:
        raise QuantUIError("No model was named. Give a Hub name, such as owner/model, or a folder.")
    path = typed_path(model)
    on_hub = _HUB_NAME.fullmatch(typed) if isinstance(model, str) else None
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises on an impossible name.
        source = _inspect_folder(path.resolve(), revision)
    elif os.path.isfile(path) and path.suffix == SUFFIX:  # noqa: PTH113
        source = _inspect_folder(path.parent.resolve(), revision, path.name)
    elif os.path.isfile(path):  # noqa: PTH113
        raise QuantUIError(f"{path} is a file. Give the folder that holds the model's config.json and weights.")
    elif on_hub:
        source = _inspect_hub(on_hub["linked"] or on_hub["name"], revision or on_hub["revision"])
    else:
        raise QuantUIError(f"{typed!r} is neither a folder nor a Hub name. Check the path, or write owner/model.")
    if not source.tensors:
        raise QuantUIError(
            f"{source.name} has no safetensors weights. Choose a copy that has, "
            "or load it in transformers and save it again with `save_pretrained`."
        )
    return replace(source, trust_remote_code=trust_remote_code)


def _inspect_folder(folder: Path, revision: str | None, gguf: str | None = None) -> Source:
    if revision:
        raise QuantUIError(f"{folder} is a folder, which has no revisions. Leave the revision out.")
    files = [folder / gguf] if gguf else [] if shard_names(folder) else sorted(folder.glob(f"[!.]*{SUFFIX}"))
    if not (folder / "config.json").exists():
        remedy = "Give the folder that holds the model's config and weights."
        if files:
            remedy = "QuantUI reads a GGUF file in the folder that it wrote it to, with the config and tokenizer."
        raise QuantUIError(f"{folder} has no config.json. {remedy}")
    config = read_json_object(folder / "config.json")
    if not files:
        return Source(str(folder), None, folder, config, read_headers(folder))
    if len(files) > 1:
        raise QuantUIError(f"{folder} holds {len(files)} GGUF files. Name one of them, such as {files[0]}.")
    return Source(str(files[0] if gguf else folder), None, folder, config, read_gguf_header(files[0]).tensors, files[0])


def _inspect_hub(name: str, revision: str | None) -> Source:
    folder = hub.download_config(name, revision)
    shards = shard_names(folder)
    downloaded = shards and all((folder / shard).exists() for shard in shards)
    tensors = read_headers(folder) if downloaded else hub.remote_headers(name, folder.name)
    return Source(name, folder.name, folder, read_json_object(folder / "config.json"), tensors)


def fetch_side_files(source: Source) -> None:
    """Download everything but the weights, so that the tokenizer can be checked first."""
    if source.revision is None:
        return
    try:
        files = hub.list_files(source.name, source.revision)
    except hub.HubUnreachableError:
        if source.missing_shards():
            raise
        return
    wanted = [file for file in files if is_side_file(file) or file == INDEX_FILE]
    hub.download(source.name, source.revision, wanted, 0, ignore_steps)


def fetch(source: Source, on_step: OnStep = ignore_steps) -> Path:
    """Download whatever is missing, reporting bytes, and return the model's folder or GGUF file."""
    fetch_side_files(source)
    missing = source.missing_shards()
    if missing and source.revision:
        hub.download(source.name, source.revision, sorted(missing), sum(missing.values()), on_step)
    return source.gguf or source.folder
