"""Where a job's tensors go, whatever the format."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from quantui.core.weights import QuantizedWeight
from quantui.formats.as_mixtral import GraniteAsMixtral
from quantui.formats.gguf.header import SUFFIX
from quantui.formats.in_gguf import describe_for_gguf
from quantui.formats.in_transformers import saved_as_mixtral
from quantui.formats.parts import narrowest_exact
from quantui.formats.reader import Checkpoint
from quantui.formats.safetensors_model import Linears, SafetensorsModel
from quantui.methods.recipe import Recipe
from quantui.models.layout import Mixture
from quantui.models.spec import ModelSpec, model_spec


class ModelWriter(Protocol):
    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        """Takes tensors under the names that the float model gives them."""

    def commit(self) -> dict[str, Any]:
        """Puts all that was added on the disk. Returns what `rewind` needs, in types that JSON holds."""

    def rewind(self, state: Mapping[str, Any]) -> None:
        """Goes back to a commit, of this writer or of one in an earlier process."""

    def finish(self) -> None:
        """Completes the weights and config.json. After a commit, it may be cut short and run again."""


def open_writer(
    folder: Path, format: str, checkpoint: Checkpoint, warn: Callable[[str], None], recipe: Recipe | None = None
) -> ModelWriter:
    """Needs the checkpoint's side files, but not yet its weights. With no `recipe`, every value is kept."""
    architecture = model_spec(checkpoint.source)
    if format == "gguf":
        from quantui.formats.gguf.writer import GgufModel  # Spares other formats the `gguf` package's import.

        return GgufModel(folder, checkpoint, describe_for_gguf(checkpoint.source, architecture), warn)
    writer = SafetensorsModel(folder, format, checkpoint.source, _linears(architecture))
    if recipe and saved_as_mixtral(checkpoint.source, recipe):
        return GraniteAsMixtral(folder, checkpoint, writer)
    return writer


def _linears(architecture: ModelSpec) -> Linears:
    structure, experts = architecture.structure, architecture.experts
    if structure is None:
        return Linears(floats=[Mixture().router(block) for block in sorted(experts.blocks)] if experts else ())
    return Linears(
        blocks=structure.blocks,
        floats=structure.float_linears,
        aliases={stored.module: path for path, stored in structure.linears.items() if stored.module != path},
        transposed={stored.module for stored in structure.linears.values() if stored.transposed},
        fused={stored.module: stored for stored in structure.fused_floats},
    )


def carry_over(checkpoint: Checkpoint, writer: ModelWriter, written: Container[str]) -> None:
    """Add every other tensor of the source, with its values unchanged."""
    architecture = model_spec(checkpoint.source)
    unfused, transposed = architecture.unfused, _linears(architecture).transposed
    for name in checkpoint.float_names():
        if name not in written and unfused.get(name, name) not in written:
            tensor = checkpoint.tensor(name)
            if checkpoint.encodes(name):
                tensor = tensor.T if name.removesuffix(".weight") in transposed else tensor
                tensor = narrowest_exact(tensor, checkpoint.dtype)
            writer.add({name: tensor})


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.suffix in (".safetensors", SUFFIX))
