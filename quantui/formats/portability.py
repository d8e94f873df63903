"""Which other runtimes load a result, and why the rest do not."""

from collections.abc import Mapping
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES, IntScheme
from quantui.formats.encoding import encoded_modules, encoding_of, named_numbers, plain_tensors
from quantui.formats.export import Export
from quantui.formats.gguf.runtimes import gguf_obstacles
from quantui.formats.in_transformers import saved_as_mixtral, transformers_obstacle
from quantui.formats.in_vllm import vllm_obstacle
from quantui.formats.module_names import float_matrices
from quantui.formats.registry import FORMATS, RUNTIMES, list_widths, runtimes_for
from quantui.methods.recipe import Recipe
from quantui.models.spec import ModelSpec, model_spec
from quantui.sources.source import Source, inspect_source

_RULES = {"transformers": transformers_obstacle, "vLLM": vllm_obstacle}


def runtimes_of(folder: Path) -> list[str]:
    """The other runtimes that load a checkpoint, judged by its own files. None, for a layout that we do not write."""
    source = inspect_source(folder)
    if source.gguf:
        return runtimes_without("gguf", gguf_obstacles(source.gguf))
    if source.quantized and not _in_our_layout(source):
        return []
    export = _written(source)
    return runtimes_without(export.format, _obstacles(export))


def runtimes_without(format: str, obstacles: Mapping[str, str]) -> list[str]:
    return [runtime for runtime in runtimes_for(format, ()) if runtime not in obstacles]


def planned_obstacles(
    source: Source, architecture: ModelSpec, recipe: Recipe, schemes: list[IntScheme]
) -> dict[str, str]:
    """Why each runtime that reads the format would not load the job's result, whose linears may have these schemes."""
    if recipe.format == "gguf":
        return {}
    schemes = [] if recipe.format == "float" else schemes
    packed = dict.fromkeys(architecture.linear_shapes(), schemes[0]) if schemes else {}
    structure = None if saved_as_mixtral(source, recipe) else architecture.structure
    return _obstacles(Export(recipe.format, source.config, structure, packed, set(schemes)))


def _obstacles(export: Export) -> dict[str, str]:
    with_kernels = runtimes_for(export.format, export.schemes)
    reasons = {
        runtime: rule(export) if runtime in with_kernels else _widths_of(runtime, export)
        for runtime, rule in _RULES.items()
    }
    return {runtime: reason for runtime, reason in reasons.items() if reason}


def _widths_of(runtime: str, export: Export) -> str:
    symmetric = all(scheme.symmetric for scheme in export.schemes)
    if widths := RUNTIMES[runtime][export.format].widths(symmetric, export.mixed):
        return f"its usual kernels take {'' if symmetric else 'asymmetric weights of '}{list_widths(widths)}"
    return f"it does not take {'mixed widths' if symmetric else 'asymmetric weights'} in the {export.format} format"


def _in_our_layout(source: Source) -> bool:
    settings, sizes = source.config["quantization_config"], named_numbers(encoding_of(source)[1], "group_size")
    packed = {name.rpartition(".")[0] for name in source.tensors if name.endswith((".weight_packed", ".qweight"))}
    reordered = settings.get("desc_act") or any(name.endswith(".weight_g_idx") for name in source.tensors)
    usual_groups = len(sizes) == 1 and sizes <= {*GROUP_SIZES} and not reordered
    return settings["quant_method"] in FORMATS and usual_groups and packed == encoded_modules(source.tensors)


def _written(source: Source) -> Export:
    try:
        structure = model_spec(source).structure
    except QuantUIError:  # It brings its own code, which is not run for this.
        structure = None
    format, settings = encoding_of(source)
    size = min(named_numbers(settings, "group_size"), default=0)
    packed = {
        module: _scheme(source, module, size, settings.get("sym", False)) for module in encoded_modules(source.tensors)
    }
    floats = float_matrices({name: info.shape for name, info in plain_tensors(source.tensors).items()})
    return Export(format, source.config, structure, packed, set(packed.values()), floats)


def _scheme(source: Source, module: str, size: int, symmetric: bool) -> IntScheme:
    """With one group size, a linear's shapes give its width."""

    def shape(leaf: str) -> tuple[int, ...]:
        return source.tensors[f"{module}.{leaf}"].shape

    if f"{module}.weight_packed" in source.tensors:
        bits = 32 * shape("weight_packed")[1] // (size * shape("weight_scale")[1])
        return IntScheme(bits, size, f"{module}.weight_zero_point" not in source.tensors)
    return IntScheme(32 * shape("qzeros")[1] // shape("scales")[1], size, symmetric)
