"""DeepSeek-V3's mixture, which others took up: sigmoid scores with a bias, experts in groups, and shared ones."""

from collections.abc import Iterator
from typing import Any

from quantui.sources.gguf_families.family import Config, Keys, UnsupportedError, experts, gated
from quantui.sources.gguf_families.rules import Rule

WIDTH, DENSE_BLOCKS = "expert_feed_forward_length", "leading_dense_block_count"
GATING, SIGMOID = "expert_gating_func", 2
_SCALE, _NORMALIZES = "expert_weights_scale", "expert_weights_norm"
_GROUPS = {"n_group": "expert_group_count", "topk_group": "expert_group_used_count"}
MIXTURE_SIZES = {
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": WIDTH,
}


def routing_keys(config: Config, dense_blocks: int) -> dict[str, Any]:
    for own in (
        "n_shared_experts",
        "routed_scaling_factor",
    ):  # llama.cpp needs the one, and takes 0 for 1 in the other.
        if not config[own]:
            raise UnsupportedError(f"a mixture whose {own} is {config[own]}")
    narrows = config["topk_group"] < config["n_group"]  # llama.cpp stops if all of several groups are used.
    return {key: config[own] if narrows else 1 for own, key in _GROUPS.items()} | {
        DENSE_BLOCKS: dense_blocks,
        GATING: SIGMOID,
        _SCALE: float(config["routed_scaling_factor"]),
        _NORMALIZES: bool(config["norm_topk_prob"]),
    }


def routing_config(keys: Keys) -> dict[str, Any]:
    return {own: keys.get(key) or 1 for own, key in _GROUPS.items()} | {
        "first_k_dense_replace": keys.get(DENSE_BLOCKS, 0),
        "routed_scaling_factor": keys.get(_SCALE) or 1.0,
        "norm_topk_prob": keys.get(_NORMALIZES, False),
    }


def require_sigmoid(gating: int) -> None:
    if gating != SIGMOID:
        raise UnsupportedError("experts that are not chosen by a sigmoid")


def routed() -> Iterator[Rule]:
    """With the MLP of the blocks that have no experts."""
    yield from (*gated(), *experts(), *gated("mlp.shared_experts", "_shexp"))
    yield Rule("mlp.gate.weight", "ffn_gate_inp.weight")
    yield Rule("mlp.gate.e_score_correction_bias", "exp_probs_b.bias")
