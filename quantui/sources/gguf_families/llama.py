"""Llama, and the families that differ from it in little."""

from collections.abc import Iterator
from typing import Any, ClassVar

from quantui.sources.gguf_families.family import (
    SIZES,
    Config,
    Family,
    GgufFile,
    Keys,
    UnsupportedError,
    attention,
    experts,
    gated,
    head_size,
    norms,
)
from quantui.sources.gguf_families.rope import PLAIN, rope_config, rope_keys, rope_tensors
from quantui.sources.gguf_families.rules import Rule
from quantui.sources.gguf_families.steps import adjacent_pairs

EXPERT_COUNTS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}


class LlamaLike(Family):
    """Causal attention with RoPE, and SwiGLU."""

    scalings: ClassVar[tuple[str, ...]] = PLAIN
    """Of RoPE, that llama.cpp applies to it."""
    partial_rope: ClassVar[bool] = False

    def window(self, config: Config) -> int | None:
        """llama.cpp gives these families no sliding window, so it agrees only until one starts."""
        return None

    def keys(self, config: Config) -> dict[str, Any]:
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise UnsupportedError(f"the {config['hidden_act']} activation")
        if config.get("is_causal") is False:
            raise UnsupportedError("a model whose attention is not causal")
        if config.get("per_layer_config"):
            raise UnsupportedError("a model whose blocks have settings of their own")
        keys = super().keys(config) | dict.fromkeys(("attention.key_length", "attention.value_length"), _head(config))
        keys |= rope_keys(config, self._turning(config), self.scalings)
        return keys | {
            "context_length": min(int(each) for each in (keys["context_length"], self.window(config)) if each)
        }

    def derived(self, config: Config) -> dict[str, list[float]]:
        return rope_tensors(config, self._turning(config))

    def config(self, file: GgufFile) -> dict[str, Any]:
        size = head_size(file.keys)
        if file.keys.get("attention.causal") is False:
            raise UnsupportedError("attention that is not causal")
        if file.keys.get("attention.value_length", size) != size:
            raise UnsupportedError("values of another width than its keys")
        config: dict[str, Any] = super().config(file) | {"head_dim": size, "hidden_act": "silu"}
        config |= rope_config(file, size)
        if self.partial_rope:  # Some families' default is less.
            config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        elif "partial_rotary_factor" in config["rope_parameters"]:
            raise UnsupportedError("RoPE on a part of each head")
        return config

    def _turning(self, config: Config) -> int:
        share = config["rope_parameters"].get("partial_rotary_factor", 1) if self.partial_rope else 1
        return int(_head(config) * share)


def _head(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def require_whole_heads(config: Config, family: str) -> None:
    if config["num_attention_heads"] * _head(config) != config["hidden_size"]:
        raise UnsupportedError(f"a {family} model whose heads do not add up to its width")


def biases(file: GgufFile) -> dict[str, bool]:
    """The config's entries that declare them."""
    found = {name.split(".")[2][:3] for name in file.shapes if name.startswith("blk.") and name.endswith(".bias")}
    return {"attention_bias": "att" in found, "mlp_bias": "ffn" in found}


class Llama(LlamaLike):
    model_types, model_class, architectures = ("llama", "mistral"), "LlamaForCausalLM", ("llama",)
    wrappers = ("idefics3", "smolvlm")
    scalings = (*PLAIN, "llama3")

    def window(self, config: Config) -> int | None:
        kinds = config.get("layer_types")
        slides = config["model_type"] == "mistral" and (not kinds or "sliding_attention" in kinds)
        return config.get("sliding_window", 4096) if slides else None

    def reads(self, file: GgufFile) -> bool:
        return not file.keys.get("expert_count")

    def config(self, file: GgufFile) -> dict[str, Any]:
        return super().config(file) | biases(file)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(adjacent_pairs(head_size(keys))), *gated(leaf="*"))


class Mixtral(LlamaLike):
    model_types, model_class, architectures = ("mixtral",), "MixtralForCausalLM", ("llama",)
    names = SIZES | EXPERT_COUNTS
    scalings = Llama.scalings

    def window(self, config: Config) -> int | None:
        return config.get("sliding_window")

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(adjacent_pairs(head_size(keys)), leaf="weight"))
        yield Rule("block_sparse_moe.gate.weight", "ffn_gate_inp.weight")
        yield from experts("block_sparse_moe.experts", ("w1", "w3", "w2"))


class SmolLm3(LlamaLike):
    model_types, model_class, architectures = ("smollm3",), "SmolLM3ForCausalLM", ("smollm3",)

    def window(self, config: Config) -> int | None:
        return config["sliding_window"] if "sliding_attention" in config["layer_types"] else None

    def keys(self, config: Config) -> dict[str, Any]:
        blocks = config["num_hidden_layers"]
        if list(map(bool, config["no_rope_layers"][:blocks])) != [number % 4 != 3 for number in range(blocks)]:
            raise UnsupportedError("a SmolLM3 model whose blocks without RoPE are not every fourth")
        return super().keys(config)

    def config(self, file: GgufFile) -> dict[str, Any]:
        return super().config(file) | {"no_rope_layer_interval": 4, "pad_token_id": None}

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *attention(adjacent_pairs(head_size(keys)), leaf="weight"), *gated())
