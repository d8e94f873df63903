"""Granite: dense, with experts, with a shared MLP, and with Mamba-2 blocks."""

import math

from quantui.models.families.branches import attention_biases, experts, mixed_heads, mlp, output, projections
from quantui.models.graph import GATED_PARTS, Curve, Graph, Route, Value
from quantui.models.graph_builder import Builder, require


def granite(g: Builder) -> Graph:
    config = g.config
    x, share = g.embed(config["embedding_multiplier"]), config["residual_multiplier"]
    rotated = config["model_type"] != "granitemoehybrid" or config["position_embedding_type"] == "rope"
    g.config = {**config, "sliding_window": None}
    attention_biases(g)
    g.biases(config.get("mlp_bias"), "mlp", *GATED_PARTS)
    g.biases(config.get("mamba_proj_bias"), "mamba", "in_proj", "out_proj")
    for _ in g.blocks():
        normed = g.norm(x, "input_layernorm")
        if g.layer_type in ("mamba", "linear_attention"):
            mixed = _mamba(g, normed)
        else:
            qkv = projections(g, normed)
            mixed = output(g, mixed_heads(g, qkv, rotated=rotated, scale=config["attention_multiplier"]))
        x = g.sum(x, mixed, share)
        x = g.sum(x, _feed_forward(g, g.norm(x, "post_attention_layernorm")), share)
    return g.finish(x, factor=1 / config["logits_scaling"])


def _feed_forward(g: Builder, x: Value) -> Value:
    config, found = g.config, []
    if config["model_type"] == "granite":
        return mlp(g, x)
    if count := config["num_local_experts"]:
        logits, route = g.linear(x, "block_sparse_moe.router", count), Route(config["num_experts_per_tok"])
        found.append(experts(g, x, logits, route, "block_sparse_moe.experts", config["intermediate_size"]))
    if config["model_type"] != "granitemoe" and (inner := config["shared_intermediate_size"]):
        found.append(mlp(g, x, "shared_mlp", inner, ("input_linear", "output_linear")))
    return g.sum(found[0], found[1]) if found[1:] else found[0]


def _mamba(g: Builder, x: Value) -> Value:
    config = g.config
    limits = tuple(config.get("time_step_limit") or (0, math.inf))
    require(limits == (0, math.inf), "QuantUI's own decoder does not limit Mamba's time steps.")
    heads, groups, inner = config["mamba_n_heads"], config["mamba_n_groups"], int(config["mamba_expand"] * g.hidden)
    keys = groups * config["mamba_d_state"]
    widths = inner, inner + 2 * keys, heads
    gate, raw, steps = g.linear(x, "mamba.in_proj", sum(widths)).split(*widths)
    smoothed = g.convolve(raw, "mamba.conv1d", config["mamba_d_conv"], config["mamba_conv_bias"], g.activation.curve)
    values, key, query = smoothed.split(inner, keys, keys)
    mixed = g.sum(g.recur("mamba", groups, query, key, values, steps), g.scale(values, "mamba.D", heads))
    normed = g.norm(g.gate(gate, mixed, Curve.SILU), None, inner // groups)
    return g.linear(g.scale(normed, "mamba.norm.weight", inner), "mamba.out_proj", g.hidden)
