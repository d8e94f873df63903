"""The compressed-tensors format. We write its `pack-quantized` layout, and also read its 8-bit ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES, STORED_WIDTHS, IntScheme, Scheme
from quantui.formats.base import Encoding, Support
from quantui.formats.description import MatrixShape, ModelDescription, PackingFault
from quantui.formats.module_names import FloatNames
from quantui.formats.safetensors_format import SafetensorsFormat, integer_bytes
from quantui.sources.headers import words
from quantui.sources.patterns import matches

if TYPE_CHECKING:
    from torch import Tensor

    from quantui.core.weights import QuantizedWeight
    from quantui.formats.parts import Parts, WeightDecoder


class CompressedTensorsFormat(SafetensorsFormat):
    name = title = "compressed-tensors"
    marks = (".weight_packed", ".weight_scale")
    layouts = ("pack-quantized", "mixed-precision", "float-quantized", "int-quantized", "naive-quantized")
    runtimes = {
        "transformers": Support(STORED_WIDTHS, STORED_WIDTHS, mixed=True),
        # Marlin's, the kernel for every NVIDIA GPU. Other widths depend on the GPU and on vLLM's version.
        "vLLM": Support((4, 8), (4,), mixed=True),
    }
    packing_faults = (PackingFault.NOT_LINEAR, PackingFault.INITIALIZES_WEIGHTS, PackingFault.CONVERTS_TENSORS)
    float_list_key = "ignore"
    casts_scales = transformers_unpacks_experts = True
    mixed_caution = "Do not load it with `dequantize=True`, which makes transformers give every layer one width."

    def decoder(self, encoding: Encoding) -> WeightDecoder:
        return _WeightDecoder(encoding.settings)

    def stored_scheme(self, shapes: Callable[[str], tuple[int, ...]], encoding: Encoding) -> Scheme | None:
        if not shapes("weight_packed") or shapes("weight_g_idx"):
            return None
        size = min(encoding.group_sizes)
        bits = 32 * shapes("weight_packed")[1] // (size * shapes("weight_scale")[1])
        return IntScheme(bits, size, not shapes("weight_zero_point"))

    def tensor_bytes(self, shape: MatrixShape, scheme: Scheme) -> list[int]:
        codes, scales, zeros = integer_bytes(shape, scheme)
        return [codes, scales, 16] if scheme.symmetric else [codes, scales, 16, zeros]

    def encode(self, module: str, weight: QuantizedWeight, model: ModelDescription) -> dict[str, Tensor]:
        import torch

        from quantui.core.weights import pack_codes
        from quantui.formats.parts import narrowest_exact

        tensors = {
            "weight_packed": weight.packed,
            "weight_scale": narrowest_exact(weight.scales, model.dtype),
            "weight_shape": torch.tensor(weight.shape),
        }
        if weight.zeros is not None:
            tensors["weight_zero_point"] = pack_codes(weight.zeros.T, weight.scheme.bits).T.contiguous()
        return tensors

    def settings(self, schemes: Mapping[str, Scheme], floats: FloatNames, model: ModelDescription) -> dict[str, Any]:
        distinct = list(dict.fromkeys(schemes.values()))
        groups = {
            f"group_{index}": {
                "targets": ["Linear"] if len(distinct) == 1 else [name for name in schemes if schemes[name] == scheme],
                "weights": {
                    "num_bits": scheme.bits,
                    "type": scheme.weight_type,
                    "symmetric": scheme.symmetric,
                    "strategy": "group",
                    "group_size": scheme.group_size,
                },
            }
            for index, scheme in enumerate(distinct)
        }
        patterns = (f"re:^{re.escape(prefix)}" for prefix in floats.prefixes)
        return {
            "quant_method": self.name,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            self.float_list_key: ["lm_head", *floats.modules, *patterns],
        }


class _WeightDecoder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        try:
            self._targets = {
                target: dict(group.get("weights") or {})
                for group in (settings.get("config_groups") or {}).values()
                for target in group.get("targets", ())
            }
            self._patterns = [name for name in sorted(self._targets) if name.startswith("re:")]
        except (AttributeError, TypeError, ValueError) as error:
            raise QuantUIError(f"The config_groups in config.json are malformed ({error}). Mend them.") from error

    def __call__(self, parts: Parts) -> QuantizedWeight | Tensor:
        from quantui.core.weights import QuantizedWeight, pack_codes

        own = self._settings_of(parts.module)
        bits, size = own.get("num_bits"), own.get("group_size") or -1
        if own.get("type") == "float" and bits == 8 and size == -1:
            return parts.scaled("weight_scale", own.get("block_structure"))
        if own.get("type", "int") != "int" or type(bits) is not int or not 0 < bits <= 8 or type(size) is not int:
            raise QuantUIError(
                f"{parts.module} has a scheme that cannot be read. QuantUI reads compressed-tensors weights that are "
                "integers of up to 8 bits, or FP8. Quantize the float original instead."
            )
        if "weight_packed" in parts:
            packed = parts.matrix("weight_packed", "I32")
        else:
            packed = pack_codes(parts.matrix("weight", "I8").byte() + (1 << (bits - 1)), bits)
        scales = parts["weight_scale"].float()
        scales = scales.view(1, 1).expand(len(packed), 1) if scales.numel() == 1 else scales
        parts.require(scales.ndim == 2)
        zeros = None if own.get("symmetric", True) else _zeros(parts, bits, scales)
        rows, groups = scales.shape
        if "weight_g_idx" in parts:
            return parts.weight(bits, packed, scales, zeros, parts["weight_g_idx"].long().flatten())
        if bits in STORED_WIDTHS and size in GROUP_SIZES and packed.shape == (rows, groups * size * bits // 32):
            return QuantizedWeight(IntScheme(bits, size, zeros is None), packed, scales, zeros)
        shape = parts["weight_shape"].tolist() if "weight_packed" in parts else list(parts["weight"].shape)
        parts.require(isinstance(shape, list) and len(shape) == 2 and words(shape[1], bits) == packed.shape[1])
        return parts.weight(bits, packed, scales, zeros, parts.contiguous_groups(shape[1], groups, [size]))

    def _settings_of(self, module: str) -> dict[str, Any]:
        """A name beats a pattern, which beats the class name."""
        matching = (name for name in self._patterns if matches(name[3:], module, "config.json"))
        return self._targets.get(module) or self._targets.get(next(matching, "Linear"), {})


def _zeros(parts: Parts, bits: int, scales: Tensor) -> Tensor:
    from quantui.core.weights import unpack_codes

    zeros, (rows, groups) = parts["weight_zero_point"], scales.shape
    dtype = parts.tensors[f"{parts.module}.weight_zero_point"].dtype
    if dtype == "I8":  # Signed and unpacked.
        parts.require(zeros.numel() == 1 or zeros.shape == scales.shape)
        return zeros.byte().expand(rows, groups) + (1 << (bits - 1))
    parts.require(dtype == "I32" and zeros.shape == (words(rows, bits), groups))
    return unpack_codes(zeros.T, bits, rows).T.contiguous()
