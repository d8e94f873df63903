"""Llama, and the families that differ from it in a detail or two."""

from quantui.models.families.branches import (
    QK_NORMS,
    QKV,
    attention_biases,
    experts,
    head_sizes,
    mixed_heads,
    mlp,
    output,
    projections,
    qwen_mixture,
    rotary_share,
)
from quantui.models.graph import GATED_PARTS, Activation, Curve, Graph, Route, Value
from quantui.models.graph_builder import Builder

_FUSED_MLP = ("gate_up_proj", "down_proj")


def llama(g: Builder) -> Graph:
    """Also Mistral, Mixtral, Qwen2, Qwen3 and their mixtures, and SmolLM3."""
    family, x = g.config["model_type"], g.embed()
    if family == "llama":
        g.config = {**g.config, "sliding_window": None}
    if family in ("llama", "smollm3", "qwen3", "qwen3_moe"):
        attention_biases(g)
    g.biases(family in ("llama", "smollm3") and g.config.get("mlp_bias"), "mlp", *GATED_PARTS)
    g.biases(family == "qwen2" or (family == "qwen2_moe" and g.config.get("qkv_bias", True)), "self_attn", *QKV)
    for block in g.blocks():
        qkv = projections(g, g.norm(x, "input_layernorm"))
        rotated = bool(g.config["no_rope_layers"][block]) if family == "smollm3" else 1
        x = g.sum(x, output(g, mixed_heads(g, qkv, norms=QK_NORMS * family.startswith("qwen3"), rotated=rotated)))
        x = g.sum(x, _feed_forward(g, g.norm(x, "post_attention_layernorm")))
    return g.finish(x)


def _feed_forward(g: Builder, x: Value) -> Value:
    config = g.config
    if config["model_type"] == "mixtral":
        logits = g.linear(x, "block_sparse_moe.gate", config.get("num_local_experts") or config["num_experts"])
        route, inner = Route(config["num_experts_per_tok"]), config["intermediate_size"]
        return experts(g, x, logits, route, "block_sparse_moe.experts", inner, ("w1", "w3", "w2"))
    dense = g.block in (config.get("mlp_only_layers") or ()) or (g.block + 1) % (config.get("decoder_sparse_step") or 1)
    if dense or not config["model_type"].endswith("_moe"):
        return mlp(g, x)
    return qwen_mixture(g, x, bool(config.get("norm_topk_prob")))


def phi3(g: Builder) -> Graph:
    x, (kv_heads, size) = g.embed(), head_sizes(g)
    widths = g.heads * size, kv_heads * size, kv_heads * size
    for _ in g.blocks():
        qkv = g.linear(g.norm(x, "input_layernorm"), "self_attn.qkv_proj", sum(widths)).split(*widths)
        x = g.sum(x, output(g, mixed_heads(g, qkv, rotated=rotary_share(g))))
        x = g.sum(x, mlp(g, g.norm(x, "post_attention_layernorm"), parts=_FUSED_MLP))
    return g.finish(x)


def glm4(g: Builder) -> Graph:
    x = g.embed()
    g.biases(g.config["attention_bias"], "self_attn", *QKV)
    for _ in g.blocks():
        qkv = projections(g, g.norm(x, "input_layernorm"))
        mixed = mixed_heads(g, qkv, rotated=rotary_share(g), neighbours=True)
        x = g.sum(x, g.norm(output(g, mixed), "post_self_attn_layernorm"))
        x = g.sum(x, g.norm(mlp(g, g.norm(x, "post_attention_layernorm"), parts=_FUSED_MLP), "post_mlp_layernorm"))
    return g.finish(x)


def gpt_oss(g: Builder) -> Graph:
    x, config = g.embed(), g.config
    attention_biases(g)
    g.biases(True, "mlp", "router")
    clamped = Activation(Curve.CLAMPED_SILU, float(config.get("swiglu_alpha", 1.702)), float(config["swiglu_limit"]))
    route, inner = Route(config["num_experts_per_tok"]), config["intermediate_size"]
    for _ in g.blocks():
        x = g.sum(x, output(g, mixed_heads(g, projections(g, g.norm(x, "input_layernorm")), sinks=True)))
        normed = g.norm(x, "post_attention_layernorm")
        logits = g.linear(normed, "mlp.router", config["num_local_experts"])
        x = g.sum(x, experts(g, normed, logits, route, "mlp.experts", inner, activation=clamped, alternating=True))
    return g.finish(x)
