"""Phi-3 and Phi-4, whose fused matrices llama.cpp takes as they are."""

from collections.abc import Iterator
from typing import Any

from quantui.sources.gguf_families.family import Config, GgufFile, Keys, norms
from quantui.sources.gguf_families.llama import LlamaLike, require_whole_heads
from quantui.sources.gguf_families.rope import ORIGINAL
from quantui.sources.gguf_families.rules import Rule

_TRAINED, _WINDOW = "rope.scaling.original_context_length", "attention.sliding_window"


class Phi3(LlamaLike):
    model_types, model_class, architectures = ("phi3",), "Phi3ForCausalLM", ("phi3",)
    scalings, partial_rope = ("default", "longrope"), True

    def window(self, config: Config) -> int | None:
        return config["sliding_window"]

    def keys(self, config: Config) -> dict[str, Any]:
        require_whole_heads(config, "Phi")
        return {_TRAINED: config[ORIGINAL], _WINDOW: config["sliding_window"] or 0} | super().keys(config)

    def notes(self, config: Config) -> list[str]:
        rope = config["rope_parameters"]
        if rope["rope_type"] != "longrope" or rope["long_factor"] == rope["short_factor"]:
            return []
        note = (
            f"With a context of over {rope[ORIGINAL]:,} tokens, llama.cpp gives even a short text this model's RoPE "
            f"for long ones, and transformers does not. For the same replies, give llama.cpp `-c {rope[ORIGINAL]}`."
        )
        return [note]

    def config(self, file: GgufFile) -> dict[str, Any]:
        config = super().config(file) | {"sliding_window": file.keys.get(_WINDOW) or None, "pad_token_id": None}
        return config | {ORIGINAL: file.keys.get(_TRAINED, file.keys["context_length"])}

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        yield from norms()
        yield Rule("self_attn.qkv_proj.weight", "attn_qkv.weight")
        yield Rule("self_attn.o_proj.weight", "attn_output.weight")
        yield Rule("mlp.gate_up_proj.weight", "ffn_up.weight")
        yield Rule("mlp.down_proj.weight", "ffn_down.weight")
