"""LFM2, in which most blocks have a short gated convolution in place of attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from quantui.sources.gguf_families.family import (
    EMBEDDING,
    HEAD,
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    experts,
    gated,
    require_settings,
)
from quantui.sources.gguf_families.llama import LlamaLike, require_whole_heads
from quantui.sources.gguf_families.routing import DENSE_BLOCKS, GATING, SIGMOID, WIDTH, require_sigmoid
from quantui.sources.gguf_families.rules import Rule
from quantui.sources.gguf_families.steps import Reshape

_KERNEL, _KEY_HEADS = "shortconv.l_cache", "attention.head_count_kv"
_NAMES = {own.replace("rms_", ""): key for own, key in SIZES.items()} | {"conv_L_cache": _KERNEL}
_GATED = ("w1", "w3", "w2")


class Lfm2(LlamaLike):
    model_types, model_class, architectures = ("lfm2",), "Lfm2ForCausalLM", ("lfm2",)
    wrappers: ClassVar[tuple[str, ...]] = ("lfm2_vl",)
    names, floats = _NAMES, ("norm_eps",)

    def keys(self, config: Config) -> dict[str, Any]:
        require_whole_heads(config, "Liquid")
        require_settings(config, "an LFM2 model", conv_bias=False)
        heads = [config["num_key_value_heads"] * (kind == "full_attention") for kind in config["layer_types"]]
        return super().keys(config) | {_KEY_HEADS: heads, "feed_forward_length": _mlp_width(config)}

    def config(self, file: GgufFile) -> dict[str, Any]:
        if file.keys.get("attention.sliding_window"):
            raise UnsupportedError("a sliding window")
        convolves = (f"blk.{number}.shortconv.conv.weight" in file.shapes for number in range(file.keys["block_count"]))
        kinds = ["conv" if each else "full_attention" for each in convolves]
        return super().config(file) | {"layer_types": kinds, "block_auto_adjust_ff_dim": False, "pad_token_id": None}

    def outer(self, keys: Keys) -> Iterator[Rule]:
        yield Rule("model.embed_tokens.weight", EMBEDDING)
        yield Rule("model.embedding_norm.weight", "token_embd_norm.weight")  # For all its name, it comes last.
        yield Rule("lm_head.weight", HEAD)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield Rule("operator_norm.weight", "attn_norm.weight")
        yield Rule("ffn_norm.weight", "ffn_norm.weight")
        for letter in "qkv":
            yield Rule(f"self_attn.{letter}_proj.weight", f"attn_{letter}.weight")
        for letter in "qk":
            yield Rule(f"self_attn.{letter}_layernorm.weight", f"attn_{letter}_norm.weight")
        yield Rule("self_attn.out_proj.weight", "attn_output.weight")
        for linear in ("in_proj", "out_proj"):
            yield Rule(f"conv.{linear}.weight", f"shortconv.{linear}.weight")
        yield Rule("conv.conv.weight", "shortconv.conv.weight", [Reshape((-1, 1, keys[_KERNEL]), (-1, keys[_KERNEL]))])
        yield from gated("feed_forward", parts=_GATED)


def _mlp_width(config: Config) -> int:
    if not config.get("block_auto_adjust_ff_dim") or config["model_type"] != "lfm2":
        return config["intermediate_size"]
    width, gain = 2 * config["intermediate_size"] // 3, config["block_ffn_dim_multiplier"]
    if gain is None:
        return width
    return int(gain * width) + -int(gain * width) % config["block_multiple_of"]


class Lfm2Moe(Lfm2):
    model_types, model_class, architectures = ("lfm2_moe",), "Lfm2MoeForCausalLM", ("lfm2moe",)
    wrappers = ()
    names = _NAMES | {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": WIDTH,
        "num_dense_layers": DENSE_BLOCKS,
    }

    def keys(self, config: Config) -> dict[str, Any]:
        require_settings(config, "an LFM2 mixture", use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1)
        return super().keys(config) | {GATING: SIGMOID}

    def config(self, file: GgufFile) -> dict[str, Any]:
        require_sigmoid(file.keys[GATING])
        return super().config(file)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*super().block(keys, number), *experts("feed_forward.experts", _GATED))
        yield Rule("feed_forward.gate.weight", "ffn_gate_inp.weight")
        yield Rule("feed_forward.expert_bias", "exp_probs_b.bias")
