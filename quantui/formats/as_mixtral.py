"""Writes a Granite mixture as the Mixtral that it is once its four multipliers are folded into its weights.

transformers can join packed experts for Mixtral. For Granite it would skip them, and run random ones in their place.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from quantui.core.weights import QuantizedWeight
from quantui.formats.in_transformers import ORIGINAL_TYPE
from quantui.formats.reader import Checkpoint
from quantui.formats.registry import DEFAULT_FORMAT
from quantui.formats.safetensors_model import Linears, SafetensorsModel

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_RENAMINGS = {
    r"^(?=embed_tokens|layers|norm)": "model.",
    r"\.router(\.layer)?\.": ".gate.",
    r"\.gate_proj\.": ".w1.",
    r"\.up_proj\.": ".w3.",
    r"\.down_proj\.": ".w2.",
}


class GraniteAsMixtral:
    def __init__(self, folder: Path, checkpoint: Checkpoint, unchanged: SafetensorsModel) -> None:
        """`unchanged` finishes a job that was begun under Granite's own names."""
        granite = checkpoint.model_config()
        head_size = getattr(granite, "head_dim", granite.hidden_size // granite.num_attention_heads)
        in_head = granite.embedding_multiplier if granite.tie_word_embeddings else 1
        self._factors = {
            "embed_tokens": granite.embedding_multiplier,
            "q_proj": granite.attention_multiplier * math.sqrt(head_size),
            "o_proj": granite.residual_multiplier,
            "w2": granite.residual_multiplier,
            "norm": 1 / (granite.logits_scaling * in_head),
            "lm_head": in_head,
        }
        config = {key: value for key, value in checkpoint.config.items() if key not in _MULTIPLIERS}
        config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], ORIGINAL_TYPE: granite.model_type}
        # The two families have other defaults for these.
        config |= {key: getattr(granite, key) for key in ("rms_norm_eps", "num_key_value_heads")}
        config["rope_theta"] = granite.rope_parameters["rope_theta"]
        self._model = SafetensorsModel(folder, DEFAULT_FORMAT, replace(checkpoint.source, config=config), Linears())
        self._unchanged = unchanged

    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        if self._model is not self._unchanged:
            tensors = {(own := _renamed(name)): self._folded(own, tensor) for name, tensor in tensors.items()}
        self._model.add(tensors)

    def commit(self) -> dict[str, Any]:
        return self._model.commit() | {"as_mixtral": self._model is not self._unchanged}

    def rewind(self, state: Mapping[str, Any]) -> None:
        if not state.get("as_mixtral"):
            self._model = self._unchanged
        self._model.rewind(state)

    def finish(self) -> None:
        self._model.finish()

    def _folded(self, name: str, tensor: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
        """Rounded here as a loader would round it, so that the weights that are scored are those that it gets."""
        factor = self._factors.get(name.removesuffix(".weight").rpartition(".")[2], 1)
        if factor == 1:
            return tensor
        if isinstance(tensor, QuantizedWeight):
            return replace(tensor, scales=(tensor.scales * factor).bfloat16().float())
        return tensor * factor


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
