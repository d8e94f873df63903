"""A Llama's own weights, saved as another family that computes exactly the same."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_SHARED = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
_SHARED += "max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings bos_token_id eos_token_id "
_SHARED += "pad_token_id"


def _granite(config, tensors):
    """Its multipliers are powers of two, which any float type takes up exactly."""
    factors = {"embed_tokens": 1 / 8, "lm_head": 1 / 8, "q_proj": 8, "o_proj": 4, "down_proj": 4}
    settings = {"embedding_multiplier": 8.0, "logits_scaling": 1 / 8, "residual_multiplier": 1 / 4}
    settings["attention_multiplier"] = config.head_dim**-0.5 / 8
    return settings, {name: tensor * factors.get(name.split(".")[-2], 1) for name, tensor in tensors.items()}


def _phi3(config, tensors):
    for block in range(config.num_hidden_layers):
        for fused, parts in (("self_attn.qkv", ("q", "k", "v")), ("mlp.gate_up", ("gate", "up"))):
            names = [f"model.layers.{block}.{fused.partition('.')[0]}.{part}_proj.weight" for part in parts]
            tensors[f"model.layers.{block}.{fused}_proj.weight"] = torch.cat([tensors.pop(name) for name in names])
    return {}, tensors


def _mixtral(config, tensors):
    """With one expert."""
    for block in range(config.num_hidden_layers):
        mlp = f"model.layers.{block}.mlp"
        gate, up, down = (tensors.pop(f"{mlp}.{part}_proj.weight") for part in ("gate", "up", "down"))
        tensors[f"{mlp}.gate.weight"] = gate[:1].clone()
        tensors |= {f"{mlp}.experts.gate_up_proj": torch.cat([gate, up])[None], f"{mlp}.experts.down_proj": down[None]}
    return {"num_local_experts": 1, "num_experts_per_tok": 1}, tensors


REWRITES = {"granite": _granite, "phi3": _phi3, "mixtral": _mixtral}


def save_as(source, family, folder):
    llama = AutoModelForCausalLM.from_pretrained(source)
    settings, tensors = REWRITES[family](llama.config, llama.state_dict())
    config = AutoConfig.for_model(family, **{key: getattr(llama.config, key) for key in _SHARED.split()} | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=llama.dtype)
    model.load_state_dict(tensors)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
