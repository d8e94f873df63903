"""Everything in a GGUF file but its tensors."""

from dataclasses import dataclass
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats.description import GgufArchitecture, ModelDescription
from quantui.formats.gguf.general import generic_name, origin_keys, sampling_keys, sampling_warnings
from quantui.formats.gguf.modelfile import modelfile_settings
from quantui.formats.gguf.projector import Projector, projector_of
from quantui.formats.gguf.text import describe_text
from quantui.sources.generation_config import read_generation_config
from quantui.sources.gguf_families.registry import covered_types
from quantui.sources.gguf_files import models_among
from quantui.sources.lineage import lineage_of
from quantui.sources.source import fetch_side_files

_OPENING_BYTES = 192  # At most: the counts, the three keys that the writer adds and the padding.


@dataclass(frozen=True)
class GgufMetadata:
    name: str
    """For the file."""
    architecture: GgufArchitecture
    keys: dict[str, Any]
    modelfile_settings: str
    warnings: list[str]
    projector: Projector | None

    @property
    def nbytes(self) -> int:
        return _OPENING_BYTES + key_bytes(self.keys)


def metadata_of(model: ModelDescription) -> GgufMetadata:
    """Downloads the tokenizer, if need be."""
    source, family = model.source, str(model.source.config.get("model_type"))
    if model.gguf is None:
        raise QuantUIError(
            f"QuantUI cannot write the {family} architecture as GGUF. It writes {covered_types()}. "
            "Choose another format."
        )
    architecture = model.gguf()
    fetch_side_files(source)
    generation, lineage = read_generation_config(source.folder, source.config), lineage_of(source)
    text = describe_text(source, architecture.settings["vocab_size"], generation.eos_token_id)
    name = lineage.name.rpartition("/")[2]
    if not models_among([f"{name}.gguf"]):  # None, or one that runtimes take for an importance matrix's or a tower's.
        name = generic_name(family, architecture.parameters)
    keys = origin_keys(source, lineage, name, architecture.parameters, text.strips_as_phi3)
    keys |= sampling_keys(source, generation.sampling)
    keys |= {f"{architecture.name}.{key}": value for key, value in architecture.settings.items()} | text.keys
    for_ollama = modelfile_settings(text.go_template, [*text.stops, *generation.stop_strings], generation.sampling)
    projector, left_out = projector_of(source, name, architecture.settings["embedding_length"])
    if projector and projector.tower.in_ollama:
        for_ollama = f"FROM ./{projector.file}\n{for_ollama}"
    warnings = [*architecture.notes, *left_out, *text.warnings, *sampling_warnings(generation)]
    return GgufMetadata(name, architecture, keys, for_ollama, warnings, projector)


def key_bytes(keys: dict[str, Any]) -> int:
    return sum(_value_bytes(key) + 4 + _value_bytes(value) for key, value in keys.items())


def _value_bytes(value: object) -> int:
    if isinstance(value, list):
        return 12 + sum(map(_value_bytes, value))
    return 8 + len(value.encode()) if isinstance(value, str) else 4
