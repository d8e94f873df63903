"""auto-round's own format: GPTQ or AWQ tensors, under a config of its own."""

from collections.abc import Mapping
from typing import Any

_GPTQ_V1 = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq", "version": "gemm"}
_PACKINGS = {
    "auto": _GPTQ_V1,
    "auto_round:auto_gptq": _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}


def as_plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the same tensors as a GPTQ or AWQ checkpoint. `extra_config` stays, for the sizes it names."""
    packing = str(settings.get("packing_format") or "auto")
    return {**settings, **_PACKINGS.get(packing, {"format": packing})}
