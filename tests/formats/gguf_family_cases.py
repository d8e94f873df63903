"""A tiny model of each family that GGUF is written for. A new family adds a row."""

from typing import NamedTuple

from tests.formats.gguf_cases import LLAMA3, STRETCHED, VOCAB


class Case(NamedTuple):
    model_type: str
    settings: dict
    """Of `save_tiny_model`."""
    tokenizer: str = "qwen2"
    options: dict = {}  # noqa: RUF012
    """Of `quantize`."""
    slow: bool = False


MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GRANITE_4 = MULTIPLIERS | {"shared_intermediate_size": 96, "mamba_n_heads": 8, "mamba_d_state": 16}
GRANITE_4_DENSE = GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["attention"] * 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 20 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
WIDE = {"hidden_size": 256, "head_dim": 64}
GEMMA = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 64, "sliding_window": 24}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
}
GEMMA_3 = GEMMA | {"query_pre_attn_scalar": 32, "rope_parameters": GEMMA_3_ROPE, "tie_word_embeddings": True}
GEMMA_4 = GEMMA | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
}
GEMMA_4_EDGE = GEMMA_4 | {"num_hidden_layers": 4, "layer_types": GEMMA_4["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA_4_EDGE |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
GEMMA_4_EDGE |= {"final_logit_softcapping": 1.5, "tie_word_embeddings": True}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_4_EXPERTS |= {"hidden_size_per_layer_input": 0}
LFM = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64, "tie_word_embeddings": True}
QWEN_35 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN_35 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN_35_EXPERTS = QWEN_35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}
YARN = {"rope_type": "yarn"} | STRETCHED
GPT_OSS = EXPERTS | {"sliding_window": 24, "rope_parameters": YARN}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 4}
DEEPSEEK = GROUPED | LATENT | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}}
BYTES = {"bits": 8}
"""For the random models that 4 bits would turn into noise."""

CASES = {
    "llama": Case("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, "llama3"),
    "llama-2": Case(
        "llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "sentencepiece", {"asymmetric": True}
    ),
    "mistral": Case("mistral", {"head_dim": 64}, "tekken", {"bits": 8}),
    "mixtral": Case("mixtral", EXPERTS, "sentencepiece"),
    "qwen2": Case("qwen2", WIDE | {"tie_word_embeddings": True}, options={"gguf_type": "Q4_K_M"}),
    "qwen2_moe": Case("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3": Case("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "yarn"} | STRETCHED}),
    "qwen3_moe": Case("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granite": Case("granite", MULTIPLIERS | {"attention_bias": True}),
    "granitemoe": Case("granitemoe", MULTIPLIERS | EXPERTS | {"tie_word_embeddings": True}),
    "granitemoeshared": Case("granitemoeshared", MULTIPLIERS | EXPERTS | {"shared_intermediate_size": 96}, slow=True),
    "granite-4": Case("granitemoehybrid", GRANITE_4_DENSE | {"position_embedding_type": "rope"}, "llama3"),
    "granite-4-nope": Case("granitemoehybrid", GRANITE_4_DENSE, "llama3", slow=True),
    "granite-4-h": Case("granitemoehybrid", GRANITE_4 | EXPERTS | {"layer_types": ["mamba", "attention"]}, "llama3"),
    "phi3": Case("phi3", {"original_max_position_embeddings": 1024, "rope_parameters": LONG_ROPE}, "sentencepiece"),
    "phi3-long": Case("phi3", {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}, slow=True),
    "gemma3": Case("gemma3_text", GEMMA_3, "gemma"),
    "gemma3-full": Case(
        "gemma3_text", GEMMA_3 | {"layer_types": ["full_attention"] * 6, "final_logit_softcapping": 1.5}, slow=True
    ),
    "gemma4-edge": Case("gemma4_text", GEMMA_4_EDGE, "gemma"),
    "gemma4-moe": Case("gemma4_text", GEMMA_4_LARGE | GEMMA_4_EXPERTS, "gemma"),
    "gemma4-unified": Case("gemma4_unified_text", GEMMA_4_LARGE, "sentencepiece", slow=True),
    "lfm2": Case("lfm2", LFM, "llama3"),
    "lfm2_moe": Case("lfm2_moe", LFM | QWEN_EXPERTS | {"num_dense_layers": 1}, "llama3", BYTES),
    "qwen3_5": Case("qwen3_5_text", QWEN_35 | {"tie_word_embeddings": True}),
    "qwen3_5-yarn": Case(
        "qwen3_5_text",
        QWEN_35 | {"linear_num_value_heads": 2, "rope_parameters": YARN | {"partial_rotary_factor": 1.0}},
        options=BYTES,
        slow=True,
    ),
    "qwen3_5_moe": Case("qwen3_5_moe_text", QWEN_35_EXPERTS, options=BYTES),
    "gpt_oss": Case("gpt_oss", GPT_OSS),
    "deepseek_v3": Case("deepseek_v3", DEEPSEEK),
    "deepseek_v3-plain": Case(
        "deepseek_v3",
        GROUPED | LATENT | {"q_lora_rank": None, "topk_group": 4, "norm_topk_prob": False, "n_shared_experts": 2},
        slow=True,
    ),
    "glm4": Case("glm4", {}, "llama3", BYTES),
    "glm4_moe": Case("glm4_moe", GROUPED | {"attention_bias": True, "use_qk_norm": True}, "llama3"),
    "glm4_moe_lite": Case("glm4_moe_lite", ROUTED | LATENT, "llama3"),
    "smollm3": Case("smollm3", {"num_hidden_layers": 4}, "llama3"),
}
