"""GLM-4, and the mixtures from GLM-4.5 on that have plain attention."""

from collections.abc import Iterator
from typing import Any

from quantui.sources.gguf_families.family import (
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    attention,
    head_norms,
    norms,
)
from quantui.sources.gguf_families.llama import LlamaLike, biases
from quantui.sources.gguf_families.routing import (
    GATING,
    MIXTURE_SIZES,
    SIGMOID,
    require_sigmoid,
    routed,
    routing_config,
    routing_keys,
)
from quantui.sources.gguf_families.rules import Rule


class _Glm(LlamaLike):
    partial_rope = True

    def config(self, file: GgufFile) -> dict[str, Any]:
        if any(file.keys.get("rope.dimension_sections", ())):
            raise UnsupportedError("the RoPE of a GLM that sees pictures")
        return super().config(file) | {"attention_bias": biases(file)["attention_bias"], "pad_token_id": None}


class Glm4(_Glm):
    model_types, model_class, architectures = ("glm4",), "Glm4ForCausalLM", ("glm4",)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention())
        yield Rule("post_self_attn_layernorm.weight", "post_attention_norm.weight")
        yield Rule("post_mlp_layernorm.weight", "post_ffw_norm.weight")
        yield Rule("mlp.gate_up_proj.weight", "ffn_up.weight")
        yield Rule("mlp.down_proj.weight", "ffn_down.weight")


class Glm4Moe(_Glm):
    model_types, model_class, architectures = ("glm4_moe",), "Glm4MoeForCausalLM", ("glm4moe",)
    names = SIZES | MIXTURE_SIZES

    def keys(self, config: Config) -> dict[str, Any]:
        return super().keys(config) | routing_keys(config, config["first_k_dense_replace"])

    def config(self, file: GgufFile) -> dict[str, Any]:
        require_sigmoid(file.keys.get(GATING) or SIGMOID)
        normed = "blk.0.attn_q_norm.weight" in file.shapes
        return super().config(file) | routing_config(file.keys) | {"use_qk_norm": normed}

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(second="post_attention_norm"), *attention(), *head_norms(), *routed())
