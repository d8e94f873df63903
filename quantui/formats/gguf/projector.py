"""The `mmproj` file, which holds a model's vision tower and projector beside its language model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantui.core.units import format_size
from quantui.formats.gguf.modelfile import is_projector, projectors_in
from quantui.formats.gguf.towers import TOWERS, Tower, TowerTensor, Unsupported
from quantui.sources.gguf_header import ALIGNMENT, SUFFIX
from quantui.sources.headers import ITEM_BYTES, read_config
from quantui.sources.source import Source

_TOWER = re.compile(r"^(vision_tower\.vision_model|vision_tower|vision_model|visual)\.")
_KEYS_BYTES, _ENTRY_BYTES = 4000, 96  # About what the keys take, and a tensor's entry.


@dataclass(frozen=True)
class Projector:
    file: str
    kind: str
    """The type of its matrices."""
    tower: Tower
    """With each tensor's type, and its name as the source has it."""

    @property
    def nbytes(self) -> int:
        return _KEYS_BYTES + sum(_ENTRY_BYTES + ALIGNMENT + data_bytes(each) for each in self.tower.tensors.values())

    @property
    def note(self) -> str:
        ollama = "" if self.tower.in_ollama else " Ollama runs the model without it."
        return (
            f"The vision tower stays in 16-bit floats, in {self.file}, which llama.cpp takes with --mmproj.{ollama} "
            f"Its {format_size(self.nbytes)} come on top, and do not count against a size target or a GGUF type."
        )


def data_bytes(tensor: TowerTensor) -> int:
    return math.prod(tensor.stored_shape) * ITEM_BYTES[tensor.kind]


def projector_of(source: Source, name: str, width: int) -> tuple[Projector | None, list[str]]:
    """The file, if there is to be one, and a warning for each tower that is left out.

    `name` and `width` are the language model's. The source's side files must be there.
    """
    warnings = ["The audio tower is left out, so the result takes no sound."] * bool(source.config.get("audio_config"))
    if source.gguf and not source.lone_gguf:
        advice = "is left out. It fits this result too, so copy it there for pictures."
        warnings += [f"The vision tower in {path.name} {advice}" for path in projectors_in(source.folder)]
    if not source.config.get("vision_config"):
        return None, warnings
    try:
        tower = tower_of(source, width)
        found = _find(source, tower)
    except Unsupported as reason:
        return None, [f"The vision tower is left out, since {reason}. The result takes no pictures.", *warnings]
    stored = {
        info.dtype for each in found.values() if len(each.shape) == 2 and (info := source.tensors.get(each.source))
    }
    kind = "F16" if stored == {"F16"} else "BF16"  # Which no float32 weight overflows.
    typed = {
        theirs: each._replace(kind=each.kind or (kind if len(each.shape) > 1 else "F32"))
        for theirs, each in found.items()
    }
    keys = tower.keys | {"vision.projection_dim": width}
    return Projector(f"mmproj-{name}-{kind}{SUFFIX}", kind, Tower(keys, typed, tower.in_ollama)), warnings


def projector_beside(source: Source) -> str | None:
    """The name of the `mmproj` file in a GGUF result's folder, or in its repo on the Hub."""
    files = [path.name for path in projectors_in(source.folder)] or (source._hub_files if source.revision else ())
    return next((name for name in files if is_projector(name) and name.endswith(SUFFIX)), None)


def image_settings(folder: Path) -> Any:
    """Those of a model's image processor, from either of the files that may hold them."""
    own, of_processor = (
        read_config(path) if (path := folder / file).is_file() else {}
        for file in ("preprocessor_config.json", "processor_config.json")
    )
    return of_processor.get("image_processor", own)


def in_tower(name: str) -> str:
    """A tensor's name, on disk or in transformers' model, as `towers` has it."""
    return _TOWER.sub("tower.", name.removeprefix("model."))


def tower_of(source: Source, width: int) -> Tower:
    family = TOWERS.get(str(source.config.get("model_type")))
    if family is None:
        raise Unsupported("QuantUI cannot write one of this family")
    images = image_settings(source.folder)
    try:
        vision = {**family.defaults, **source.config["vision_config"]}
        tower = family.describe(vision, source.config, images, width)
        if not all(map(_is_storable, tower.keys.values())) or not all(tower.keys["vision.image_std"]):
            raise ValueError
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise Unsupported("a setting of it or of its image processor is malformed") from error
    return tower


def _is_storable(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_storable, value))
    return 0 < value < 1 << 31 if type(value) is int else isinstance(value, bool | str) or abs(value) < 1e38


def _find(source: Source, tower: Tower) -> dict[str, TowerTensor]:
    """The tower's tensors, with the names that they have in the source."""
    names = list(source.tensors)
    if source.quantized:  # A packed weight goes by other names, and its shape shows only when it is read.
        names += [f"{name.rpartition('.')[0]}.weight" for name in names if not name.endswith(".bias")]
    real = {in_tower(name): name for name in names}
    found = {}
    for theirs, tensor in tower.tensors.items():
        if tensor.source not in real:
            raise Unsupported(f"the source lacks its {tensor.source.removeprefix('tower.')}")
        name = real[tensor.source]
        if (info := source.tensors.get(name)) and info.is_float and info.shape != tensor.shape:
            raise Unsupported(f"{name} is {list(info.shape)} but the config says {list(tensor.shape)}")
        found[theirs] = tensor._replace(source=name)
    return found
