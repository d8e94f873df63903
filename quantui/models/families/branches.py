"""The residual branches that several families share. Each takes a normed row, and gives what is added."""

from collections.abc import Sequence

from quantui.models.graph import GATED_PARTS, Activation, Curve, Experts, Mlp, Route, Value
from quantui.models.graph_builder import Builder, require

_MAX_EXPERTS = 1024
QKV = ("q_proj", "k_proj", "v_proj")
QK_NORMS = ("q_norm", "k_norm")


def head_sizes(g: Builder) -> tuple[int, int]:
    """The key heads, and the width of any head."""
    return g.config.get("num_key_value_heads") or g.heads, g.config.get("head_dim") or g.hidden // g.heads


def attention_biases(g: Builder) -> None:
    g.biases(g.config.get("attention_bias"), "self_attn", *QKV, "o_proj")


def rotary_share(g: Builder) -> float:
    return g.config["rope_parameters"].get("partial_rotary_factor", 1)


def projections(g: Builder, x: Value) -> list[Value]:
    kv_heads, size = head_sizes(g)
    counts = {"q": g.heads, "k": kv_heads, "v": kv_heads}
    return [g.linear(x, f"self_attn.{name}_proj", count * size) for name, count in counts.items()]


def mixed_heads(
    g: Builder,
    qkv: Sequence[Value],
    *,
    norms: Sequence[str] = (),
    rotated: float = 1,
    neighbours: bool = False,
    scale: float | None = None,
    sinks: bool = False,
) -> Value:
    """Attention, between its projections. `rotated` is the share of each head that RoPE turns."""
    (*both, values), (kv_heads, size) = qkv, head_sizes(g)
    if norms:
        both = [g.norm(each, f"self_attn.{name}", size) for each, name in zip(both, norms, strict=True)]
    queries, keys = (g.rotate(each, size, rotated, neighbours) if rotated else each for each in both)
    cache = g.remember(kv_heads, keys, values, g.window)
    return g.attend(queries, cache, scale, g.floats("self_attn.sinks", g.heads) if sinks else None)


def output(g: Builder, mixed: Value) -> Value:
    return g.linear(mixed, "self_attn.o_proj", g.hidden)


def mlp(g: Builder, x: Value, module: str = "mlp", inner: int = 0, parts: Sequence[str] = GATED_PARTS) -> Value:
    """With two parts, the first holds the gate's rows and then the up projection's."""
    inner = inner or g.config["intermediate_size"]
    if len(parts) == 2:
        both = g.weight(f"{module}.{parts[0]}", 2 * inner, x.width)
        gate, up = both.rows(0, inner), both.rows(inner, inner)
    else:
        gate, up = (g.weight(f"{module}.{part}", inner, x.width) for part in parts[:2])
    return g.add(Mlp(gate, up, g.weight(f"{module}.{parts[-1]}", x.width, inner), g.activation), x.width, x)


def experts(
    g: Builder,
    x: Value,
    logits: Value,
    route: Route,
    module: str,
    inner: int,
    parts: tuple[str, ...] = GATED_PARTS,
    activation: Activation | None = None,
    alternating: bool = False,
) -> Value:
    count, groups = logits.width, route.groups
    require(count <= _MAX_EXPERTS and all(type(size) is int for size in (inner, route.chosen, route.kept_groups)))
    require(0 < route.kept_groups <= groups and count % groups == 0 and (groups == 1 or count // groups > 1))
    require(0 < route.chosen <= count // groups * route.kept_groups)
    operation = Experts(g.prefix + module, count, inner, activation or g.activation, parts, alternating)
    return g.add(operation, x.width, x, g.add(route, 2 * route.chosen, logits))


def qwen_mixture(g: Builder, x: Value, normalized: bool) -> Value:
    config = g.config
    logits = g.linear(x, "mlp.gate", config.get("num_experts") or config["num_local_experts"])
    route = Route(config["num_experts_per_tok"], normalized=normalized)
    routed = experts(g, x, logits, route, "mlp.experts", config["moe_intermediate_size"])
    if config["model_type"] == "qwen3_moe":
        return routed
    shared = mlp(g, x, "mlp.shared_expert", config["shared_expert_intermediate_size"])
    return g.sum(routed, g.gate(g.linear(x, "mlp.shared_expert_gate", 1), shared, Curve.SIGMOID))
