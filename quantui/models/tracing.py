"""Finds a model's structure by a dry run, and proves on it that a block at a time gives the model's own output."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES
from quantui.hardware.devices import describe_failure
from quantui.models.dry_checks import LENGTH, caching, logit_transform, repeats_calls, sees_ahead, streams
from quantui.models.dry_run import DryRun, handovers
from quantui.models.experts import expert_parts, routing
from quantui.models.origins import Origins
from quantui.models.packed_trial import packing_obstacles
from quantui.models.replay import Direct, Handover, Replay, Runner, TensorMeta, arity_of, call_of
from quantui.models.skeleton import UnsupportedModelError, build, plain_linears
from quantui.models.spec import ModelSpec
from quantui.models.structure import Caching, Converted, Structure
from quantui.models.sublayers import Fused, StoredLinear, Sublayer
from quantui.models.trace_sublayers import BlockTracer, Experts
from quantui.sources.source import Source

Blocks = tuple[tuple[Sublayer, ...], ...]

_ROUTER = re.compile(r"(^|\.)(router|gate|wg|shared_expert_gate)(\.|$)")
_INDEXER = re.compile(r"\.indexer\.")
_STATE_GATE = re.compile(r"\.in_proj_(a|b|ba)$")
_FEWEST_ROWS = 32
_LEAST_QUANTIZED = 0.5
_LARGEST_FLOAT = 1 << 28
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ANY_POSITIONS = 131_072


@torch.no_grad()
def trace(source: Source, like_llama: bool) -> ModelSpec:
    """For a family like Llama, its own file says what is quantized, who loads it and how it caches."""
    try:
        return _Tracer(source, like_llama).spec()
    except QuantUIError:
        raise
    except Exception as error:  # Two hundred families, and any config, fail in as many ways.
        cause = describe_failure(error)[:200].rstrip(".")
        if like_llama:
            raise QuantUIError(
                f"transformers cannot build {source.name} from its config ({cause}). "
                "Mend config.json, or upgrade transformers."
            ) from error
        raise UnsupportedModelError(source, f"transformers cannot run its config on text alone ({cause})") from error


class _Tracer:
    def __init__(self, source: Source, like_llama: bool) -> None:
        self._source, self._like_llama, self._model = source, like_llama, build(source)
        self._transposed = plain_linears(self._model)
        self._run = run = DryRun(self._model)
        self._origins = Origins(source, self._model)
        self._require_usual_experts()
        self._tokens = run.tokens(LENGTH)
        self._recording = run.trace(self._tokens)
        self._blocks = self._find_blocks()
        self._count = sum(path.rpartition(".")[0] == self._blocks for path in self._recording.calls)
        head = self._model.get_output_embeddings()
        self._head = next((path for path in run.linears if run.modules[path] is head), "")
        config = self._model.config.get_text_config()
        heads = _setting(config, ["num_attention_heads"], 1)
        self._heads = heads, _setting(config, ["num_key_value_heads"], heads)

    def spec(self) -> ModelSpec:
        (structure, sublayers), config = self._structure(), self._model.config.get_text_config()
        linears = [stored for block in sublayers for each in block for stored in each.all_linears()]
        hidden, calls = self._run.modules[self._head].weight.shape[1], self._recording.calls
        return ModelSpec(
            model_type=self._model.config.model_type,
            blocks=self._count,
            hidden=hidden,
            intermediate=max(max(stored.shape) for stored in linears),
            heads=self._heads[0],
            kv_heads=self._heads[1],
            head_dim=_setting(config, ["head_dim"], hidden // self._heads[0]),
            vocab=self._recording.logits.shape[-1],
            stated_positions=_setting(config, _POSITION_KEYS, _ANY_POSITIONS),
            rope=vars(config).get("rope_parameters") or {},
            tied=self._origins.find(f"{self._head}.weight") in map(structure.tensors.get, _weights(structure.tables)),
            sublayers=sublayers,
            experts_per_token=max((routing(*calls[path][0][0])[1].shape[-1] for path in structure.experts), default=0),
            structure=structure,
        )

    def _refuse(self, reason: str) -> QuantUIError:
        return UnsupportedModelError(self._source, reason)

    def _require_usual_experts(self) -> None:
        """A dry run would have to make these whole."""
        for path, parameter in self._model.named_parameters():
            usual = path.rpartition(".")[0] in self._run.experts
            if parameter.ndim > 2 and parameter.numel() > _LARGEST_FLOAT and not usual:
                raise self._refuse("most of its weights are in neither plain linears nor transformers' usual experts")

    def _find_blocks(self) -> str:
        modules, calls = self._run.modules, self._recording.calls
        parts = [path for path in (*self._run.linears, *self._run.experts) if path in calls]
        lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList)]
        blocks = max(lists, key=lambda path: sum(part.startswith(f"{path}.") for part in parts), default="")
        ran = [path.rpartition(".")[2] for path in calls if path.rpartition(".")[0] == blocks for _ in calls[path]]
        if not ran or ran != [str(index) for index in range(len(ran))]:
            raise self._refuse("its blocks do not run once each, in one sequence")
        return blocks

    def _structure(self) -> tuple[Structure, Blocks]:
        run, recording, blocks = self._run, self._recording, self._blocks
        if sees_ahead(run, self._tokens, recording.logits):
            raise self._refuse("its predictions depend on later tokens")
        if len(recording.calls.get(self._head, ())) != 1:
            raise self._refuse("its output head is not one plain linear")
        if not _plain(self._origins.require(f"{self._head}.weight", tuple(run.modules[self._head].weight.shape))):
            raise self._refuse("its output head is stored in a layout of its own")
        if (transform := logit_transform(run, self._head, self._tokens)) is None:
            raise self._refuse("it changes its logits by more than a scale and a cap")
        carried = handovers(recording, blocks)
        mode, cache_bytes = (
            (Caching.ANY_LENGTH, 0) if self._like_llama else caching(run, self._tokens, recording.logits)
        )

        linears = {path: stored for path in run.linears if (stored := self._quantizable(path))}
        ran = [
            path for path in run.experts if path.startswith(f"{blocks}.") and len(recording.calls.get(path, ())) == 1
        ]
        experts = {path: self._origins.experts(path, run.modules[path]) for path in ran}
        tables = tuple(path for path in run.tables if path in recording.calls)
        tensors = self._tensors(linears, experts, tables)
        elsewhere = {*_weights([*tables, self._head])}
        sizes = {path: self._tensor(path).numel() for path in tensors.keys() - elsewhere}
        quantized = sum(rows * columns for _, (rows, columns), *_ in linears.values())
        quantized += sum(each.shape[0] * each.shape[1] for own in experts.values() for expert in own for each in expert)
        if quantized < _LEAST_QUANTIZED * (quantized + sum(sizes.values())) or len(ran) < len(self._ran(run.experts)):
            raise self._refuse("most of its weights are in neither plain linears nor transformers' usual experts")
        if not self._like_llama and any(
            each.shape[1] % min(GROUP_SIZES) for own in experts.values() for each in own[0]
        ):
            raise self._refuse(f"its experts' widths are not multiples of {min(GROUP_SIZES)}")

        floats = [path for path, module in run.modules.items() if isinstance(module, nn.Linear) and path not in linears]
        routers = [path for path, module in run.modules.items() if _is_bare_matrix(module) and path not in linears]
        unquantized = [path for path in self._ran(floats) if self._in_blocks(path) and not self._stays_float(path)]
        slots = [[leaf for leaf in each.leaves if isinstance(leaf, TensorMeta)] for each in carried]
        arity = arity_of(recording.calls[f"{blocks}.0"][0][1])
        direct, sublayers, differentiable = self._stream(carried, arity, linears, experts)
        structure = Structure(
            text_config=self._model.config.get_text_config().to_dict(),
            blocks=blocks,
            direct=direct,
            block_arity=arity,
            differentiable=differentiable,
            linears=linears,
            experts=experts,
            tensors=tensors,
            tables=tables,
            whole_tables=tuple(path for path in tables if id(run.modules[path].weight) in run.watch.seen),
            head=self._head,
            logit_scale=transform[0],
            logit_cap=transform[1],
            carries_more=any(len(own) > 1 or own[0].shape.count(LENGTH) != 1 for own in slots),
            stream_width=(not direct) + max(each.width(LENGTH) for each in carried),
            caching=mode,
            cache_bytes_per_token=cache_bytes,
            float_weights=sum(sizes.values()),
            float_linears=tuple(dict.fromkeys(floats + routers)),
            unquantized=tuple(unquantized),
            transformers_reads_experts=all(self._origins.joins(own[0][0]) for own in experts.values()),
            transformers_obstacles={} if self._like_llama else packing_obstacles(self._source, self._origins, linears),
            fused_floats=tuple(stored for path, own in experts.items() for stored in self._fused_floats(path, own)),
        )
        return structure, sublayers

    def _stream(
        self, carried: list[Handover], arity: int, linears: dict[str, StoredLinear], experts: dict[str, Experts]
    ) -> tuple[bool, Blocks, bool]:
        """Whether blocks can be called directly, their sublayers, and whether they have a backward pass."""
        model, head = self._model, self._run.modules[self._head]
        blocks = list(self._run.modules[self._blocks])[: self._count]
        other = self._tokens.flip(0) + 1
        windows, wanted = torch.stack([self._tokens, other]), self._recording.calls[self._head][0][0].first
        wanted = torch.cat([wanted, call_of(head, lambda: model(input_ids=other[None], use_cache=False)).first])
        runners: list[Runner] = [Replay(model, blocks, lambda length: carried)]
        calls = [self._recording.calls[f"{self._blocks}.{index}"][0][0] for index in range(self._count)]
        if repeats_calls(direct := Direct(model, blocks, arity), calls):
            runners.insert(0, direct)
        for runner in runners:
            count = len(windows) if runner.batched else 1
            proves = functools.partial(streams, runner, blocks, head=head, windows=windows[:count])
            if proves(None, wanted=wanted[:count]):
                sublayers, differentiable = self._sublayers(runner, windows[:count], linears, experts)
                if not runner.batched or proves(sublayers, wanted=wanted):
                    return runner.batched, sublayers, differentiable
        raise self._refuse("its blocks share state in a way that cannot be streamed")

    def _sublayers(
        self, runner: Runner, windows: Tensor, linears: dict[str, StoredLinear], experts: dict[str, Experts]
    ) -> tuple[Blocks, bool]:
        found, known, differentiable = [], dict[str, tuple[Sublayer, ...]](), True
        hidden = runner.embed(windows)
        if runner.batched:  # Of unit size, since what a block adds would be lost beside scaled embeddings.
            hidden = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
        for index in range(self._count):
            name = f"{self._blocks}.{index}"
            tracer = BlockTracer(self._run, self._recording, name, linears, experts)
            forward = functools.partial(runner.run, index, self._run.modules[name])
            if (signature := tracer.signature()) not in known:
                known[signature] = tracer.sublayers(forward, hidden, runner.batched, self._heads)
                differentiable &= tracer.is_differentiable(runner.batched)
            found.append(tracer.like(known[signature]))
            hidden = hidden if runner.batched else forward(hidden)
        with torch.enable_grad():
            reaches_head = runner.head_input(self._run.modules[self._head], hidden.requires_grad_()).requires_grad
        return tuple(found), differentiable and reaches_head

    def _fused_floats(self, path: str, experts: list[tuple[StoredLinear, ...]]) -> Iterator[StoredLinear]:
        module: Any = self._run.modules[path]
        if experts[0][0].fused:
            yield from (stored for expert in experts for stored in expert)
        elif not self._origins.joins(experts[0][0]):
            owner = experts[0][0].module.rpartition(".0.")[0]
            for number, expert in enumerate(experts):
                for stored, part in zip(expert, expert_parts(module), strict=True):
                    fused = Fused(f"{owner}.{part.parameter}", number, part.rows)
                    yield stored._replace(transposed=bool(module.is_transposed), fused=fused)

    def _ran(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path in self._recording.calls]

    def _in_blocks(self, path: str) -> bool:
        return path.startswith(f"{self._blocks}.")

    def _tensor(self, path: str) -> Tensor:
        owner, _, leaf = path.rpartition(".")
        return getattr(self._run.modules[owner], leaf)

    def _stays_float(self, path: str) -> bool:
        """A small error in a router or an indexer picks another expert or token, and one in the gates of a recurrent
        state grows with each token. Narrow gates save next to nothing.
        """
        chooses = _INDEXER.search(path) or _STATE_GATE.search(path) or (self._run.experts and _ROUTER.search(path))
        return bool(chooses) or (len(self._run.modules[path].weight) < _FEWEST_ROWS and not self._like_llama)

    def _quantizable(self, path: str) -> StoredLinear | None:
        weight = self._run.modules[path].weight
        rows, columns = weight.shape
        if not self._in_blocks(path) or len(self._recording.calls.get(path, ())) != 1 or self._stays_float(path):
            return None
        if (
            (columns % min(GROUP_SIZES) and not self._like_llama)
            or id(weight) in self._run.watch.seen
            or id(weight) in self._tied
        ):
            return None
        origin = self._origins.require(f"{path}.weight", (rows, columns), path in self._transposed)
        if not _plain(origin):
            return None
        return StoredLinear(origin.removesuffix(".weight"), (rows, columns), path in self._transposed)

    @functools.cached_property
    def _tied(self) -> set[int]:
        counts = Counter(id(parameter) for _, parameter in self._model.named_parameters(remove_duplicate=False))
        return {parameter for parameter, count in counts.items() if count > 1}

    def _tensors(
        self, linears: dict[str, StoredLinear], experts: dict[str, Any], tables: tuple[str, ...]
    ) -> dict[str, str | Converted]:
        """Whatever the dry run used must be there. Blocks get the rest too, which a longer text may use."""
        run, found = self._run, {}
        separate = {*_weights(linears)}
        separate |= {f"{path}.{part.parameter}" for path in experts for part in expert_parts(run.modules[path])}
        whole = {*self._ran(run.linears), *tables, *experts}
        for path, tensor in self._model.state_dict(keep_vars=True).items():
            owner = path.rpartition(".")[0]
            if path in separate:
                continue
            needed = isinstance(tensor, nn.Parameter) and (id(tensor) in run.watch.seen or owner in whole)
            wanted = self._in_blocks(path) or (owner in self._recording.calls and not isinstance(tensor, nn.Parameter))
            if needed or (wanted and self._origins.find(path)):
                transposed = owner in self._transposed and path.endswith(".weight")
                found[path] = self._origins.require(path, tuple(tensor.shape), transposed)
        return found


def _is_bare_matrix(module: nn.Module) -> bool:
    """As most routers are in transformers, where other loaders have a linear."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding)


def _weights(paths: Iterable[str]) -> list[str]:
    return [f"{path}.weight" for path in paths]


def _plain(origin: str | Converted | None) -> TypeGuard[str]:
    return isinstance(origin, str) and origin.endswith(".weight")


def _setting(config: Any, keys: Iterable[str], default: int) -> int:
    """For estimates alone, so a setting that differs from block to block gives its usual value."""
    values = (vars(config).get(config.attribute_map.get(key, key)) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), default)
