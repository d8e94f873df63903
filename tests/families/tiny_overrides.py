"""Settings that shrinking by name gets wrong, or without which a small model would lack one of its kinds of block."""

_HEADS = {"head_dim": 32, "num_key_value_heads": 1}
_WINDOWED = ["sliding_attention", "full_attention"] * 2
_SHARED_KEYS = {"layer_types": _WINDOWED, "num_kv_shared_layers": 2}
_MIXED = ["linear_attention", "hybrid"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
_NO_EXTRA_TOKENS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    },
    "codegen": {"n_head": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"o_groups": 2},
    "diffllama": {"num_key_value_heads": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3_text": {"layer_types": _WINDOWED},
    "gemma3n_text": _SHARED_KEYS | {"laurel_rank": 32},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2, "num_layers": 2, "head_dim": 16},
    "mamba2": {"num_heads": 4},
    "ministral": _HEADS,
    "nemotron": _HEADS,
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local"] * 2},
    "roc_bert": {"enable_shape": False, "enable_pronunciation": False, "shape_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _MIXED, "attention_hidden_size": 128, "attention_head_dim": 64},
    "zamba2": {"layers_block_type": _MIXED},
    "zaya": {"num_experts_per_tok": 1},
}
