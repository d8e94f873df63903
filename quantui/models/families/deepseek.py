"""DeepSeek-V3, Kimi and GLM's mixtures: grouped sigmoid routing, with latent attention or plain."""

import math

from quantui.models.families.branches import QK_NORMS, QKV, experts, mixed_heads, mlp, output, projections, rotary_share
from quantui.models.graph import Graph, HeadLinears, Route, Value
from quantui.models.graph_builder import Builder

_LATENT_EPSILON = 1e-6  # Whatever the config gives for the other norms.


def deepseek(g: Builder) -> Graph:
    x, config = g.embed(), g.config
    g.config = {**config, "sliding_window": None}
    for index in g.blocks():
        if config["model_type"] == "glm4_moe_lite":
            x = block(g, x, sparse=config["mlp_layer_types"][index] == "sparse")
        else:
            x = block(g, x, sparse=index >= config["first_k_dense_replace"])
    return g.finish(x)


def block(g: Builder, x: Value, sparse: bool) -> Value:
    normed = g.norm(x, "input_layernorm")
    if g.config["model_type"] == "glm4_moe":
        g.biases(g.config["attention_bias"], "self_attn", *QKV)
        norms = QK_NORMS if g.config["use_qk_norm"] else ()
        mixed = mixed_heads(g, projections(g, normed), norms=norms, rotated=rotary_share(g))
    else:
        mixed = _latent_attention(g, normed)
    x = g.sum(x, output(g, mixed))
    return g.sum(x, (_mixture if sparse else mlp)(g, g.norm(x, "post_attention_layernorm")))


def _latent_attention(g: Builder, x: Value) -> Value:
    """The cache holds only the latent. Its expansion moves to the queries and to the results."""
    config, heads = g.config, g.heads
    plain, turned, value_dim = (config[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
    rank, neighbours = config["kv_lora_rank"], bool(config["rope_interleave"])
    g.biases(config["attention_bias"], "self_attn", "q_a_proj", "kv_a_proj_with_mqa", "o_proj")
    latent, key = g.linear(x, "self_attn.kv_a_proj_with_mqa", rank + turned).split(rank, turned)
    if config["q_lora_rank"]:
        x = g.linear(x, "self_attn.q_a_proj", config["q_lora_rank"])
        x = g.norm(x, "self_attn.q_a_layernorm", epsilon=_LATENT_EPSILON)
    size = plain + turned
    both = g.weight("self_attn.q_b_proj" if config["q_lora_rank"] else "self_attn.q_proj", heads * size, x.width)
    queries, turning = (
        g.times_weight(x, both.rows(at, rows, heads, size)) for at, rows in ((0, plain), (plain, turned))
    )
    expansion = g.weight("self_attn.kv_b_proj", heads * (plain + value_dim), rank)
    of_keys, of_values = (
        expansion.rows(at, rows, heads, plain + value_dim) for at, rows in ((0, plain), (plain, value_dim))
    )
    queries = g.add(HeadLinears(of_keys, transposed=True), heads * rank, queries)
    queries = g.join(queries, g.rotate(turning, turned, neighbours=neighbours), heads)
    latent = g.norm(latent, "self_attn.kv_a_layernorm", epsilon=_LATENT_EPSILON)
    cache = g.remember(1, g.join(latent, g.rotate(key, turned, neighbours=neighbours)), rank)
    mixed = g.attend(queries, cache, size**-0.5 * _yarn_gain(g) ** 2)
    return g.add(HeadLinears(of_values, transposed=False), heads * value_dim, mixed)


def _yarn_gain(g: Builder) -> float:
    rope = g.config["rope_parameters"]
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))


def _mixture(g: Builder, x: Value) -> Value:
    config = g.config
    count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    route = Route(
        config["num_experts_per_tok"],
        sigmoid=True,
        normalized=bool(config["norm_topk_prob"]),
        epsilon=1e-20,
        factor=float(config["routed_scaling_factor"]),
        bias=g.floats("mlp.gate.e_score_correction_bias", count),
        groups=config["n_group"],
        kept_groups=config["topk_group"],
    )
    routed = experts(g, x, g.linear(x, "mlp.gate", count), route, "mlp.experts", inner)
    shared = inner * config["n_shared_experts"]
    return g.sum(routed, mlp(g, x, "mlp.shared_experts", shared)) if shared else routed
