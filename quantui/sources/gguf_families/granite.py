"""Granite: a Llama with four multipliers and, in its later forms, experts, a shared expert and Mamba layers."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from quantui.sources.gguf_families.family import (
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    attention,
    experts,
    gated,
    head_size,
    norms,
)
from quantui.sources.gguf_families.llama import EXPERT_COUNTS, Llama, LlamaLike, biases
from quantui.sources.gguf_families.rope import PLAIN
from quantui.sources.gguf_families.rules import Part, Rule
from quantui.sources.gguf_families.steps import NegativeExp, Reshape, adjacent_pairs

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}
_SHARED_WIDTH, _KEY_HEADS = "expert_shared_feed_forward_length", "attention.head_count_kv"
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning in Granite.
_ATTENTION = ("attention", "full_attention")


class Granite(LlamaLike):
    model_types, model_class = ("granite",), "GraniteForCausalLM"
    architectures: ClassVar[tuple[str, ...]] = ("granite",)
    scalings: ClassVar[tuple[str, ...]] = Llama.scalings

    def keys(self, config: Config) -> dict[str, Any]:
        if zero := [own for own in _MULTIPLIERS if not config[own]]:  # llama.cpp takes 0 for none.
            raise UnsupportedError(f"a Granite model whose {zero[0]} is 0")
        return super().keys(config) | {key: float(config[own]) for own, key in _MULTIPLIERS.items()}

    def reads(self, file: GgufFile) -> bool:
        return file.keys.get(_HAS_ROPE, True) and not file.keys.get("expert_count")

    def config(self, file: GgufFile) -> dict[str, Any]:
        stated = {own: file.keys[key] for own, key in _MULTIPLIERS.items() if file.keys.get(key)}
        usual = dict.fromkeys(_MULTIPLIERS, 1.0) | {"attention_multiplier": head_size(file.keys) ** -0.5}
        return super().config(file) | biases(file) | usual | stated

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(adjacent_pairs(head_size(keys))), *self.feed_forward(keys))

    def feed_forward(self, keys: Keys) -> Iterator[Rule]:
        yield from gated(leaf="*")


class GraniteMoe(Granite):
    model_types, model_class = ("granitemoe",), "GraniteMoeForCausalLM"
    architectures: ClassVar[tuple[str, ...]] = ("granitemoe", "granite")
    names = SIZES | EXPERT_COUNTS

    def reads(self, file: GgufFile) -> bool:
        return file.keys.get(_HAS_ROPE, True) and not file.keys.get(_SHARED_WIDTH)

    def feed_forward(self, keys: Keys) -> Iterator[Rule]:
        for router in ("router.layer", "router"):
            yield Rule(f"block_sparse_moe.{router}.weight", "ffn_gate_inp.weight")
        yield from experts("block_sparse_moe.experts")


class GraniteMoeShared(GraniteMoe):
    model_types, model_class = ("granitemoeshared",), "GraniteMoeSharedForCausalLM"

    def keys(self, config: Config) -> dict[str, Any]:
        return super().keys(config) | {_SHARED_WIDTH: config["shared_intermediate_size"]}

    def reads(self, file: GgufFile) -> bool:
        return file.keys.get(_HAS_ROPE, True)

    def config(self, file: GgufFile) -> dict[str, Any]:
        return super().config(file) | {"shared_intermediate_size": _shared_width(file.keys)}

    def feed_forward(self, keys: Keys) -> Iterator[Rule]:
        yield from super().feed_forward(keys)
        width, suffix = _shared_width(keys), "_shexp" if keys.get("expert_count") else ""
        for start, stored in ((0, "gate"), (width, "up")):
            part = Part(start, start + width, 2 * width)
            yield Rule("shared_mlp.input_linear.weight", f"ffn_{stored}{suffix}.weight", part=part)
        yield Rule("shared_mlp.output_linear.weight", f"ffn_down{suffix}.weight")


def _shared_width(keys: Keys) -> int:
    """With no experts, the shared one is the MLP."""
    return keys.get(_SHARED_WIDTH, 0) if keys.get("expert_count") else keys["feed_forward_length"]


class GraniteHybrid(GraniteMoeShared):
    """With no Mamba layer it is written as the plainer Granite that it is, as llama.cpp's converter does."""

    model_types, model_class = ("granitemoehybrid",), "GraniteMoeHybridForCausalLM"
    architectures = ("granitehybrid", "granitemoe", "granite")
    names, scalings = SIZES, PLAIN

    def architecture(self, config: Config) -> str:
        if any(kind not in _ATTENTION for kind in config["layer_types"]):
            return "granitehybrid"
        return "granitemoe" if config["num_local_experts"] else "granite"

    def keys(self, config: Config) -> dict[str, Any]:
        keys = super().keys(config) | {_HAS_ROPE: config["position_embedding_type"] == "rope"}
        keys |= {key: config[own] if config["num_local_experts"] else 0 for own, key in EXPERT_COUNTS.items()}
        if not config["num_local_experts"]:
            keys["feed_forward_length"] = keys[_SHARED_WIDTH]
        if self.architecture(config) != "granitehybrid":
            return keys
        # llama.cpp norms each group on its own, and transformers all of them together.
        usual = {"mamba_expand": 2, "mamba_n_groups": 1, "time_step_limit": (0, math.inf)}
        if other := [own for own, value in usual.items() if config[own] not in (value, [0, math.inf])]:
            raise UnsupportedError(f"Mamba layers whose {other[0]} is {config[other[0]]}")
        keys |= {key: config[own] for own, key in _MAMBA.items()} | {"ssm.inner_size": 2 * config["hidden_size"]}
        return keys | {_KEY_HEADS: [keys[_KEY_HEADS] * (kind in _ATTENTION) for kind in config["layer_types"]]}

    def reads(self, file: GgufFile) -> bool:
        return True

    def config(self, file: GgufFile) -> dict[str, Any]:
        keys, config = file.keys, super().config(file)
        kinds = [f"blk.{number}.ssm_in.weight" in file.shapes for number in range(keys["block_count"])]
        if any(kinds) and keys["ssm.group_count"] != 1:
            raise UnsupportedError("Mamba layers in several groups")
        mamba = {own: keys[key] for own, key in _MAMBA.items()} if any(kinds) else {"mamba_n_heads": 1}
        return (
            config
            | mamba
            | {
                **{own: keys.get(key, 0) for own, key in EXPERT_COUNTS.items()},
                "num_key_value_heads": config["num_key_value_heads"] or None,
                "layer_types": ["linear_attention" if recurs else "full_attention" for recurs in kinds],
                "position_embedding_type": "rope" if keys.get(_HAS_ROPE, True) else "nope",
                "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in file.shapes),
            }
        )

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from super().block(keys, number)
        kernel, column = keys.get("ssm.conv_kernel", 1), Reshape((-1,), (-1, 1))
        yield Rule("mamba.in_proj.weight", "ssm_in.weight")
        yield Rule("mamba.conv1d.weight", "ssm_conv1d.weight", [Reshape((-1, 1, kernel), (-1, kernel))])
        yield Rule("mamba.conv1d.bias", "ssm_conv1d.bias")
        yield Rule("mamba.dt_bias", "ssm_dt.bias")
        yield Rule("mamba.A_log", "ssm_a", [NegativeExp(), column])
        yield Rule("mamba.D", "ssm_d", [column])
        yield Rule("mamba.norm.weight", "ssm_norm.weight", [Reshape((-1,), (1, -1))])
        yield Rule("mamba.out_proj.weight", "ssm_out.weight")
