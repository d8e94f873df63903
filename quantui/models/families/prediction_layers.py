"""Multi-token-prediction layers: from the model's final state at a token and the token after it, they guess a third.

Each is one more block of its family, and shares the model's embeddings and head. Of several, only the first is run.
"""

from collections.abc import Callable

from quantui.models.families import deepseek, qwen3_5
from quantui.models.graph import Graph, Input, Value
from quantui.models.graph_builder import Builder
from quantui.models.layout import block_name


def _merged(g: Builder, prefix: str, token_norm: str, state_norm: str, linear: str) -> Value:
    g.config = {**g.config, "layer_types": None, "sliding_window": None}
    token, state, g.prefix = g.embed(), g.add(Input(), g.hidden), prefix
    return g.linear(g.join(g.norm(token, token_norm), g.norm(state, state_norm)), linear, g.hidden)


def _qwen3_5(g: Builder) -> Graph:
    g.norm_offset = 1
    x = _merged(g, "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    g.prefix = "mtp.layers.0."
    x, g.prefix = qwen3_5.block(g, x, linear=False), "mtp."
    return g.finish(x, "norm")


def _deepseek(g: Builder) -> Graph:
    x = _merged(g, f"{block_name(g.config['num_hidden_layers'])}.", "enorm", "hnorm", "eh_proj")
    return g.finish(deepseek.block(g, x, sparse=True), "shared_head.norm")


PREDICTION_LAYERS: dict[str, Callable[[Builder], Graph]] = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _qwen3_5),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _deepseek),
}
