"""The files beside the weights (tokenizer, templates, licence), which a result keeps byte for byte."""

import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath

from quantui.errors import QuantUIError

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot"}
_WEIGHT_SUFFIXES |= {".onnx_data", ".tflite", ".npz", ".pkl", ".pickle", ".nemo", ".mlmodel", ".incomplete"}
_MAX_BYTES = 100_000_000
_WRITTEN_ANEW = {"config.json", "adapter_config.json", "README.md", "quantui.json"}
# Loaders trust these, so those of a quantized source must not pass to a result in another format.
_OF_ONE_FORMAT = {"quantize_config.json", "quant_config.json", "quantization_config.json", "recipe.yaml", "Modelfile"}
_TEMPLATES = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
_OF_THE_TOKENIZER = re.compile(
    rf"tokeniz|vocab|merges|tekken|spiece|special_tokens|added_tokens|chat_template|{_TEMPLATES}"
)


def is_side_file(name: str, size: int) -> bool:
    path = PurePosixPath(name)
    return (
        path.parts[:-1] in ((), (_TEMPLATES,))
        and size <= _MAX_BYTES
        and not path.name.startswith(".")
        and name not in _WRITTEN_ANEW | _OF_ONE_FORMAT
        and path.suffix not in _WEIGHT_SUFFIXES
        and not name.endswith(".index.json")
    )


def side_files(folder: Path) -> list[str]:
    files = (path for path in (*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*")) if path.is_file())
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    return sorted(name for name, size in sizes.items() if is_side_file(name, size))


def copy_side_files(source: Path, target: Path) -> None:
    _copy({name: source / name for name in side_files(source)}, target)


def adapted_side_files(base: Path, adapter: Path) -> dict[str, Path]:
    """The base's, but for what training changes. Two tokenizers' files are never mixed."""
    own = [name for name in side_files(adapter) if _OF_THE_TOKENIZER.match(name) or name == "generation_config.json"]
    replaces_tokenizer = any(name in own for name in VOCABULARIES)
    kept = (name for name in side_files(base) if not (replaces_tokenizer and _OF_THE_TOKENIZER.match(name)))
    return {name: base / name for name in kept} | {name: adapter / name for name in own}


def gather(files: dict[str, Path], folder: Path) -> None:
    """Copy them into a new folder, which appears whole or not at all."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            _copy(files, draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # Another process may have got there first.
            raise QuantUIError(f"{folder} cannot be written ({error.strerror}). Free some space there.") from error


def _copy(files: dict[str, Path], target: Path) -> None:
    for name, path in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target / name)
