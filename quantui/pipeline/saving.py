"""Where a job's tensors go, whatever the format."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from quantui.checkpoint.gguf.header import SUFFIX
from quantui.checkpoint.parts import narrowest_exact
from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.safetensors_model import Linears, SafetensorsModel
from quantui.families.architecture import Architecture, architecture_of
from quantui.families.in_gguf import describe_for_gguf
from quantui.weights import QuantizedWeight


class ModelWriter(Protocol):
    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        """Takes tensors under the names that the float model gives them."""

    def commit(self) -> dict[str, Any]:
        """Puts all that was added on the disk. Returns what `rewind` needs, in types that JSON holds."""

    def rewind(self, state: Mapping[str, Any]) -> None:
        """Goes back to a commit, of this writer or of one in an earlier process."""

    def finish(self) -> None:
        """Completes the weights and config.json. After a commit, it may be cut short and run again."""


def open_writer(folder: Path, format: str, checkpoint: Checkpoint, warn: Callable[[str], None]) -> ModelWriter:
    """Needs the checkpoint's side files, but not yet its weights."""
    architecture = architecture_of(checkpoint.source)
    if format == "gguf":
        from quantui.checkpoint.gguf.writer import GgufModel  # Spares other formats the `gguf` package's import.

        return GgufModel(folder, checkpoint, describe_for_gguf(checkpoint.source, architecture), warn)
    return SafetensorsModel(folder, format, checkpoint.source, _linears(architecture))


def _linears(architecture: Architecture) -> Linears:
    quantizable, structure, experts = architecture.linear_shapes(), architecture.structure, architecture.experts
    if structure:
        aliases = {stored.module: path for path, stored in structure.linears.items() if stored.module != path}
        transposed = {stored.module for stored in structure.linears.values() if stored.transposed}
        return Linears(quantizable, structure.float_linears, aliases, transposed)
    return Linears(quantizable, experts.gates() if experts else ())


def carry_over(checkpoint: Checkpoint, writer: ModelWriter, written: Container[str]) -> None:
    """Add every other tensor of the source, with its values unchanged."""
    unfused = architecture_of(checkpoint.source).unfused
    for name in checkpoint.float_names():
        if name not in written and unfused.get(name, name) not in written:
            tensor = checkpoint.tensor(name)
            writer.add({name: narrowest_exact(tensor, checkpoint.dtype) if checkpoint.encodes(name) else tensor})


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.suffix in (".safetensors", SUFFIX))
