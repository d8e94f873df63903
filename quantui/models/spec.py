"""A model's sizes, read from its config alone for the families that the engine knows, and surveyed for the others."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.models.layout import ATTENTION, BRANCHES, MLP, Mixture, block_name
from quantui.models.rope import rope_parameters, steady_positions, stretched
from quantui.models.structure import Structure
from quantui.models.sublayers import LinearSet, Stored, Sublayer, expert_sublayer
from quantui.models.surveys import surveyed
from quantui.sources.source import Source

_SIZES: tuple[str, ...] = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "max_position_embeddings", "num_experts", "num_experts_per_tok")


def _defaults(*sizes: int | None, **others: float) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=False)) | others


# Each family's name, and the defaults of its transformers config class, which a config.json may leave out.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", _defaults(32_000, 4096, 11_008, 32, 32, None, 2048)),
    "mistral": ("Mistral", _defaults(32_000, 4096, 14_336, 32, 32, 8, 131_072)),
    "qwen2": ("Qwen2", _defaults(151_936, 4096, 22_016, 32, 32, 32, 32_768)),
    "qwen3": ("Qwen3", _defaults(151_936, 4096, 22_016, 32, 32, 32, 32_768, head_dim=128)),
    "mixtral": ("Mixtral", _defaults(32_000, 4096, 14_336, 32, 32, 8, 131_072, 8, 2, rope_theta=1e6)),
    "qwen2_moe": (
        "Qwen2-MoE",
        _defaults(151_936, 2048, 5632, 24, 16, 16, 32_768, 60, 4)
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    ),
    "qwen3_moe": ("Qwen3-MoE", _defaults(151_936, 2048, 6144, 24, 32, 4, 32_768, 128, 8, moe_intermediate_size=768)),
}
_MIXTURES = {
    "mixtral": Mixture("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen2_moe": Mixture(),
    "qwen3_moe": Mixture(),
}
GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_MAX_BLOCKS = 1024
_MAX_EXPERTS = 1024
_MAX_SIZE = 1 << 24
_COUNT = re.compile(r"^(n|num|encoder|decoder)_\w*(layers?|experts|blocks)$|^depth$")
_SIZE = re.compile(r"^(hidden_size|d_model|n_embd|intermediate_size|vocab_size|head_dim|\w+_heads?)$")


@dataclass(frozen=True)
class Experts:
    names: Mixture
    blocks: frozenset[int]
    """The blocks that have experts in place of a plain MLP."""
    count: int
    per_token: int
    width: int
    shared_width: int
    """Of the expert that every token takes; 0 if there is none."""
    normalized: bool
    """Whether the chosen experts' shares are made to sum to 1."""


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    stated_positions: int
    """The config's maximum, which RoPE scaling may stretch."""
    tied: bool
    rope: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """As transformers' `config.rope_parameters`."""
    experts: Experts | None = None
    """Of a family that the engine knows."""
    structure: Structure | None = None
    """Of any other."""

    @functools.cached_property
    def unfused(self) -> Mapping[str, str]:
        """Each tensor that holds many experts, and the first of the weights that a result has in its place."""
        linears = self.all_linears() if self.structure else ()
        return {own.fused.tensor: f"{own.module}.weight" for own in linears if own.fused and own.fused.number == 0}

    @property
    def max_positions(self) -> int:
        return stretched(self.stated_positions, self.rope)

    @property
    def steady_positions(self) -> int | None:
        return steady_positions(self.stated_positions, self.rope)

    @property
    def experts_per_token(self) -> int:
        return self.structure.experts_per_token if self.structure else self.experts.per_token if self.experts else 0

    @property
    def has_experts(self) -> bool:
        return any(each.experts for block in self.sublayers for each in block)

    @functools.cached_property
    def sublayers(self) -> tuple[tuple[Sublayer, ...], ...]:
        """Each block's."""
        return self.structure.sublayers if self.structure else tuple(map(self._described, range(self.blocks)))

    def all_linears(self) -> list[Stored]:
        return [stored for block in self.sublayers for each in block for stored in each.all_linears()]

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of each linear in one dense block."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = [(queries, self.hidden), (keys, self.hidden), (keys, self.hidden), (self.hidden, queries)]
        mlp = self._gated_shapes(self.intermediate)
        return dict(zip((*ATTENTION.linears, *MLP.linears), attention + mlp, strict=True))

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, columns) of every linear in the blocks, by full name. Routers and their like are left out."""
        return {stored.module: stored.shape for stored in self.all_linears()}

    def _described(self, index: int) -> tuple[Sublayer, ...]:
        def gated(names: Iterable[str], width: int) -> tuple[Stored, ...]:
            return tuple(map(Stored, names, self._gated_shapes(width)))

        def sublayer(name: str, linears: Sequence[Stored], **others: Any) -> Sublayer:
            paths = [stored.module.removeprefix(f"{block}.") for stored in linears]
            first = LinearSet(tuple(paths[:-1]), self.head_dim * (name == ATTENTION.module))
            return Sublayer(
                name=name,
                sets=(first, LinearSet(tuple(paths[-1:]))) if paths else (),
                linears=dict(zip(paths, linears, strict=True)),
                **{"writer": paths[-1] if paths else None, "mixes_tokens": name == ATTENTION.module} | others,
            )

        block, shapes, experts = block_name(index), self.block_shapes(), self.experts
        attention, mlp = ([Stored(f"{block}.{name}", shapes[name]) for name in each.linears] for each in BRANCHES)
        if experts is None or index not in experts.blocks:
            return sublayer(ATTENTION.module, attention), sublayer(MLP.module, mlp)
        routed = [gated(experts.names.expert(index, number), experts.width) for number in range(experts.count)]
        shared = gated(experts.names.shared_expert(index), experts.shared_width) if experts.shared_width else ()
        path = f"{MLP.module}.experts"
        mixture = sublayer(MLP.module, shared, experts={path: routed}, expert=expert_sublayer(routed[0]), writer=path)
        return sublayer(ATTENTION.module, attention), mixture

    def _gated_shapes(self, width: int) -> list[tuple[int, int]]:
        return [(width, self.hidden), (width, self.hidden), (self.hidden, width)]


def model_spec(source: Source) -> ModelSpec:
    """For a family that the engine does not know, this takes some seconds the first time."""
    config = source.config
    # The engine's blocks are all alike, and look only back.
    usual = not config.get("per_layer_config") and config.get("is_causal", True)
    if usual and str(config.get("model_type")) in FAMILIES:
        return describe(config)
    _check_counts(config)
    return surveyed(source)


def structure_of(source: Source) -> Structure:
    structure = model_spec(source).structure or surveyed(source, listed=True).structure
    assert structure is not None
    return structure


def _check_counts(settings: Mapping[str, Any]) -> None:
    """transformers would spend hours building what a damaged config asks for."""
    for key, value in settings.items():
        limit = _MAX_BLOCKS if _COUNT.search(key) else _MAX_SIZE if _SIZE.search(key) else None
        if isinstance(value, dict):
            _check_counts(value)
        elif limit and type(value) is int and value > limit:
            raise QuantUIError(f"config.json gives {key} as {value:,}. It must be at most {limit:,}.")


def describe(config: Mapping[str, Any]) -> ModelSpec:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        names = ", ".join(name for name, _ in FAMILIES.values())
        raise QuantUIError(f"The architecture {model_type!r} is not supported. Choose a model built on: {names}.")
    classes = config.get("architectures")
    if classes and not GENERATES.search(str(classes)):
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
    return ModelSpec(
        model_type=model_type,
        blocks=size("num_hidden_layers", limit=_MAX_BLOCKS),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size("head_dim", hidden // heads),
        vocab=size("vocab_size"),
        stated_positions=size("max_position_embeddings"),
        tied=bool(config.get("tie_word_embeddings")),
        rope=rope_parameters(settings),
        experts=_experts(model_type, config, size) if model_type in _MIXTURES else None,
    )


def _experts(model_type: str, config: Mapping[str, Any], size: Callable[..., int]) -> Experts:
    local = model_type != "qwen2_moe" and "num_local_experts" in config and "num_experts" not in config
    count = size("num_local_experts" if local else "num_experts", limit=_MAX_EXPERTS)
    step, dense = size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise QuantUIError(f"config.json gives mlp_only_layers as {dense!r}. It must be a list of block numbers.")
    return Experts(
        names=_MIXTURES[model_type],
        blocks=frozenset(index for index in range(step - 1, size("num_hidden_layers"), step) if index not in dense),
        count=count,
        per_token=size("num_experts_per_tok", limit=count),
        width=size("intermediate_size" if model_type == "mixtral" else "moe_intermediate_size"),
        shared_width=size("shared_expert_intermediate_size") if model_type == "qwen2_moe" else 0,
        normalized=model_type == "mixtral" or bool(config.get("norm_topk_prob")),
    )
