"""The shape of each family's smallest published model, as settings over transformers' defaults.

A large one keeps whole periods of its pattern of layers. Its vocabulary shrinks with its depth, so that the output
head keeps its real share of the work.
"""

from typing import Any, NamedTuple

_SLIDING, _FULL = "sliding_attention", "full_attention"


class Shape(NamedTuple):
    model: str
    layers: int
    real_layers: int
    real_vocab: int
    settings: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        vocab = 256 * round(self.real_vocab * self.layers / self.real_layers / 256)
        per_layer = {"vocab_size_per_layer_input": vocab} if "hidden_size_per_layer_input" in self.settings else {}
        return self.settings | per_layer | {"num_hidden_layers": self.layers, "vocab_size": vocab}


def _sizes(hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, int]:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (hidden, intermediate, heads, kv_heads), strict=True))


_GEMMA_3 = _sizes(640, 2048, 4, 1) | {"sliding_window": 512}
_GEMMA_4 = _sizes(1536, 6144, 8, 1) | {
    "layer_types": ([_SLIDING] * 4 + [_FULL]) * 2,
    "num_kv_shared_layers": 5,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
}
_QWEN = _sizes(1024, 3584, 8, 2) | {"linear_num_value_heads": 16, "tie_word_embeddings": True}
_LFM = _sizes(1024, 2560, 16, 8) | {"block_auto_adjust_ff_dim": False}
_LFM |= {"layer_types": ["conv", *["conv", _FULL] * 6, "conv"]}
_LFM_EXPERTS = {"layer_types": ["conv", "conv", _FULL, "conv"], "num_dense_layers": 0}
_MOONLIGHT = _sizes(2048, 11264, 16, 16) | {
    "q_lora_rank": None,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
}

SHAPES = {
    "phi3": Shape("Phi-3-mini", 4, 32, 32_064, {}),
    "smollm3": Shape("SmolLM3-3B", 4, 36, 128_256, {}),
    "gemma3_text": Shape("Gemma 3 270M", 18, 18, 262_144, _GEMMA_3),
    "gemma4_text": Shape("Gemma 4 E2B", 10, 35, 262_144, _GEMMA_4),
    "qwen3_5_text": Shape("Qwen3.5-0.8B", 12, 24, 248_320, _QWEN),
    "qwen3_5_moe_text": Shape("Qwen3.5-35B-A3B", 4, 40, 248_320, {}),
    "gpt_oss": Shape("gpt-oss-20b", 4, 24, 201_088, {"num_local_experts": 32}),
    "lfm2": Shape("LFM2.5-230M", 14, 14, 65_536, _LFM),
    "lfm2_moe": Shape("LFM2-8B-A1B", 4, 24, 65_536, _LFM_EXPERTS),
    "deepseek_v3": Shape("Moonlight-16B-A3B", 4, 27, 163_840, _MOONLIGHT),
}
"""By model type."""
