"""Qwen3.5 and later, dense and with experts. Most blocks have a gated DeltaNet in place of attention."""

from collections.abc import Iterator
from typing import Any

from quantui.sources.gguf_families.family import (
    EMBEDDING,
    HEAD,
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    attention,
    block_count,
    experts,
    gated,
    head_norms,
    head_size,
    norms,
    require_settings,
)
from quantui.sources.gguf_families.llama import LlamaLike
from quantui.sources.gguf_families.routing import WIDTH
from quantui.sources.gguf_families.rules import Rule
from quantui.sources.gguf_families.steps import NegativeExp, PlusOne, Reshape, SwapColumns, SwapRows

_KERNEL, _HEAD_SIZE = "ssm.conv_kernel", "ssm.state_size"
_KEY_HEADS, _VALUE_HEADS = "ssm.group_count", "ssm.time_step_rank"
_NAMES = SIZES | {
    "linear_conv_kernel_dim": _KERNEL,
    "linear_key_head_dim": _HEAD_SIZE,
    "linear_value_head_dim": _HEAD_SIZE,
    "linear_num_key_heads": _KEY_HEADS,
    "linear_num_value_heads": _VALUE_HEADS,
}
_SECTIONS = "rope.dimension_sections"


class Qwen35(LlamaLike):
    model_types, model_class, architectures = ("qwen3_5_text",), "Qwen3_5ForCausalLM", ("qwen35",)
    wrappers = ("qwen3_5",)
    names, partial_rope = _NAMES, True
    unused = r"^(model\.)?visual\."

    def keys(self, config: Config) -> dict[str, Any]:
        size = config["linear_key_head_dim"]
        require_settings(config, "a Qwen3.5 model", attention_bias=False, linear_value_head_dim=size)
        recurs = [kind == "linear_attention" for kind in config["layer_types"]]
        interval = [*recurs, False].index(False) + 1
        if recurs != [(number + 1) % interval != 0 for number in range(len(recurs))]:
            raise UnsupportedError("a Qwen3.5 model whose attention does not come at even steps")
        keys = super().keys(config) | {
            "ssm.inner_size": size * config["linear_num_value_heads"],
            "full_attention_interval": interval,
            _SECTIONS: [*config["rope_parameters"].get("mrope_section", (11, 11, 10)), 0][:4],
        }
        _require_all_to_turn(keys)
        return keys

    def config(self, file: GgufFile) -> dict[str, Any]:
        _require_all_to_turn(file.keys)
        recurs = (f"blk.{number}.ssm_a" in file.shapes for number in range(block_count(file.keys)))
        kinds, config = ["linear_attention" if each else "full_attention" for each in recurs], super().config(file)
        config["rope_parameters"] |= {"mrope_section": file.keys[_SECTIONS][:3], "mrope_interleaved": True}
        return config | {"layer_types": kinds}

    def outer(self, keys: Keys) -> Iterator[Rule]:
        yield Rule("model.embed_tokens.weight", EMBEDDING)
        yield Rule("model.norm.weight", "output_norm.weight", [PlusOne()])
        yield Rule("lm_head.weight", HEAD)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from norms(PlusOne(), second="post_attention_norm")
        yield from (*attention(leaf="weight"), *head_norms(PlusOne()), *_delta_net(keys), *self.feed_forward())

    def feed_forward(self) -> Iterator[Rule]:
        yield from gated()


def _require_all_to_turn(keys: Keys) -> None:
    """Pairs of channels follow time, height and width in turn. llama.cpp leaves still those past their section."""
    sections, size = keys[_SECTIONS], head_size(keys)
    pairs = range(min(sum(sections), keys.get("rope.dimension_count", size) // 2, 4096))
    if not 0 < sum(sections) <= size or any(pair // 3 >= sections[pair % 3] for pair in pairs):
        raise UnsupportedError(f"RoPE in sections of {sections[:3]}")


def _delta_net(keys: Keys) -> Iterator[Rule]:
    """transformers puts the value heads of one key head side by side. llama.cpp goes round the key heads."""
    key_heads, size, kernel = keys[_KEY_HEADS], keys[_HEAD_SIZE], keys[_KERNEL]
    group = keys[_VALUE_HEADS] // key_heads
    heads, values = SwapRows(key_heads, group), SwapRows(key_heads, group, size)
    after_keys = SwapRows(key_heads, group, size, start=2 * key_heads * size)
    yield Rule("linear_attn.in_proj_qkv.weight", "attn_qkv.weight", [after_keys])
    yield Rule("linear_attn.in_proj_z.weight", "attn_gate.weight", [values])
    yield Rule("linear_attn.in_proj_a.weight", "ssm_alpha.weight", [heads], narrow=True)
    yield Rule("linear_attn.in_proj_b.weight", "ssm_beta.weight", [heads], narrow=True)
    yield Rule("linear_attn.conv1d.weight", "ssm_conv1d.weight", [Reshape((-1, 1, kernel), (-1, kernel)), after_keys])
    yield Rule("linear_attn.dt_bias", "ssm_dt.bias", [heads])
    yield Rule("linear_attn.A_log", "ssm_a", [NegativeExp(), heads])
    yield Rule("linear_attn.norm.weight", "ssm_norm.weight")
    yield Rule("linear_attn.out_proj.weight", "ssm_out.weight", [SwapColumns(key_heads, group)])


class Qwen35Moe(Qwen35):
    model_types, model_class, architectures = ("qwen3_5_moe_text",), "Qwen3_5MoeForCausalLM", ("qwen35moe",)
    wrappers = ("qwen3_5_moe",)
    names = {own: key for own, key in _NAMES.items() if own != "intermediate_size"} | {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    }

    def feed_forward(self) -> Iterator[Rule]:
        yield from (*experts(), *gated("mlp.shared_expert", "_shexp"))
        yield Rule("mlp.gate.weight", "ffn_gate_inp.weight")
        yield Rule("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", [Reshape((1, -1), (-1,))])
