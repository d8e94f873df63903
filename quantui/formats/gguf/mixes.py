"""The names that people ask for a GGUF file by, and how large llama-quantize makes a model's file of each.

A name stands for a mix of types. QuantUI takes only its size, as a budget. `gguf` is imported only to work that out.
"""

import difflib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.ggml_types import SUPER_BLOCK, ggml_scheme
from quantui.core.paths import unquote
from quantui.formats.description import GgufArchitecture, ModelDescription
from quantui.sources.gguf_header import ALIGNMENT

_Traits = frozenset[str]


def _two_bit(rest: str, wider: str, **more: str) -> dict[str, str]:
    rules = {"head": "Q5_K", "v grouped": "Q4_K", "v four_experts": "Q4_K", "k eight_experts": "Q4_K"}
    rules |= {"o eight_experts": "Q5_K", "embedding": wider, "v": wider, "down first_eighth_counted": wider}
    return rules | more | {"": rest}


def _mix(rest: str, rules: Mapping[str, str] = {}, *, o_of_eight: bool = True) -> dict[str, str]:
    first = {"v eight_experts": "Q8_0", "k eight_experts": "Q8_0", "o eight_experts": "Q5_K" if o_of_eight else rest}
    return first | dict(rules) | {"head": rules.get("head", "Q6_K"), "": rest}


# A tensor takes the type of the first rule whose words are all among its traits. Where an importance matrix changes a
# rule, this has the smaller outcome.
_MIXES = {
    "IQ2_XXS": _two_bit("IQ2_XXS", "Q2_K"),
    "IQ2_XS": _two_bit("IQ2_XS", "Q2_K"),
    "IQ2_S": _two_bit("IQ2_XS", "IQ3_S", o="IQ3_S"),
    "IQ2_M": _two_bit("IQ2_S", "IQ3_S", o="IQ3_S"),
    "Q2_K_S": _mix("Q2_K", {"v grouped": "Q4_K", "down first_eighth": "Q4_K"}, o_of_eight=False),
    "Q2_K": _mix("Q2_K", {"v grouped": "Q4_K", "v": "Q3_K", "o": "Q3_K", "down": "Q3_K"}),
    "IQ3_XXS": _mix(
        "IQ3_XXS", {"head": "Q5_K", "embedding": "IQ3_S", "q": "IQ2_S", "k": "IQ2_S", "v grouped": "Q4_K", "o": "IQ3_S"}
    ),
    "IQ3_XS": _mix("IQ3_S", {"v grouped": "Q4_K"} | dict.fromkeys(("q", "k", "gate middle", "up middle"), "IQ3_XXS")),
    "Q3_K_S": _mix("Q3_K"),
    "IQ3_S": _mix("IQ3_S", {"v grouped": "Q4_K"}),
    "IQ3_M": _mix("IQ3_S", dict.fromkeys(("v", "o", "down first_eighth", "down spread eight_experts"), "Q4_K")),
    "Q3_K_M": _mix(
        "Q3_K", {"v first_two": "Q5_K", "down first_sixteenth": "Q5_K", "v": "Q4_K", "o": "Q4_K", "down": "Q4_K"}
    ),
    "Q3_K_L": _mix("Q3_K", dict.fromkeys(("v", "o", "down"), "Q5_K"), o_of_eight=False),
    "IQ4_XS": _mix("IQ4_XS", {"v grouped": "Q5_K"}),
    "Q4_0": _mix("Q4_0", o_of_eight=False),
    "IQ4_NL": _mix("IQ4_NL", {"v grouped": "Q5_K"}),
    "Q4_K_S": _mix("Q4_K", {"v first_four": "Q5_K", "down first_eighth": "Q5_K"}),
    "Q4_K_M": _mix("Q4_K", {"v spread": "Q6_K", "down spread": "Q6_K"}),
    "Q4_1": _mix("Q4_1", o_of_eight=False),
    "Q5_0": _mix("Q5_0", o_of_eight=False),
    "Q5_K_S": _mix("Q5_K"),
    "Q5_K_M": _mix("Q5_K", {"v spread": "Q6_K", "down spread": "Q6_K"}),
    "Q5_1": _mix("Q5_1", o_of_eight=False),
    "Q6_K": _mix("Q6_K", o_of_eight=False),
    "Q8_0": {"": "Q8_0"},
}
USUAL_NAMES = tuple(_MIXES)
"""Smallest first, for most models."""
WIDEST = "Q8_0"
"""The one name that is no budget. A header a few bytes longer would otherwise cost some tensor its type."""

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_TOO_NARROW = re.compile(r"(IQ1|TQ\d|Q1)(_\w+)?|Q2_0")
_FLOATS = ("F16", "FP16", "BF16", "F32", "FP32")
_ROLES = {"attn_q.": "q", "attn_k.": "k", "attn_v.": "v", "attn_qkv.": "v", "attn_kv_b.": "v", "attn_output.": "o"}
_ROLES |= {"ffn_up": "up", "ffn_gate": "gate", "ffn_down": "down"}
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
_STAYS_F32 = re.compile(r"_norm\.weight|ffn_gate_inp\.|ssm_conv1d|shortconv\.conv\.|(?<!\.weight)$")
_STAYS_F16 = re.compile(r"per_layer_model_proj|altup|laurel")
# For a width that 256 does not divide. The IQ types go to IQ4_NL.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VOCABULARY = tuple(f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges", "scores"))
_ADDED_TO_TEMPLATE = re.compile(r"\A(\{%- set \w+_token = .* %\}\n)+")


def usual_name(typed: object) -> str:
    """`Q4_K_M` for `q4_k_m`, `Q4-K-M`, `q4km` or llama.cpp's short `Q4_K`."""
    name = re.sub(r"[-\s]", "_", unquote(unicodedata.normalize("NFKC", str(typed)))).upper()
    known = {each.replace("_", ""): _ALIASES.get(each, each) for each in (*USUAL_NAMES, *_ALIASES)}
    if found := known.get(name.replace("_", "")):
        return found
    if _TOO_NARROW.fullmatch(name):
        raise QuantUIError(
            f"QuantUI does not write {name[:20]}, or any other 1-bit or ternary type. Choose IQ2_XXS, its smallest."
        )
    if name in _FLOATS:
        raise QuantUIError(f"{name} is not a quantized type. Choose Q8_0, which loses almost nothing.")
    near = [each for each in USUAL_NAMES if name and each.startswith(name)]
    near = near or difflib.get_close_matches(name[:40], USUAL_NAMES)
    raise QuantUIError(
        f"{typed!r:.60} is not a GGUF type that QuantUI writes. "
        + (f"The nearest: {', '.join(near)}." if near else f"Choose from {', '.join(USUAL_NAMES)}.")
    )


def usual_bytes(name: str, model: ModelDescription) -> int:
    """At most what llama-quantize's file of that name takes, with or without an importance matrix."""
    return usual_sizes(model, [name])[name]


def usual_sizes(model: ModelDescription, names: Iterable[str] = USUAL_NAMES) -> dict[str, int]:
    """`usual_bytes` of several names. Downloads the tokenizer, if need be."""
    from quantui.formats.gguf.metadata import metadata_of

    metadata = metadata_of(model)
    architecture = metadata.architecture
    header = _padded(_least_header(architecture, metadata.keys))
    traits = dict(_traits(architecture))
    alike = Counter((shape, traits[tensor]) for tensor, shape in architecture.shapes.items())

    def size(name: str) -> int:
        return sum(count * _tensor_bytes(shape, _type(name, own, shape[-1])) for (shape, own), count in alike.items())

    return {name: header + size(name) for name in names}


def usual_types(name: str, architecture: GgufArchitecture) -> dict[str, str]:
    """The type that llama-quantize gives each tensor."""
    return {tensor: _type(name, traits, architecture.shapes[tensor][-1]) for tensor, traits in _traits(architecture)}


def _type(name: str, traits: _Traits, width: int) -> str:
    if floats := traits & {"F32", "F16"}:
        return min(floats)
    kind = next(kind for rule, kind in _MIXES[name].items() if traits.issuperset(rule.split()))
    if traits >= {"v", "seventy_billion"} and kind in ("Q3_K", "Q4_K") and not name.startswith("IQ2"):
        kind = "Q5_K"
    if width % SUPER_BLOCK and ggml_scheme(kind).group_size == SUPER_BLOCK:
        kind = "Q8_0" if "head" in traits else _FALLBACKS.get(kind, "IQ4_NL")
    return "F16" if width % ggml_scheme(kind).group_size else kind


def _traits(architecture: GgufArchitecture) -> Iterator[tuple[str, _Traits]]:
    """Each tensor's role and place, and what the rules ask of the model, in the order that llama-quantize counts in."""
    settings, shapes = architecture.settings, architecture.shapes
    blocks, experts = settings["block_count"], settings.get("expert_count", 0)
    heads = _of_first_block(settings["attention.head_count"])
    kv_heads = _of_first_block(settings.get("attention.head_count_kv", heads))
    of_model = {
        "grouped": 0 < 4 * kv_heads <= heads,
        "four_experts": experts >= 4,
        "eight_experts": experts == 8,
        "seventy_billion": blocks == 80 and {"qwen2": True, "llama": heads != kv_heads}.get(architecture.name, False),
    }
    roles = {tensor: _role(tensor, shapes) for tensor in sorted(shapes, key=lambda tensor: (_block(tensor), tensor))}
    totals, seen = Counter(roles.values()), Counter[str]()
    for tensor, role in roles.items():
        counted = seen[role]
        seen[role] += 1
        place, places = (counted, totals[role]) if role == "v" else (_block(tensor) if experts > 1 else counted, blocks)
        middle = places // 8 <= place < 7 * places // 8
        of_place = {
            "first_two": place < 2,
            "first_four": place < 4,
            "first_sixteenth": place < places // 16,
            "first_eighth": place < places // 8,
            "first_eighth_counted": counted < places // 8,
            "middle": middle,
            "spread": not middle or (place - places // 8) % 3 == 2,
        }
        yield tensor, frozenset([role, *(trait for trait, holds in (of_model | of_place).items() if holds)])


def _role(tensor: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
    if len(shapes[tensor]) < 2 or _STAYS_F32.search(tensor) or "ffn_gate_inp_shexp" in tensor:
        return "F32"
    if _STAYS_F16.search(tensor) or math.prod(shapes[tensor][:-1]) == 1:
        return "F16"
    if tensor == "output.weight" or tensor in _TABLES:
        return "embedding" if tensor in _TABLES and "output.weight" in shapes else "head"
    return next((role for part, role in _ROLES.items() if part in tensor), "other")


def _block(tensor: str) -> int:
    return int(tensor.split(".")[1]) if tensor.startswith("blk.") else -1


def _of_first_block(count: int | list[int]) -> int:
    return count if isinstance(count, int) else count[0]


def _tensor_bytes(shape: tuple[int, ...], kind: str) -> int:
    if kind in ("F32", "F16"):
        return _padded(math.prod(shape) * (4 if kind == "F32" else 2))
    return _padded(ggml_scheme(kind).nbytes((math.prod(shape[:-1]), shape[-1])))


def _least_header(architecture: GgufArchitecture, keys: Mapping[str, Any]) -> int:
    """Leaves out what depends on the converter's version or on the model's card, which is a kilobyte or two."""
    from quantui.formats.gguf.metadata import key_bytes

    counts = ("block_count", "context_length", "embedding_length", "attention.head_count")
    sure: dict[str, Any] = {"general.architecture": architecture.name, "general.type": "model"}
    sure |= dict.fromkeys(("general.file_type", "general.quantization_version"), 0)
    sure |= {f"{architecture.name}.{key}": 0 for key in counts} | {key: keys[key] for key in _VOCABULARY if key in keys}
    if template := keys.get("tokenizer.chat_template"):
        sure["tokenizer.chat_template"] = _ADDED_TO_TEMPLATE.sub("", template)
    # An entry is a name, a rank, the axes up to the last that is over 1, a type and an offset.
    ranks = {tensor: max(1, len(shape) - _leading_ones(shape)) for tensor, shape in architecture.shapes.items()}
    return 24 + key_bytes(sure) + sum(24 + len(tensor) + 8 * rank for tensor, rank in ranks.items())


def _leading_ones(shape: tuple[int, ...]) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1), len(shape))


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
