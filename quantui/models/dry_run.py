"""A model of full size with made-up weights that take no memory. Running it shows how its parts fit together."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from quantui.models.experts import are_experts, muted
from quantui.models.replay import Call, Handover, TensorMeta
from quantui.models.skeleton import fill, override, read_rows_with

LARGE = 1 << 22
_GOLDEN_RATIO = 1.618033988749895
_READ_NO_VALUES = ("new_", "_like", "type_as")


@dataclass
class Recording:
    logits: Tensor = field(default_factory=torch.Tensor)
    calls: dict[str, list[tuple[Call, Any]]] = field(default_factory=lambda: defaultdict(list))
    """Each module's calls and their results, by path, in the order in which modules first finished."""
    shared: dict[str, Any] = field(default_factory=dict)
    """`Call.handed_on` as each module finished."""


class DryRun:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.linears = [path for path, module in self.modules.items() if _is_linear(module)]
        self.tables = [path for path, module in self.modules.items() if isinstance(module, nn.Embedding)]
        self.experts = [path for path, module in self.modules.items() if are_experts(module)]
        self._generator = torch.Generator().manual_seed(0)
        unread = {id(self.modules[path].weight) for path in (*self.linears, *self.tables)}
        fill(model, lambda old: self._made_up(old, id(old) in unread or old.numel() > LARGE))
        for buffer in model.state_dict(keep_vars=True).values():
            # A stored factor or offset starts where it does nothing, which would hide it from every experiment.
            if not isinstance(buffer, nn.Parameter) and buffer.ndim < 2 and buffer.is_floating_point():
                neutral = (buffer == 0).all() or (buffer == 1).all()
                buffer.add_(torch.rand(buffer.shape, generator=self._generator) + 1, alpha=bool(neutral) / 8)
        for number, path in enumerate(self.linears):
            override(self.modules[path], functools.partial(scramble, number, len(self.modules[path].weight)))
        for path in self.tables:
            read_rows_with(self.modules[path], functools.partial(_waves, self.modules[path].weight.shape[1]))
        for path in self.experts:
            override(self.modules[path], muted)
        self.watch = _Reads({id(parameter) for parameter in model.parameters()})

    def _made_up(self, old: Tensor, one_row: bool) -> Tensor:
        if not old.is_floating_point():
            return torch.zeros((), dtype=old.dtype).expand(old.shape)
        values = torch.rand(old.shape[-1:] if one_row else old.shape, generator=self._generator)
        return (values + 0.5 if old.ndim < 2 else (values - 0.5) / old.shape[-1] ** 0.5).expand(old.shape)

    def tokens(self, length: int) -> Tensor:
        """Low, since a vision model gives high ones to images."""
        return 11 + torch.arange(length) * 7 % 37

    def trace(self, tokens: Tensor, only: str = "") -> Recording:
        """`only` is the path of a list, if just the calls of its members are wanted."""
        trace, initial = Recording(), dict[int, tuple[Any, dict[Any, Any]]]()

        def note_mappings(_: nn.Module, arguments: Any, options: Any) -> None:
            for mapping in Call(arguments, options).shared:
                initial.setdefault(id(mapping), (mapping, dict(mapping)))  # Held, so that its id stays its own.

        def record(path: str, _: nn.Module, arguments: Any, options: Any, output: Any) -> None:
            call = Call(arguments, options)
            trace.calls[path].append((call, output))
            if path.rpartition(".")[2].isdigit():
                trace.shared[path] = call.handed_on(output, [initial[id(each)][1] for each in call.shared])

        with ExitStack() as hooks, self.watch:
            for path, module in self.modules.items():
                if not only or path.rpartition(".")[0] == only:
                    hooks.enter_context(module.register_forward_pre_hook(note_mappings, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(functools.partial(record, path), with_kwargs=True))
            trace.logits = self.model(input_ids=tokens[None], use_cache=False).logits[0]
        return trace


def handovers(trace: Recording, blocks: str) -> list[Handover]:
    """A tensor beyond the first is handed on if a later block is given it. Others, such as scores, are dropped."""
    paths = [path for path in trace.calls if path.rpartition(".")[0] == blocks]
    found: list[Handover] = []
    for number, path in enumerate(paths):
        (leaves, tree), following = trace.shared[path], paths[number + 1 : number + 2]
        given = [leaf for later in following for leaf in tree_leaves(tuple(trace.calls[later][0][0]))]
        returned = len(tree_leaves(trace.calls[path][0][1]))
        slots = []
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                # What follows the last block is not traced, so it keeps as much as the one before it.
                as_before = not following and found and at < len(found[-1].leaves) and found[-1].leaves[at] is not None
                needed = at == 0 or at >= returned or as_before or any(leaf is each for each in given)
                leaf = TensorMeta(tuple(leaf.shape), leaf.dtype) if needed else None
            slots.append(leaf)
        found.append(Handover(slots, tree))
    return found


class _Reads(TorchFunctionMode):
    """Notes which parameters' values are used."""

    def __init__(self, parameters: set[int]) -> None:
        super().__init__()
        self._parameters = parameters
        self.seen: set[int] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if isinstance(result, Tensor | tuple | list) and not any(word in name for word in _READ_NO_VALUES):
            given = args[:1] if name == "to" else tree_leaves((args, kwargs))
            if not isinstance(result, torch.Size):
                self.seen |= self._parameters & set(map(id, given))
        return result


def _is_linear(module: nn.Module) -> bool:
    """A subclass counts if a small copy of it computes the plain product."""
    if not isinstance(module, nn.Linear) or module.weight.ndim != 2 or next(module.children(), None) is not None:
        return False
    if type(module).forward is nn.Linear.forward:
        return True
    weight, inputs = torch.arange(8.0).view(2, 4).sin(), torch.arange(12.0).view(1, 3, 4).cos()
    small = copy.copy(module)
    small._parameters = {**module._parameters, "weight": nn.Parameter(weight, requires_grad=False), "bias": None}
    try:
        return torch.allclose(small(inputs), inputs @ weight.T, atol=1e-5)
    except (RuntimeError, TypeError, AttributeError):
        return False


def scramble(number: int, rows: int, *arguments: Tensor, **options: Tensor) -> Tensor:
    """Stands for the product of linear `number`, at the cost of its output alone."""
    inputs = (*arguments, *options.values())[0]
    copies = [1] * (inputs.ndim - 1) + [-(-rows // inputs.shape[-1])]
    first, second = (each.repeat(copies)[..., :rows] for each in (inputs, inputs.flip(-1)))
    return (first * _signs(rows)).add_(second, alpha=0.25 + number * _GOLDEN_RATIO % 1 / 2).tanh_()


@functools.lru_cache(64)
def _signs(rows: int) -> Tensor:
    return torch.arange(rows).cos()


def _waves(width: int, indices: Tensor) -> Tensor:
    return ((indices[..., None] + 1) * torch.linspace(0.3, 2.9, width)).sin()
