"""Takes the names of local folders and files out of a model's settings, where training tools leave them."""

import json
import os
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from quantui.core.errors import without_tokens
from quantui.sources.headers import read_json_object

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/[0-9a-f]{40}$")
# Their values are the model's own text, where a slash means nothing.
_TEXT_KEY = re.compile(r"\w+_tokens?(_decoder)?|\w*(template|prompt)s?|stop_strings|id2label|label2id|pat_str")
_PLACE_KEY = re.compile(r"(\w*_)?(path|file|filename|dir|directory|folder|dataset|checkpoint|run_name|repo_id|uri)s?")
_CREDENTIAL_KEY = re.compile(
    r"token|\w*(secret|password|passwd|credential|apikey)s?"
    r"|(\w*_)?(auth|hub|hf|huggingface|access|api|secret|private|bearer|session|refresh|wandb|github)_(token|key)(_id)?"
)
# Under any other service's name, a credential differs from a special token by its looks.
_OPAQUE = re.compile(r"(?=.*\d)[\w.+/=-]{20,}", re.ASCII)
# A loader downloads the part that such a key names.
_PART_KEY = re.compile(r"\w*(vision|visual|image|audio|speech|encoder)\w*")
_TRAINING_FILES = ("input", "model_prefix", "normalization_rule_tsv", "seed_sentencepieces_file")
_PATH = re.compile(
    r"""(?<!http)(?<!https)://|://[^/\s]*@|(?:\$\{?\w+\}?|%\w+%)[/\\]"""
    r"""|(?:^|[\s=:,'"(])(?:~?/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)[\w.]"""
    r"|^[\w .-]+[/\\][\w .-]*(?:[/\\]|\.(?:jsonl?|csv|tsv|txt|ya?ml|parquet|pt|pth|bin|py|safetensors)$)"
)

# A template or a prompt may be given as a file. One slash is not enough, as in "/no_think".
_ONLY_A_PATH = re.compile(r"(?:[\w.~$%:@-]*[/\\]){2}[\w ./\\-]*|[\w.~$%-]*[/\\][\w-]+\.\w+", re.ASCII)
# transformers notes these as it saves, and no loader misses them.
_OF_SAVING = re.compile(r"_?name_or_path|(tokenizer|special_tokens_map|added_tokens|vocab|merges)_file|cache_dir")

OnDrop = Callable[[str], None]


def may_be_hub_name(name: str, folder: Path) -> bool:
    """`acme/merger` is not, if a tool that ran here or above the model's `folder` would have found that path."""
    places = (Path.cwd(), folder, *folder.parents)
    return bool(_HUB_NAME.fullmatch(name)) and not any(os.path.lexists(place / name) for place in places)


def cached_hub_name(folder: Path) -> str:
    """The model of which this folder is a snapshot in the Hub's cache, if it is one."""
    match = _SNAPSHOT.search(folder.as_posix())
    return match[1].replace("--", "/") if match else ""


def holds_path(text: str) -> bool:
    return bool(_PATH.search(text))


def without_local_names(
    settings: dict[str, Any], folder: Path, files: Container[str] = (), on_drop: OnDrop = lambda key: None
) -> dict[str, Any]:
    """Of the model in `folder`. A setting may name one of `files`, which go with it."""

    def is_private(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return any(is_private(key, each) for each in value)
        if _is_credential(key, value):
            return True
        if not isinstance(value, str) or not value:
            return False
        if value in files:
            return False
        if _TEXT_KEY.fullmatch(key):
            return key.removesuffix("s").endswith(("template", "prompt")) and bool(_ONLY_A_PATH.fullmatch(value))
        if holds_path(value):
            return True
        if _PLACE_KEY.fullmatch(key):
            return not (_PART_KEY.fullmatch(key) and may_be_hub_name(value, folder))
        # `owner/name--module.Class` is code on the Hub.
        return bool(_HUB_NAME.fullmatch(value)) and "--" not in value and not may_be_hub_name(value, folder)

    def cleaned(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(cleaned, node))
        if not isinstance(node, dict):
            return node
        kept = {
            key: value for key, value in node.items() if not (holds_path(key) or is_private(_snake_case(key), value))
        }
        for key in node:
            if key not in kept and not _OF_SAVING.fullmatch(key):
                on_drop(key)
        return {key: value if _TEXT_KEY.fullmatch(key) else cleaned(value) for key, value in kept.items()}

    return cleaned(settings)


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()


def _is_credential(key: str, value: Any) -> bool:
    if not value or not isinstance(value, str | dict):
        return False
    if _CREDENTIAL_KEY.fullmatch(key):
        return True
    if isinstance(value, dict) and not _TEXT_KEY.fullmatch(key):  # Its settings are judged one by one.
        return False
    text = str(value)
    return without_tokens(text) != text or (key.endswith(("_token", "_key")) and bool(_OPAQUE.fullmatch(text)))


def cleaned_vocabulary(path: Path) -> Path | bytes:
    """A SentencePiece model names the files that it was trained on."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:  # tiktoken's files have the same ending.
        return path
    size = model.ByteSize()
    for spec in ("trainer_spec", "normalizer_spec", "denormalizer_spec"):
        for field, _ in getattr(model, spec).ListFields():
            if field.name in _TRAINING_FILES:
                getattr(model, spec).ClearField(field.name)
    return path if model.ByteSize() == size else model.SerializeToString()


def cleaned_json(path: Path, folder: Path, files: Container[str], on_drop: OnDrop = lambda key: None) -> Path | bytes:
    """The file itself if it names nothing local."""
    settings = read_json_object(path)
    clean = without_local_names(settings, folder, files, on_drop)
    if json.dumps(clean) == json.dumps(settings):  # As text, since NaN equals nothing.
        return path
    return (json.dumps(clean, indent=2) + "\n").encode()
