"""Which description gives each family's graph."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from quantui.models.families import deepseek, gemma, granite, lfm2, llama_graphs, qwen3_5
from quantui.models.families.prediction_layers import PREDICTION_LAYERS
from quantui.models.graph import Graph, NoGraphError
from quantui.models.graph_builder import CONTRADICTION, Builder, require

_LIKE_LLAMA = ("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
DESCRIPTIONS: dict[str, Callable[[Builder], Graph]] = {
    **dict.fromkeys(_LIKE_LLAMA, llama_graphs.llama),
    "phi3": llama_graphs.phi3,
    "glm4": llama_graphs.glm4,
    "gpt_oss": llama_graphs.gpt_oss,
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), granite.granite),
    "gemma3_text": gemma.gemma3,
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), gemma.gemma4),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen3_5.qwen3_5),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lfm2.lfm2),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), deepseek.deepseek),
}
# Given text alone, each of these is its text model and nothing more.
WRAPPERS: tuple[str, ...] = ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "kimi_k2", "kimi_k25")
WRAPPERS += ("lfm2_vl", "mistral3", "idefics3", "smolvlm", "llava", "llava_next")
_MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)  # A config may hold anything.


def may_have_graph(model_type: object) -> bool:
    return model_type in (*DESCRIPTIONS, *WRAPPERS)


def graph_of(model_type: str, text_config: Mapping[str, Any]) -> Graph | str:
    """The graph, or why there is none. `text_config` has transformers' defaults."""
    family = str(text_config.get("model_type"))
    try:
        require(may_have_graph(model_type), _undescribed(model_type))
        require(family in DESCRIPTIONS, _undescribed(family))
        require(text_config.get("is_causal", True), "QuantUI's own decoder only looks back.")
        require(family.startswith("gemma4") or not text_config.get("per_layer_config"), "Its blocks differ in size.")
        return DESCRIPTIONS[family](Builder(text_config))
    except NoGraphError as error:
        return str(error)
    except _MALFORMED:
        return CONTRADICTION


def prediction_layer_of(text_config: Mapping[str, Any]) -> Graph | None:
    """What a multi-token-prediction layer would be in this model."""
    with suppress(NoGraphError, *_MALFORMED):
        if describe := PREDICTION_LAYERS.get(str(text_config.get("model_type"))):
            return describe(Builder(text_config))
    return None


def _undescribed(family: str) -> str:
    return f"QuantUI's own decoder has no description of the {family:.40} family."
