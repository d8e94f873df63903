"""What GGUF calls a dense model and its tensors."""

import re

PHI3 = re.compile(r"(phi)-?3", re.IGNORECASE)
"""With this in a model's name, llama.cpp lets special tokens take the spaces after them."""
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_FROM_GGUF = {theirs: ours for ours, theirs in _OUTER.items()}, {theirs: ours for ours, theirs in _IN_BLOCK.items()}


def to_gguf_name(name: str) -> str | None:
    return _rename(name, _OUTER, _IN_BLOCK, "model.layers", "blk")


def from_gguf_name(name: str) -> str | None:
    return _rename(name, *_FROM_GGUF, "blk", "model.layers")


def _rename(name: str, outer: dict[str, str], in_block: dict[str, str], old: str, new: str) -> str | None:
    module, _, leaf = name.rpartition(".")
    if module in outer:
        return f"{outer[module]}.{leaf}"
    match = re.fullmatch(rf"{re.escape(old)}\.(\d+)\.(.+)", module)
    return f"{new}.{match[1]}.{in_block[match[2]]}.{leaf}" if match and match[2] in in_block else None


def is_interleaved(name: str, architecture: object) -> bool:
    """In llama.cpp's `llama`, RoPE turns adjacent rows of a head together, and not its two halves."""
    return architecture == "llama" and name.rpartition(".")[0].endswith((".q_proj", ".k_proj"))


def plain_name(family: str, parameters: int) -> str:
    """Such as Llama-135M, for a model whose only other name is its folder's."""
    from gguf.utility import model_weight_count_rounded_notation

    return f"{family.title()}-{model_weight_count_rounded_notation(parameters)}"
