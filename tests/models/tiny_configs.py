"""A small config for any of transformers' model types, which keeps each kind of block that the full one has."""

import dataclasses
import re

import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.models.tiny_overrides import OVERRIDES, UNBUILDABLE
from tests.tiny_models import byte_tokenizer

VOCABULARY = 288
_SIZES = {
    64: "hidden_size d_model n_embd n_embed dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size embed_dim out_hidden_size",
    128: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner dim_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mamba_d_ssm feed_forward_size "
    "mlp_only_intermediate_size hidden_size_global",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input head_dim "
    "global_head_dim swa_head_dim v_head_dim swa_v_head_dim index_head_dim kv_channels mamba_d_head mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim indexer_head_dim hc_lowrank "
    "shared_experts_intermediate_size",
    16: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size sliding_window attention_window_size index_topk window_size sliding_window_size indexer_budget",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads num_hidden_layers "
    "n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads linear_num_heads "
    "index_n_heads swa_num_attention_heads indexer_n_heads",
    1: "num_key_value_heads n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth "
    "swa_num_key_value_heads",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    if model_type == "gemma4_assistant":  # Its own defaults fail its validation.
        return kind(**OVERRIDES[model_type])
    return kind(**_shrunk(kind()) | overrides)


def _shrunk(full):
    declared = {field.name: field.default for field in dataclasses.fields(full)}
    settings = {}
    for key, default in declared.items():
        value = vars(full).get(full.attribute_map.get(key, key))
        if key in _SIZE_OF and type(value) is int and value > 0 and (default is not None or "head" in key):
            settings[key] = _SIZE_OF[key]
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            settings[key] = VOCABULARY - 1 - len(settings) % 20 if type(value) is int else None
        elif key in full.sub_configs and value is not None:
            settings[key] = _shrunk(value) | {"model_type": value.model_type}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings.get("num_attention_heads", 2)
        settings.pop("head_dim", None)
    if "is_decoder" in declared:
        settings["is_decoder"] = True
    settings |= dict.fromkeys(declared.keys() & {"initializer_range", "init_std"}, 0.08)
    return settings | OVERRIDES.get(full.model_type, {})


def auto_class(model_type):
    """A family that has a vision part is published with it."""
    has_vision = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def save_tiny_family(folder, model_type, **overrides):
    """Returns transformers' own model, with norms and biases that would expose a wrong fold."""
    byte_tokenizer().save_pretrained(folder)
    if model_type in UNBUILDABLE:
        tiny_config(model_type).save_pretrained(folder)
        save_file({"lm_head.weight": torch.ones(VOCABULARY, 64)}, folder / "model.safetensors")
        return None
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(model_type).from_config(tiny_config(model_type, **overrides))
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and not parameter.any():
                parameter.normal_(std=0.05)
            elif name.endswith(".bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            elif parameter.ndim == 1 and re.search(r"(norm|ln_\w+)\.weight", name):
                parameter.add_(torch.rand_like(parameter) - 0.5)
                parameter[3 % len(parameter)] += 3
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.fill_(0.7)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
