"""What a family's description consists of. As it stands, it describes the parts that most share with Llama."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from quantui.sources.gguf_families.rules import EXPERT, Rule
from quantui.sources.gguf_families.steps import Shape, Step

Config = Mapping[str, Any]
"""The text model's, with transformers' defaults and its `rope_parameters`. `max_positions` is how far RoPE reaches."""
Keys = Mapping[str, Any]
"""Those under the architecture's name, without it."""

BODY = "model."
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


class UnsupportedError(Exception):
    """The other side would run something wrongly. The message names it, as in "the gelu activation"."""


@dataclass(frozen=True)
class GgufFile:
    """What a config is made from."""

    architecture: str
    keys: Keys
    shapes: Mapping[str, Shape]
    values: Callable[[str], list[float]]
    """Reads a small float32 tensor."""


class Family:
    model_types: ClassVar[tuple[str, ...]]
    """A file that stands alone is read as the first."""
    model_class: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    wrappers: ClassVar[tuple[str, ...]] = ()
    """The model types that hold it as their text model, and run text through it unchanged."""
    names: ClassVar[Mapping[str, str]] = SIZES
    """The config's entries that are keys as they stand. Those in `floats` are not whole numbers."""
    floats: ClassVar[tuple[str, ...]] = ("rms_norm_eps",)
    unused: ClassVar[str] = r"(?!)"
    """Matches the tensors, under either side's names, that are left out with no warning."""

    def architecture(self, config: Config) -> str:
        return self.architectures[0]

    def keys(self, config: Config) -> dict[str, Any]:
        """Raises `UnsupportedError` for what llama.cpp would run wrongly."""
        stated = {key: float(config[own]) if own in self.floats else config[own] for own, key in self.names.items()}
        return stated | {"vocab_size": config["vocab_size"], "context_length": config["max_positions"]}

    def derived(self, config: Config) -> dict[str, list[float]]:
        """The tensors that are made from the config. Their names start with `rope_`."""
        return {}

    def notes(self, config: Config) -> list[str]:
        """What its owner should know of how llama.cpp runs it."""
        return []

    def reads(self, file: GgufFile) -> bool:
        """Of the families that share an architecture, the first that says so reads the file."""
        return True

    def config(self, file: GgufFile) -> dict[str, Any]:
        """Raises `UnsupportedError` for what transformers would run wrongly."""
        keys = {"attention.head_count_kv": file.keys.get("attention.head_count")} | dict(file.keys)
        return {own: single(keys, key) for own, key in self.names.items()} | {
            "model_type": self.model_types[0],
            "architectures": [self.model_class],
            "num_hidden_layers": block_count(keys),
            "vocab_size": file.shapes[EMBEDDING][0],
            "max_position_embeddings": keys["context_length"],
            "tie_word_embeddings": HEAD not in file.shapes,
        }

    def outer(self, keys: Keys) -> Iterator[Rule]:
        """The tensors outside the blocks, under the names that the text model has on its own."""
        yield Rule("model.embed_tokens.weight", EMBEDDING)
        yield Rule("model.norm.weight", "output_norm.weight")
        yield Rule("lm_head.weight", HEAD)

    def block(self, keys: Keys, number: int) -> Iterator[Rule]:
        """Within `model.layers.N.` and `blk.N.`. A rule whose tensor a model lacks does nothing."""
        raise NotImplementedError


def single(keys: Keys, key: str) -> Any:
    """A key's value, which a file may state for each block, with 0 for the blocks that it does not concern."""
    value = keys[key]
    if not isinstance(value, list):
        return value
    if len(stated := set(filter(None, value))) > 1:
        raise UnsupportedError(f"blocks that differ in {key}")
    return stated.pop() if stated else 0


def shortest(value: Any) -> Any:
    """A float32 as the short decimal that was rounded to it."""
    if type(value) is not float or not abs(value) < 1e38:
        return value
    near = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((each for each in near if struct.pack("f", each) == struct.pack("f", value)), value)


def head_size(keys: Keys) -> int:
    return keys.get("attention.key_length") or keys["embedding_length"] // single(keys, "attention.head_count")


def block_count(keys: Keys) -> int:
    """Without those that only predict further tokens."""
    return keys["block_count"] - keys.get("nextn_predict_layers", 0)


def require_settings(config: Config, what: str, **fixed: object) -> None:
    """For those that llama.cpp's code has built in."""
    for own, value in fixed.items():
        if config[own] != value:
            raise UnsupportedError(f"{what} whose {own} is {json.dumps(config[own])}")


def norms(*steps: Step, second: str = "ffn_norm") -> Iterator[Rule]:
    yield Rule("input_layernorm.weight", "attn_norm.weight", steps)
    yield Rule("post_attention_layernorm.weight", f"{second}.weight", steps)


def attention(*on_queries_and_keys: Step, leaf: str = "*") -> Iterator[Rule]:
    for letter, steps in (("q", on_queries_and_keys), ("k", on_queries_and_keys), ("v", ())):
        yield Rule(f"self_attn.{letter}_proj.{leaf}", f"attn_{letter}.{leaf}", steps)
    yield Rule(f"self_attn.o_proj.{leaf}", f"attn_output.{leaf}")


def head_norms(*steps: Step) -> Iterator[Rule]:
    for letter in "qk":
        yield Rule(f"self_attn.{letter}_norm.weight", f"attn_{letter}_norm.weight", steps)


GATED = ("gate_proj", "up_proj", "down_proj")


def gated(
    module: str = "mlp", suffix: str = "", parts: tuple[str, ...] = GATED, leaf: str = "weight"
) -> Iterator[Rule]:
    """An MLP or, with the `suffix` "_shexp", a shared expert."""
    for own, stored in zip(parts, ("gate", "up", "down"), strict=True):
        yield Rule(f"{module}.{own}.{leaf}", f"ffn_{stored}{suffix}.{leaf}")


def experts(module: str = "mlp.experts", parts: tuple[str, ...] = GATED, joined: bool = False) -> Iterator[Rule]:
    """Each under a name of its own, however the source stores them. Gate and up are read `joined` or not."""
    apart = list(gated(f"{module}.{EXPERT}", "_exps", parts))
    halves = [Rule(rule.own, "ffn_gate_up_exps.weight", half=half) for half, rule in enumerate(apart[:2])]
    yield from [*halves, *apart] if joined else [*apart, *halves]
