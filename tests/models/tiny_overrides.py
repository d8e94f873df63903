"""Settings that shrinking by name gets wrong, or without which a small model would lack one of its kinds of block."""

_HEADS = {"head_dim": 32, "num_key_value_heads": 1}
_WINDOWED = ["sliding_attention", "full_attention"] * 2
_SHARED_KEYS = {"layer_types": _WINDOWED, "num_kv_shared_layers": 2}
_MIXED = {"layers_block_type": ["linear_attention", "linear_attention", "hybrid"] * 2, "num_hidden_layers": 6}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
_LATENT |= {"qk_nope_head_dim": 16, "v_head_dim": 32}
_AUDIO_CHANNELS = {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64}
_ASSISTANT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 288}
_ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}

UNBUILDABLE = ("gemma3n", "musicgen", "musicgen_melody")
"""transformers cannot make these as causal models, or not without another package. They get a config alone."""

OVERRIDES = {
    "bailing_hybrid": {"layer_group_size": 2},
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
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {f"swa_{key}": size for key, size in _LATENT.items()} | {"swa_head_dim": 32},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, 2] * 2, "adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<image>": 280, "<|extra_200|>": 281}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 8, "num_res_blocks": 1},
    "gemma3_text": {"layer_types": _WINDOWED},
    "gemma3n_text": _SHARED_KEYS | {"laurel_rank": 32, "intermediate_size": 128},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": _SHARED_KEYS,
    "got_ocr2_vision_model": {"output_channels": 16, "mlp_dim": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"projector_input_dim": 64, "projector_output_dim": 64, "vision_output_dim": 64},
    "longcat_flash": {"zero_expert_num": 2, "num_layers": 2, "head_dim": 16},
    "mamba2": {"num_heads": 4},
    "ministral": _HEADS,
    "mllama_vision_model": {"image_size": 28, "num_global_layers": 1, "vision_output_dim": 64},
    "nemotron": _HEADS,
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 8, **_AUDIO_CHANNELS},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local"] * 2},
    "roc_bert": {
        "enable_shape": False,
        "enable_pronunciation": False,
        "shape_embed_dim": 8,
        "pronunciation_embed_dim": 8,
    },
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _MIXED | {"intermediate_size": 32, "attention_hidden_size": 128, "attention_head_dim": 64},
    "zamba2": _MIXED | {"intermediate_size": 32},
    "zaya": {"router_hidden_size": 32, "num_experts_per_tok": 1},
}
