"""The files beside the weights (tokenizer, templates, licence), which a result keeps byte for byte."""

import shutil
from pathlib import Path, PurePosixPath

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot"}
_WRITTEN_ANEW = {"config.json", "README.md", "quantui.json"}
# Loaders trust these, so those of a quantized source must not pass to a result in another format.
_OF_ONE_FORMAT = {"quantize_config.json", "quant_config.json", "quantization_config.json", "recipe.yaml", "Modelfile"}
_TEMPLATES = "additional_chat_templates"


def is_side_file(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        path.parts[:-1] in ((), (_TEMPLATES,))
        and not path.name.startswith(".")
        and name not in _WRITTEN_ANEW | _OF_ONE_FORMAT
        and path.suffix not in _WEIGHT_SUFFIXES
        and not name.endswith(".index.json")
    )


def side_files(folder: Path) -> list[str]:
    files = (path for path in (*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*")) if path.is_file())
    return sorted(filter(is_side_file, (path.relative_to(folder).as_posix() for path in files)))


def copy_side_files(source: Path, target: Path) -> None:
    for name in side_files(source):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)
