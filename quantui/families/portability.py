"""Where a family changes what other runtimes make of a result."""

from collections.abc import Collection
from pathlib import Path

from quantui.checkpoint.encoding import encoding_of, named_numbers
from quantui.checkpoint.source import inspect_source
from quantui.errors import QuantUIError
from quantui.families.architecture import Architecture, architecture_of
from quantui.formats import DEFAULT_FORMAT, runtimes_for
from quantui.scheme import Scheme


def transformers_obstacle(architecture: Architecture, format: str, schemes: Collection[Scheme | None]) -> str:
    """Why transformers would not load a result in a format that it otherwise reads, or an empty string."""
    structure, packed = architecture.structure, {scheme for scheme in schemes if scheme}
    if structure and not structure.transformers_reads_experts and packed:
        return "it takes this family's experts only in one tensor, and a result stores each apart"
    if architecture.has_experts and format in ("gptq", "awq"):
        return f"it does not read experts in the {format} format"
    if format != DEFAULT_FORMAT:
        return ""
    if architecture.has_experts and (len(packed) > 1 or not all(scheme.symmetric for scheme in packed)):
        return "it reads experts only if they are symmetric and of one width"
    if structure and any(stored.transposed for stored in structure.linears.values()):
        return f"it applies the {format} format to `Linear` layers, and this family has `Conv1D`"
    return ""


def runtimes_that_load(architecture: Architecture, format: str, schemes: Collection[Scheme | None]) -> list[str]:
    refusing = "transformers" if transformers_obstacle(architecture, format, schemes) else None
    return [runtime for runtime in runtimes_for(format, schemes) if runtime != refusing]


def runtimes_of(folder: Path) -> list[str]:
    """The other runtimes that load a written result, judged by its own files."""
    source = inspect_source(folder)
    format, settings = encoding_of(source)
    if source.gguf or format == "float":
        return runtimes_for("gguf" if source.gguf else format, ())
    size, symmetric = min(named_numbers(settings, "group_size")), "sym': False" not in str(settings)
    symmetric &= not any(name.endswith(".weight_zero_point") for name in source.tensors)
    schemes = [Scheme(bits, size, symmetric) for bits in named_numbers(settings, "bits", "num_bits")]
    try:
        return runtimes_that_load(architecture_of(source), format, schemes)
    except QuantUIError:  # It brings its own code, which is not run for this.
        return runtimes_for(format, schemes)
