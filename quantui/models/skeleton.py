"""transformers' model for a source, with no weights in it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D

from quantui.core.errors import QuantUIError
from quantui.models.spec import GENERATES
from quantui.sources.model_classes import model_config, needs_own_code
from quantui.sources.source import Source


class UnsupportedModelError(QuantUIError):
    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(f"QuantUI cannot run {source.name}. Choose another model, since {reason}.")
        self.reason = reason


def build(source: Source) -> Any:
    """Parameters are on the meta device. Buffers are real, as `from_pretrained` would make them."""
    config, own_code = model_config(source), needs_own_code(source)
    if config.is_encoder_decoder:
        raise UnsupportedModelError(source, "it is an encoder-decoder")
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:  # How the model was last run says nothing of what it computes.
            each._attn_implementation, each.return_dict = None, True
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": own_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # torch's attention would leave the cap out.
    with torch.device("meta"):
        model = _auto_class(source, config, own_code).from_config(config, **options)
    named = str(source.config.get("architectures") or type(model).__name__)
    # One saved without its head can make text, if that is tied to the embeddings.
    headless = repr(type(model.base_model).__name__) in named
    if type(model).__name__ not in named and not (headless or GENERATES.search(named)):
        raise UnsupportedModelError(source, f"its class, {named[:80]}, does not generate text")

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    return model.eval().requires_grad_(False)


def _auto_class(source: Source, config: PreTrainedConfig, own_code: bool) -> Any:
    if own_code:
        return AutoModelForCausalLM
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if causal and "CausalLM" in str(source.config.get("architectures")):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if not causal:
        raise UnsupportedModelError(source, f"its architecture, {config.model_type}, does not generate text")
    return AutoModelForCausalLM


def plain_linears(model: nn.Module) -> set[str]:
    """Puts an `nn.Linear` in the place of each `Conv1D`, and returns their paths."""
    found = {path: module for path, module in model.named_modules() if type(module) is Conv1D}
    for path, module in found.items():
        model.set_submodule(path, nn.Linear(module.nx, module.nf, device="meta").requires_grad_(False))
    return set(found)


def fill(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace every parameter. Those that are tied stay so."""
    made = {id(old): nn.Parameter(make(old), requires_grad=False) for old in model.parameters()}
    slots = [(module, name, old) for module in model.modules() for name, old in module._parameters.items()]
    for module, name, old in slots:
        if old is not None:
            module._parameters[name] = made[id(old)]


def unfilled(model: nn.Module, device: torch.device) -> None:
    """Parameters that take no memory. They are NaN, so that using one by mistake cannot pass for a result."""

    def placeholder(old: Tensor) -> Tensor:
        return old.new_full((), torch.nan if old.is_floating_point() else 0, device=device).expand(old.shape)

    fill(model, placeholder)
    for module in model.modules():
        module._buffers.update({name: each.to(device) for name, each in module._buffers.items() if each is not None})


def place(root: nn.Module, path: str, tensor: Tensor) -> None:
    """Set a parameter or a buffer, whatever it is tied to."""
    owner, _, leaf = path.rpartition(".")
    module = root.get_submodule(owner)
    setattr(module, leaf, nn.Parameter(tensor, requires_grad=False) if leaf in module._parameters else tensor)


def override(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Give one module another forward pass, or its own again. It keeps its attributes, which its parent may read."""
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward


@contextmanager
def overriding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            override(module, forward)
        yield
    finally:
        for module, own in before.items():
            override(module, own)


class _DiskEmbedding(nn.Embedding):
    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


def read_rows_with(table: nn.Module, look_up: Callable[[Tensor], Tensor]) -> None:
    """A subclass, which may scale the rows or offset the indices, still does so."""
    table.__class__ = _table_class(type(table))  # type: ignore[arg-type]
    vars(table)["look_up"] = look_up


@functools.cache
def _table_class(own: type) -> type:
    return _DiskEmbedding if own is nn.Embedding else type(own.__name__, (own, _DiskEmbedding), {})
