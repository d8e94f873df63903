"""What llama.cpp holds beside a model's file, for one conversation and with its default settings."""

from typing import Any

from quantui.formats.description import GgufArchitecture

_BATCH, _CELL_STEP = 512, 256
_HALF, _FLOAT = 2, 4
_PROGRAM_BYTES = 200_000_000  # An allowance for its code, its tokenizer and its threads.
# Every so many blocks, one sees the whole context. These families' files do not say so.
_SLIDING_PERIODS = {"gemma3": 6, "gpt-oss": 2}


def cache_bytes(architecture: GgufArchitecture, context: int) -> int:
    """The KV cache, and the state of any recurrent blocks."""
    settings = architecture.settings
    uncached = settings.get("nextn_predict_layers", 0) + settings.get("attention.shared_kv_layers", 0)
    blocks = range(settings["block_count"] - uncached)
    return sum(_state_bytes(architecture, block) or _attention_bytes(architecture, block, context) for block in blocks)


def working_bytes(architecture: GgufArchitecture, context: int) -> int:
    """A batch's logits or its widest MLP, a few copies of its activations, and its attention mask."""
    settings, (vocabulary, hidden) = architecture.settings, architecture.shapes["token_embd.weight"]
    chosen = settings.get("expert_used_count") or 1
    inner = (
        shape[-1] * chosen ** (len(shape) - 2) for name, shape in architecture.shapes.items() if "ffn_down" in name
    )
    floats = max(vocabulary, 3 * max(inner, default=0)) + (4 + chosen) * hidden
    return _PROGRAM_BYTES + _BATCH * (_FLOAT * floats + (_FLOAT + _HALF) * _cells(context))


def _state_bytes(architecture: GgufArchitecture, block: int) -> int:
    settings, shapes = architecture.settings, architecture.shapes
    if not (kernel := shapes.get(f"blk.{block}.ssm_conv1d.weight") or shapes.get(f"blk.{block}.shortconv.conv.weight")):
        return 0
    state = settings.get("ssm.state_size", 0) * settings.get("ssm.inner_size", 0)
    return _FLOAT * (kernel[0] * (kernel[-1] - 1) + state)


def _attention_bytes(architecture: GgufArchitecture, block: int, context: int) -> int:
    def setting(key: str, default: Any = None) -> Any:
        value = architecture.settings.get(f"attention.{key}", default)
        return value[block] if isinstance(value, list) else value

    usual = architecture.settings["embedding_length"] // max(1, setting("head_count"))
    key, value = setting("key_length", usual), setting("value_length", usual)
    pattern = setting("sliding_window_pattern", _SLIDING_PERIODS.get(architecture.name, False))
    if (window := setting("sliding_window")) and (pattern if isinstance(pattern, bool) else (block + 1) % pattern):
        context = min(context, window + _BATCH)
        key, value = setting("key_length_swa", key), setting("value_length_swa", value)
    if setting("key_length_mla"):  # Latent attention reads its values from the keys.
        value = 0
    return _HALF * _cells(context) * setting("head_count_kv", setting("head_count")) * (key + value)


def _cells(tokens: int) -> int:
    return tokens + -tokens % _CELL_STEP
