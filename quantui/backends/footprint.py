"""How much memory a chat process takes, from the architecture alone."""

from dataclasses import replace

from quantui.core.scheme import IntScheme, Scheme
from quantui.models.spec import ModelSpec

IMPORT_BYTES = 480_000_000
"""Python, torch, transformers and a tokenizer."""
PROMPT_CHUNK = 180
"""Prompt tokens in one forward pass."""
_MODEL_CLASS_BYTES = 100_000_000
_SHARE_OF_MEMORY = 0.9


def weights_fit(weight_bytes: int, free_bytes: int) -> bool:
    """Whether they can all stay in memory. If not, experts are packed on first use and read from disk as needed."""
    return weight_bytes <= _SHARE_OF_MEMORY * free_bytes


def chat_bytes(spec: ModelSpec, scheme: Scheme | None, context: int, backend: str, cache_bits: int = 16) -> int:
    """Peak memory with the context full. No scheme means a 16-bit original; any backend but `torch` is native."""
    weights = sum(rows * columns for rows, columns in spec.linear_shapes().values())
    table = spec.vocab * spec.hidden
    context = min(context, spec.max_positions)
    cached_vectors = 2 * spec.blocks * spec.kv_heads * context
    scratch = PROMPT_CHUNK * 4 * (6 * spec.hidden + 3 * spec.intermediate)
    if backend == "torch":
        widened = scheme and replace(scheme, bits=4 if scheme.bits <= 4 else 8)
        stored = weights * _bytes_per_weight(widened, scale_bytes=4) + 2 * table
        cache = cached_vectors * 4 * spec.head_dim
        scratch += PROMPT_CHUNK * 4 * spec.heads * context
    else:
        stored = weights * _bytes_per_weight(scheme, scale_bytes=2)
        stored += table * _bytes_per_weight(scheme and head_scheme(scheme.bits), scale_bytes=2)
        cache = cached_vectors * (cache_bits // 8 * spec.head_dim + 4)
    if structure := spec.structure:  # transformers runs it, in float32 but for the linears.
        stored += 4 * structure.float_weights + _MODEL_CLASS_BYTES
        cache = structure.cache_bytes_per_token * context
        scratch += 4 * spec.heads * context * (PROMPT_CHUNK + 2 * spec.head_dim)
    return round(IMPORT_BYTES + stored + cache + scratch)


def expert_bytes(spec: ModelSpec, scheme: Scheme | None) -> tuple[int, int]:
    """Of all the routed experts, and of those that one token chooses."""
    sizes = [(own.expert_count, own.expert.weights) for block in spec.sublayers for own in block if own.expert]
    each = _bytes_per_weight(scheme, scale_bytes=2)
    chosen = spec.experts_per_token * sum(weights for _, weights in sizes)
    return round(each * sum(count * weights for count, weights in sizes)), round(each * chosen)


def head_scheme(block_bits: int) -> IntScheme:
    """What the engine rounds the output head to, beside blocks of this width."""
    return IntScheme(4 if block_bits <= 4 else 8, 32)


def _bytes_per_weight(scheme: Scheme | None, scale_bytes: int) -> float:
    return 2 if scheme is None else scheme.bits / 8 + (scale_bytes + (not scheme.symmetric)) / scheme.group_size
