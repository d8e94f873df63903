"""Llama and the families that share its layout.

Their spec is made from the config alone, which spares a plan and a load the seconds that tracing takes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.models.families.graphs import graph_of
from quantui.models.layout import ATTENTION, BRANCHES, MLP, Experts, Mixture, block_name
from quantui.models.rope import rope_parameters
from quantui.models.spec import GENERATES, MAX_BLOCKS, MAX_SIZE, ModelSpec
from quantui.models.sublayers import LinearSet, StoredLinear, Sublayer, expert_sublayer

_SIZES: tuple[str, ...] = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "max_position_embeddings", "num_experts", "num_experts_per_tok")


def _defaults(*sizes: int | None, **others: float) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=False)) | others


# The defaults of each one's transformers config class, which a config.json may leave out.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _defaults(32_000, 4096, 11_008, 32, 32, None, 2048),
    "mistral": _defaults(32_000, 4096, 14_336, 32, 32, 8, 131_072, sliding_window=4096),
    "qwen2": _defaults(151_936, 4096, 22_016, 32, 32, 32, 32_768),
    "qwen3": _defaults(151_936, 4096, 22_016, 32, 32, 32, 32_768, head_dim=128),
    "mixtral": _defaults(32_000, 4096, 14_336, 32, 32, 8, 131_072, 8, 2, rope_theta=1e6, rms_norm_eps=1e-5),
    "qwen2_moe": _defaults(
        151_936, 2048, 5632, 24, 16, 16, 32_768, 60, 4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632
    ),
    "qwen3_moe": _defaults(151_936, 2048, 6144, 24, 32, 4, 32_768, 128, 8, moe_intermediate_size=768),
}
_MIXTURES = {
    "mixtral": Mixture("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen2_moe": Mixture(),
    "qwen3_moe": Mixture(),
}
_MAX_EXPERTS = 1024


def describe(config: Mapping[str, Any]) -> ModelSpec:
    model_type = config["model_type"]
    classes = config.get("architectures")
    if classes and not GENERATES.search(str(classes)):
        raise QuantUIError(f"This model ({classes}) does not generate text. Choose a causal language model.")
    settings = {**FAMILIES[model_type], **config}

    def size(key: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        value = default if settings.get(key) is None else settings[key]
        if type(value) is not int or not 0 < value <= limit:
            raise QuantUIError(f"config.json gives {key} as {value!r}. It must be a whole number from 1 to {limit:,}.")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise QuantUIError(f"config.json gives {heads} heads, which {kv_heads} key heads cannot share. Mend it.")
    experts = _experts(model_type, config, size) if model_type in _MIXTURES else None
    spec = ModelSpec(
        model_type=model_type,
        blocks=size("num_hidden_layers", limit=MAX_BLOCKS),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size("head_dim", hidden // heads),
        vocab=size("vocab_size"),
        stated_positions=size("max_position_embeddings"),
        tied=bool(config.get("tie_word_embeddings")),
        rope=rope_parameters(settings),
        experts_per_token=experts.per_token if experts else 0,
        like_llama=True,
        experts=experts,
        routers=tuple(map(Mixture().router, sorted(experts.blocks) if experts else ())),
    )
    sublayers = tuple(_sublayers(spec, index) for index in range(spec.blocks))
    return replace(spec, sublayers=sublayers, graph=graph_of(model_type, _with_defaults(settings, experts)))


def _with_defaults(settings: Mapping[str, Any], experts: Experts | None) -> dict[str, Any]:
    """What transformers' config class makes of the settings that the graph reads."""
    family, config = settings["model_type"], {"rms_norm_eps": 1e-6, **settings}
    config["rope_parameters"] = rope_parameters(settings)
    if family.startswith("qwen"):
        config["sliding_window"] = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
    if experts:
        config["num_experts"] = config["num_local_experts"] = experts.count
    if family in ("mixtral", "qwen3_moe"):
        config["layer_types"] = None
    elif family.startswith("qwen") and config["sliding_window"] and not config.get("layer_types"):
        limit = config.get("max_window_layers", 28)
        limit = limit if isinstance(limit, int) else 0  # transformers will refuse it.
        blocks = range(config["num_hidden_layers"])
        sliding = blocks[:limit:2] if family == "qwen2_moe" else blocks[limit:]
        config["layer_types"] = ["sliding_attention" if block in sliding else "full_attention" for block in blocks]
    return config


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
    )


def _sublayers(spec: ModelSpec, index: int) -> tuple[Sublayer, ...]:
    def gated(names: Iterable[str], width: int) -> tuple[StoredLinear, ...]:
        return tuple(map(StoredLinear, names, [(width, spec.hidden), (width, spec.hidden), (spec.hidden, width)]))

    def sublayer(name: str, linears: Sequence[StoredLinear]) -> Sublayer:
        paths = [stored.module.removeprefix(f"{block}.") for stored in linears]
        attends = name == ATTENTION.module
        return Sublayer(
            name=name,
            sets=(LinearSet(tuple(paths[:-1]), spec.head_dim * attends), LinearSet((paths[-1],))) if paths else (),
            linears=dict(zip(paths, linears, strict=True)),
            out_proj=paths[-1] if paths else None,
            mixes_tokens=attends,
        )

    block, shapes, experts = block_name(index), spec.block_shapes(), spec.experts
    attention, mlp = ([StoredLinear(f"{block}.{name}", shapes[name]) for name in each.linears] for each in BRANCHES)
    if experts is None or index not in experts.blocks:
        return sublayer(ATTENTION.module, attention), sublayer(MLP.module, mlp)
    routed = [gated(experts.names.expert(index, number), experts.width) for number in range(experts.count)]
    shared = gated(experts.names.shared_expert(index), experts.shared_width) if experts.shared_width else ()
    path, expert = f"{MLP.module}.experts", expert_sublayer(routed[0])
    mixture = replace(sublayer(MLP.module, shared), experts={path: routed}, expert=expert, out_proj=path)
    return sublayer(ATTENTION.module, attention), mixture
