"""A model's sizes, read from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantui.errors import QuantUIError
from quantui.families.layout import ATTENTION, MLP, block_name

# Each family's name, and the defaults of its transformers config class that do not follow from other settings.
FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("Llama", {"max_position_embeddings": 2048}),
    "mistral": ("Mistral", {"max_position_embeddings": 131_072, "num_key_value_heads": 8}),
    "qwen2": ("Qwen2", {"max_position_embeddings": 32_768, "num_key_value_heads": 32}),
    "qwen3": ("Qwen3", {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128}),
}
_MAX_BLOCKS = 1024
_MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class Architecture:
    model_type: str
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    tied: bool

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of each linear in one block."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = [(queries, self.hidden), (keys, self.hidden), (keys, self.hidden), (self.hidden, queries)]
        mlp = [(self.intermediate, self.hidden), (self.intermediate, self.hidden), (self.hidden, self.intermediate)]
        return dict(zip((*ATTENTION.linears, *MLP.linears), attention + mlp, strict=True))

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of every linear in the blocks, by full name."""
        shapes = self.block_shapes()
        return {f"{block_name(index)}.{name}": shapes[name] for index in range(self.blocks) for name in shapes}


def describe(config: Mapping[str, Any]) -> Architecture:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        names = ", ".join(name for name, _ in FAMILIES.values())
        raise QuantUIError(f"The architecture {model_type!r} is not supported. Choose a model built on: {names}.")
    classes = config.get("architectures")
    if classes and "CausalLM" not in str(classes):
        raise QuantUIError(f"This model ({classes}) does not generate text. Choose a causal language model.")
    settings = {**FAMILIES[model_type][1], **config}

    def size(key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        value = default if settings.get(key) is None else settings[key]
        if type(value) is not int or not 0 < value <= limit:
            raise QuantUIError(f"config.json gives {key} as {value!r}. It must be a whole number from 1 to {limit:,}.")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise QuantUIError(f"config.json gives {heads} heads, which {kv_heads} key heads cannot share. Mend it.")
    return Architecture(
        model_type=model_type,
        blocks=size("num_hidden_layers", limit=_MAX_BLOCKS),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size("head_dim", hidden // heads),
        vocab=size("vocab_size"),
        max_positions=size("max_position_embeddings"),
        tied=bool(config.get("tie_word_embeddings")),
    )
