"""A model's rotary frequencies."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quantui.core.errors import QuantUIError


def rope_frequencies(
    config: PreTrainedConfig, width: int, length: int, layer_type: str | None = None
) -> tuple[Tensor, float]:
    """For `width` channels of a text of this length: the frequencies, and the factor on their sines and cosines."""
    config = config.get_text_config()
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if layer_type and config.to_dict().get("per_layer_config"):
        config = config.per_layer_config[config.layer_types.index(layer_type)]
    try:
        if (kind := parameters["rope_type"]) == "default":
            frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
        elif kind in ROPE_INIT_FUNCTIONS:
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        else:
            raise QuantUIError(f"transformers does not know {kind!r} RoPE scaling. Mend config.json, or upgrade it.")
        if not (frequencies * scale).isfinite().all():
            raise ValueError("its frequencies are not finite")
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise QuantUIError(f"The RoPE settings in config.json are malformed ({error}). Mend them.") from error
    if 2 * len(frequencies) != width:
        raise QuantUIError("The attention settings in config.json contradict each other. Restore the original.")
    return frequencies, scale
