"""Writes one random model twice, as our 4-bit integers and as llama-quantize's Q4_0, and never holds it in floats."""

import functools
import logging
import random
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from large_models import write_hollow
from measure import run
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from quantui.core.ggml_types import ggml_scheme
from quantui.core.scheme import GROUP_SIZES, IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.formats.gguf.blocks import encode
from quantui.formats.reader import Checkpoint
from quantui.formats.registry import DEFAULT_FORMAT
from quantui.models.export import describe_model
from quantui.models.registry import model_spec
from quantui.pipeline.saving import open_writer
from quantui.sources.side_files import copy_side_files

sys.path.append(str(Path(__file__).parents[1]))
from tests.formats.gguf_cases import save_tokenizer

INTEGERS, Q4_0 = "int4", "Q4_0.gguf"
# Tokens spread over the experts as long as the branches do not drown their embeddings.
_TABLE_STD, _LINEAR_GAIN = 1.0, 0.5
_CODE_STD, _SPARE_ROWS = 4.6, 1024


def write_random(folder: Path, model_type: str, settings: Mapping[str, Any], llama_quantize: Path) -> None:
    """`folder` appears when both are in it, as `INTEGERS` and `Q4_0`."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        source, gguf, whole = (Path(scratch, name) for name in ("source", "gguf", "whole"))
        for each in (source, gguf, whole / INTEGERS):
            each.mkdir(parents=True)
        floats = _save_hollow(source, model_type, settings)
        checkpoint = Checkpoint.open(source)
        writers = [
            open_writer(place, format, checkpoint, logging.warning)
            for place, format in ((whole / INTEGERS, DEFAULT_FORMAT), (gguf, "gguf"))
        ]
        for name, *forms in _tensors(checkpoint, floats):
            for writer, form in zip(writers, forms, strict=True):
                writer.add({name: form})
        for writer in writers:
            writer.finish()
        copy_side_files(source, whole / INTEGERS, logging.warning)
        # It copies what is Q4_0 already, and gives the tables and the rest the types that it always does.
        run([llama_quantize, "--allow-requantize", next(gguf.glob("*.gguf")), whole / Q4_0, "Q4_0"])
        whole.rename(folder)


def _save_hollow(folder: Path, model_type: str, settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors by their names on disk. Only vectors have values, which are transformers' first ones."""
    tokenizer = save_tokenizer(folder, "gemma" if model_type.startswith("gemma") else "llama3")
    ends = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings, **ends, dtype="bfloat16"))
    vectors = {name: torch.zeros(each.shape) for name, each in model.state_dict().items() if each.ndim < 2}
    model.load_state_dict(vectors, strict=False, assign=True)
    for module in model.modules():
        model._init_weights(module)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = revert_weight_conversion(model, model.state_dict())
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    write_hollow(folder / "model.safetensors", {name: ("BF16", tuple(each.shape)) for name, each in tensors.items()})
    return tensors


def _tensors(
    checkpoint: Checkpoint, floats: Mapping[str, Tensor]
) -> Iterator[tuple[str, QuantizedWeight | Tensor, QuantizedWeight | Tensor]]:
    """Each name, with what our file and the GGUF file get. Linears of one shape are runs of the same random rows."""
    spec, draw = model_spec(checkpoint.source), random.Random(0)
    model = describe_model(checkpoint.source, spec)
    group = max(size for size in GROUP_SIZES if all(columns % size == 0 for _, columns in model.linears.values()))
    random_rows = functools.cache(functools.partial(_random_rows, IntScheme(4, group)))
    for module, (rows, columns) in model.linears.items():
        run_of_rows = slice(first := draw.randrange(_SPARE_ROWS), first + rows)
        ours, theirs = (form.take_rows(run_of_rows) for form in random_rows(rows + _SPARE_ROWS, columns))
        yield f"{module}.weight", ours, theirs
    for name, tensor in floats.items():
        module = name.removesuffix(".weight")
        if module in model.linears or name in spec.unfused:
            continue
        if tensor.is_meta:
            std = _TABLE_STD if module in model.tables else _LINEAR_GAIN * tensor.shape[-1] ** -0.5
            tensor = torch.empty(tensor.shape).normal_(std=std)
        yield name, (narrow := tensor.bfloat16()), narrow


def _random_rows(scheme: IntScheme, rows: int, columns: int) -> tuple[QuantizedWeight, QuantizedWeight]:
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8).view(torch.int32)
    signs = torch.randint(2, (rows, columns // scheme.group_size)) * 2 - 1  # So that the weights' mean is 0.
    weight = QuantizedWeight(scheme, codes, (signs * _LINEAR_GAIN / _CODE_STD / columns**0.5).bfloat16().float())
    kind, blocks = encode("random rows", weight)
    return weight, QuantizedWeight.from_blocks(ggml_scheme(kind), blocks)
