"""Where a family keeps transformers from loading a result in a format that it otherwise reads."""

from quantui.formats.export import Export
from quantui.formats.module_names import is_expert
from quantui.formats.registry import DEFAULT_FORMAT
from quantui.methods.recipe import Recipe
from quantui.sources.source import Source

ORIGINAL_TYPE = "original_model_type"
"""The config's key for the family of a result that is saved as another."""

# Where optimum looks for the blocks if the config does not say.
_USUAL_BLOCKS = (
    "transformer.h",
    "model.decoder.layers",
    "gpt_neox.layers",
    "model.layers",
    "model.language_model.layers",
)
_SCALED_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")


def saved_as_mixtral(source: Source, recipe: Recipe) -> bool:
    """Only where that makes transformers load it, and neither adapters nor exact values are to be kept."""
    granite = source.config.get("model_type") == "granitemoe" and not source.config.get("attention_bias")
    return (
        granite and recipe.format == DEFAULT_FORMAT and not (recipe.asymmetric or recipe.keep_basis or source.quantized)
    )


def transformers_obstacle(export: Export) -> str:
    """The reason, or an empty string."""
    return _in_experts(export) or _in_linears(export) or _in_config(export)


def _in_experts(export: Export) -> str:
    structure = export.structure
    schemes = {scheme for module, scheme in export.packed.items() if is_expert(module)}
    apart = schemes or export.float_experts_apart
    if apart and structure and not structure.transformers_reads_experts:
        return "it takes this family's experts only in one tensor, and the result stores each apart"
    if schemes and export.format != DEFAULT_FORMAT:
        return f"it does not read experts in the {export.format} format"
    if schemes and (export.mixed or not all(scheme.symmetric for scheme in schemes)):
        return "it reads experts only if they are symmetric and of one width"
    return ""


def _in_linears(export: Export) -> str:
    if export.structure and (reason := export.structure.transformers_obstacles.get(export.format)):
        return reason
    if export.format == "awq" and export.config.get("model_type") in _SCALED_ACTIVATIONS:
        return "it wants scales for this family's activations, which the other readers of the awq format refuse"
    return ""


def _in_config(export: Export) -> str:
    """What a config may lack that was not written by this version."""
    if export.format != "gptq" or export.floats is None or "block_name_to_quantize" in export.settings:
        return ""
    structure = export.structure
    blocks, floats = (structure.blocks, structure.float_linears) if structure else ("model.layers", export.floats)
    if blocks not in _USUAL_BLOCKS:
        return "the config does not say where the blocks are"
    if any(path.startswith(blocks) for path in floats):
        return "the config does not tell it which linears are floats"
    return ""
