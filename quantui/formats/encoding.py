"""How a checkpoint's weights are encoded, from its config and headers alone."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats import auto_round
from quantui.sources.headers import TensorInfo
from quantui.sources.source import Source

FLOAT_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_MARKS = (".weight_packed", ".qweight", ".weight_scale", ".weight_scale_inv")
_LAYOUTS = {
    "compressed-tensors": (
        "pack-quantized",
        "mixed-precision",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
    ),
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "fp8": ("e4m3",),
}
_UNSUPPORTED_KEYS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "adapter")


def encoding_of(source: Source) -> tuple[str, Mapping[str, Any]]:
    """The format's name and its settings. Refuses a format that cannot be read."""
    settings = source.config.get("quantization_config")
    if not (source.gguf or settings) and (encoded := encoded_modules(source.tensors)):
        raise QuantUIError(
            f"{min(encoded)} is quantized, but the config of {source.name} has no quantization_config to say how. "
            "Put that back in config.json, or choose another copy."
        )
    if source.gguf or not settings:
        return "gguf" if source.quantized else "float", {}
    if not isinstance(settings, dict):
        raise QuantUIError(f"The quantization_config of {source.name} is not a JSON object. Mend config.json.")
    if "auto-round" in str(settings.get("quant_method")):
        settings = auto_round.as_plain_settings(settings)
    method = str(settings.get("quant_method")).lower()
    layout = stored_layout(settings)
    extras = [key for key in _UNSUPPORTED_KEYS if settings.get(key)]
    if method not in _LAYOUTS or layout not in (None, *_LAYOUTS[method]) or extras:
        kind = ", ".join(filter(None, (method, layout, *extras)))
        raise QuantUIError(
            f"{source.name} is quantized in a way that cannot be read ({kind}). Choose its float original, "
            "or a compressed-tensors, GPTQ, AWQ (gemm), auto-round or FP8 copy."
        )
    return method, settings


def stored_layout(settings: Mapping[str, Any]) -> str | None:
    """Tools differ in the key that names it."""
    keys = ("version", "format") if settings.get("quant_method") == "awq" else ("checkpoint_format", "format", "fmt")
    return next((str(settings[key]).lower() for key in keys if settings.get(key)), None)


def named_numbers(settings: object, *keys: str) -> set[int]:
    """Every value that the settings give one of these keys, for the whole model or for any part of it."""

    def walk(node: object) -> Iterator[int]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key in keys and type(value) is int:
                yield value
            elif not key.endswith("_activations"):
                yield from walk(value)

    return set(walk(settings))


def encoded_modules(tensors: Mapping[str, TensorInfo]) -> set[str]:
    """The modules whose weight is not simply a float tensor."""
    names = (name for name, info in tensors.items() if info.in_blocks or name.endswith(_MARKS))
    return {name.rpartition(".")[0] for name in names}


def plain_tensors(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Every tensor that is no part of an encoded weight."""
    encoded = encoded_modules(tensors)
    return {
        name: info for name, info in tensors.items() if name.rpartition(".")[0] not in encoded or name.endswith(".bias")
    }


def float_type(source: Source) -> str:
    """The type of most of the model's floats. Of a quantized model, the one that its config tells loaders to use."""
    named = FLOAT_TYPES.get(str(source.config.get("dtype") or source.config.get("torch_dtype")))
    if named and source.quantized:
        return named
    values = Counter[str]()
    for info in source.tensors.values():
        values[info.dtype] += math.prod(info.shape) * info.is_float
    return max(+values, key=values.__getitem__, default="F32")
