"""Which readers of GGUF would run a file as another model than it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantui.formats.gguf.general import PHI3
from quantui.formats.gguf.modelfile import modelfile_of
from quantui.sources.gguf_header import read_gguf_header

_QWEN3_HEAD_SIZE, _GEMMA3_HEAD_SIZE = 128, 256
_GEMMA_TOKENIZERS = {"gemma3": "llama", "gemma4": "gemma4"}
_QWEN35 = ("qwen35", "qwen35moe")
_IN_TRANSFORMERS = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", *_QWEN35, "phi3", "gemma3", "gemma4", "lfm2")
# Ollama runs these and Gemma in an engine of its own, which has each family's splitting built in.
_OLLAMA_SPLITTINGS = {"qwen3": "qwen2", "gpt-oss": "gpt-4o"} | dict.fromkeys(_QWEN35, "qwen35")
_OLLAMA_SPLITTINGS |= dict.fromkeys(("lfm2", "lfm2moe"), "llama-bpe")


def gguf_obstacles(path: Path) -> dict[str, str]:
    """The reason, by runtime. llama.cpp has none: what it would get wrong is not written."""
    header, obstacles = read_gguf_header(path), {}
    family, keys = header.architecture, header.keys
    scaling = keys.get(f"{family}.rope.scaling.type")
    if family not in _IN_TRANSFORMERS or "llama.expert_count" in keys:
        obstacles["transformers"] = "it does not read this family from a GGUF file"
    elif scaling or "rope_freqs.weight" in header.tensors:
        obstacles["transformers"] = "it ignores RoPE scaling in a GGUF file"
    elif family == "llama" and any(name.endswith(".bias") for name in header.tensors):
        obstacles["transformers"] = "it drops the biases of a Llama in a GGUF file"
    elif family == "qwen3" and keys.get("qwen3.attention.key_length") != _QWEN3_HEAD_SIZE:
        obstacles["transformers"] = f"it takes the heads of every Qwen3 in a GGUF file to be {_QWEN3_HEAD_SIZE} wide"
    if family in ("qwen3", *_QWEN35) and scaling == "yarn":
        obstacles["Ollama"] = "it leaves out YaRN's attention factor in Qwen3 and later"
    elif family in _OLLAMA_SPLITTINGS and keys.get("tokenizer.ggml.pre") != _OLLAMA_SPLITTINGS[family]:
        obstacles["Ollama"] = "it splits text as this family's usual tokenizer does, whatever the file says"
    elif "tokenizer.chat_template" in keys and not _has_template(modelfile_of(path)):
        obstacles["Ollama"] = "the chat template has no form that it reads"
    if PHI3.search(str(keys.get("general.name"))):
        blind = ["transformers", "Ollama"] if family in _OLLAMA_SPLITTINGS else ["transformers"]
        obstacles |= dict.fromkeys(blind, "it does not let a GGUF file's special tokens take the spaces after them")
    return obstacles | (_of_gemma(family, keys) if family in _GEMMA_TOKENIZERS else {})


def _of_gemma(family: str, keys: Mapping[str, Any]) -> dict[str, str]:
    """Both take some settings to be those of Google's models, whatever the file says."""
    obstacles = {}
    usual_blocks = "gemma3.attention.sliding_window" in keys and keys.get("gemma3.rope.freq_base_swa", 1e4) == 1e4
    if family == "gemma4":
        obstacles["transformers"] = "it reads only some of Gemma 4's settings from a GGUF file"
    elif not usual_blocks:
        obstacles = dict.fromkeys(("transformers", "Ollama"), "it gives every Gemma 3 the usual sliding blocks")
    elif keys.get("gemma3.attention.key_length") != _GEMMA3_HEAD_SIZE or "gemma3.final_logit_softcapping" in keys:
        obstacles["transformers"] = f"it gives every Gemma 3 heads of {_GEMMA3_HEAD_SIZE}, and no cap on its logits"
    if keys.get("tokenizer.ggml.model") != _GEMMA_TOKENIZERS[family]:
        obstacles["Ollama"] = "it splits the text of every Gemma as Gemma's own tokenizer does"
    return obstacles


def _has_template(modelfile: Path) -> bool:
    return modelfile.exists() and b"\nTEMPLATE " in modelfile.read_bytes()
