"""Qwen3.5, dense and with experts: gated DeltaNet blocks between blocks of gated attention."""

from quantui.models.families.branches import (
    QK_NORMS,
    attention_biases,
    head_sizes,
    mixed_heads,
    mlp,
    output,
    qwen_mixture,
    rotary_share,
)
from quantui.models.graph import Curve, Graph, Norm, Value
from quantui.models.graph_builder import Builder

_UNIT_LENGTH_EPSILON = 1e-6
_MROPE_SECTION = (11, 11, 10)


def qwen3_5(g: Builder) -> Graph:
    x, g.norm_offset = g.embed(), 1
    for _ in g.blocks():
        x = block(g, x, linear=g.layer_type == "linear_attention")
    return g.finish(x)


def block(g: Builder, x: Value, linear: bool) -> Value:
    x = g.sum(x, (_delta_net if linear else _attention)(g, g.norm(x, "input_layernorm")))
    normed = g.norm(x, "post_attention_layernorm")
    return g.sum(x, qwen_mixture(g, normed, True) if "moe" in g.config["model_type"] else mlp(g, normed))


def _attention(g: Builder, x: Value) -> Value:
    attention_biases(g)
    g.mrope_section = g.config["rope_parameters"].get("mrope_section") or _MROPE_SECTION
    kv_heads, size = head_sizes(g)
    both = g.weight("self_attn.q_proj", 2 * g.heads * size, g.hidden)
    queries, gate = (g.times_weight(x, both.rows(first, size, g.heads, 2 * size)) for first in (0, size))
    keys, values = (g.linear(x, f"self_attn.{name}_proj", kv_heads * size) for name in "kv")
    mixed = mixed_heads(g, (queries, keys, values), norms=QK_NORMS, rotated=rotary_share(g))
    return output(g, g.gate(gate, mixed, Curve.SIGMOID))


def _delta_net(g: Builder, x: Value) -> Value:
    config = g.config
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim
    rows = {"qkv": sum(widths), "z": widths[2], "a": heads, "b": heads}
    raw, gate, steps, rates = (g.linear(x, f"linear_attn.in_proj_{name}", count) for name, count in rows.items())
    smoothed = g.convolve(raw, "linear_attn.conv1d", config["linear_conv_kernel_dim"], curve=g.activation.curve)
    queries, keys, values = smoothed.split(*widths)
    # Both get unit length, and queries also attention's usual scale.
    queries = g.norm(queries, None, key_dim, 1 / key_dim, _UNIT_LENGTH_EPSILON / key_dim)
    keys = g.norm(keys, None, key_dim, key_dim**-0.5, _UNIT_LENGTH_EPSILON / key_dim)
    mixed = g.recur("linear_attn", key_heads, queries, keys, values, steps, rates)
    # Unlike the family's other norms, this one does not add 1 to its weight.
    normed = g.add(Norm(value_dim, g.epsilon, g.floats("linear_attn.norm.weight", value_dim)), mixed.width, mixed)
    return g.linear(g.gate(gate, normed, Curve.SILU), "linear_attn.out_proj", g.hidden)
