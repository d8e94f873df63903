"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Iterator
from typing import Any

from quantui.sources.gguf_families.family import (
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    attention,
    experts,
    gated,
    head_norms,
    norms,
)
from quantui.sources.gguf_families.llama import LlamaLike, require_whole_heads
from quantui.sources.gguf_families.rules import Rule
from quantui.sources.gguf_families.steps import Reshape

_EXPERT_COUNTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_WIDTH, _SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"


class _Qwen(LlamaLike):
    def window(self, config: Config) -> int | None:
        kinds, blocks = config.get("layer_types"), config["num_hidden_layers"]
        slides = "sliding_attention" in kinds if kinds else config.get("max_window_layers", 28) < blocks
        return config.get("sliding_window", 4096) if slides and config.get("use_sliding_window") else None


class Qwen2(_Qwen):
    model_types, model_class, architectures = ("qwen2",), "Qwen2ForCausalLM", ("qwen2",)

    def keys(self, config: Config) -> dict[str, Any]:
        require_whole_heads(config, "Qwen2")
        return super().keys(config)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(), *gated())


def _require_no_biases(config: Config) -> None:
    if config.get("attention_bias"):
        raise UnsupportedError("a Qwen3 model with attention biases")


class Qwen3(_Qwen):
    model_types, model_class, architectures = ("qwen3",), "Qwen3ForCausalLM", ("qwen3",)

    def keys(self, config: Config) -> dict[str, Any]:
        _require_no_biases(config)
        return super().keys(config)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(leaf="weight"), *head_norms(), *gated())


class _QwenMoe(_Qwen):
    names = SIZES | _EXPERT_COUNTS
    normalizes: bool
    """Whether llama.cpp makes the chosen experts' shares sum to 1. No key says so."""

    def window(self, config: Config) -> int | None:
        return config.get("sliding_window", 4096) if config.get("use_sliding_window") else None

    def keys(self, config: Config) -> dict[str, Any]:
        if bool(config.get("norm_topk_prob")) != self.normalizes:
            raise UnsupportedError(f"this family with norm_topk_prob set to {str(not self.normalizes).lower()}")
        dense = set(config.get("mlp_only_layers") or ()).intersection(range(config["num_hidden_layers"]))
        if dense or (config.get("decoder_sparse_step") or 1) != 1:
            raise UnsupportedError("a Qwen mixture with blocks that have no experts")
        return super().keys(config) | {_WIDTH: config["moe_intermediate_size"]}

    def config(self, file: GgufFile) -> dict[str, Any]:
        width = file.shapes["blk.0.ffn_down_exps.weight"][-1]  # Older files have no key for it.
        return super().config(file) | {"moe_intermediate_size": width, "norm_topk_prob": self.normalizes}


class Qwen2Moe(_QwenMoe):
    model_types, model_class, architectures = ("qwen2_moe",), "Qwen2MoeForCausalLM", ("qwen2moe",)
    normalizes = False

    def keys(self, config: Config) -> dict[str, Any]:
        require_whole_heads(config, "Qwen2")
        if config.get("tie_word_embeddings"):
            raise UnsupportedError("a Qwen2 mixture whose head is its embedding table")
        return super().keys(config) | {_SHARED_WIDTH: config["shared_expert_intermediate_size"]}

    def config(self, file: GgufFile) -> dict[str, Any]:
        return super().config(file) | {
            "shared_expert_intermediate_size": file.shapes["blk.0.ffn_down_shexp.weight"][-1],
            "qkv_bias": "blk.0.attn_q.bias" in file.shapes,
        }

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(), *experts(), *gated("mlp.shared_expert", "_shexp"))
        yield Rule("mlp.gate.weight", "ffn_gate_inp.weight")
        yield Rule("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", [Reshape((1, -1), (-1,))])


class Qwen3Moe(_QwenMoe):
    model_types, model_class, architectures = ("qwen3_moe",), "Qwen3MoeForCausalLM", ("qwen3moe",)
    normalizes = True

    def keys(self, config: Config) -> dict[str, Any]:
        _require_no_biases(config)
        return super().keys(config)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(leaf="weight"), *head_norms(), *experts())
        yield Rule("mlp.gate.weight", "ffn_gate_inp.weight")
