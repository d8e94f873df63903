"""LFM2, dense and with experts: gated short convolutions between blocks of attention."""

from quantui.models.families.branches import experts, mixed_heads, mlp, projections
from quantui.models.graph import Curve, Graph, Route, Value
from quantui.models.graph_builder import Builder

_PARTS = ("w1", "w3", "w2")


def lfm2(g: Builder) -> Graph:
    x, config = g.embed(), g.config
    g.config, g.epsilon = {**config, "hidden_act": "silu"}, float(config["norm_eps"])
    g.biases(config["conv_bias"], "conv", "in_proj", "out_proj")
    for _ in g.blocks():
        normed = g.norm(x, "operator_norm")
        if g.layer_type == "conv":
            before, after, raw = g.linear(normed, "conv.in_proj", 3 * g.hidden).split(*[g.hidden] * 3)
            gated = g.gate(before, raw, Curve.IDENTITY)
            smoothed = g.convolve(gated, "conv.conv", config["conv_L_cache"], config["conv_bias"])
            x = g.sum(x, g.linear(g.gate(after, smoothed, Curve.IDENTITY), "conv.out_proj", g.hidden))
        else:
            mixed = mixed_heads(g, projections(g, normed), norms=("q_layernorm", "k_layernorm"))
            x = g.sum(x, g.linear(mixed, "self_attn.out_proj", g.hidden))
        x = g.sum(x, _feed_forward(g, g.norm(x, "ffn_norm")))
    return g.finish(x, "model.embedding_norm")


def _feed_forward(g: Builder, x: Value) -> Value:
    config = g.config
    if config["model_type"] == "lfm2":
        return mlp(g, x, "feed_forward", _dense_width(g), _PARTS)
    if g.block < config["num_dense_layers"]:
        return mlp(g, x, "feed_forward", parts=_PARTS)
    count = config["num_experts"]
    route = Route(
        config["num_experts_per_tok"],
        sigmoid=True,
        normalized=config["norm_topk_prob"],
        epsilon=1e-6,
        factor=float(config["routed_scaling_factor"]),
        bias=g.floats("feed_forward.expert_bias", count) if config["use_expert_bias"] else None,
    )
    logits = g.linear(x, "feed_forward.gate", count)
    return experts(g, x, logits, route, "feed_forward.experts", config["moe_intermediate_size"], _PARTS)


def _dense_width(g: Builder) -> int:
    width, factor, step = (
        g.config[key] for key in ("intermediate_size", "block_ffn_dim_multiplier", "block_multiple_of")
    )
    if not g.config["block_auto_adjust_ff_dim"]:
        return width
    width = int(2 * width / 3)
    return width if factor is None else -(-int(factor * width) // step) * step
