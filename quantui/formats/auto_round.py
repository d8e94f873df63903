"""auto-round's own format: GPTQ or AWQ tensors, under a config of its own."""

from collections.abc import Mapping
from typing import Any

from quantui.formats.awq import AwqFormat
from quantui.formats.base import Encoding, ReadableFormat
from quantui.formats.gptq import GptqFormat
from quantui.sources.source import Source

_PACKINGS: dict[str, tuple[ReadableFormat, str]] = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), (GptqFormat(), "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), (GptqFormat(), "gptq_v2")),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), (AwqFormat(), "gemm")),
}


class AutoRoundFormat(ReadableFormat):
    name = "auto-round"

    def recognize(self, source: Source, settings: Mapping[str, Any]) -> Encoding | None:
        """As the format of its tensors. `extra_config` stays in the settings, for the sizes that it names."""
        if self.name not in str(settings.get("quant_method")):
            return None
        packing = str(settings.get("packing_format") or "auto")
        format, layout = _PACKINGS.get(packing, (self, packing))
        return Encoding(format, {**settings, format.layout_keys[0]: layout})
