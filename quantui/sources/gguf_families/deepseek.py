"""DeepSeek-V3 and those built like it, Kimi K2 and GLM-4.7-Flash. Keys and values pass through a narrow latent."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from quantui.sources.gguf_families.family import (
    SIZES,
    Config,
    GgufFile,
    Keys,
    UnsupportedError,
    norms,
    require_settings,
    shortest,
    single,
)
from quantui.sources.gguf_families.llama import LlamaLike
from quantui.sources.gguf_families.rope import with_rope
from quantui.sources.gguf_families.routing import (
    GATING,
    MIXTURE_SIZES,
    SIGMOID,
    require_sigmoid,
    routed,
    routing_config,
    routing_keys,
)
from quantui.sources.gguf_families.rules import Part, Rule
from quantui.sources.gguf_families.steps import Reshape, Transpose

_QUERY_RANK, _TURNING = "attention.q_lora_rank", "rope.dimension_count"
# With these two, the usual keys describe the one head that llama.cpp caches: the latent itself.
_KEY, _VALUE = "attention.key_length_mla", "attention.value_length_mla"
_USUAL_KEY, _USUAL_VALUE = "attention.key_length", "attention.value_length"
_GAIN = "rope.scaling.yarn_log_multiplier"
_USUAL_RAMP = {"beta_fast": 32, "beta_slow": 1}
_FLASH_VOCABULARY = 154_880


class DeepseekV3(LlamaLike):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")
    model_class, architectures = "DeepseekV3ForCausalLM", ("deepseek2",)
    wrappers: ClassVar[tuple[str, ...]] = ("kimi_k25",)
    names = SIZES | MIXTURE_SIZES | {"kv_lora_rank": "attention.kv_lora_rank"}
    scalings = ("default", "yarn")

    def dense_blocks(self, config: Config) -> int:
        return config["first_k_dense_replace"]

    def keys(self, config: Config) -> dict[str, Any]:
        require_settings(config, "latent attention", attention_bias=False, rope_interleave=True)
        blocks, turning, latent = config["num_hidden_layers"], config["qk_rope_head_dim"], config["kv_lora_rank"]
        # llama.cpp takes these for models that it knows.
        if config["q_lora_rank"] and (blocks in (26, 27) or (blocks, config["vocab_size"]) == (48, 128_256)):
            raise UnsupportedError(f"latent attention in {blocks} blocks with a q_lora_rank")
        usual = with_rope({**config, "head_dim": turning}, mscale=None, beta_fast=None, beta_slow=None)
        return {
            **super().keys(usual),
            **routing_keys(config, self.dense_blocks(config)),
            **_yarn_keys(config["rope_parameters"]),
            "attention.head_count_kv": 1,
            _QUERY_RANK: config["q_lora_rank"] or 0,
            _USUAL_KEY: latent + turning,
            _USUAL_VALUE: latent,
            _KEY: config["qk_nope_head_dim"] + turning,
            _VALUE: config["v_head_dim"],
        }

    def notes(self, config: Config) -> list[str]:
        rope = config["rope_parameters"]
        other = [
            own
            for own, usual in _USUAL_RAMP.items()
            if rope["rope_type"] == "yarn" and rope.get(own) not in (None, usual)
        ]
        flags = " ".join(f"--yarn-{own.replace('_', '-')} {rope[own]:g}" for own in other)
        note = f"llama.cpp does not read this model's YaRN ramp from a file. For the same replies, give it `{flags}`."
        return [note] if other else []

    def config(self, file: GgufFile) -> dict[str, Any]:
        keys, turning = file.keys, file.keys[_TURNING]
        # The first files of GLM-4.7-Flash do not say.
        require_sigmoid(keys.get(GATING) or SIGMOID * (keys.get("vocab_size") == _FLASH_VOCABULARY))
        if keys.get("attention.temperature_scale"):
            raise UnsupportedError("attention that sharpens with the position")
        config = super().config(replace(file, keys={**keys, _USUAL_KEY: turning, _USUAL_VALUE: turning}))
        rope = config["rope_parameters"]
        return {
            **config,
            **routing_config(keys),
            "rope_parameters": rope
            if rope["rope_type"] == "default"
            else rope | _yarn_settings(keys, rope["rope_type"]),
            "num_key_value_heads": config["num_attention_heads"],
            "q_lora_rank": keys.get(_QUERY_RANK) or None,
            "qk_rope_head_dim": turning,
            "qk_nope_head_dim": keys.get(_KEY, keys[_USUAL_KEY]) - turning,
            "v_head_dim": keys.get(_VALUE, keys[_USUAL_VALUE]),
        }

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(), *routed(), *_from_latent(keys))
        for own, stored in (("q", "q"), ("q_a", "q_a"), ("q_b", "q_b"), ("o", "output")):
            yield Rule(f"self_attn.{own}_proj.weight", f"attn_{stored}.weight")
        for latent in ("q_a", "kv_a"):
            yield Rule(f"self_attn.{latent}_layernorm.weight", f"attn_{latent}_norm.weight")
        yield Rule("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight")


def _from_latent(keys: Keys) -> Iterator[Rule]:
    """llama.cpp takes each query into the latent, by the keys' rows transposed. Older files hold the matrix whole."""
    own = "self_attn.kv_b_proj.weight"
    if _KEY not in keys:
        yield Rule(own, "attn_kv_b.weight")
        return
    heads, key, value = single(keys, "attention.head_count"), keys[_KEY] - keys[_TURNING], keys[_VALUE]
    of_keys, of_values = (Reshape((heads * rows, -1), (heads, rows, -1)) for rows in (key, value))
    yield Rule(own, "attn_k_b.weight", [of_keys, Transpose()], Part(0, key, key + value))
    yield Rule(own, "attn_v_b.weight", [of_values], Part(key, key + value, key + value))


def _yarn_keys(rope: Config) -> dict[str, float]:
    """In this family llama.cpp puts YaRN's gain on the whole head, and never on RoPE's channels alone."""
    if rope["rope_type"] != "yarn":
        return {}
    if not rope.get("mscale") or rope["mscale"] != rope.get("mscale_all_dim"):
        raise UnsupportedError("latent attention with YaRN, unless mscale and mscale_all_dim are set and equal")
    ramp = {f"rope.scaling.yarn_{own}": float(rope[own]) for own in _USUAL_RAMP if rope.get(own)}
    return ramp | {_GAIN: rope["mscale"] / 10}


def _yarn_settings(keys: Keys, kind: str) -> dict[str, float]:
    if kind != "yarn" or not keys.get(_GAIN):
        raise UnsupportedError(f"its {kind} RoPE scaling")
    ramp = {own: float(keys.get(f"rope.scaling.yarn_{own}", usual)) for own, usual in _USUAL_RAMP.items()}
    return ramp | dict.fromkeys(("mscale", "mscale_all_dim"), shortest(10 * keys[_GAIN]))


class Glm4MoeLite(DeepseekV3):
    """A file that stands alone is read as a DeepSeek-V3, which computes the same."""

    model_types, model_class, wrappers = ("glm4_moe_lite",), "Glm4MoeLiteForCausalLM", ()

    def dense_blocks(self, config: Config) -> int:
        sparse = [kind == "sparse" for kind in config["mlp_layer_types"]]
        if sparse != sorted(sparse):
            raise UnsupportedError("a mixture with a dense block after one that has experts")
        return sparse.count(False)
