"""gpt-oss: attention with sinks, a window in every other block, and experts with biases."""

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
    norms,
    require_settings,
)
from quantui.sources.gguf_families.llama import EXPERT_COUNTS, LlamaLike
from quantui.sources.gguf_families.rope import with_rope
from quantui.sources.gguf_families.routing import WIDTH
from quantui.sources.gguf_families.rules import Part, Rule

_TRUNCATES = "rope.scaling.yarn_truncate"  # Our own key. llama.cpp always does so, and the published models do not.


class GptOss(LlamaLike):
    model_types, model_class, architectures = ("gpt_oss",), "GptOssForCausalLM", ("gpt-oss",)
    names = SIZES | EXPERT_COUNTS | {"sliding_window": "attention.sliding_window"}

    def keys(self, config: Config) -> dict[str, Any]:
        fixed = {"swiglu_alpha": 1.702, "swiglu_limit": 7, "attention_bias": True, "tie_word_embeddings": False}
        require_settings(config, "a gpt-oss model", **fixed)
        if any((kind == "sliding_attention") == number % 2 for number, kind in enumerate(config["layer_types"])):
            raise UnsupportedError("a gpt-oss model whose windows are not in every other block, from the first")
        keys = super().keys(with_rope(config, truncate=None)) | {WIDTH: config["intermediate_size"]}
        return keys | ({_TRUNCATES: True} if _truncates(config) else {})

    def notes(self, config: Config) -> list[str]:
        note = (
            "llama.cpp rounds the ends of YaRN's ramp to whole channels, as it does for every gpt-oss file, and "
            "transformers does not. Their replies differ a little, and more so in a long text."
        )
        return [note] if config["rope_parameters"]["rope_type"] == "yarn" and not _truncates(config) else []

    def config(self, file: GgufFile) -> dict[str, Any]:
        keys, config = file.keys, super().config(file)
        rope = config["rope_parameters"]
        if keys.get("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
            raise UnsupportedError("another RoPE in its windows")
        if keys.get("attention.sliding_window_pattern", 2) != 2:
            raise UnsupportedError("windows that are not in every other block")
        rope |= {"truncate": keys.get(_TRUNCATES, False)} if rope["rope_type"] == "yarn" else {}
        return config | {"intermediate_size": keys[WIDTH]}

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from (*norms(second="post_attention_norm"), *attention(), *experts())
        yield Rule("self_attn.sinks", "attn_sinks.weight")
        yield Rule("mlp.router.*", "ffn_gate_inp.*")
        for start, stored in enumerate(("gate", "up")):
            yield Rule("mlp.experts.gate_up_proj_bias", f"ffn_{stored}_exps.bias", part=Part(start, start + 1, 2, -1))
        yield Rule("mlp.experts.down_proj_bias", "ffn_down_exps.bias")


def _truncates(config: Config) -> bool:
    rope = config["rope_parameters"]
    return rope["rope_type"] == "yarn" and bool(rope.get("truncate", True))
