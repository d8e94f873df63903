"""Any family: transformers runs the model, and its linears, experts and head run on our kernels or else in torch."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicLayer

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.decoder import Logits, Step, check_steps
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.head import OutputHead
from quantui.backends.kernels import Kernels
from quantui.backends.library import native_library
from quantui.backends.native_weights import to_pack
from quantui.backends.slab_linear import SlabLinear
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import choose_threads, team_threads
from quantui.models.caches import Held, continued
from quantui.models.dry_checks import finish_logits
from quantui.models.experts import Expert, Linear, mix
from quantui.models.loading import Loader
from quantui.models.picture_inputs import showing
from quantui.models.picture_tokens import pass_end
from quantui.models.registry import model_spec
from quantui.models.replay import Call
from quantui.models.skeleton import override
from quantui.models.structure import Caching
from quantui.models.sublayers import StoredLinear
from quantui.models.tensors import read_linear, to_run


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: Held | None = None
    cached: int = 0
    stretched: bool = False
    """Whether the cache was made past the model's steady positions."""


class TransformersDecoder:
    most_drafted = 0

    def __init__(
        self, checkpoint: Checkpoint, backend: str, context: int, threads: int, on_step: OnStep, reason: str
    ) -> None:
        self.general_path = reason
        threads = team_threads(None if threads == choose_threads(None) else threads)
        torch.set_num_threads(threads)
        self._loader = Loader(checkpoint, torch.device("cpu"))
        self._structure, self._shape = self._loader.structure, model_spec(checkpoint.source)
        self._context, self._slots = context, dict[int, _Slot]()
        self._weights = _Weights(self._loader, backend, threads)
        for index in range(len(self._loader.blocks)):
            self._load_block(index)
            on_step(index + 1, len(self._loader.blocks) + 1)
        self._head = self._weights.head((len(self._loader.head.weight), self._shape.hidden))
        self._bias = np.zeros(len(self._loader.head.weight), np.float32)
        if self._loader.head.bias is not None:
            self._bias += self._loader.head.bias.numpy()
        self._states: list[Tensor] = []
        override(self._loader.head, functools.partial(_keep_states, self._states, len(self._bias)))
        self._dynamic = [module for module in self._loader.model.modules() if _is_dynamic_rotary(module)]
        on_step(len(self._loader.blocks) + 1, len(self._loader.blocks) + 1)

    def _load_block(self, index: int) -> None:
        loader, structure = self._loader, self._structure
        block = loader.blocks[index]
        loader.fill_block(block, index)
        for path in (path for each in loader.spec.sublayers[index] for path in (*each.linears, *each.experts)):
            module, whole = block.get_submodule(path), f"{structure.blocks}.{index}.{path}"
            if whole in structure.linears:
                bias: Any = module.bias
                override(module, _by_any_name(self._weights.linear(structure.linears[whole], bias)))
                continue
            expert = functools.cache(functools.partial(self._weights.expert, module, structure.experts[whole]))
            override(module, functools.partial(mix, expert, len(structure.experts[whole])))
            for number in range(len(structure.experts[whole]) if self._weights.fit else 0):
                expert(number)

    @torch.inference_mode()
    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._shape.vocab, self._shape.hidden)
        states = [self._run(*step[:4]) for step in steps]
        if isinstance(self._head, OutputHead):
            raw = self._head.logits(torch.cat(states).numpy())
        else:  # A sequence at a time, since torch's sums depend on how many rows there are.
            raw = torch.cat(list(map(self._head, states))).numpy()
        return self._finish(raw + self._bias)[:, : self._shape.vocab]

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        raw = self._head.rescore(row, tokens) if isinstance(self._head, OutputHead) else None
        return None if raw is None else self._finish(raw + self._bias[list(tokens)])

    def reusable(self, slot: int, position: int) -> int:
        return position

    @torch.inference_mode()
    def copy(self, source: int, target: int, position: int) -> None:
        self._slots[target] = deepcopy(self._slots[source])

    def bookmark(self, slot: int) -> None:
        """What cannot be cut short is worked out again."""

    def release(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def _finish(self, raw: Logits) -> Logits:
        return finish_logits(torch.from_numpy(raw), self._structure.logit_scale, self._structure.logit_cap).numpy()

    def _run(self, number: int, position: int, tokens: Sequence[int], outputs: int) -> Tensor:
        slot = self._slots.setdefault(number, _Slot())
        slot.tokens[position:] = tokens
        stretched = len(slot.tokens) > (self._shape.steady_positions or len(slot.tokens))
        if stretched and not outputs:  # The prompt's whole length decides its frequencies, so wait for its end.
            slot.cache, slot.cached = _rewound(slot, position)
            return torch.empty(0, self._shape.hidden)
        if self._dynamic:  # As in transformers' `generate`, only a drawn token keeps keys of other frequencies.
            stale = (stretched or slot.stretched) and (position, len(tokens)) != (slot.cached, 1)
        else:
            stale = stretched != slot.stretched
        # Taken from the slot meanwhile, since an interrupted pass leaves a cache in no known state.
        (cache, cached), slot.cache, slot.cached = _rewound(slot, position), None, 0
        keeps = self._structure.caching is not Caching.NOTHING
        if stale or not keeps:
            cache, cached = None, 0
        states = []
        while cached < len(slot.tokens):
            count = len(slot.tokens) if stretched and not cached else self._piece(cached, len(slot.tokens))
            end = pass_end(slot.tokens, cached, min(cached + count, len(slot.tokens)))
            for rotary in self._dynamic:
                _forget_lengths(rotary)
            cache = self._continued(slot.tokens[:end], cached, cache, keeps)
            states.append(self._states.pop()[0])
            cached = end
        slot.cache, slot.cached, slot.stretched = cache, cached, stretched
        joined = torch.cat(states)
        return joined[len(joined) - outputs :]

    def _continued(self, tokens: list[int], cached: int, cache: Held | None, keeps: bool) -> Held | None:
        model = self._loader.model
        if min(tokens) >= 0:
            return continued(model, torch.tensor(tokens[cached:]), cache, keeps)[1]
        with showing(model, tokens, cached, self._loader.device, cache and cache[1]) as arguments:
            return continued(model, arguments.pop("input_ids")[0], cache, keeps, **arguments)[1]

    def _piece(self, cached: int, total: int) -> int:
        if self._structure.caching is Caching.ANY_LENGTH:
            return PROMPT_CHUNK
        return 1 if cached else total


def _rewound(slot: _Slot, position: int) -> tuple[Held | None, int]:
    """Only plain keys and values can be cut short. A window or a recurrent state is worked out again."""
    if slot.cached <= position:
        return slot.cache, slot.cached
    layers = getattr(slot.cache and slot.cache[1], "layers", [None])
    if not position or any(type(layer) is not DynamicLayer for layer in layers):
        return None, 0
    for layer in layers:
        layer.crop(position - slot.cached)
    return slot.cache, position


def _is_dynamic_rotary(module: torch.nn.Module) -> bool:
    return "dynamic" in str(getattr(module, "rope_type", ""))


def _forget_lengths(rotary: torch.nn.Module) -> None:
    """It would keep the frequencies of the longest text that it has seen, which may be another slot's."""
    vars(rotary).update({name: 0 for name in vars(rotary) if name.endswith("max_seq_len_cached")})


def _keep_states(kept: list[Tensor], vocab: int, states: Tensor) -> Tensor:
    """In the head's place. The model gets one token's worth of logits, which nobody reads."""
    kept.append(states)
    return states.new_zeros(1, 1, vocab)


def _by_any_name(linear: Linear) -> Callable[..., Tensor]:
    return lambda *arguments, **options: linear(arguments[0] if arguments else Call((), options).first)


class _Weights:
    """Makes the linears of a backend."""

    def __init__(self, loader: Loader, backend: str, threads: int) -> None:
        self._loader, self._bits = loader, Counter[int]()
        self._native: tuple[Kernels, CachedPacker] | None = None
        if backend != "torch":
            if isinstance(library := native_library(), str):
                raise QuantUIError(library)
            kernels = Kernels(library, backend, threads, borrow_threads=True)
            self._native = kernels, CachedPacker(loader.checkpoint, kernels)
        self.fit = self._native is None or self._native[1].fits
        """Whether experts are made now. If not, each is packed into a mapped file when a token first chooses it."""

    def linear(self, stored: StoredLinear, bias: Tensor | None = None) -> Linear:
        def read(convert: Callable[..., QuantizedWeight | Tensor]) -> QuantizedWeight | Tensor:
            return convert(self._loader.checkpoint, stored.module, self._loader.linear(stored))

        if self._native is None:
            return SlabLinear(read(to_run), bias)
        kernels, packer = self._native
        matrix = packer.named(stored.module, stored.shape, lambda: (read(to_pack), bias))
        self._bits[matrix.bits] += matrix.rows * matrix.columns
        return functools.partial(kernels.linear, matrix)

    def expert(self, owner: object, experts: Sequence[Sequence[StoredLinear]], number: int) -> Expert:
        return Expert(owner, number, [self.linear(stored) for stored in experts[number]])

    def head(self, shape: tuple[int, int]) -> OutputHead | SlabLinear:
        """Call it last, since the blocks' usual width decides how it is rounded."""
        loader = self._loader
        if self._native is None:
            return SlabLinear(read_linear(loader.checkpoint, loader.structure.head_module, shape), None)
        # A bias could lift a token that the rounded head did not pick for rescoring.
        bits = max(self._bits, key=self._bits.__getitem__, default=0) if loader.head.bias is None else 0
        kernels, packer = self._native
        return OutputHead(
            loader.checkpoint, packer, kernels, loader.structure.head_module, shape, bits or None, torch.ones(shape[1])
        )
