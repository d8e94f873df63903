"""A Granite mixture's spec from its config, if its tensors are exactly as IBM publishes them.

Tracing it would take as long as rounding it does.
"""

from collections.abc import Iterator
from dataclasses import replace

from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES
from quantui.models.families import llama
from quantui.models.families.graphs import graph_of
from quantui.models.graph import GATED_PARTS, Graph
from quantui.models.layout import BRANCHES, EMBEDDING, FINAL_NORM, HEAD, block_name
from quantui.models.spec import ModelSpec
from quantui.models.sublayers import Fused, StoredLinear, Sublayer, expert_sublayer
from quantui.sources.source import Source

_MIXTURE = "block_sparse_moe"
# Those that the config must state, since their defaults are not Mixtral's.
_STATED = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling", "rms_norm_eps")
_STATED_SIZES = ("num_key_value_heads", "max_position_embeddings", "num_experts_per_tok")


def describe(source: Source) -> ModelSpec | None:
    """None for any other model, and for any that is unusual or wrong, which tracing can explain."""
    config = source.config
    stated = all(type(config.get(key)) in (int, float) for key in (*_STATED, *_STATED_SIZES))
    if config.get("model_type") != "granitemoe" or not stated or config.get("attention_bias") or source.quantized:
        return None
    config = {"rope_theta": 10_000.0, **config}
    try:
        like = llama.describe({**config, "model_type": "mixtral"})
    except QuantUIError:
        return None
    assert like.experts
    count, blocks = like.experts.count, range(like.blocks)
    spec = replace(
        like,
        model_type="granitemoe",
        sublayers=tuple((like.sublayers[index][0], _mixture(like, index, count)) for index in blocks),
        routers=tuple(f"{block_name(index)}.{_MIXTURE}.router" for index in blocks),
        graph=graph_of("granitemoe", {**config, "rope_parameters": like.rope}),
        like_llama=False,
        experts=None,
    )
    found = {name.removesuffix(".weight"): info.is_float and info.shape for name, info in source.tensors.items()}
    whole_groups = not any(side % min(GROUP_SIZES) for shape in spec.linear_shapes().values() for side in shape)
    return spec if whole_groups and isinstance(spec.graph, Graph) and found == dict(_shapes(spec, count)) else None


def _mixture(spec: ModelSpec, index: int, count: int) -> Sublayer:
    owner, inner, hidden = f"{block_name(index)}.{_MIXTURE}", spec.intermediate, spec.hidden
    stacks = [
        ("input", range(inner), hidden),
        ("input", range(inner, 2 * inner), hidden),
        ("output", range(hidden), inner),
    ]
    experts = [
        tuple(
            StoredLinear(
                f"{owner}.experts.{number}.{part}",
                (len(rows), columns),
                fused=Fused(f"{owner}.{stack}_linear.weight", number, rows),
            )
            for part, (stack, rows, columns) in zip(GATED_PARTS, stacks, strict=True)
        )
        for number in range(count)
    ]
    path, expert = f"{_MIXTURE}.experts", expert_sublayer(experts[0])
    return Sublayer(
        name=_MIXTURE, sets=(), linears={}, experts={path: experts}, expert=expert, out_proj=path, mixes_tokens=False
    )


def _shapes(spec: ModelSpec, count: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Of every module's weight on disk."""
    inner, hidden = spec.intermediate, spec.hidden
    yield from ((table, (spec.vocab, hidden)) for table in ([EMBEDDING] if spec.tied else [EMBEDDING, HEAD]))
    yield FINAL_NORM, (hidden,)
    for index, (attention, _) in enumerate(spec.sublayers):
        block = block_name(index)
        yield from ((stored.module, stored.shape) for stored in attention.linears.values())
        yield from ((f"{block}.{branch.norm}", (hidden,)) for branch in BRANCHES)
        yield f"{block}.{_MIXTURE}.router.layer", (count, hidden)
        yield f"{block}.{_MIXTURE}.input_linear", (count, 2 * inner, hidden)
        yield f"{block}.{_MIXTURE}.output_linear", (count, hidden, inner)
