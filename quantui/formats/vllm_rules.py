"""Where a family keeps vLLM from loading a result in a format that it otherwise reads. The rules are those of 0.36."""

import functools
from collections import defaultdict
from pathlib import Path

from quantui.core.scheme import Scheme
from quantui.formats.description import Export
from quantui.formats.module_names import fused_name

# Its code for these builds some of the linears or experts in the blocks for floats or FP8 alone.
_FLOATS_ONLY = ("Beam", "DeepseekV4", "GptOss", "Inkling", "Qwen4Exp", "Qwen4Moe")


def vllm_obstacle(export: Export, float_list_key: str) -> str:
    """The reason, or an empty string."""
    named = export.config.get("architectures")
    architecture = next((name for name in named if name in _architectures()), "") if isinstance(named, list) else ""
    if not architecture:
        return "it does not list this architecture"
    if not export.schemes:
        refused = export.float_experts_apart and architecture.startswith("GptOss")
        return "it takes this family's experts only in one tensor" if refused else ""
    if architecture.startswith(_FLOATS_ONLY):
        return "it cannot take all of this family's linears as integers"
    if any(".indexer." in module for module in export.packed):
        return "it takes a sparse-attention indexer only in floats"
    return _uneven_fusion(export) or _unlisted_float(export, float_list_key)


@functools.cache
def _architectures() -> list[str]:
    return Path(__file__).with_name("vllm_architectures.txt").read_text(encoding="utf-8").split()


def _uneven_fusion(export: Export) -> str:
    schemes = defaultdict[str, set[Scheme | None]](set)
    for module in (*export.packed, *(export.floats or ())):
        schemes[fused_name(module)].add(export.packed.get(module))
    uneven = next((name for name, own in schemes.items() if len(own) > 1), "")
    return uneven and f"it fuses linears into {uneven}, and needs one scheme for them"


def _unlisted_float(export: Export, key: str) -> str:
    """`key` names the config's list of float linears, which another tool or an earlier version may have left short."""
    listed = export.settings.get(key)
    # It builds a router in floats whatever the config says, and with no list it goes by the tensors.
    linears = {module for module in export.floats or () if module.endswith("_proj")}
    missing = linears - {*listed} if listed else set()
    return f"the config does not tell it that {min(missing)} is in floats" if missing else ""
