"""Whether a model takes pictures, and how its language half reads them. Needs neither torch nor the weights."""

import re
from contextlib import suppress
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats.gguf.projector import image_settings, projector_beside
from quantui.sources.source import Source

FAMILIES: tuple[str, ...] = ("idefics3", "smolvlm", "gemma3", "gemma4", "llava", "llava_next")
FAMILIES += ("qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
_TOWER = re.compile(r"(model\.)?(vision_tower|vision_model|visual)\.")
_GEMMA3_TOKENS, _GEMMA4_TOKENS = 256, 280


def why_no_pictures(source: Source) -> str:
    """A sentence, or an empty string for a model that takes them."""
    if source.gguf:
        if source.lone_gguf:
            return "Of GGUF models, only QuantUI's own results take pictures."
        return "" if projector_beside(source) else "The model has no mmproj file, so it takes only text."
    if not source.config.get("vision_config"):
        return "The model takes only text."
    if (family := str(source.config.get("model_type"))) not in FAMILIES:
        return f"QuantUI cannot show pictures to the {family:.40} family, only to {', '.join(FAMILIES)}."
    if not any(map(_TOWER.match, source.tensors)):
        return "The model was saved without its vision tower, so it takes only text."
    return ""


def takes_pictures(source: Source) -> bool:
    return not why_no_pictures(source)


def most_together(source: Source) -> int:
    """The most of a picture's tokens that see each other, and so share a pass. The side files must be there."""
    text: Any = source.config.get("text_config") or source.config
    family = str(source.config.get("model_type"))
    stated = 0
    if family.startswith("gemma3"):
        stated = source.config.get("mm_tokens_per_image", _GEMMA3_TOKENS)
    elif family.startswith("gemma4") and text.get("use_bidirectional_attention") == "vision":
        with suppress(QuantUIError, AttributeError):  # Damaged settings are refused with the first picture.
            stated = image_settings(source.folder).get("max_soft_tokens", _GEMMA4_TOKENS)
    return stated if type(stated) is int and stated > 0 and takes_pictures(source) else 0
