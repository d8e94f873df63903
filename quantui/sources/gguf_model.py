"""A model in GGUF files, here or on the Hub, and the files of transformers that its keys stand for."""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
import yaml
from pydantic import ValidationError

from quantui.core.errors import QuantUIError
from quantui.core.paths import home
from quantui.sources import generation_config
from quantui.sources.folders import Folder, HubFolder
from quantui.sources.gguf_families.family import EMBEDDING, shortest
from quantui.sources.gguf_header import GgufHeader
from quantui.sources.headers import CONFIG_FILE, TensorInfo, damaged

SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
SAMPLING_KEYS |= {name: name for name in ("top_k", "top_p", "min_p")}
"""By transformers' name, what follows `general.sampling.`."""
_UNPACKED_VERSION = 1  # Raise it when `side_files` would give other files.
_NO_MODELS = {
    "adapter": "an adapter. Merge it into its model with llama-export-lora",
    "imatrix": "an importance matrix. Choose a model's file",
    "mmproj": "a vision tower, which goes with a model. Choose the model's file",
}
_MOST_VALUES = 1 << 16
_HUB_PAGE = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)


@dataclass(frozen=True)
class GgufModel:
    repo: str
    """Its name on the Hub; empty for a folder."""
    folder: Path
    """The one that `parts` are named within."""
    parts: list[str]
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]
    """Of all the parts, under GGUF's names."""
    digest: str
    """Of the first part's header."""

    @property
    def architecture(self) -> str:
        return self.keys["general.architecture"]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.tensors.items()}

    def notes(self, name: str) -> list[str]:
        guessed = self.keys.get("tokenizer.ggml.pre") in (None, "", "default")
        note = (
            f"{name} does not say how its text is split into words. It is split as llama.cpp guesses, which may make "
            "the model worse. Choose a newer copy."
        )
        return [note] * (guessed and self.keys.get("tokenizer.ggml.model") == "gpt2")

    def values(self, name: str) -> list[float]:
        """Of a small float32 tensor, with nothing downloaded."""
        info = self.tensors[name]
        if info.dtype != "F32" or info.nbytes > 4 * _MOST_VALUES:
            raise ValueError(f"{name} is not a short list of floats")
        with self._files().opened(info.file) as (file, _):
            file.seek(info.offset or 0)
            return list(struct.unpack(f"<{info.nbytes // 4}f", file.read(info.nbytes)))

    def unpacked_folder(self, config: Mapping[str, Any]) -> Path:
        """For `side_files`. Its name follows their content, so it stays right when the file is moved or replaced."""
        facts = json.dumps([_UNPACKED_VERSION, self.digest, config], sort_keys=True, allow_nan=False)
        return home() / "gguf" / xxhash.xxh3_128_hexdigest(facts.encode())

    def side_files(self, config: Mapping[str, Any], name: str) -> dict[str, bytes]:
        from quantui.sources.gguf_tokenizer import GgufTokenizer  # It imports numpy.

        keys = self._files().gguf_header(self.parts[0], vocabulary=True).keys
        tokenizer = GgufTokenizer(keys, self.tensors[EMBEDDING].shape[0], name)
        stated = {ours: shortest(keys.get(f"general.sampling.{theirs}")) for ours, theirs in SAMPLING_KEYS.items()}
        stated |= {"suppress_tokens": keys.get("tokenizer.ggml.suppress_tokens"), "bos_token_id": tokenizer.role("bos")}
        generation = {key: value for key, value in stated.items() if value is not None}
        try:
            generation_config.GenerationConfig.model_validate(generation)
        except ValidationError as error:
            raise damaged(name, f"its default for {error.errors()[0]['loc'][0]} cannot be used") from error
        files = {CONFIG_FILE: config, generation_config.FILE: generation | {"eos_token_id": tokenizer.ends}}
        licence = {
            f"license{end}": keys.get(f"general.license{end.replace('_', '.')}") for end in ("", "_name", "_link")
        }
        matter = yaml.safe_dump({key: text for key, text in licence.items() if isinstance(text, str)})
        return {
            file: (content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)).encode()
            for file, content in (files | tokenizer.files() | {"README.md": f"---\n{matter}---\n"}).items()
        }

    def base_model(self) -> str:
        """The Hub name of the one model that it says it derives from, by quantizing or by training."""
        stated = [self.keys.get(f"general.source.{key}") for key in ("huggingface.repository", "repo_url")]
        if self.keys.get("general.base_model.count") == 1:
            stated.append(self.keys.get("general.base_model.0.repo_url"))
        return next((page[1] for each in stated if (page := _HUB_PAGE.fullmatch(str(each)))), "")

    def is_named_as(self, hub_name: str) -> bool:
        """llama.cpp's converter copies the base from the original's card, where it is what that was trained from."""

        def plain(name: object) -> str:
            return re.sub(r"[\W_]", "", str(name)).lower()

        named = PurePosixPath(self.parts[0]).name
        names = (
            self.keys.get("general.name"),
            re.sub(r"(?i)[-.]([it]?q\d|b?f16|f32)\w*(-\d+-of-\d+)?\.gguf$", "", named),
        )
        return not {plain(hub_name), plain(hub_name.partition("/")[2])}.isdisjoint(map(plain, names))

    def _files(self) -> Folder:
        return HubFolder(self.repo, self.folder) if self.repo else Folder(self.folder)


def read_gguf_model(folder: Folder, parts: list[str]) -> GgufModel:
    """From the headers alone."""
    if missing := [part for part in parts if not folder.has(part)]:
        others = f" and {len(missing) - 1} more of its {len(parts)} parts" if len(missing) > 1 else ""
        raise folder.missing_error(
            f"{folder.name} lacks {missing[0]:.200}{others}. Finish the download or copy, or choose another copy."
        )
    headers, label = [folder.gguf_header(part) for part in parts], folder.label(parts[0])
    first, tensors = headers[0], {name: info for header in headers for name, info in header.tensors.items()}
    kind = "mmproj" if first.architecture == "clip" else str(first.keys.get("general.type"))
    if kind in _NO_MODELS:
        raise QuantUIError(f"{label} is {_NO_MODELS[kind]}.")
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        _check_part(header, number, len(parts), len(tensors), folder.label(part))
    if len(tensors) != sum(len(header.tensors) for header in headers):
        raise damaged(label, "two of its parts hold the same tensor")
    if not isinstance(first.keys.get("general.architecture"), str):
        raise damaged(label, "it names no architecture")
    if EMBEDDING not in tensors or len(tensors[EMBEDDING].shape) != 2:
        raise QuantUIError(f"{label} has no table {EMBEDDING}, so it is no whole language model. Choose another file.")
    return GgufModel(folder.name if folder.revision else "", folder.path, parts, first.keys, tensors, first.digest)


def _check_part(header: GgufHeader, number: int, count: int, tensor_count: int, label: str) -> None:
    stated = header.keys.get("split.no", 0), header.keys.get("split.count") or 1  # A merged file counts 0.
    if stated != (number, count):
        raise QuantUIError(
            f"{label} is not the part of a split model that its name says. Give each part the name that it came "
            "with, as in model-00001-of-00003.gguf, and keep them in one folder."
        )
    if count > 1 and header.keys.get("split.tensors.count") != tensor_count:
        raise damaged(label, "it and the other parts do not add up to one model")


@contextmanager
def blaming_keys(name: str) -> Iterator[None]:
    """For code that takes a file's keys and shapes to be as llama.cpp writes them."""
    try:
        yield
    except KeyError as error:
        raise damaged(name, f"it lacks {error.args[0]!s:.200}") from error
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise damaged(name, f"a key or a shape is malformed ({error!s:.200})") from error
