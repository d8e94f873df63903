"""Gemma 3 and 4."""

from quantui.models.families.branches import QK_NORMS, attention_biases, experts, mixed_heads, mlp, output, projections
from quantui.models.graph import Graph, Route, Value
from quantui.models.graph_builder import Builder, require

_LOOKS_AHEAD = "QuantUI's own decoder only looks back."


def gemma3(g: Builder) -> Graph:
    config, g.norm_offset, g.sees_ahead = g.config, 1, True
    require(not config.get("use_bidirectional_attention"), _LOOKS_AHEAD)
    require(not config.get("attn_logit_softcapping"), "QuantUI's own decoder does not cap attention's scores.")
    attention_biases(g)
    x, scale = g.embed(g.hidden**0.5, scales_pictures=False), config["query_pre_attn_scalar"] ** -0.5
    for _ in g.blocks():
        mixed = mixed_heads(g, projections(g, g.norm(x, "input_layernorm")), norms=QK_NORMS, scale=scale)
        x = g.sum(x, g.norm(output(g, mixed), "post_attention_layernorm"))
        x = g.sum(x, g.norm(mlp(g, g.norm(x, "pre_feedforward_layernorm")), "post_feedforward_layernorm"))
    return g.finish(x, logit_cap=config["final_logit_softcapping"])


def gemma4(g: Builder) -> Graph:
    config = g.config
    require(config.get("use_bidirectional_attention") != "all", _LOOKS_AHEAD)
    attention_biases(g)
    x, caches = g.embed(g.hidden**0.5, scales_pictures=False), dict[str | None, Value]()
    extras = _per_layer_inputs(g, x)
    for block in g.blocks():
        shares = block >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
        g.sees_ahead = g.layer_type == "sliding_attention"
        mixed = _attention(g, g.norm(x, "input_layernorm"), caches, shares)
        x = g.sum(x, g.norm(mixed, "post_attention_layernorm"))
        inner = config["intermediate_size"] * (2 if shares and config["use_double_wide_mlp"] else 1)
        added = mlp(g, g.norm(x, "pre_feedforward_layernorm"), inner=inner)
        if config.get("enable_moe_block"):
            added = g.sum(g.norm(added, "post_feedforward_layernorm_1"), _mixture(g, x))
        x = g.sum(x, g.norm(added, "post_feedforward_layernorm"))
        if extras:
            gate = g.linear(x, "per_layer_input_gate", extras[block].width)
            added = g.linear(g.gate(gate, extras[block], g.activation.curve), "per_layer_projection", g.hidden)
            x = g.sum(x, g.norm(added, "post_per_layer_input_norm"))
        x = g.scale(x, "layer_scalar", 1)
    return g.finish(x, logit_cap=config["final_logit_softcapping"])


def _per_layer_inputs(g: Builder, x: Value) -> list[Value]:
    blocks, size = g.config["num_hidden_layers"], g.config.get("hidden_size_per_layer_input")
    if not size:
        return []
    rows = g.config["vocab_size_per_layer_input"]
    require(rows >= g.config["vocab_size"], "Its per-layer embeddings lack some tokens.")
    own = g.times(g.look_up("model.embed_tokens_per_layer", rows, blocks * size), size**0.5)
    projected = g.times(g.linear(x, "model.per_layer_model_projection", blocks * size), g.hidden**-0.5)
    both = g.sum(g.norm(projected, "model.per_layer_projection_norm", size), own, 0.5**0.5, 0.5**0.5)
    return both.split(*[size] * blocks)


def _attention(g: Builder, x: Value, caches: dict[str | None, Value], shares: bool) -> Value:
    """A block that `shares` reads the cache of the last one of its type that does not."""
    by_block = {int(block): own for block, own in (g.config.get("per_layer_config") or {}).items()}
    own = by_block.get(g.block, {})
    require(own.keys() <= {"head_dim", "num_key_value_heads"}, "Its blocks differ in more than their heads.")
    size, kv_heads = (own.get(key, g.config[key]) for key in ("head_dim", "num_key_value_heads"))
    queries = g.linear(x, "self_attn.q_proj", g.heads * size)
    if not shares:
        keys = values = g.linear(x, "self_attn.k_proj", kv_heads * size)
        if g.layer_type == "sliding_attention" or not g.config["attention_k_eq_v"]:
            values = g.linear(x, "self_attn.v_proj", kv_heads * size)
        keys = g.rotate(g.norm(keys, "self_attn.k_norm", size), size)
        caches[g.layer_type] = g.remember(kv_heads, keys, g.norm(values, None, size), g.window)
    queries = g.rotate(g.norm(queries, "self_attn.q_norm", size), size)
    return output(g, g.attend(queries, caches[g.layer_type], scale=1))


def _mixture(g: Builder, x: Value) -> Value:
    count = g.config["num_experts"]
    logits = g.linear(g.scale(g.norm(x, None, factor=g.hidden**-0.5), "router.scale", g.hidden), "router.proj", count)
    route = Route(g.config["top_k_experts"], gains=g.floats("router.per_expert_scale", count))
    normed = g.norm(x, "pre_feedforward_layernorm_2")
    routed = experts(g, normed, logits, route, "experts", g.config["moe_intermediate_size"])
    return g.norm(routed, "post_feedforward_layernorm_2")
